"""The result of checking one checkpoint, and how the results for several files add up to one."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from ckptkit.errors import Problem
from ckptkit.readers.tools.file_names import EpochAndStep
from ckptkit.run.records import Checkpoint

ItemStatus = Literal["ok", "unchecked", "incomplete", "damaged", "unreadable"]
ItemKind = Literal[
    "ckptkit", "frozen", "torch", "safetensors", "sharded", "lightning", "trainer", "dcp", "folder", "unknown"
]

WEIGHTS_ONLY = "weights only"
MAX_MISSING_LISTED = 1000
"""How many missing files a check names, since one garbled count can stand for millions."""


@dataclass(frozen=True)
class Item:
    """The result of checking one checkpoint, which is a file or a folder.

    `checkpoint` is None unless it is ckptkit's own, with a manifest that can be read. A problem names its file from
    the checkpoint's folder, or from the folder that the file lies in.
    """

    path: str
    status: ItemStatus
    step: int | None = None
    """The step that the contents record. Once the item has its place in a series, its name may have given the step."""
    checkpoint: Checkpoint | None = None
    problems: tuple[Problem, ...] = ()
    note: str = ""
    kind: ItemKind = "ckptkit"
    can_resume: bool = field(init=False)
    """False if it is known to hold only weights, to lack other state that a resume needs, or to have NaN."""
    epoch: int | None = None
    lacks_state: bool = False
    """The checkpoint is known to lack training state that a resume needs, as when it holds only weights."""
    has_nan: bool = False
    is_current: bool = False
    """The tool's own pointer, such as DeepSpeed's `latest`, names this checkpoint."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "can_resume", not (self.lacks_state or self.has_nan))

    @property
    def is_sound(self) -> bool:
        return self.status in ("ok", "unchecked")

    @property
    def position(self) -> EpochAndStep:
        return EpochAndStep(self.epoch, self.step)

    def at(self, position: EpochAndStep) -> "Item":
        return replace(self, epoch=position.epoch, step=position.step)

    def with_prefix(self, prefix: str) -> "Item":
        """This item as seen from a folder further up, from which `prefix` leads to its files."""
        return replace(self, problems=tuple(replace(each, file=prefix + each.file) for each in self.problems))

    def as_weights_only(self) -> "Item":
        return replace(self, lacks_state=True, note=WEIGHTS_ONLY if self.is_sound else self.note)


def combined(path: str, kind: ItemKind, parts: Iterable[Item], problems: Iterable[Problem] = ()) -> Item:
    """One item for several files, which is as bad as the worst of them."""
    parts = list(parts)
    if found := (*problems, *(problem for part in parts for problem in part.problems)):
        return Item(path, "damaged", problems=tuple(dict.fromkeys(found)), kind=kind)
    for status in ("unreadable", "unchecked"):
        if worst := next((part for part in parts if part.status == status), None):
            return Item(path, worst.status, note=worst.note, kind=kind)
    return Item(path, "ok", kind=kind)
