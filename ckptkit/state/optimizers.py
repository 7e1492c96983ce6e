"""Optimizer state, matched to parameters by name where torch goes by position."""

from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import LBFGS, Optimizer

from ckptkit.formats.tree import Node
from ckptkit.state import parallelism
from ckptkit.state.devices import Placer
from ckptkit.state.encode import Encoder
from ckptkit.state.plan import Plan, Stage
from ckptkit.state.table import Spread
from ckptkit.state.walk import Path, leaves, show
from ckptkit.state.wrappers import Unwrapped, without_wrapper_names
from ckptkit.tensors.sharded import is_dtensor


class ParameterNames:
    """What a state calls each parameter: the entry's name, then the unwrapped key."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state
        self._by_id: dict[int, list[tuple[str, str]]] | None = None

    def of(self, parameter: Tensor) -> list[str]:
        return [f"{entry}.{key}" if key else entry for entry, key in self._places(parameter)]

    def unwrap(self, parameter: Tensor, name: str) -> str:
        """An entry of `param_names` as the unwrapped model would give it."""
        keys = (key for _, key in self._places(parameter))
        return next((key for key in keys if without_wrapper_names(key) == without_wrapper_names(name)), name)

    def _places(self, parameter: Tensor) -> list[tuple[str, str]]:
        if self._by_id is None:
            self._by_id = {}
            for path, leaf in leaves(self._state):
                if isinstance(leaf, nn.Module) and parallelism.is_possible():
                    parallelism.settle(leaf)
                if isinstance(leaf, nn.Module | Tensor):
                    found = Unwrapped(leaf).parameters() if isinstance(leaf, nn.Module) else [("", leaf)]
                    for key, tensor in found:
                        self._by_id.setdefault(id(tensor), []).append((".".join(map(str, path)), key))
        return self._by_id.get(id(parameter), [])


class _SavedParameter(NamedTuple):
    index: Any
    group: int
    name: str | None = None
    shape: list[int] | None = None
    dtype: str | None = None
    given_name: str | None = None


def is_optimizer_state(value: Any) -> bool:
    """Whether it has the form of `Optimizer.state_dict()`."""
    if not isinstance(value, dict) or not isinstance(value.get("state"), Mapping):
        return False
    groups = value.get("param_groups")
    return isinstance(groups, list) and all(
        isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups
    )


def encode_optimizer(
    encoder: Encoder, optimizer: Optimizer, state: dict[str, Any], path: Path, names: ParameterNames
) -> tuple[Node, dict[str, Any]]:
    """The state's node, and what a restore needs to know of the optimizer."""
    about: dict[str, Any] = {"kind": "optimizer", "algorithm": _algorithm(optimizer)}
    labels, shapes, groups = {}, {}, [dict(group) for group in state["param_groups"]]
    if [len(group["params"]) for group in groups] == [len(group["params"]) for group in optimizer.param_groups]:
        about["parameters"] = []
        for group, live in zip(groups, optimizer.param_groups, strict=True):
            for index, parameter in zip(group["params"], live["params"], strict=True):
                name = next(iter(names.of(parameter)), None)
                labels[index], shapes[index] = name or index, _shape(parameter)
                about["parameters"].append([name, _shape(parameter), str(parameter.dtype)])
            if "param_names" in group:
                group["param_names"] = list(map(names.unwrap, live["params"], group["param_names"]))

    table, outer = encoder.table, encoder.table.spread

    def encode_state(index: Any, item: Any) -> Node:
        node = encoder.encode(item, (*path, labels.get(index, index)))
        for key, child in node.get("map", {}).items() if type(item) is dict else ():
            if isinstance(item[key], Tensor) and item[key].dim() and list(item[key].shape) == shapes.get(index):
                child["like_parameter"] = True  # so that a sharded target can read just its part
        return node

    def encode_part(key: str, part: Any) -> Node:
        table.scan_for_nan = key != "param_groups"
        table.treat_as(Spread.REPLICATED if table.scan_for_nan else Spread.UNKNOWN, outer)
        if key != "state":
            return encoder.encode(part, (*path, key))
        return encoder.mapping(part, path, encode_state)

    return encoder.mapping({**state, "param_groups": groups}, path, encode_part), about


def plan_optimizer(
    plan: Plan,
    placer: Placer,
    optimizer: Optimizer,
    saved: dict[str, Any],
    about: dict[str, Any],
    path: Path,
    names: ParameterNames,
) -> None:
    if problem := _incompatibility(optimizer, saved, about):
        plan.conflict(f"{show(path)} {problem}")
        return
    label = ".".join(map(str, path))
    live = [(group, parameter) for group, each in enumerate(optimizer.param_groups) for parameter in each["params"]]
    saved_parameters = _saved_parameters(saved, about)
    partners = _pair_up(live, saved_parameters, names)
    paired = {partner.index for partner in partners.values()}
    for each in saved_parameters:
        if each.index not in paired:
            plan.unexpected(f"{label}: {each.name or f'parameter {each.index}'}")
    indices = {each.index for each in saved_parameters}
    state = {key: value for key, value in saved["state"].items() if key not in indices}
    exact: list[tuple[Tensor, Any]] = []
    held_here = parallelism.held_here(optimizer)
    for position, (group, parameter) in enumerate(live):
        what = f"{label}: {next(iter(names.of(parameter)), f'parameter {position}')}"
        if (partner := partners.get(position)) is None:
            plan.missing(what)
            continue
        if partner.group != group and plan.strict:
            plan.conflict(f"{what} is in group {group} here, and in group {partner.group} in the checkpoint")
        _check_shape(plan, what, optimizer, parameter, partner, saved["state"].get(partner.index))
        if partner.index in saved["state"] and held_here[position]:
            state[position] = saved["state"][partner.index]
            if is_dtensor(parameter):
                state[position] = _shard_like(placer, state[position], parameter)
            if partner.dtype in (None, str(parameter.dtype)):
                exact.append((parameter, state[position]))
    if isinstance(optimizer, LBFGS) and [partners.get(i) for i in range(len(live))] != saved_parameters:
        plan.conflict(f"{show(path)} has its parameters in another order, and LBFGS keeps them in one flat vector")
    groups = _groups(placer, optimizer, saved, partners)

    def load() -> None:
        if parallelism.is_zero(optimizer):
            cast(Any, optimizer).optim.state.clear()  # its own load only adds, which would spoil a roll-back
        elif type(optimizer).load_state_dict is Optimizer.load_state_dict:
            optimizer.state.clear()  # first, or a roll-back would need the device's memory twice
        optimizer.load_state_dict({**saved, "state": state, "param_groups": groups})
        for parameter, original in exact:
            if parameter in optimizer.state:
                optimizer.state[parameter] = _undo_casts(optimizer.state[parameter], original)

    plan.add(Stage.OPTIMIZERS, path, load)


def _algorithm(optimizer: Optimizer) -> str | None:
    """The name of the torch optimizer that this one is or extends."""
    optimizer = cast(Any, optimizer).optim if parallelism.is_zero(optimizer) else optimizer
    bases = (kind for kind in type(optimizer).__mro__ if kind is not Optimizer)
    return next((kind.__name__ for kind in bases if kind.__module__.startswith("torch.optim")), None)


def _shape(parameter: Tensor) -> list[int] | None:
    return None if is_lazy(parameter) else list(parameter.shape)


def _incompatibility(optimizer: Optimizer, saved: dict[str, Any], about: dict[str, Any]) -> str | None:
    algorithm, groups = _algorithm(optimizer), saved["param_groups"]
    if algorithm and about.get("algorithm") not in (None, algorithm):
        return f"is {algorithm} here, and {about['algorithm']} in the checkpoint"
    if len(groups) != len(optimizer.param_groups):
        return f"has {len(optimizer.param_groups)} parameter groups here, and {len(groups)} in the checkpoint"
    if algorithm and not about.get("algorithm"):
        # Flags come and go between versions of torch; the numbers belong to the algorithm.
        needed = {key for key, value in optimizer.defaults.items() if type(value) in (int, float, tuple)}
        if lacking := sorted(key for key in needed if any(key not in group for group in groups)):
            return f"is {algorithm} here, and the checkpoint's optimizer has no {', '.join(lacking)}"
    return None


def _saved_parameters(saved: dict[str, Any], about: dict[str, Any]) -> list[_SavedParameter]:
    noted = iter(about.get("parameters", ()))
    parameters = []
    for number, group in enumerate(saved["param_groups"]):
        given_names = iter(group.get("param_names", ()))
        for index in group["params"]:
            name, shape, dtype = next(noted, (None, None, None))
            parameters.append(_SavedParameter(index, number, name, shape, dtype, next(given_names, None)))
    return parameters


def _pair_up(
    live: list[tuple[int, Tensor]], saved: list[_SavedParameter], names: ParameterNames
) -> dict[int, _SavedParameter]:
    """By name; then by position within a group, for those that have no name on one side or the other."""
    by_name = {each.name: each for each in saved if each.name}
    partners = {}
    for position, (_, parameter) in enumerate(live):
        if name := next((name for name in names.of(parameter) if name in by_name), None):
            partners[position] = by_name.pop(name)
    taken = {partner.index for partner in partners.values()}
    for group in {group for group, _ in live}:
        positions = [i for i, (number, _) in enumerate(live) if number == group and i not in partners]
        rest = [each for each in saved if each.group == group and each.index not in taken]
        if len(positions) == len(rest):
            for position, each in zip(positions, rest, strict=True):
                if not (each.name and names.of(live[position][1])):
                    partners[position] = each
    return partners


def _check_shape(
    plan: Plan, what: str, optimizer: Optimizer, parameter: Tensor, partner: _SavedParameter, state: Any
) -> None:
    shape = _shape(parameter)
    if shape is None:
        return
    if partner.shape is not None:
        if partner.shape != shape:
            plan.misshapen(what, partner.shape, shape)
    elif _algorithm(optimizer) not in (None, "LBFGS", "Adafactor"):
        # A bare state_dict() has no shapes, but these keep scalars and tensors like the parameter.
        shapes = (list(leaf.shape) for _, leaf in leaves(state) if isinstance(leaf, Tensor) and leaf.dim())
        if wrong := next((found for found in shapes if found != shape), None):
            plan.misshapen(what, wrong, shape)


def _groups(
    placer: Placer, optimizer: Optimizer, saved: dict[str, Any], partners: dict[int, _SavedParameter]
) -> list[dict[str, Any]]:
    groups, first = [], 0
    for live, group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        positions = list(range(first, first + len(live["params"])))
        first += len(positions)
        settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        groups.append({**placer.place(settings, live), "params": positions})
        given_names = [partners[i].given_name if i in partners else None for i in positions]
        if "param_names" not in live and given_names and all(given_names):  # else torch keeps the live ones
            groups[-1]["param_names"] = given_names
    return groups


def _shard_like(placer: Placer, value: Any, parameter: Tensor) -> Any:
    if type(value) is dict:
        return {key: each if key == "step" else _shard_like(placer, each, parameter) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_shard_like(placer, each, parameter) for each in value)
    # A tensor of an unrelated shape, such as a codebook, is no part of the parameter's layout.
    sizes = zip(getattr(value, "shape", ()), parameter.shape, strict=False)
    is_related = all(size in (1, whole) for size, whole in sizes)
    return placer.shard(value, parameter, on_host=True) if is_related else value


def _undo_casts(loaded: Any, saved: Any) -> Any:
    """torch casts all state to the parameter's dtype, and rebuilds every iterable, strings included."""
    if isinstance(saved, Tensor) and isinstance(loaded, Tensor):
        was_cast = loaded.dtype != saved.dtype and loaded.shape == saved.shape
        return saved.to(loaded.device) if was_cast else loaded
    if isinstance(saved, dict) and isinstance(loaded, dict):
        return {key: _undo_casts(value, saved.get(key)) for key, value in loaded.items()}
    if type(saved) is type(loaded) and type(saved) in (list, tuple, deque) and len(saved) == len(loaded):
        items = map(_undo_casts, loaded, saved)
        return deque(items, saved.maxlen) if isinstance(saved, deque) else type(saved)(items)
    return saved if isinstance(saved, str | torch.Size) else loaded
