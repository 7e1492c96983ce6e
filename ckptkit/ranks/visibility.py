"""Ranks and their directories: finding out who shares one, and waiting until each sees what the others wrote."""

import errno
import os
import socket
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

from ckptkit.errors import CheckpointError, abbreviate
from ckptkit.ranks.collective import Collective
from ckptkit.ranks.disks import Disks
from ckptkit.run import names, subfolders
from ckptkit.run.directory import Run
from ckptkit.run.formats.manifest import FileRecord
from ckptkit.storage import Entry
from ckptkit.storage.base import read_bytes

_CANNOT_WRITE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT)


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


def await_sight(call: Collective, run: Run, path: str, place: str = "directory") -> None:
    """Wait until this rank sees a file that rank 0 has just made."""

    def is_there() -> bool:
        with suppress(FileNotFoundError), run.storage.open(path):
            return True
        run.storage.names(run.path)  # listing refreshes a client's cached absence
        return False

    if not call.is_leader and not eventually(call, is_there):
        raise CheckpointError(not_shared(call, run, place))


def await_files(call: Collective, run: Run, directory: str, files: Collection[FileRecord]) -> None:
    """Wait until a disk's owner can see its ranks' files, since it commits only what it can see."""

    def lacking() -> list[str]:
        entries = subfolders.listing_for(run.storage, directory, files)
        return [file.name for file in files if entries.get(file.name, Entry(None)).size != file.size]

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
                if error.errno not in _CANNOT_WRITE:
                    raise
                probe = None
        yield probe
    finally:
        if probe:
            with suppress(OSError):
                run.storage.remove(run.storage.join(run.path, probe))


def find_disks(call: Collective, run: Run) -> Disks:
    """Have every rank try to create one file in its directory. Those that then read the same token share a disk.

    A network file system settles an exclusive creation on its server, so no rank has to wait for a file to appear.
    """
    call.gather(None)
    storage, name = run.storage, call.broadcast(names.PROBE_PREFIX + os.urandom(8).hex())
    path, token, is_maker = storage.join(run.path, name), b"", True
    try:
        try:
            storage.make_dir(run.path)
            storage.create_exclusive(path, os.urandom(16).hex().encode())
        except FileExistsError:
            is_maker = False
        except OSError as error:
            if error.errno not in _CANNOT_WRITE:
                raise
        call.agree()
        with suppress(FileNotFoundError), storage.open(path) as reader:
            token = read_bytes(reader, 0, 32)
        # A disk that is full or read-only can still be restored from.
        tokens = call.gather(token.decode() or f"{socket.gethostname()}:{storage.identity(run.path)}")
        owners: dict[str, int] = {}
        return Disks(call.broadcast([owners.setdefault(each, rank) for rank, each in enumerate(tokens)]))
    finally:
        if is_maker:
            with suppress(OSError):
                storage.remove(path)


def not_shared(call: Collective, run: Run, place: str = "directory") -> str:
    ways = (
        " If each node has a disk of its own, pass shared=False and a mirror=, or save straight to a bucket's URL."
        if place == "directory" and not call.disks.are_several
        else ""
    )
    owner = call.disks.owner_of[call.rank] if place == "directory" else 0
    return (
        f"cannot see in {run.path} what rank {call.members[owner]} sees there, after {call.patience:g} s. "
        f"All ranks must use the same {place}, on a file system that they share.{ways}"
    )
