"""What a restore will do, gathered in full before any of it is done."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from ckptkit.errors import StateMismatchError, abbreviate
from ckptkit.state.walk import Path, show


class Stage(IntEnum):
    """Lazy modules get their shapes before optimizers look, and nothing draws a number after the last."""

    MODULES = 0
    OPTIMIZERS = 1
    OTHERS = 2
    GENERATORS = 3


class _Action(NamedTuple):
    stage: Stage
    path: Path
    run: Callable[[], Any]


class Plan:
    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self.notes: list[str] = []
        self._actions: list[_Action] = []
        self._findings: dict[str, list[str]] = {"missing": [], "unexpected": [], "misshapen": [], "different": []}
        self._left_alone: list[str] = []
        self._unclaimed: list[str] = []
        self._converted: list[str] = []

    def add(self, stage: Stage, path: Path, run: Callable[[], Any]) -> None:
        self._actions.append(_Action(stage, path, run))

    def missing(self, what: str) -> None:
        """The target has it and the checkpoint does not."""
        (self._findings["missing"] if self.strict else self._left_alone).append(what)

    def unexpected(self, what: str) -> None:
        """The checkpoint has it, inside an object that does not."""
        (self._findings["unexpected"] if self.strict else self._unclaimed).append(what)

    def unclaimed(self, what: str) -> None:
        """A whole entry that the caller did not ask for."""
        self._unclaimed.append(what)

    def misshapen(self, what: str, saved: Any, live: Any) -> None:
        self._findings["misshapen"].append(f"{what} is {tuple(saved)} in the checkpoint and {tuple(live)} here")

    def conflict(self, message: str) -> None:
        self._findings["different"].append(message)

    def converted(self, what: str, saved: torch.dtype, live: torch.dtype) -> None:
        self._converted.append(f"{what} ({saved} to {live})")

    def check(self, source: str) -> None:
        """Raise if the checkpoint does not fit."""
        lines = [f"\n  {kind}: {abbreviate(found, 12, '; ')}" for kind, found in self._findings.items() if found]
        if lines:
            lenient_would_do = not (self._findings["misshapen"] or self._findings["different"])
            advice = "\nPass strict=False to restore the parts that match." if lenient_would_do else ""
            raise StateMismatchError(f"{source} does not fit, and nothing was changed:{''.join(lines)}{advice}")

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
