"""What `ckptkit drill` and the script that it runs say to each other, and how that script is kept from real runs.

The drill names a folder in an environment variable. It holds the drill's orders, and gets all that ckptkit writes.
"""

import errno
import json
import os
import shutil
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NoReturn, cast

import xxhash

from ckptkit.drill.inside import scratch
from ckptkit.errors import CheckpointError
from ckptkit.run.directory import Run
from ckptkit.storage import Storage, locate

VARIABLE = "CKPTKIT_DRILL"
ORDERS, REPORT, ERROR, RUNS = "orders.json", "report.json", "error.txt", "runs"

_SECONDS_TO_AWAIT_THE_END = 60
_REDIRECTION = "_ckptkit_drill"
"""The name under which drill/startup/sitecustomize.py loads drill/inside."""
_URLS, _HALFWAY = "urls", "files-at-halfway-"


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

    def place_of_url(self, storage: Storage, url: str, *, is_saving: bool) -> tuple[Storage, str]:
        """Where `ckptkit.save` and `load` find a URL, which the redirection of local files does not reach."""
        stand_in = self.folder.parent / scratch.CHANGES / _URLS / _name_for(storage, url)
        if is_saving:
            stand_in.parent.mkdir(parents=True, exist_ok=True)
            stand_in.with_suffix(".txt").write_text(url, "utf-8")
        return locate(stand_in) if is_saving or stand_in.exists() else (storage, url)

    def keep_files(self, number: int) -> None:
        """Copy the script's files for the resumes, at the `number`th halfway save.

        Every rank calls it. The first makes the copy, and the others wait, so that none writes its next step into it.
        """
        if scratch.VARIABLE not in os.environ:
            return
        import filelock  # here, since only a drill needs it this early

        with filelock.FileLock(self.folder / "halfway.lock"):
            if not (copy := self.folder / f"{_HALFWAY}{number}").exists():
                for earlier in self.folder.glob(f"{_HALFWAY}*"):
                    shutil.rmtree(earlier, ignore_errors=True)
                copy_files(self.folder.parent / scratch.CHANGES, copy)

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


def read_only(storage: Storage) -> Storage:
    """The same place, where every change raises PermissionError."""
    return cast(Storage, _ReadOnly(storage))


class _ReadOnly:
    """Passes on a storage's plain values, and the methods that are known to change nothing. Any other one raises.

    It is no subclass of `Storage`, from which it would inherit a new method unchecked.
    """

    _HARMLESS = frozenset(
        {"entries", "free_space", "identity", "join", "names", "open", "resolve", "split", "stat", "sync_dir"}
    )

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._storage, name)
        return value if name in self._HARMLESS or isinstance(value, int | float | str | None) else self._refuse

    @staticmethod
    def _refuse(path: object = None, *arguments: object, **options: object) -> NoReturn:
        raise PermissionError(errno.EROFS, "A drill changes no real run", path)


def files_at_halfway(folder: Path) -> Path:
    """The copy that `keep_files` made last, in the first run's folder."""
    return max(folder.glob(f"{_HALFWAY}*"), key=lambda each: int(each.name.removeprefix(_HALFWAY)))


def urls_saved(changes: Path) -> list[str]:
    return sorted(each.read_text("utf-8") for each in (changes / _URLS).glob("*.txt"))


def copy_files(source: Path, target: Path) -> None:
    """Copy a tree in which threads may still be at work. Sockets and pipes are left out."""
    system = sys.modules[os.name]  # the script's own `os` hides the links in its TMPDIR
    target.mkdir()
    for entry in list(system.scandir(source)):
        with suppress(FileNotFoundError):
            if entry.is_symlink():
                system.symlink(system.readlink(entry), target / entry.name)
            elif entry.is_dir():
                copy_files(Path(entry), target / entry.name)
            elif entry.is_file():
                shutil.copy2(entry.path, target / entry.name)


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
    sandbox = Sandbox(Path(folder), orders)
    if scratch.VARIABLE in os.environ and _REDIRECTION not in sys.modules:
        problem = (
            "its Python skipped the drill's start-up code, as -I, -E and -S make it do, so its writes would be real"
        )
        sandbox.finish(Report(problem))
    return sandbox


def _name_for(storage: Storage, path: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(storage.resolve(path)))
