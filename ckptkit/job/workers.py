"""Keeping notices from loader workers, whose death would raise in the step that must finish.

Scripts start workers before their loop, and a running worker cannot be changed. So importing this module prepares every
worker that starts later. Until the process begins a loop, a worker obeys signals as usual.
Importing it imports no torch.
"""

import multiprocessing
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, wraps
from multiprocessing.process import BaseProcess
from typing import Any

from ckptkit.job.signals import NOTICES, programs_handler

_CAN_SHIELD = hasattr(signal, "pthread_sigmask")
_SECONDS_TO_OBEY = 2.0

_has_loop = False
_shared_flags: dict[int, Any] = {}
"""By process: `_has_loop`, in memory that its workers can read."""


def shield_all() -> None:
    """From now on this process answers notices for its workers, those that already run included."""
    global _has_loop
    _has_loop = True
    if (flag := _shared_flags.get(os.getpid())) is not None:
        flag.value = True


def shield_this_worker() -> None:
    """Have this worker, and the programs that it starts, ignore every notice."""
    for number in NOTICES if _CAN_SHIELD else ():
        signal.signal(number, signal.SIG_IGN)


def _is_worker(process: BaseProcess) -> bool:
    target = getattr(process, "_target", None)
    library = str(getattr(target, "__module__", "")).partition(".")[0]
    return library in ("torch", "torchdata") and getattr(target, "__name__", None) == "_worker_loop"


def _start_worker(worker: Any, start: Callable[[BaseProcess], None]) -> None:
    from multiprocessing import resource_tracker  # here, since most commands start no process

    if os.getpid() not in _shared_flags:
        _shared_flags[os.getpid()] = multiprocessing.RawValue("b", _has_loop)
    method = worker._start_method or multiprocessing.get_start_method()
    if worker._target.__module__.startswith("torchdata."):
        from ckptkit.job import torchdata_generators  # here, since it imports torch

        worker._target = torchdata_generators.with_generators(worker._target)
    worker._target = partial(_run_worker, worker._target, _shared_flags[os.getpid()], method)
    if method == "spawn":
        resource_tracker.ensure_running()  # starting it would unblock the signals
    # The worker inherits the mask until it has its handlers. A fork server would hand it on to other processes too.
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, [] if method == "forkserver" else [*NOTICES, signal.SIGVTALRM])
    try:
        start(worker)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
    # torch and multiprocessing end a worker with SIGTERM, and at exit they go straight to this handle.
    worker._popen.terminate = partial(_terminate, weakref.proxy(worker._popen))


def _terminate(handle: Any) -> None:
    if handle.poll() is None:
        with suppress(ProcessLookupError):
            os.kill(handle.pid, signal.SIGVTALRM)
        if handle.wait(_SECONDS_TO_OBEY) is None:
            handle.kill()


def _run_worker(loop: Callable[..., None], has_loop: Any, method: str, *arguments: Any, **options: Any) -> None:
    parent: Any = multiprocessing.parent_process()
    usual = {number: programs_handler(number) for number in NOTICES} | {signal.SIGTERM: signal.SIG_DFL}

    @cache
    def end_with_parent() -> None:
        threading.Thread(target=lambda: (parent.join(), os._exit(0)), daemon=True).start()

    def handle(number: int, frame: object) -> None:
        if has_loop.value:
            end_with_parent()
        else:
            signal.signal(number, usual[number])
            signal.raise_signal(number)

    def set_handlers() -> None:
        set_torchs_handlers()
        for number in NOTICES:
            if usual[number] != signal.SIG_IGN:
                signal.signal(number, handle)
        signal.signal(signal.SIGVTALRM, lambda *_: os._exit(0))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [*NOTICES, signal.SIGVTALRM])

    # A worker begins by putting in a handler of torch's for SIGTERM, so ours must follow that call.
    torchs: Any = sys.modules.get("torch.utils.data._utils.signal_handling")
    set_torchs_handlers = getattr(torchs, "_set_worker_signal_handlers", lambda: None)
    set_handlers()
    if torchs is not None:
        torchs._set_worker_signal_handlers = set_handlers
    if method == "forkserver":  # a notice kills the server, and torch ends a worker whose parent has changed
        server = os.getppid()
        os.getppid = lambda: server if parent.is_alive() else 1
    loop(*arguments, **options)


def _prepare_later_workers() -> None:
    start = BaseProcess.start

    @wraps(start)
    def start_process(process: BaseProcess) -> None:
        return _start_worker(process, start) if _is_worker(process) else start(process)

    BaseProcess.start = start_process  # type: ignore[method-assign, assignment]


if _CAN_SHIELD:
    _prepare_later_workers()
