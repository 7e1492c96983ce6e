"""One save in flight on a thread, whose failure always reaches somebody."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from ckptkit import exit_hooks
from ckptkit.catalog.records import Checkpoint
from ckptkit.errors import CheckpointError, logger
from ckptkit.locks import ForkSafeLock

_LONGEST_WAIT_FOR_CLEANUP = 2.0


class _Flight(Future[Checkpoint]):
    """A future that knows whether its caller has seen the outcome."""

    def __init__(self, title: str) -> None:
        super().__init__()
        self.title, self.pid = title, os.getpid()
        self.thread: threading.Thread | None = None
        self.work_is_over = threading.Event()
        self.callbacks_are_over = threading.Event()
        self.failure: BaseException | None = None
        self.is_aborted = False
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> Checkpoint:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self.pid != os.getpid() and not self.work_is_over.is_set():
            raise CheckpointError(f"{self.title} belongs to the parent process: a forked child cannot wait for it")
        error = super().exception(timeout)
        _unseen.discard(self)
        return error

    def run(self, work: Callable[[], Checkpoint], caught: type[BaseException] = BaseException) -> None:
        outer, _this_thread.flight = getattr(_this_thread, "flight", None), self
        try:
            checkpoint = work()
        except caught as error:
            self.failure = error
            if not self.is_aborted:
                logger.error("%s failed: %s", self.title, error)
            self.work_is_over.set()
            self.set_exception(error)
        else:
            _unseen.discard(self)
            self.work_is_over.set()
            self.set_result(checkpoint)
        finally:
            _this_thread.flight = outer
            self.work_is_over.set()
            self.callbacks_are_over.set()

    def join(self, timeout: float | None = None) -> bool:
        """Wait for the save and its callbacks, and return whether they are over.

        A callback waits for no callback, or two of them could wait for each other. A forked child waits for nothing.
        """
        running_here = getattr(_this_thread, "flight", None)
        if self.pid != os.getpid() or running_here is self:
            return True
        return (self.callbacks_are_over if running_here is None else self.work_is_over).wait(timeout)


_this_thread = threading.local()
_unseen: set[_Flight] = set()


class Background:
    """A manager's save in flight, and the turns that its calls take."""

    def __init__(self) -> None:
        self._flight: _Flight | None = None
        self._waited = 0.0
        self._calling = ForkSafeLock()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Hold the manager for one call, with no save in flight. It first raises an unseen failure."""
        while True:
            self.wait()  # without the lock, which the save's callbacks may need
            with self._calling:
                if self._flight is None or (self._flight.join(0) and not self.has_failed):
                    yield
                    return

    def start(self, title: str, work: Callable[[], Checkpoint], *, here: bool = False) -> Future[Checkpoint]:
        """Run a save on a thread. With `here` it runs in the calling thread, but fails in the same ways."""
        flight = self._flight = _Flight(title)
        _unseen.add(flight)
        if not here and not exit_hooks.is_exiting:
            # A daemon, so that an aborted save can't hold the process. `_finish_all` waits for any other.
            flight.thread = threading.Thread(target=flight.run, args=(work,), name="ckptkit-save", daemon=True)
            try:
                flight.thread.start()
                return flight
            except RuntimeError:
                flight.thread = None
        flight.run(work, Exception)
        if exit_hooks.is_exiting:
            flight.result()
        return flight

    @property
    def has_failed(self) -> bool:
        return self._flight is not None and self._flight.failure is not None and self._flight in _unseen

    def join(self) -> None:
        """Wait for the save in flight, and leave its failure for later."""
        started = time.monotonic()
        if self._flight is not None:
            self._flight.join()
        self._waited += time.monotonic() - started

    def settle(self) -> bool:
        """Wait for the save in flight, but only a moment for an aborted one to clear up. False if it is stuck."""
        flight = self._flight
        return flight is None or flight.join(_LONGEST_WAIT_FOR_CLEANUP if flight.is_aborted else None)

    def wait(self) -> None:
        """Wait for the save in flight, and raise its failure if nobody has seen it yet."""
        self.join()
        if (flight := self._flight) is not None and self.has_failed:
            flight.result()

    def seconds_waited(self) -> float:
        """Seconds that callers have waited for background saves since the previous call."""
        waited, self._waited = self._waited, 0.0
        return waited

    def abort(self) -> None:
        if self._flight is not None and not self._flight.done():
            self._flight.is_aborted = True
            _unseen.discard(self._flight)

    def stop_if_aborted(self) -> None:
        """Raise in the save's own threads, once a second Ctrl-C has given it up."""
        if self._flight is not None and self._flight.is_aborted:
            raise KeyboardInterrupt


def _finish_all() -> None:
    for flight in list(_unseen):
        flight.join()
        if flight.failure is not None and flight in _unseen:
            print(f"ckptkit: {flight.title} failed:", file=sys.stderr)
            traceback.print_exception(flight.failure)


exit_hooks.finish_first(_finish_all)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_unseen.clear)
