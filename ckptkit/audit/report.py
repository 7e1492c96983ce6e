"""What `verify` found."""

from dataclasses import dataclass
from typing import Literal

from ckptkit.catalog.records import Checkpoint
from ckptkit.errors import Problem

Verdict = Literal["ok", "unchecked", "incomplete", "damaged", "unreadable"]


@dataclass(frozen=True)
class Item:
    """One checkpoint or file. `checkpoint` is None for a file, and where the manifest can't be read."""

    path: str
    status: Verdict
    step: int | None = None
    checkpoint: Checkpoint | None = None
    problems: tuple[Problem, ...] = ()
    note: str = ""

    @property
    def is_sound(self) -> bool:
        return self.status in ("ok", "unchecked")


@dataclass(frozen=True)
class Report:
    """`items` are oldest first. `resume_from` is the one that a resume would use, if any."""

    path: str
    items: tuple[Item, ...]
    resume_from: Item | None
    quick: bool

    @property
    def ok(self) -> bool:
        """There is a checkpoint, and nothing is damaged or unreadable."""
        faulty = any(item.status in ("damaged", "unreadable") for item in self.items)
        return not faulty and any(item.is_sound for item in self.items)
