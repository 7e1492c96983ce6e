"""Locks between threads that neither a fork nor Ctrl-C leaves held.

Ctrl-C can strike between any two calls of Python code, so only a `with` that enters and leaves in C is safe.
"""

import _thread
import functools
import os
import sys
import threading
import time
import weakref
from typing import TYPE_CHECKING, Any

_SECONDS_BETWEEN_LOOKS = 0.01

_RLock: Any = _thread.RLock


class ForkSafeLock(_RLock):  # type: ignore[misc]
    """A reentrant lock. The thread that held it does not exist in a forked child, so there it starts anew."""

    def __init__(self) -> None:
        _all_locks.add(self)


if TYPE_CHECKING:  # which knows only the original as a property
    from functools import cached_property as cached_property  # noqa: TID251
else:

    class cached_property(functools.cached_property):  # noqa: TID251
        """A cached property that a forked child can read. Before Python 3.12 all objects share one lock for it."""

        def __init__(self, compute: Any) -> None:
            super().__init__(compute)
            self.lock = ForkSafeLock()


class SafeCondition(threading.Condition):
    """A condition whose `with` goes straight to its lock."""

    __enter__: Any = property(lambda self: self._lock.__enter__)
    __exit__: Any = property(lambda self: self._lock.__exit__)


class Latch:
    """An event that one thread sets once. An interrupted wait can leave a `threading.Event` stuck, but not this."""

    def __init__(self) -> None:
        self.is_set = False
        self._until_set = threading.Lock()
        self._until_set.acquire()

    def set(self) -> None:
        if not self.is_set:
            self.is_set = True
            self._until_set.release()

    def wait(self, timeout: float | None = None) -> bool:
        if timeout is None:
            with self._until_set:
                return True
        end = time.monotonic() + timeout
        while not self.is_set and time.monotonic() < end:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        return self.is_set


_all_locks: "weakref.WeakSet[ForkSafeLock]" = weakref.WeakSet()


def _free_all() -> None:
    for each in _all_locks:
        if each.acquire(blocking=False):  # free, or held by the thread that forked
            each.release()
        else:
            each._at_fork_reinit()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_free_all)
