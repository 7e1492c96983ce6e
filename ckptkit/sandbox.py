"""What `ckptkit drill` and the script that it runs say to each other, and how that script is kept from real runs.

The drill names a folder in an environment variable. It holds the drill's orders, and gets all that ckptkit writes.
"""

import copy
import errno
import json
import os
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import xxhash

from ckptkit.catalog.run import Run
from ckptkit.errors import CheckpointError
from ckptkit.storage import Storage, locate

VARIABLE = "CKPTKIT_DRILL"
ORDERS, REPORT, ERROR, RUNS, NEW_FILES = "orders.json", "report.json", "error.txt", "runs", "new-files.txt"

_SECONDS_TO_AWAIT_THE_END = 60
_CREATING = ("create", "create_exclusive", "duplicate", "lock", "make_dir", "rename")
_REMOVING = ("abort_uploads", "remove", "remove_abandoned", "remove_dir")


@dataclass(frozen=True)
class Orders:
    steps: int
    halfway: int | None = None
    """For a resume: the step that it should find, and the step to train to."""
    end: int | None = None


@dataclass
class Report:
    """How one run of the script went. With a `problem`, the rest may be missing."""

    problem: str | None = None
    is_fault: bool = False
    """Whether the problem shows that the script does not resume, and not merely that it cannot be drilled."""
    start: int = 0
    halfway: int = 0
    end: int = 0
    end_path: str = ""
    has_nan: bool = False
    ranks: int = 1
    size: int = 0
    stall: float = 0.0
    seconds_to_restore: float = 0.0
    steps_after_halfway: bool = True
    """Whether an optimizer stepped in the second half, if there is one."""
    outside: list[dict[str, Any]] = field(default_factory=list)
    """For each rank, what `Outsiders.report` gave."""


@dataclass(frozen=True)
class Sandbox:
    folder: Path
    orders: Orders

    def stand_in(self, run: Run) -> Run:
        """The scratch directory that takes the writes to a run."""
        return Run(*locate(self.folder / RUNS / _name_for(run.storage, run.path)))

    def place_to_save(self, storage: Storage, path: str) -> tuple[Storage, str]:
        """Where `ckptkit.save` writes. A file that exists is left alone."""
        try:
            storage.stat(path)
        except FileNotFoundError:
            with open(self.folder.parent / NEW_FILES, "a", encoding="utf-8", errors="backslashreplace") as file:
                print(path, file=file)
            return storage, path
        return locate(self.folder / _name_for(storage, path))

    def place_to_load(self, storage: Storage, path: str) -> tuple[Storage, str]:
        stand_in = self.folder / _name_for(storage, path)
        return locate(stand_in) if stand_in.exists() else (storage, path)

    def finish(self, report: Report | None) -> NoReturn:
        """Hand in the report, if this rank has it, and end the process without running any more of the script."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()
        if report is not None:
            storage, path = locate(self.folder / REPORT)
            storage.write_bytes(path, json.dumps(asdict(report)).encode())
        # The drill ends the whole command. If this process just exited, a shell script would go on to its next line.
        deadline = time.monotonic() + _SECONDS_TO_AWAIT_THE_END
        with suppress(BaseException):
            while (self.folder / ORDERS).exists() and time.monotonic() < deadline:
                time.sleep(0.1)
        os._exit(0)


def current() -> Sandbox | None:
    """The sandbox of the drill that started this process, if one did."""
    return _enter(folder) if (folder := os.environ.get(VARIABLE)) else None


def refuse_framework(name: str) -> None:
    """End a drill before another framework's loop trains, and rotates checkpoints, for real."""
    if (sandbox := current()) is not None:
        sandbox.finish(Report(f"it trains with {name}, and a drill needs a loop over CheckpointManager.steps()"))


def read_only(storage: Storage) -> Storage:
    """The same place, where every change raises PermissionError."""

    def refuse(path: str, *arguments: object, **options: object) -> NoReturn:
        raise PermissionError(errno.EROFS, "A drill changes no real run", path)

    guarded = copy.copy(storage)
    vars(guarded).update(dict.fromkeys(_CREATING + _REMOVING, refuse))
    return guarded


@cache
def _enter(folder: str) -> Sandbox:
    def note_error(*exception: Any) -> None:
        with suppress(OSError), open(Path(folder, ERROR), "x", encoding="utf-8", errors="backslashreplace") as file:
            traceback.print_exception(*exception, file=file)  # a launcher would bury it under its own
        earlier_hook(*exception)

    try:
        orders = Orders(**json.loads(Path(folder, ORDERS).read_bytes()))
    except FileNotFoundError:
        raise CheckpointError(
            f"{VARIABLE} names {folder}, where no drill is under way. If this process is on another machine than the "
            "drill, set TMPDIR to a directory that both share. Outside a drill, unset the variable."
        ) from None
    earlier_hook, sys.excepthook = sys.excepthook, note_error
    return Sandbox(Path(folder), orders)


def _name_for(storage: Storage, path: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(storage.resolve(path)))
