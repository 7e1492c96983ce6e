"""Asking whether a writer holds a lock, without creating a file and without needing the right to write."""

import os
import sys
import time
from contextlib import suppress

from ckptkit.storage.base import Lock, Storage

if sys.platform != "win32":
    import fcntl

_PAUSES = (0.01, 0.04, 0.2)


def is_locked(storage: Storage, path: str) -> bool | None:
    """Whether a process holds the lock at `path`. None if nobody can tell from here."""
    if not storage.has_local_paths or not os.path.isfile(path):
        return None
    try:
        is_free = _try_locking(storage, path)
    except BlockingIOError:
        return True
    except OSError:  # this file system has no locks, or this user may not read the file
        return None
    return False if is_free and storage.locks_reach_everyone(os.path.dirname(path)) else None


def lock_beside_probes(storage: Storage, path: str) -> Lock | None:
    """Take a lock as `Storage.lock` does, but wait out the instant for which `is_locked` holds it."""
    for pause in _PAUSES:
        with suppress(BlockingIOError):
            return storage.lock(path)
        time.sleep(pause)
    return storage.lock(path)


def _try_locking(storage: Storage, path: str) -> bool:
    if sys.platform == "win32":
        if lock := storage.lock(path):
            lock.release()
        return lock is not None
    with open(path, "rb", buffering=0) as file:
        # Shared, so that two who ask at once don't take each other for the writer.
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    return True
