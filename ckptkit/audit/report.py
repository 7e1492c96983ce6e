"""What `verify` found."""

from dataclasses import dataclass

from ckptkit.catalog.records import Checkpoint
from ckptkit.errors import Problem
from ckptkit.foreign.findings import Finding, Kind, Verdict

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
    """False if it is known to hold only weights, to lack other state that a resume needs, or to have NaN."""

    @property
    def is_sound(self) -> bool:
        return self.status in ("ok", "unchecked")


@dataclass(frozen=True)
class Report:
    """What `verify` found at one path.

    In each folder, `items` are oldest first. `newest_good` has one for each run or numbered series with any.
    """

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


def as_item(finding: Finding, step: int | None) -> Item:
    """The public form of what a check found in another tool's checkpoint."""
    return Item(
        finding.path, finding.status, step, None, finding.problems, finding.note, finding.kind, finding.can_resume
    )
