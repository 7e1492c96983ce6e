"""Keeping Python's garbage collector out of the moments for which training waits.

A save or a restore makes many short-lived objects. They would set off a full collection, which takes a third of a
second in a process that has imported torch, and finds nothing.
"""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_has_paused = False


@contextmanager
def collector_paused() -> Iterator[None]:
    global _has_paused
    if not gc.isenabled():
        yield
        return
    try:
        _has_paused = True
        gc.disable()
        yield
    finally:
        _resume()


def _resume() -> None:
    global _has_paused
    if _has_paused:
        _has_paused = False
        gc.enable()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_resume)  # a restore may start a loader's workers
