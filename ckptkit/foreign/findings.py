"""What a check found, and how the findings of several files add up to one."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from ckptkit.errors import Problem
from ckptkit.foreign.naming import Position

Verdict = Literal["ok", "unchecked", "incomplete", "damaged", "unreadable"]
Kind = Literal[
    "ckptkit", "frozen", "torch", "safetensors", "sharded", "lightning", "trainer", "dcp", "folder", "unknown"
]

WEIGHTS_ONLY = "weights only"
MAX_MISSING_LISTED = 1000
"""How many missing files a check names, since one garbled count can stand for millions."""


@dataclass(frozen=True)
class Finding:
    """The result of checking one file or folder. A problem names its file from that folder, or from the file's."""

    path: str
    kind: Kind
    status: Verdict = "ok"
    problems: tuple[Problem, ...] = ()
    note: str = ""
    position: Position = field(default_factory=Position)
    """The epoch and the step that the contents record. The name is not consulted."""
    lacks_state: bool = False
    """It is known to lack training state that a resume needs, as when it holds only weights."""
    has_nan: bool = False
    is_current: bool = False
    """Its tool's own pointer, such as DeepSpeed's `latest`, names this one."""

    @property
    def is_sound(self) -> bool:
        return self.status in ("ok", "unchecked")

    @property
    def can_resume(self) -> bool:
        return not (self.lacks_state or self.has_nan)

    def with_prefix(self, prefix: str) -> "Finding":
        """This finding as seen from a folder further up, from which `prefix` leads to its files."""
        return replace(self, problems=tuple(replace(each, file=prefix + each.file) for each in self.problems))

    def as_weights_only(self) -> "Finding":
        return replace(self, lacks_state=True, note=WEIGHTS_ONLY if self.is_sound else self.note)


def combined(path: str, kind: Kind, parts: Iterable[Finding], problems: Iterable[Problem] = ()) -> Finding:
    """One finding for several files, which is as bad as the worst of them."""
    parts = list(parts)
    if found := (*problems, *(problem for part in parts for problem in part.problems)):
        return Finding(path, kind, "damaged", tuple(dict.fromkeys(found)))
    for status in ("unreadable", "unchecked"):
        if worst := next((part for part in parts if part.status == status), None):
            return Finding(path, kind, worst.status, note=worst.note)
    return Finding(path, kind)
