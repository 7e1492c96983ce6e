"""Each parameter's `requires_grad`: a change in mid-run is restored, and a change to the script is not undone.

The two are told apart by the flag that a parameter *starts* with: the one that the script has given it when a restore
or a save first sees it. Until training begins a script may restore again with other flags, and those count too.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ckptkit.state import gradients, parallelism, torch_private
from ckptkit.state.modules import modules_in
from ckptkit.state.plan import Plan, Stage
from ckptkit.state.walk import leaves


@dataclass(slots=True)
class _Start:
    flag: bool
    left_at: bool
    """The flag as the last restore left it."""
    steps_seen: int | None
    """When it was first seen. None once it has been saved."""
    had_both: bool = False


_starts: Any = WeakIdKeyDictionary()
"""For each module, by name, the starts of its own parameters. A weak reference would keep those from being swapped."""


def note_starts(state: Mapping[str, Any]) -> None:
    """Remember the flags that the script has given its parameters. Call it before a restore changes them."""
    for _, parameter, start in _parameters(state):
        if start.steps_seen == gradients.steps_seen() and parameter.requires_grad != start.left_at:
            start.had_both = start.had_both or start.flag != parameter.requires_grad
            start.flag = start.left_at = parameter.requires_grad


def to_record(state: Mapping[str, Any]) -> dict[str, list[str]]:
    """The names of the parameters that are frozen, that started frozen, and that started both ways."""
    record: dict[str, list[str]] = {"frozen": [], "started_frozen": [], "started_both": []}
    for name, parameter, start in _parameters(state):
        start.steps_seen = None
        if not parameter.requires_grad:
            record["frozen"].append(name)
        if start.had_both or not start.flag:
            record["started_both" if start.had_both else "started_frozen"].append(name)
    return record


def plan_restore(plan: Plan, state: Mapping[str, Any], record: Mapping[str, Any]) -> None:
    frozen, started_frozen, started_both = (set(record[key]) for key in ("frozen", "started_frozen", "started_both"))
    changes: list[tuple[Tensor, _Start, bool]] = []
    for name, parameter, start in _parameters(state):
        starts_alike = name in started_both or start.flag != (name in started_frozen)
        can_train = (parameter.is_floating_point() or parameter.is_complex()) and not _is_for_inference(parameter)
        if starts_alike and parameter.requires_grad == (name in frozen) and can_train:
            changes.append((parameter, start, name not in frozen))
    plan.unfrozen.update(id(parameter) for parameter, _, flag in changes if flag)

    def run() -> None:
        for parameter, start, flag in changes:
            parameter.requires_grad = start.left_at = flag

    plan.add(Stage.OTHERS, (), run)


def _is_for_inference(parameter: Tensor) -> bool:
    return type(parameter) is nn.Parameter and parameter.is_inference()


def _parameters(state: Mapping[str, Any]) -> Iterator[tuple[str, Tensor, _Start]]:
    """Each parameter of a state with its name and its start, which is noted now if it has none."""
    found = [(path, leaf) for path, leaf in leaves(state, tensors=False) if isinstance(leaf, nn.Module | nn.Parameter)]
    for _, leaf in found if parallelism.is_possible() else ():
        if isinstance(leaf, nn.Module):
            parallelism.reshard(leaf)
    holders: list[tuple[str, Any]] = list(modules_in(found))
    holders += ((".".join(map(str, path)), leaf) for path, leaf in found if isinstance(leaf, nn.Parameter))
    seen = set()
    for prefix, holder in holders:
        own = torch_private.own_parameters(holder) if isinstance(holder, nn.Module) else {"": holder}
        new = [(key, each) for key, each in own.items() if each is not None and id(each) not in seen]
        starts = _starts.setdefault(holder, {}) if new else {}
        for key, parameter in new:
            seen.add(id(parameter))
            if key not in starts:
                starts[key] = _Start(parameter.requires_grad, parameter.requires_grad, gradients.steps_seen())
            yield f"{prefix}.{key}" if key else prefix, parameter, starts[key]
