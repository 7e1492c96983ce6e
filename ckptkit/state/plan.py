"""What a restore will do, gathered in full before any of it is done."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from ckptkit.errors import StateMismatchError, abbreviate
from ckptkit.state.devices.memory import Request
from ckptkit.state.walk import Path, show


class Stage(IntEnum):
    """Lazy modules get their shapes before optimizers look, and nothing draws a number after the last.

    Other tools load first, since they may change anything. DDP's buckets come next, since their replay runs
    communication hooks, whose state may be restored too.
    """

    FILES = -2
    BUCKETS = -1
    MODULES = 0
    OPTIMIZERS = 1
    OTHERS = 2
    GENERATORS = 3


class _Action(NamedTuple):
    stage: Stage
    path: Path
    run: Callable[[], Any]


class Plan:
    """What a restore or a warm start will do, and all that it has found wrong.

    is_skipped: tells a module's keys that are neither loaded nor missed.
    """

    def __init__(self, strict: bool, *, is_skipped: Callable[[str], bool] = lambda key: False) -> None:
        self.strict, self.is_skipped = strict, is_skipped
        self.loaded_entries: set[str] = set()
        """The entries that take any tensor from the checkpoint."""
        self.needing_values: set[str] = set()
        """The entries whose load hooks could not be tried on tensors without values."""
        self.renamed: dict[str, str] = {}
        """The live name of each saved parameter that a load hook moves."""
        self.unfrozen: set[int] = set()
        """The ids of the parameters that are going to be unfrozen."""
        self.given_gradients: list[torch.Tensor] = []
        """The parameters that have got a saved gradient so far."""
        self.notes: list[str] = []
        self.fresh: list[Request] = []
        """New tensors, which are filled while the checkpoint is checked."""
        self.in_place: list[Request] = []
        """Live tensors, which are filled in a second pass once all ranks have agreed."""
        self.claimed: set[str] = set()
        """The labels of the saved keys and entries that have a place in the state."""
        self.lacks_anything = False
        self._comparisons: list[tuple[Any, Any, str]] = []
        self._actions: list[_Action] = []
        self._findings: dict[str, list[str]] = {"missing": [], "unexpected": [], "misshapen": [], "different": []}
        self._left_alone: list[str] = []
        self._unclaimed: list[str] = []
        self._converted: list[str] = []

    def add(self, stage: Stage, path: Path, run: Callable[[], Any]) -> None:
        self._actions.append(_Action(stage, path, run))

    def missing(self, what: str) -> None:
        """Note something that the state has and the checkpoint lacks."""
        self.lacks_anything = True
        (self._findings["missing"] if self.strict else self._left_alone).append(what)

    def keeps_its_value(self, what: str, *, is_object: bool) -> None:
        """Note an attribute that the checkpoint lacks. A new plain field of a config only warns."""
        if is_object:
            self.missing(what)
        else:
            self._left_alone.append(what)

    def unexpected(self, what: str) -> None:
        """Note a saved key that the live object lacks."""
        (self._findings["unexpected"] if self.strict else self._unclaimed).append(what)

    def unclaimed(self, what: str) -> None:
        """Note a whole entry that the caller did not ask for."""
        self._unclaimed.append(what)

    def misshapen(self, what: str, saved: Any, live: Any) -> None:
        self._findings["misshapen"].append(f"{what} is {tuple(saved)} in the checkpoint and {tuple(live)} here")

    def conflict(self, message: str) -> None:
        self._findings["different"].append(message)

    def converted(self, what: str, saved: torch.dtype, live: torch.dtype) -> None:
        self._converted.append(f"{what} ({saved} to {live})")

    def require_equal(self, first: Any, second: Any, otherwise: str) -> None:
        """Note a conflict if two new tensors turn out to differ once they are filled."""
        self._comparisons.append((first, second, otherwise))

    def compare_values(self) -> None:
        for first, second, otherwise in self._comparisons:
            if first.dtype != second.dtype or not torch.equal(first, second):
                self.conflict(otherwise)

    @property
    def has_findings(self) -> bool:
        """Whether the restore is sure to be refused. Another rank may yet excuse an unexpected key."""
        return bool(self._findings["missing"] or self._findings["misshapen"] or self._findings["different"])

    @property
    def loads_any_tensor(self) -> bool:
        return bool(self.loaded_entries)

    @property
    def left_over(self) -> list[str]:
        return self._findings["unexpected"] + self._unclaimed

    def excuse(self, labels: set[str]) -> None:
        """Forget the left-over keys that another rank takes."""
        for found in (self._findings["unexpected"], self._unclaimed):
            found[:] = [label for label in found if label not in labels]

    def check(self, source: str, advice: str, advice_on_shapes: str = "") -> None:
        """Raise if the checkpoint does not fit. `advice` is for a difference in the keys alone."""
        lines = [f"\n  {kind}: {abbreviate(found, 12, '; ')}" for kind, found in self._findings.items() if found]
        if lines:
            if self._findings["missing"] and self._unclaimed:  # perhaps the same entries, under other names
                lines.append(f"\n  only in the checkpoint: {abbreviate(self._unclaimed, 12, '; ')}")
            advice = advice_on_shapes if self._findings["misshapen"] else "" if self._findings["different"] else advice
            raise StateMismatchError(
                f"{source} does not fit, and nothing was changed:{''.join(lines)}\n{advice}".strip()
            )

    def warnings(self, source: str, *, conversions: bool = True) -> list[str]:
        lists = {
            "lacks these, which keep their present values": self._left_alone,
            "also holds these, which were not restored": self._unclaimed,
            "holds these in another dtype, so they were converted": self._converted if conversions else [],
        }
        return [f"{source} {what}: {abbreviate(found)}" for what, found in lists.items() if found] + self.notes

    def apply(self) -> None:
        for action in sorted(self._actions, key=lambda action: action.stage):
            try:
                action.run()
            except Exception as error:
                what = show(action.path) if action.path else "the state"
                raise StateMismatchError(
                    f"{what} could not take its saved state, so the objects are only partly restored: "
                    f"{type(error).__name__}: {error}"
                ) from error
