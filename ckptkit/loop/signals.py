"""Preemption's signals: noted during a step, acted on after it, and passed on if no step takes them up."""

import _thread
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ckptkit.errors import warn

PREEMPTING = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT", "SIGHUP") if hasattr(signal, name)]

_HANGUP = getattr(signal, "SIGHUP", None)
_CTRL_C_NOTICE = b"\nckptkit: finishing the step and saving it. Another Ctrl-C stops at once.\n"


class Preemption:
    """Within its `with` block a signal only sets `signal`, except a second Ctrl-C.

    patience: the seconds after which a signal that comes again goes to the earlier handler, if no step took it up.
    """

    def __init__(self, on_second_ctrl_c: Callable[[], None], patience: float) -> None:
        self.signal = 0
        self._on_second_ctrl_c, self._patience = on_second_ctrl_c, patience
        self._had_ctrl_c = self._is_over = self._is_taken_up = False
        self._came_at = 0.0
        self._pid = os.getpid()
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> "Preemption":
        if threading.current_thread() is not threading.main_thread():
            warn("steps() runs outside the main thread, where Python handles no signal: preemption will not save")
            return self
        for number in PREEMPTING:
            # nohup ignores a hangup, and some programs reload their settings at one.
            if number != _HANGUP or _outermost(signal.getsignal(number), number) == signal.SIG_DFL:
                self._earlier[number] = signal.signal(number, self._handle) or signal.SIG_DFL
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_over = True
        for number in self._earlier:
            if signal.getsignal(number) == self._handle:  # else the body has put in one of its own
                with suppress(ValueError):  # collected on another thread; `_handle` will step aside
                    signal.signal(number, self._earlier_handler(number))

    @property
    def is_in_child(self) -> bool:
        """Whether this is a forked copy of the process that runs the loop."""
        return os.getpid() != self._pid

    def take_up(self) -> int:
        """The signal's number, or 0. The caller is going to save and stop for it."""
        number = self.signal
        self._is_taken_up = bool(number)
        return number

    def pass_on(self) -> None:
        """After the block: give a signal that no step took up to the earlier handler."""
        if number := self._unanswered():
            signal.raise_signal(number)

    def pass_on_from_finalizer(self) -> object:
        """`pass_on` where Python would ignore what the handler raises, as Ctrl-C's does.

        That exception is raised once the returned object has been freed, in the code that comes next.
        """
        number = self.signal
        try:
            self.pass_on()
        except BaseException as error:
            if threading.current_thread() is not threading.main_thread():
                raise
            handler = signal.getsignal(number)
            # Without its traceback, whose frames would keep the finalized object alive.
            signal.signal(number, partial(_raise_once, error.with_traceback(None), handler))
            # No Python code may run between the interrupt and the end of the finalizer.
            interrupt = partial(_thread.interrupt_main, signal.Signals(number))
            return type("Interrupt", (), {"__del__": staticmethod(interrupt)})()
        return None

    def _unanswered(self) -> int:
        number, self.signal = self.signal, 0
        return 0 if self._is_taken_up or self.is_in_child else number

    def _earlier_handler(self, number: int) -> Any:
        """The handler to put back for a signal. Two loops need not end in the order in which they began."""
        handler = self._earlier[number]
        owner = getattr(handler, "__self__", None)
        return owner._earlier_handler(number) if isinstance(owner, Preemption) and owner._is_over else handler

    def _handle(self, number: int, frame: object) -> None:
        is_child = self.is_in_child
        if number == signal.SIGINT and self._had_ctrl_c and not self._is_over:
            self._is_taken_up = True
            self._on_second_ctrl_c()
            raise KeyboardInterrupt
        is_overdue = self.signal and not self._is_taken_up and time.monotonic() - self._came_at >= self._patience
        # A forked child inherits this handler, and Pool.terminate() must still end it.
        if self._is_over or is_overdue or (is_child and number == signal.SIGTERM):
            self._is_taken_up = self._is_taken_up or bool(is_overdue)
            signal.signal(number, self._earlier_handler(number))
            signal.raise_signal(number)
            return
        if number == signal.SIGINT:
            self._had_ctrl_c = True
            if not is_child:
                with suppress(OSError):
                    os.write(2, _CTRL_C_NOTICE)  # print() may be what was interrupted
        if not self.signal:
            self.signal, self._came_at = number, time.monotonic()


def _outermost(handler: Any, number: int) -> Any:
    """The handler that the program had before any loop began."""
    owner = getattr(handler, "__self__", None)
    return _outermost(owner._earlier[number], number) if isinstance(owner, Preemption) else handler


def _raise_once(error: BaseException, usual_handler: Any, number: int, frame: object) -> None:
    signal.signal(number, usual_handler)
    raise error
