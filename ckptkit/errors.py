"""What ckptkit raises and warns."""

import logging
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

logger = logging.getLogger("ckptkit")
logger.addHandler(logging.NullHandler())


class CheckpointError(Exception):
    """Base of ckptkit's errors. Operating system errors are not wrapped: they stay `OSError`."""


class CorruptCheckpointError(CheckpointError):
    """A checkpoint is damaged, and there was no other to fall back to."""


class NoCheckpointError(CheckpointError):
    """The checkpoint asked for does not exist, or is not of the kind needed."""


class StateMismatchError(CheckpointError):
    """The checkpoint does not fit the objects that it was to be restored into."""


class UnsupportedStateError(CheckpointError):
    """The state holds a value that cannot be stored and loaded safely."""


class DirectoryInUseError(CheckpointError):
    """Another process writes to the directory, or a save would rotate away a run that it holds."""


class RankError(CheckpointError):
    """A call failed on the ranks that it names. It is also an instance of the error that one process would get."""


class Preempted(SystemExit):
    """`steps` has saved and stopped. Its `code` is 128 plus a signal's number, or 124 at the deadline."""


class CheckpointWarning(UserWarning):
    """A fallback, or something else that went on but deserves a look. Also logged on "ckptkit"."""


@dataclass(frozen=True)
class Problem:
    """One defect in one file."""

    file: str
    message: str
    tensors: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.file}: {self.message}"


class FormatError(CorruptCheckpointError):
    """Bytes that break their format. A parser raises it; its caller knows the file's name."""


class DamageError(CorruptCheckpointError):
    """Proven damage to one checkpoint: the only error that causes a fallback."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return abbreviate(self.problems, 3, "; ")


def warn(message: str) -> None:
    """Log `message`, and warn from the caller's own line."""
    logger.warning("%s", message)
    package = os.path.dirname(__file__) + os.sep
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, CheckpointWarning, stacklevel=level)


def tell(message: str) -> None:
    """Log a message, and print it on stderr: a job's log should say how it ended even if logging is not set up."""
    logger.warning("%s", message)
    with suppress(OSError):  # the same signal may have ended the reader of a pipe
        print(f"ckptkit: {message}", file=sys.stderr, flush=True)


def abbreviate(items: Sequence[object], limit: int = 8, separator: str = ", ") -> str:
    """The first few items and a count of the rest, for a message."""
    shown = separator.join(map(str, items[:limit]))
    return shown if len(items) <= limit else f"{shown}{separator}and {len(items) - limit:,} more"
