"""Keeping preemption's signals from loader workers, whose death would raise in the step that must finish."""

import os
import signal
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess
from typing import Any

from ckptkit.loop.signals import PREEMPTING

_CAN_SHIELD = hasattr(signal, "pthread_sigmask")


@contextmanager
def held_back() -> Iterator[None]:
    """Workers started in this block get none of the signals before they call `shield_this_worker`."""
    if not _CAN_SHIELD:
        yield
        return
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, PREEMPTING)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def shield_this_worker() -> None:
    if _CAN_SHIELD:
        for number in PREEMPTING:
            signal.signal(number, signal.SIG_IGN)
        signal.signal(signal.SIGVTALRM, lambda *_: os._exit(0))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, PREEMPTING)


def keep_terminable(worker: BaseProcess) -> None:
    """torch and multiprocessing end a worker with SIGTERM and wait for it. Give them a signal that it obeys."""
    if not _CAN_SHIELD:
        return
    # Not the worker's own method: at exit multiprocessing goes straight to this handle.
    handle: Any = weakref.proxy(worker._popen)  # type: ignore[attr-defined]

    def terminate() -> None:
        if handle.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(handle.pid, signal.SIGVTALRM)

    handle.terminate = terminate
