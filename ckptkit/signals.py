"""Preemption's signals: noted in the training process, and kept from its loader workers."""

import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess
from typing import Any

from ckptkit.errors import warn

_PREEMPTING = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, name)]
_CAN_SHIELD = hasattr(signal, "pthread_sigmask")
_CTRL_C_NOTICE = b"\nckptkit: finishing the step and saving it. Another Ctrl-C stops at once.\n"


class Preemption:
    """In its block a signal only sets `signal`, except a second Ctrl-C."""

    def __init__(self, on_second_ctrl_c: Callable[[], None]) -> None:
        self.signal = 0
        self._on_second_ctrl_c = on_second_ctrl_c
        self._had_ctrl_c = self._is_over = False
        self._pid = os.getpid()
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> "Preemption":
        if threading.current_thread() is not threading.main_thread():
            warn("steps() runs outside the main thread, where Python handles no signal: preemption will not save")
            return self
        for number in _PREEMPTING:
            self._earlier[number] = signal.signal(number, self._handle) or signal.SIG_DFL
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_over = True
        for number, earlier in self._earlier.items():
            if signal.getsignal(number) == self._handle:  # else the body has put in one of its own
                with suppress(ValueError):  # collected on another thread; `_handle` will step aside
                    signal.signal(number, earlier)

    def _handle(self, number: int, frame: object) -> None:
        is_child = os.getpid() != self._pid
        # A forked child inherits this handler, and Pool.terminate() must still end it.
        if self._is_over or (is_child and number == signal.SIGTERM):
            signal.signal(number, self._earlier[number])
            signal.raise_signal(number)
            return
        if number == signal.SIGINT:
            if self._had_ctrl_c:
                self._on_second_ctrl_c()
                raise KeyboardInterrupt
            self._had_ctrl_c = True
            if not is_child:
                with suppress(OSError):
                    os.write(2, _CTRL_C_NOTICE)  # print() may be what was interrupted
        self.signal = self.signal or number


@contextmanager
def held_back() -> Iterator[None]:
    """Workers started in this block get none of the signals before they call `shield_this_worker`."""
    if not _CAN_SHIELD:
        yield
        return
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, _PREEMPTING)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def shield_this_worker() -> None:
    if _CAN_SHIELD:
        for number in _PREEMPTING:
            signal.signal(number, signal.SIG_IGN)
        signal.signal(signal.SIGVTALRM, lambda *_: os._exit(0))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _PREEMPTING)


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
