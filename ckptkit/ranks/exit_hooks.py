"""Work that must finish when a script just ends: first its background saves, and then their copies to a mirror.

A hook reports a failure by raising. The failure is printed, and turns an exit status of 0 into 1.
"""

import atexit
import concurrent.futures.thread  # noqa: F401  (its exit hook must be older than ours)
import ctypes
import gc
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import NoReturn

Hook = Callable[[], None]

is_exiting = False

_SECONDS_FOR_THE_COPY = 10

_first: dict[Hook, None] = {}
_last: dict[Hook, None] = {}


class _InTheCopy(BaseException):
    """Takes the forked copy of `coming_status` past the hooks."""


def finish_first(hook: Hook) -> None:
    """Have a function called when the process exits. A forked child calls it too."""
    _first[hook] = None


def finish_last(hook: Hook) -> None:
    """Have a function called when the process exits, after the saves in flight. A forked child does not."""
    _last[hook] = None


def forget(hook: Hook) -> None:
    _first.pop(hook, None)
    _last.pop(hook, None)


def uncaught_error() -> BaseException | None:
    """In a hook: the exception that has ended the script. In an interactive session none does."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


@cache
def coming_status() -> int:
    """In a hook: the status that the process is about to exit with, or 0 where that cannot be found out.

    Python keeps the argument of `sys.exit` from exit handlers. So a forked copy goes ahead, and only exits.
    """
    if uncaught_error() is not None:
        return 1
    if sys.platform == "win32":
        return 0
    with suppress(OSError, RuntimeError), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which the copy does not need
        if (copy := os.fork()) == 0:
            _exit_without_effects()
        return max(0, os.waitstatus_to_exitcode(os.waitpid(copy, 0)[1]))
    return 0


def _exit_without_effects() -> NoReturn:
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_SECONDS_FOR_THE_COPY)
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        atexit._clear()
        # No object may be destroyed: it would write its buffer a second time, or wait for a thread that is not here.
        objects = gc.get_objects()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([objects, [each.copy() for each in objects if type(each) is dict]]))
        gc.freeze()
        if hasattr(libc := ctypes.CDLL(None), "on_exit"):
            libc.on_exit(libc._exit, None)
    except BaseException:
        os._exit(0)
    raise _InTheCopy


def _exit_with_1() -> None:
    """Let the exit take its course, with every handler and every flush, and change the status at its very end."""
    exit_now = os._exit
    os._exit = lambda status: exit_now(status or 1)  # how multiprocessing's children end
    if sys.platform == "win32":
        atexit.register(id, _ExitWhenFreed())  # atexit frees the arguments after its last handler
        return
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(1), None)
    libc["__cxa_atexit"](libc.fflush, None, None)


class _ExitWhenFreed:
    def __del__(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()
        os._exit(1)


def _run_hooks() -> bool:
    """Whether all of them succeeded."""
    all_succeeded = True
    for hooks in (_first, _last):
        for hook in list(hooks):
            try:
                hook()
            except KeyboardInterrupt:
                return False
            except (Exception, SystemExit) as error:
                all_succeeded = False
                with suppress(OSError, ValueError):
                    traceback.print_exception(error)
    return all_succeeded


def _run_all() -> None:
    global is_exiting
    is_exiting = True
    with suppress(_InTheCopy):
        if not _run_hooks() and coming_status() == 0:
            _exit_with_1()


# Earlier than atexit, and also run in a child of multiprocessing. After it, thread pools refuse the work
# that a store's driver gives them.
try:
    threading._register_atexit(_run_all)  # type: ignore[attr-defined]
except AttributeError:
    atexit.register(_run_all)
except RuntimeError:
    is_exiting = True
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_last.clear)
