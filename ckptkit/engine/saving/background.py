"""One save in flight on a thread, whose failure always reaches somebody."""

import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

# Not left to the first save's thread: a child that is forked in the middle of an import can never make that import.
import filelock  # noqa: F401

from ckptkit.errors import CheckpointError, logger
from ckptkit.ranks import exit_hooks
from ckptkit.run.records import Checkpoint
from ckptkit.storage.thread_locks import ForkSafeLock, Latch, SafeCondition

_LONGEST_WAIT_FOR_CLEANUP = 2.0


class _Flight(Future[Checkpoint]):
    """A future that knows whether its caller has seen the outcome."""

    def __init__(self, step: int, path: str) -> None:
        super().__init__()
        self._condition = SafeCondition()
        self.path, self.pid = path, os.getpid()
        self.title = f"the background save of step {step} to {path}"
        self.work_is_over = Latch()
        self.callbacks_are_over = Latch()
        self.failure: BaseException | None = None
        self.is_aborted = self.is_made_up_for = False
        self._claims: list[int] = []
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> Checkpoint:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self.pid != os.getpid() and not self.work_is_over.is_set:
            raise CheckpointError(f"{self.title} belongs to the parent process: a forked child cannot wait for it")
        error = super().exception(timeout)
        _unseen.discard(self)
        return error

    def claim(self) -> bool:
        """Whether this thread was the first to ask. Only that one runs the save, or gives it up."""
        self._claims.append(threading.get_ident())
        return self._claims[0] == threading.get_ident()

    def run(self, work: Callable[[], Checkpoint], caught: type[BaseException] = BaseException) -> None:
        if not self.claim():
            return
        outer = getattr(_this_thread, "flight", None)
        try:
            _this_thread.flight = self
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
            self._done_callbacks: list[Any] = []  # they would keep a dropped manager alive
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


class _Turn:
    """The `with` block of `Background.turn`. No Python code runs as it ends, where Ctrl-C would leave the lock held."""

    def __init__(self, lock: ForkSafeLock, wait: Callable[[], None], is_free: Callable[[], bool]) -> None:
        self._lock, self._wait, self._is_free = lock, wait, is_free

    def __enter__(self) -> None:
        while True:
            self._wait()  # without the lock, which the save's callbacks may need
            has_turn = False
            try:
                self._lock.acquire()
                has_turn = self._is_free()
            finally:
                if not has_turn:
                    try:  # noqa: SIM105  (`suppress` is Python code)
                        self._lock.release()
                    except RuntimeError:  # interrupted while another thread had it
                        pass
            if has_turn:
                return

    __exit__: Any = property(lambda self: self._lock.__exit__)


class Background:
    """A manager's save in flight, and the turns that its calls take."""

    def __init__(self) -> None:
        self.flight: _Flight | None = None
        """The latest save that was begun."""
        self._waited = 0.0
        self._calling = ForkSafeLock()

    def turn(self) -> _Turn:
        """Hold the manager for one call, with no save in flight. It first raises an unseen failure."""
        return _Turn(
            self._calling, self.wait, lambda: self.flight is None or (self.flight.join(0) and not self.failure)
        )

    def start(self, step: int, path: str, work: Callable[[], Checkpoint], *, here: bool = False) -> Future[Checkpoint]:
        """Run a save on a thread. With `here` it runs in the calling thread, but fails in the same ways.

        If Ctrl-C interrupts this call, either a thread finishes the save, or `flight` is as it was.
        """
        earlier, flight = self.flight, _Flight(step, path)
        try:
            self.flight = flight
            _unseen.add(flight)
            if not here and not exit_hooks.is_exiting:
                with suppress(RuntimeError):
                    # A daemon, so that an aborted save can't hold the process. `_finish_all` waits for any other.
                    threading.Thread(target=flight.run, args=(work,), name="ckptkit-save", daemon=True).start()
                    return flight
            flight.run(work, Exception)
        except BaseException:
            if flight.claim():
                self.flight = earlier
                _unseen.discard(flight)
            raise
        if exit_hooks.is_exiting:
            flight.result()
        return flight

    @property
    def failure(self) -> BaseException | None:
        """The error of a save that has failed, if nobody has seen it yet."""
        flight = self.flight
        return flight.failure if flight is not None and flight in _unseen else None

    def join(self) -> None:
        """Wait for the save in flight, and leave its failure for later."""
        started = time.monotonic()
        if self.flight is not None:
            self.flight.join()
        self._waited += time.monotonic() - started

    def settle(self) -> bool:
        """Wait for the save in flight, but only a moment for an aborted one to clear up. False if it is stuck."""
        flight = self.flight
        return flight is None or flight.join(_LONGEST_WAIT_FOR_CLEANUP if flight.is_aborted else None)

    def wait(self) -> None:
        """Wait for the save in flight, and raise its failure if nobody has seen it yet."""
        self.join()
        if (flight := self.flight) is not None and self.failure:
            flight.result()

    def seconds_waited(self) -> float:
        """Seconds that callers have waited for background saves since the previous call."""
        waited, self._waited = self._waited, 0.0
        return waited

    def abort(self) -> None:
        if self.flight is not None and not self.flight.done():
            self.flight.is_aborted = True
            _unseen.discard(self.flight)

    def stop_if_aborted(self) -> None:
        """Raise in the save's own threads, once a second Ctrl-C has given it up."""
        if self.flight is not None and self.flight.is_aborted:
            raise KeyboardInterrupt


def make_up_for_failures(path: str) -> None:
    """A full save to this run has succeeded, so the earlier failures of any manager there don't fail the process."""
    for flight in list(_unseen):
        if flight.path == path and flight.failure is not None:
            flight.is_made_up_for = True


def _finish_all() -> None:
    for flight in list(_unseen):
        flight.join()
    if failed := [each for each in list(_unseen) if each.failure is not None and not each.is_made_up_for]:
        raise CheckpointError("; ".join(f"{each.title} failed: {each.failure}" for each in failed)) from failed[
            0
        ].failure


exit_hooks.finish_first(_finish_all)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_unseen.clear)
