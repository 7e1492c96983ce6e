"""What a mounted file system can do, found by trying it on small scratch files.

File systems refuse in too many ways for a list of error numbers, and a refusal in the middle of a save comes too late.
"""

import errno
import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

from ckptkit.storage import system
from ckptkit.storage.files import SequentialWriter
from ckptkit.storage.temporary import UnfinishedFile

USE_THE_URL = "If this is a mounted bucket, use its URL, such as s3://bucket/path; otherwise save to another disk"

_PAGE = memoryview(b"\1" * mmap.PAGESIZE)


@dataclass(frozen=True)
class Abilities:
    """The results of the trials in one directory."""

    survives_forks: bool
    """A file stays writable when a copy of its descriptor is closed, as happens when a child process ends."""
    removes: bool = False
    renames: bool = False
    """A closed file can be renamed over another."""
    keeps_lock: bool = False
    """A file can be locked, and then be written through a second descriptor and renamed while it is open."""
    writes_in_parallel: bool = False
    """A preallocated file takes its blocks in any order, and through a second descriptor too."""


@lru_cache(maxsize=256)
def find_abilities(directory: str, device: int) -> Abilities:
    """Run the trials, or raise the error that would also fail a save. Only results are cached, never errors."""
    target = system.join(directory, "trial")
    with UnfinishedFile(target) as file:
        file.open(lock=False)
        writer = SequentialWriter(file.fd, target)
        writer.write_block(0, _PAGE)
        survives_forks = _works(lambda: _write_after_closing_a_copy(writer))
        _works(file.close)
        if not _is_allowed("removing", lambda: system.remove(file.path)):
            return Abilities(survives_forks)  # each further trial would leave another file for good

    # On a mounted bucket, a directory vanishes with its last file.
    os.makedirs(directory, exist_ok=True)
    # No small trial shows what the fast paths cost on FUSE: gcsfuse accepts blocks out of order by staging the whole
    # file on the local disk, and a lock may reach no further than this one mount.
    may_be_fast = not system.is_fuse(device)
    keeps_lock = may_be_fast and _works(lambda: _rename_and_write_locked(target))
    in_parallel = may_be_fast and _works(lambda: _write_backwards(target, 0))
    renames = keeps_lock or _try_renaming(target)
    os.makedirs(directory, exist_ok=True)
    return Abilities(
        survives_forks, removes=True, renames=renames, keeps_lock=keeps_lock, writes_in_parallel=in_parallel
    )


def can_write_directly(target: str) -> bool:
    """Try O_DIRECT beside `target`. This waits for the disk, so it is only for judging a direct write that failed."""
    return _works(lambda: _write_backwards(target, getattr(os, "O_DIRECT", 0)))


def _works(trial: Callable[[], object]) -> bool:
    """Try a fast path. Doing without one is always safe, so any error but a full disk counts as a refusal."""
    try:
        return trial() is not False
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        return False


def _is_allowed(action: str, trial: Callable[[], None]) -> bool:
    """Try a call on which a guarantee rests. A fault must not pass for a refusal here, so it is raised."""
    try:
        trial()
    except OSError as error:
        if system.is_refusal(error):
            return False
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            error.strerror = f"{error.strerror}, on {action} a file as a trial. {USE_THE_URL}"
        raise
    return True


@contextmanager
def _scratch(target: str, *, lock: bool = False) -> Iterator[UnfinishedFile]:
    with UnfinishedFile(target) as file:
        file.open(lock=lock)
        yield file
        file.discard()


def _write_after_closing_a_copy(writer: SequentialWriter) -> None:
    os.close(os.dup(writer.fd))
    writer.write_block(len(_PAGE), _PAGE)


def _try_renaming(target: str) -> bool:
    with _scratch(target) as new, _scratch(target) as old:
        for file in (new, old):
            SequentialWriter(file.fd, target).write_block(0, _PAGE[:1])  # some mounts upload an empty file late
            file.close()
        return _is_allowed("renaming", lambda: system.replace(new.path, old.path))


def _rename_and_write_locked(target: str) -> bool:
    with _scratch(target) as old, _scratch(target, lock=True) as new:
        if not new.is_locked:
            return False
        old.close()
        system.replace(new.path, old.path)  # while it is empty, since ext4 would first flush any contents
        _write_through_second_descriptor(old.path, 0, 0)
        new.close()
    return True


def _write_backwards(target: str, flags: int) -> bool:
    """Write a file's second page and then its first, as threads might, and compare the result."""
    with _scratch(target) as file:
        system.preallocate(file.fd, 2 * len(_PAGE))
        _write_through_second_descriptor(file.path, flags, len(_PAGE))
        system.write_at(file.fd, _PAGE, 0)
        file.close()
        with open(file.path, "rb") as written:
            return written.read() == 2 * bytes(_PAGE)


def _write_through_second_descriptor(path: str, flags: int, offset: int) -> None:
    aligned = mmap.mmap(-1, len(_PAGE))
    aligned.write(_PAGE)
    fd = os.open(path, os.O_WRONLY | flags)
    try:
        system.write_at(fd, memoryview(aligned), offset)
    finally:
        os.close(fd)
