"""Ranks and one directory: waiting until each sees the files that the others wrote."""

import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ckptkit.errors import CheckpointError, abbreviate
from ckptkit.ranks.collective import Collective
from ckptkit.run import names, subfolders
from ckptkit.run.directory import Run
from ckptkit.run.formats.manifest import Manifest
from ckptkit.storage import Entry


def eventually(call: Collective, condition: Callable[[], bool]) -> bool:
    """Wait for a condition: network file systems can show a new file to one machine seconds before another."""
    deadline, pause = time.monotonic() + call.patience, 0.005
    while True:
        with suppress(FileNotFoundError):
            if condition():
                return True
        if time.monotonic() >= deadline:
            return False
        call.progress()
        time.sleep(pause)
        pause = min(pause * 2, 0.5, call.patience / 8)


def await_sight(call: Collective, run: Run, path: str) -> None:
    """Wait until this rank sees a file that rank 0 has just made."""

    def is_there() -> bool:
        with suppress(FileNotFoundError), run.storage.open(path):
            return True
        run.storage.names(run.path)  # listing refreshes a client's cached absence
        return False

    if not call.is_leader and not eventually(call, is_there):
        raise CheckpointError(not_shared(call, run))


def await_files(call: Collective, run: Run, directory: str, manifest: Manifest) -> None:
    """Wait until rank 0 can see every rank's files, since it commits only what it can see."""

    def lacking() -> list[str]:
        entries = run.storage.entries(directory) | subfolders.entries_of(run.storage, directory, manifest.files)
        return [file.name for file in manifest.files if entries.get(file.name, Entry(None)).size != file.size]

    if call.size > 1 and not eventually(call, lambda: not lacking()):
        raise CheckpointError(f"cannot see {abbreviate(lacking(), 3)}, which other ranks wrote to {directory}")


@contextmanager
def probing(call: Collective, run: Run) -> Iterator[str | None]:
    """On rank 0, the name of a new file for the others to look for. Nodes with a disk each would all start afresh."""
    probe = None
    try:
        if call.is_leader and call.size > 1:
            try:
                run.storage.make_dir(run.path)
                probe = names.PROBE_PREFIX + os.urandom(8).hex()
                run.storage.create_exclusive(run.storage.join(run.path, probe), probe.encode())
            except OSError as error:  # a reader need not be able to write
                if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT):
                    raise
                probe = None
        yield probe
    finally:
        if probe:
            with suppress(OSError):
                run.storage.remove(run.storage.join(run.path, probe))


def not_shared(call: Collective, run: Run) -> str:
    return (
        f"cannot see in {run.path} what rank {call.members[0]} sees there, after {call.patience:g} s. "
        "All ranks must use the same directory, on a file system that they share."
    )
