"""One save in flight on a thread, whose failure always reaches somebody."""

import atexit
import concurrent.futures.thread  # noqa: F401  (its exit hook must be older than ours)
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future

from ckptkit.catalog.records import Checkpoint
from ckptkit.errors import logger

_LONGEST_WAIT_FOR_CLEANUP = 2.0


class _Flight(Future[Checkpoint]):
    """A future that knows whether its caller has seen the outcome."""

    def __init__(self, title: str) -> None:
        super().__init__()
        self.title, self.pid = title, os.getpid()
        self.thread: threading.Thread | None = None
        self.landed = threading.Event()
        self.failure: BaseException | None = None
        self.is_aborted = False
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> Checkpoint:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        _unseen.discard(self)
        return error

    def run(self, work: Callable[[], Checkpoint], caught: type[BaseException] = BaseException) -> None:
        try:
            checkpoint = work()
        except caught as error:
            self.failure = error
            if not self.is_aborted:
                logger.error("%s failed: %s", self.title, error)
            self.set_exception(error)
        else:
            _unseen.discard(self)
            self.set_result(checkpoint)
        finally:
            self.landed.set()

    def join(self, timeout: float | None = None) -> bool:
        """Whether it is over. A forked child has no such thread, and a callback runs on it."""
        if self.pid != os.getpid() or self.thread is threading.current_thread():
            return True
        return self.landed.wait(timeout)


_unseen: set[_Flight] = set()


class Background:
    def __init__(self) -> None:
        self._flight: _Flight | None = None
        self._waited = 0.0

    def start(self, title: str, work: Callable[[], Checkpoint], *, here: bool = False) -> Future[Checkpoint]:
        """`here` runs it in the calling thread, with the same ways for a failure to come out."""
        flight = self._flight = _Flight(title)
        _unseen.add(flight)
        if not here and not _is_exiting:
            # A daemon, so that an aborted save can't hold the process. `_finish_all` waits for any other.
            flight.thread = threading.Thread(target=flight.run, args=(work,), name="ckptkit-save", daemon=True)
            try:
                flight.thread.start()
                return flight
            except RuntimeError:
                flight.thread = None
        flight.run(work, Exception)
        if _is_exiting:
            flight.result()
        return flight

    @property
    def has_failed(self) -> bool:
        return self._flight is not None and self._flight.failure is not None and self._flight in _unseen

    def join(self) -> None:
        """Wait, and leave a failure for later."""
        started = time.monotonic()
        if self._flight is not None:
            self._flight.join()
        self._waited += time.monotonic() - started

    def settle(self) -> bool:
        """The same on the way out, where an aborted save gets only a moment to clear up. False if it is stuck."""
        flight = self._flight
        return flight is None or flight.join(_LONGEST_WAIT_FOR_CLEANUP if flight.is_aborted else None)

    def wait(self) -> None:
        """Raise the failure that nobody has seen yet, once."""
        self.join()
        if (flight := self._flight) is not None and self.has_failed:
            flight.result()

    def seconds_waited(self) -> float:
        """Since it was last asked."""
        waited, self._waited = self._waited, 0.0
        return waited

    def abort(self) -> None:
        if self._flight is not None and not self._flight.done():
            self._flight.is_aborted = True
            _unseen.discard(self._flight)

    def stop_if_aborted(self) -> None:
        """For the save's own threads."""
        if self._flight is not None and self._flight.is_aborted:
            raise KeyboardInterrupt


_is_exiting = False


def _finish_all() -> None:
    global _is_exiting
    _is_exiting = True
    for flight in list(_unseen):
        flight.join()
        if flight.failure is not None and flight in _unseen:
            print(f"ckptkit: {flight.title} failed:", file=sys.stderr)
            traceback.print_exception(flight.failure)


# Earlier than atexit, and also run in a child of multiprocessing. After it, thread pools refuse the work
# that a store's driver gives them.
try:
    threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
except AttributeError:
    atexit.register(_finish_all)
except RuntimeError:
    _is_exiting = True
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_unseen.clear)
