"""A lock between threads that a forked child finds free."""

import os
import sys
import threading
import weakref


class ForkSafeLock:
    """A reentrant lock. The thread that held it does not exist in a forked child, so there it starts anew."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _all_locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


_all_locks: "weakref.WeakSet[ForkSafeLock]" = weakref.WeakSet()


def _free_all() -> None:
    for each in _all_locks:
        if each._lock.acquire(blocking=False):  # free, or held by the thread that forked
            each._lock.release()
        else:
            each._lock = threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_free_all)
