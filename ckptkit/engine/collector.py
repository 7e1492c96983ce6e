"""Keeping Python's garbage collector out of the moments for which training waits.

A save or a restore makes many short-lived objects. They would set off a full collection, which takes a third of a
second in a process that has imported torch, and finds nothing.
"""

import gc
import io
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

_pause_in_force: Callable[[], object] = lambda: None  # noqa: E731


class _Pause(io.IOBase):
    """A `with` block that is entered and left in C, since Ctrl-C can strike in any Python code that would do it.

    IOBase is here for its `__exit__` and its finalizer, both of which call `close`.
    """

    __enter__ = staticmethod(gc.disable)  # type: ignore[assignment]
    close = staticmethod(gc.enable)


def collector_paused() -> AbstractContextManager[object]:
    """Pause the garbage collector. Use the result in a `with` statement, and keep no reference to it."""
    global _pause_in_force
    if not gc.isenabled():
        return nullcontext()
    pause = _Pause()
    _pause_in_force = weakref.ref(pause)
    return pause


def _resume_in_child() -> None:
    if _pause_in_force() is not None:
        gc.enable()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_resume_in_child)  # a restore may start a loader's workers
