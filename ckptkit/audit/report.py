"""What `verify` found."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from ckptkit.catalog.records import Checkpoint
from ckptkit.errors import Problem

Verdict = Literal["ok", "unchecked", "incomplete", "damaged", "unreadable"]
Kind = Literal["ckptkit", "torch", "safetensors", "sharded", "lightning", "trainer", "dcp", "folder", "unknown"]

ADVICE = "Use an earlier checkpoint, or copy or download this one again."


@dataclass(frozen=True)
class Item:
    """One checkpoint or file. `checkpoint` is None unless it is ckptkit's own, with a manifest that can be read."""

    path: str
    status: Verdict
    step: int | None = None
    checkpoint: Checkpoint | None = None
    problems: tuple[Problem, ...] = ()
    note: str = ""
    kind: Kind = "ckptkit"
    can_resume: bool = True
    """False if it is known to hold only weights, or NaN."""

    @property
    def is_sound(self) -> bool:
        return self.status in ("ok", "unchecked")


@dataclass(frozen=True)
class Report:
    """In each folder, `items` are oldest first. `newest_good` has one for each run or numbered series with any."""

    path: str
    items: tuple[Item, ...]
    resume_from: Item | None
    quick: bool
    newest_good: tuple[Item, ...] = ()

    @property
    def ok(self) -> bool:
        """There is a checkpoint, and nothing is damaged or unreadable."""
        faulty = any(item.status in ("damaged", "unreadable") for item in self.items)
        return not faulty and any(item.is_sound for item in self.items)


def combined(path: str, kind: Kind, parts: Iterable[Item], problems: Iterable[Problem] = ()) -> Item:
    """One item for several files: it is as bad as the worst."""
    parts = list(parts)
    if found := (*problems, *(problem for part in parts for problem in part.problems)):
        return Item(path, "damaged", problems=tuple(dict.fromkeys(found)), kind=kind)
    for status in ("unreadable", "unchecked"):
        if worst := next((part for part in parts if part.status == status), None):
            return Item(path, worst.status, note=worst.note, kind=kind)
    return Item(path, "ok", kind=kind)
