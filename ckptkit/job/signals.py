"""Notices, the signals that announce preemption: noted during a step, and acted on after it or passed on."""

import _thread
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from ckptkit.errors import warn

_NAMES = ("SIGTERM", "SIGUSR1", "SIGUSR2", "SIGINT", "SIGHUP")
NOTICES: list[int] = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]

_HANGUP, _USR2 = getattr(signal, "SIGHUP", 0), getattr(signal, "SIGUSR2", 0)
_CTRL_C_NOTICE = b"\nckptkit: finishing the step and saving it. Another Ctrl-C stops at once.\n"


class Preemption:
    """Within its `with` block a signal is only added to `notices`, except a second Ctrl-C.

    patience: the seconds after which a signal that comes again goes to the earlier handler, if no step took it up.
    """

    def __init__(self, on_second_ctrl_c: Callable[[], None], patience: float) -> None:
        self.notices: list[int] = []
        self._on_second_ctrl_c, self._patience = on_second_ctrl_c, patience
        self._had_ctrl_c = self._is_over = self._is_taken_up = False
        self._came_at = 0.0
        self._pid = os.getpid()
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> "Preemption":
        if threading.current_thread() is not threading.main_thread():
            warn("steps() runs outside the main thread, where Python handles no signal: preemption will not save")
            return self
        for number in filter(_is_notice, NOTICES):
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

    @property
    def unanswered(self) -> int:
        """The number of a signal that no step has taken up, or 0."""
        return self.notices[0] if self.notices and not (self._is_taken_up or self.is_in_child) else 0

    def take_up(self) -> None:
        """The caller is saving for the notices that have come, so they are not passed on."""
        self._is_taken_up = bool(self.notices)

    def run_programs_handlers(self) -> None:
        """After the save: call the program's own handlers for the notices. SIGUSR2 is over if its own returns."""
        for number in list(self.notices):
            handler = programs_handler(number)
            if callable(handler) and handler is not signal.default_int_handler:
                handler(number, sys._getframe())
                if number == _USR2:
                    self.notices.remove(number)
        self.take_up()

    def pass_on(self) -> None:
        """After the block: give the signals that no step took up to the earlier handlers."""
        while self.unanswered:
            signal.raise_signal(self.notices.pop(0))

    def pass_on_from_finalizer(self) -> object:
        """`pass_on` where Python would ignore what the handler raises, as Ctrl-C's does.

        That exception is raised once the returned object has been freed, in the code that comes next.
        """
        number = self.unanswered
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
        is_overdue = self.unanswered and time.monotonic() - self._came_at >= self._patience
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
        if not self.notices:
            self._came_at = time.monotonic()
        if number not in self.notices:
            self.notices.append(number)


def foremost(statuses: Iterable[int]) -> int:
    """The first exit status that is not 0. SIGUSR2's comes last, since the job may go on after that signal."""
    return min(filter(None, statuses), key=lambda status: status == 128 + _USR2, default=0)


def programs_handler(number: int) -> Any:
    """The handler that the program has for a signal, apart from those of its loops."""
    handler: Any = signal.getsignal(number)
    while isinstance(owner := getattr(handler, "__self__", None), Preemption):
        handler = owner._earlier[number]
    return handler or signal.SIG_DFL


def _is_notice(number: int) -> bool:
    if number == _HANGUP:  # nohup ignores a hangup, and some programs reload their settings at one
        return bool(programs_handler(number) == signal.SIG_DFL)
    if number != _USR2:
        return True
    if callable(signal.getsignal(number)):
        return bool(programs_handler(number) != signal.SIG_IGN)
    # Python could neither call a handler in native code, such as faulthandler's, nor put it back.
    native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    return not native_handler(number)


def _raise_once(error: BaseException, usual_handler: Any, number: int, frame: object) -> None:
    signal.signal(number, usual_handler)
    raise error
