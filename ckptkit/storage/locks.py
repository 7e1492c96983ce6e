"""The lock that keeps a second writer out of a directory on a mounted file system."""

import errno
import io
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress

from ckptkit.storage import system
from ckptkit.storage.base import Lock

_read_only_locks: "weakref.WeakSet[io.FileIO]" = weakref.WeakSet()


def take_lock(path: str) -> Lock | None:
    """Lock the file at `path`, or raise BlockingIOError. Returns None where files cannot be locked."""
    # A mounted bucket may show a file only once it is closed, and never open it for writing again.
    if system.is_fuse(os.stat(os.path.dirname(path)).st_dev) and (lock := _lock_read_only(path)):
        return lock

    import filelock  # here, since it would double the start-up time of `ckptkit verify`

    # No soft lock: one would outlive a killed process and block the resume.
    usual = filelock.FileLock(path, thread_local=False, fallback_to_soft=False)
    try:
        usual.acquire(blocking=False)
    except filelock.Timeout:
        raise _locked_by_another(path) from None
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EIO):
            raise
        # Either the file or the lock was refused. This raises in the first case, and gives None in the second.
        return _lock_read_only(path)
    return _FileLock(path, usual.release)


class _FileLock:
    """A lock that was just taken on the file at `path`. The open file keeps its inode from being reused."""

    def __init__(self, path: str, release: Callable[[], None]) -> None:
        self._path, self._release, self._locked_file = path, release, os.stat(path)

    def is_held(self) -> bool:
        try:
            return os.path.samestat(os.stat(self._path), self._locked_file)
        except FileNotFoundError:
            return False

    def release(self) -> None:
        self._release()


def _lock_read_only(path: str) -> Lock | None:
    """Lock through a descriptor that is only open for reading, which filelock does not offer."""
    if not os.path.lexists(path):
        with suppress(FileExistsError), open(path, "xb") as new:
            new.write(b"\n")  # some mounts upload an empty file late
    file = io.FileIO(path)
    _read_only_locks.add(file)
    if is_locked := system.try_flock(file.fileno()):
        return _FileLock(path, file.close)
    file.close()
    if is_locked is False:
        raise _locked_by_another(path)
    return None


def _locked_by_another(path: str) -> BlockingIOError:
    return BlockingIOError(errno.EAGAIN, "locked by another process", path)


def _close_inherited_locks() -> None:
    """A loader's worker that outlives a killed job must not keep the next job out."""
    for file in _read_only_locks:
        with suppress(OSError):
            file.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_inherited_locks)
