"""Planning an optimizer's restore: which saved parameter and group belongs to which live one."""

from collections import defaultdict
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from ckptkit.errors import abbreviate
from ckptkit.state import parallelism, saved_gradients
from ckptkit.state.optimizer_loading import OptimizerLoad
from ckptkit.state.optimizers import algorithm_of, shape_of
from ckptkit.state.parameter_names import ParameterNames
from ckptkit.state.placement import Placer
from ckptkit.state.plan import Plan, Stage
from ckptkit.state.walk import Path, SavedObject, leaves, show


class _SavedParameter(NamedTuple):
    index: Any
    group: int
    name: str | None = None
    shape: list[int] | None = None
    dtype: str | None = None
    given_name: str | None = None


def plan_optimizer(
    plan: Plan,
    placer: Placer,
    optimizer: Optimizer,
    saved_object: SavedObject,
    path: Path,
    names: ParameterNames,
) -> None:
    saved, about = saved_object.state, saved_object.about
    saved_parameters, is_merged = _saved_parameters(saved, about, plan.renamed), bool(about.get("merged"))
    added = [] if is_merged else _added_groups(optimizer, len(saved["param_groups"]), saved_parameters, names)
    groups = [*optimizer.param_groups, *({"params": parameters} for parameters in added)]
    if problem := _incompatibility(optimizer, saved, about, len(groups)):
        plan.conflict(f"{show(path)} {problem}")
        return
    label = ".".join(map(str, path))
    live = [(number, parameter) for number, group in enumerate(groups) for parameter in group["params"]]
    partners = _pair_up(live, saved_parameters, names)
    if lost := _lost_parameters(live, saved_parameters, partners, names):
        plan.conflict(
            f"{show(path)} held {abbreviate(lost, 3)} at the save, and now holds other tensors in their place, so it "
            "would not train them. Build the optimizer after the last change to the model's parameters"
        )
    paired = {partner.index for partner in partners.values()}
    for each in saved_parameters:
        (plan.claimed.add if each.index in paired else plan.unexpected)(
            f"{label}: {each.name or f'parameter {each.index}'}"
        )

    # Where the groups come from several pipeline stages, their numbers mean nothing. A parameter's own group counts.
    origin = {number: partners[position].group for position, (number, _) in enumerate(live) if position in partners}
    sources = [origin.get(number, 0) if is_merged else number for number in range(len(groups))]
    load = OptimizerLoad(placer, optimizer, saved, {each.index for each in saved_parameters}, added)
    held_here = parallelism.held_here(optimizer) + [True] * sum(map(len, added))
    for position, (number, parameter) in enumerate(live):
        what = f"{label}: {next(iter(names.of(parameter)), f'parameter {position}')}"
        if (partner := partners.get(position)) is None:
            plan.missing(what)
            continue
        if partner.group != sources[number] and plan.strict:
            plan.conflict(f"{what} is in group {number} here, and in group {partner.group} in the checkpoint")
        _check_shape(plan, what, optimizer, parameter, partner, saved["state"].get(partner.index))
        if partner.index in saved["state"] and held_here[position]:
            load.add_state(position, parameter, saved["state"][partner.index], partner.dtype)
    if isinstance(optimizer, LBFGS) and [partners.get(i) for i in range(len(live))] != saved_parameters:
        plan.conflict(f"{show(path)} has its parameters in another order, and LBFGS keeps them in one flat vector")

    end = 0
    for number, group in enumerate(groups):
        positions = range(end, end := end + len(group["params"]))
        given_names = [partners[i].given_name if i in partners else None for i in positions]
        load.add_group(group, saved["param_groups"][sources[number]], positions, given_names)
    plan.add(Stage.OPTIMIZERS, path, load.run)
    by_index = {partner.index: live[position][1] for position, partner in partners.items()}
    by_position = {i: by_index[each.index] for i, each in enumerate(saved_parameters) if each.index in by_index}
    saved_gradients.plan_restore(plan, placer, optimizer, saved_object, by_position, path)
    if "frozen" in about:
        _note_frozen(plan, path, {partner.name: live[i][1] for i, partner in partners.items()}, about["frozen"])


def _lost_parameters(
    live: list[tuple[int, Tensor]],
    saved: list[_SavedParameter],
    partners: dict[int, _SavedParameter],
    names: ParameterNames,
) -> list[str]:
    """The state's parameters that the optimizer held, if it now has tensors from outside the state in their place."""
    strays = [position for position, (_, parameter) in enumerate(live) if names.is_outside(parameter)]
    replaced = [partners[position].name for position in strays if position in partners]
    lost = [name for name in replaced if name and names.has_holder_of(name)]
    if len(replaced) < len(strays):
        paired = {partner.index for partner in partners.values()}
        lost += [
            each.name for each in saved if each.name and each.index not in paired and names.find(each.name) is not None
        ]
    return lost


def _added_groups(
    optimizer: Optimizer, count: int, saved: list[_SavedParameter], names: ParameterNames
) -> list[list[Tensor]]:
    """The live parameters of each group that was added in mid-run. Nothing unless all can be found by name."""
    present = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    added: list[list[Tensor]] = [[] for _ in range(len(optimizer.param_groups), count)]
    for each in saved:
        if each.group >= len(optimizer.param_groups):
            parameter = names.find(each.name)
            if parameter is None or id(parameter) in present or parallelism.is_zero(optimizer):
                return []
            added[each.group - len(optimizer.param_groups)].append(parameter)
    return added


def _note_frozen(plan: Plan, path: Path, by_name: dict[str | None, Tensor], frozen_at_save: list[str]) -> None:
    known = set(frozen_at_save)
    staying = (name for name, each in by_name.items() if not each.requires_grad and id(each) not in plan.unfrozen)
    if frozen := [name for name in staying if name and name not in known]:
        plan.notes.append(
            f"{abbreviate(frozen, 4)} were trainable at the save and are frozen now, so {show(path)} will leave them "
            "as they are. To go on training them, call requires_grad_(True) on them before the restore."
        )


def _incompatibility(optimizer: Optimizer, saved: dict[str, Any], about: dict[str, Any], count: int) -> str | None:
    algorithm, groups = algorithm_of(optimizer), saved["param_groups"]
    if algorithm and about.get("algorithm") not in (None, algorithm):
        return f"is {algorithm} here, and {about['algorithm']} in the checkpoint"
    if len(groups) != count and not about.get("merged"):
        return f"has {len(optimizer.param_groups)} parameter groups here, and {len(groups)} in the checkpoint"
    if algorithm and not about.get("algorithm"):
        # Flags come and go between versions of torch; the numbers belong to the algorithm.
        needed = {key for key, value in optimizer.defaults.items() if type(value) in (int, float, tuple)}
        if lacking := sorted(key for key in needed if any(key not in group for group in groups)):
            return f"is {algorithm} here, and the checkpoint's optimizer has no {', '.join(lacking)}"
    return None


def _saved_parameters(saved: dict[str, Any], about: dict[str, Any], renamed: dict[Any, str]) -> list[_SavedParameter]:
    noted = iter(about.get("parameters", ()))
    parameters = []
    for number, group in enumerate(saved["param_groups"]):
        given_names = iter(group.get("param_names", ()))
        for index in group["params"]:
            name, shape, dtype = next(noted, (None, None, None))
            name = name and name.replace("._forward_module.", ".")  # format 1 kept the name of Fabric's wrapper
            parameters.append(
                _SavedParameter(index, number, renamed.get(name, name), shape, dtype, next(given_names, None))
            )
    return parameters


def _pair_up(
    live: list[tuple[int, Tensor]], saved: list[_SavedParameter], names: ParameterNames
) -> dict[int, _SavedParameter]:
    """Pair the live parameters with the saved ones.

    By name; then by position within a group, for those that have no name on one side or the other.
    """
    by_name = {each.name: each for each in saved if each.name}
    partners = {}
    for position, (_, parameter) in enumerate(live):
        if name := next((name for name in names.of(parameter) if name in by_name), None):
            partners[position] = by_name.pop(name)
    taken = {partner.index for partner in partners.values()}
    unpaired: dict[int, tuple[list[int], list[_SavedParameter]]] = defaultdict(lambda: ([], []))
    for position, (number, _) in enumerate(live):
        if position not in partners:
            unpaired[number][0].append(position)
    for each in saved:
        if each.index not in taken:
            unpaired[each.group][1].append(each)
    for positions, rest in unpaired.values():
        if len(positions) == len(rest):
            for position, each in zip(positions, rest, strict=True):
                if not (each.name and names.of(live[position][1])):
                    partners[position] = each
    return partners


def _check_shape(
    plan: Plan, what: str, optimizer: Optimizer, parameter: Tensor, partner: _SavedParameter, state: Any
) -> None:
    shape = shape_of(parameter)
    if shape is None:
        return
    if partner.shape is not None:
        if partner.shape != shape:
            plan.misshapen(what, partner.shape, shape)
    elif algorithm_of(optimizer) not in (None, "LBFGS", "Adafactor"):
        # A bare state_dict() has no shapes, but these keep scalars and tensors like the parameter.
        shapes = (list(leaf.shape) for _, leaf in leaves(state) if isinstance(leaf, Tensor) and leaf.dim())
        if wrong := next((found for found in shapes if found != shape), None):
            plan.misshapen(what, wrong, shape)
