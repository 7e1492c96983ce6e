"""Local folders in which another tool works for a moment. A lock in each tells whether its maker is alive."""

import os
import re
import stat
import time
import weakref
from contextlib import suppress

from ckptkit.storage.base import Lock
from ckptkit.storage.local import LocalStorage

_NAME = re.compile(r"\.ckptkit-scratch-[0-9a-f]{16}")
_LOCK = ".lock"
_SECONDS_TO_LOCK = 3600


def new_name() -> str:
    return f".ckptkit-scratch-{os.urandom(8).hex()}"


class ScratchFolder:
    """A new folder, which goes with `remove` or with this object. If it exists already, FileExistsError is raised."""

    def __init__(self, path: str, *, is_private: bool) -> None:
        locks: list[Lock | None] = []
        os.mkdir(path, 0o700 if is_private else 0o777)
        self.remove = weakref.finalize(self, _remove_own, path, locks, os.getpid())
        try:
            locks.append(LocalStorage().lock(os.path.join(path, _LOCK)))
            self.is_locked = locks[0] is not None
        except BaseException:
            self.remove()
            raise


def sweep(directory: str) -> None:
    """Remove the scratch folders in a directory whose makers are provably dead."""
    with suppress(OSError):
        for name in filter(_NAME.fullmatch, os.listdir(directory)):
            path = os.path.join(directory, name)
            with suppress(OSError):  # it is in use, or another user's
                # The maker of a new and empty one may be about to lock it.
                is_begun = set(os.listdir(path)) - {_LOCK} or time.time() - os.stat(path).st_mtime > _SECONDS_TO_LOCK
                if is_begun and not os.path.islink(path) and (lock := LocalStorage().lock(os.path.join(path, _LOCK))):
                    _remove_own(path, [lock], os.getpid())


def _remove_own(path: str, locks: list[Lock | None], maker: int) -> None:
    if os.getpid() == maker:
        for lock in filter(None, locks):
            lock.release()  # Windows and NFS cannot remove a file that is open
        _remove_tree(path)


def _remove_tree(path: str) -> None:
    """Remove as much as possible, read-only folders included, and follow no link."""
    with suppress(OSError):
        mode = os.lstat(path).st_mode
        if not stat.S_ISDIR(mode):
            os.remove(path)
            return
        if ~mode & stat.S_IRWXU:
            os.chmod(path, stat.S_IRWXU)
        for name in os.listdir(path):
            _remove_tree(os.path.join(path, name))
        os.rmdir(path)
