"""A live state as trees and named tensors, ready to be written. Nothing is copied or changed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.swa_utils import SWALR

from ckptkit.errors import UnsupportedStateError, abbreviate
from ckptkit.run.formats.tree import Node
from ckptkit.state import (
    buckets,
    flags,
    gradients,
    loaders,
    modules,
    optimizers,
    parallelism,
    rng,
    saved_gradients,
    settings,
    tallies,
)
from ckptkit.state.encode import Encoder
from ckptkit.state.files import Files
from ckptkit.state.parameter_names import ParameterNames
from ckptkit.state.table import Freezing, Spread, TensorEntry
from ckptkit.state.walk import Marker, Path, PerRank, check_sharing, is_stateful, show, without_proxy

RNG_PATH = ("$rng",)


class Partition(NamedTuple):
    """A ZeRO optimizer's state. `node` stays empty until every rank's `pairs` have been put together."""

    node: dict[str, Any]
    pairs: list[Node]
    held_here: list[bool]


@dataclass
class Captured:
    is_full: bool = False
    entries: dict[str, Node] = field(default_factory=dict)
    weights_entry: str | None = None
    """None if the state has none."""
    weights_variant: str | None = None
    """What the weights files' names say if they are not a whole model: "trainable" or "frozen"."""
    tool_entries: list[str] = field(default_factory=list)
    """The entries that are `Files`, which are not captured."""
    saves_parameters: bool | None = None
    """Whether any element of the weights entry's parameters is saved. None if it has no parameters."""
    rng: Node | None = None
    accelerator_seed: str | None = None
    starting_values: dict[str, settings.Settings] = field(default_factory=dict)
    autograd: dict[str, Any] = field(default_factory=dict)
    """Plain JSON: the parameters' `requires_grad`, and DDP's buckets."""
    tensors: dict[str, TensorEntry] = field(default_factory=dict)
    partitions: dict[str, Partition] = field(default_factory=dict)
    features: set[str] = field(default_factory=set)
    with_nan: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def check_state(state: Any) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f'state must be a dict such as {{"model": model}}, not a {type(state).__name__}')
    for name in state:
        if type(name) is not str:
            raise TypeError(f"the names in a state must be strings, not {name!r}")


def capture(
    state: Mapping[str, Any], weights_entry: str | None, *, weights_only: bool, alone: bool, is_live: bool = True
) -> Captured:
    """Turn a state into a tree and named tensors, without copying any.

    is_live: whether the state belongs to this process's run, so that its generators and settings go with it.
    """
    captured = Captured(not weights_only)
    check_sharing({weights_entry: state.get(str(weights_entry))} if weights_only else state, ())
    if is_live and not weights_only:
        captured.warnings += gradients.check_reach(state)
    encoder = _ObjectEncoder(captured, state, alone, with_gradients=is_live and not weights_only).encoder
    table = encoder.table
    captured.tensors, captured.with_nan, captured.features = table.listed, encoder.with_nan, encoder.features
    # The weights first: the rest may refer to their tensors, and they must stand alone.
    if weights_entry is not None and weights_entry in state:
        table.scan_for_nan = table.in_weights = True
        captured.entries[weights_entry] = encoder.encode(state[weights_entry], (weights_entry,))
        table.scan_for_nan = table.in_weights = False
        captured.weights_entry = weights_entry
    if not weights_only:
        captured.entries = {
            name: captured.entries[name] if name == weights_entry else encoder.encode(value, (name,))
            for name, value in state.items()
        }
    if encoder.not_allowed:
        places = abbreviate([show(path) for path in encoder.not_allowed.values()], 3)
        raise UnsupportedStateError(
            f"{places}: a list, deque or set may be empty at a resume, so its classes can't come from live values. "
            "Allow them in the program that saves and in the one that restores: "
            f"torch.serialization.add_safe_globals([{', '.join(encoder.not_allowed)}])"
        )
    if is_live and not weights_only:
        table.spread = Spread.PER_RANK
        states = rng.capture_globals()
        captured.rng, captured.accelerator_seed = encoder.encode(states, RNG_PATH), rng.accelerator_seed(states)
        captured.starting_values = settings.to_record(state)
        captured.autograd = {
            "requires_grad": flags.to_record(state),
            "buckets": {} if alone else buckets.to_record(state),
        }
    return captured


class _ObjectEncoder:
    """Encodes what has a `state_dict()`, and the markers around it."""

    def __init__(self, captured: Captured, state: Mapping[str, Any], alone: bool, *, with_gradients: bool) -> None:
        self.encoder = Encoder(self._encode, device_indices=alone)
        self._captured, self._with_gradients = captured, with_gradients
        self._names = ParameterNames(state)
        self._freezing: Freezing | None = None
        self._inside_object = False

    def _encode(self, value: Any, path: Path) -> Node | None:
        loaders.refuse_bare(value, path)
        if isinstance(value, Files):
            raise UnsupportedStateError(f"{show(path)}: Files must be an entry of the state itself, not inside one")
        # An object inside another's state_dict() must come back as an object, not as its state.
        if self._inside_object and (isinstance(value, Marker) or is_stateful(value)):
            return self.encoder.restricted(value, path)
        if not (isinstance(value, Marker) or is_stateful(value)):
            return None
        table = self.encoder.table
        outer = table.scan_for_nan, table.spread, self._freezing
        if isinstance(value, Marker):
            table.spread = Spread.PER_RANK if isinstance(value, PerRank) else table.spread
            self._freezing = getattr(value, "_freezing", self._freezing)
            if self._freezing and table.in_weights:
                self._captured.weights_variant = "trainable"
            node = self.encoder.encode(value.obj, path)
        else:
            self._inside_object = True
            state, about = self.encoder.with_counterpart(lambda: self._encode_state(without_proxy(value), path))
            self._inside_object = False
            node = {"type": "object", "about": about, "state": state}
            if self._with_gradients and about.get("kind") == "optimizer":
                table.spread = outer[1]
                node |= saved_gradients.encode(self.encoder, without_proxy(value), about, path)
        table.scan_for_nan, table.spread, self._freezing = outer
        return node

    def _encode_state(self, value: Any, path: Path) -> tuple[Node, dict[str, Any]]:
        captured = self._captured
        parallelism.refuse_unsupported(value, path)
        if parallelism.is_zero(value):
            self.encoder.table.spread = Spread.SHARD
            state = parallelism.zero_state_dict(value)
            node, about = optimizers.encode_optimizer(self.encoder, value, state, path, self._names)
            own, node["map"]["state"] = node["map"]["state"], {"type": "dict", "pairs": []}
            partition = Partition(node["map"]["state"], own.get("pairs", []), parallelism.held_here(value))
            captured.partitions[show(path)] = partition
            return node, about
        state = loaders.state_dict_of(value)
        if (
            isinstance(value, nn.Module)
            and isinstance(state, Mapping)
            and not state
            and (added_up := tallies.of(value))
        ):
            return self.encoder.encode(added_up, path), {"class": type(value).__name__, "kind": tallies.KIND}
        if _saves_none_of_its_data(value, state):
            captured.warnings.append(
                f"{show(path)} has nothing to save, so a resume will start it afresh. "
                "Have its state_dict() return its data."
            )
        if isinstance(value, nn.Module) and self.encoder.table.in_weights and any(True for _ in value.parameters()):
            captured.saves_parameters = captured.saves_parameters or not modules.saves_no_parameter(value, state)
        if isinstance(value, nn.Module) and modules.has_named_keys(state):
            return modules.encode_module(self.encoder, value, state, path, self._freezing), modules.about_module(value)
        check_sharing(state, path)
        if isinstance(value, Optimizer) and optimizers.is_optimizer_state(state):
            return optimizers.encode_optimizer(self.encoder, value, state, path, self._names)
        if isinstance(value, SWALR):  # in torch 2.6 it holds a function, which the live one has too
            state = {key: each for key, each in state.items() if not callable(each)}
        return self.encoder.encode(state, path), {"class": type(value).__name__}


def _saves_none_of_its_data(value: Any, state: Any) -> bool:
    is_empty = state is None or (isinstance(state, Mapping) and not state)
    if not is_empty or isinstance(value, torch.amp.GradScaler | nn.Module):
        return False
    attributes = getattr(value, "__dict__", {}).values()
    return any(
        isinstance(each, int | float | list | dict | torch.Tensor) and type(each) is not bool for each in attributes
    )
