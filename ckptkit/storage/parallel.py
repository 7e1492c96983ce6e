"""Block-sized work on a few threads.

Plain threads, since an executor refuses work once the main thread has ended, and can't give each
worker a buffer of its own.
"""

import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from ckptkit.storage.system import aligned_buffer

THREADS = 4

T = TypeVar("T")

_SECONDS_BETWEEN_LOOKS = 0.1
_this_thread = threading.local()


class ThreadGroup:
    """Threads that stop at the first error, and that never outlive the `with` block.

    They use descriptors and memory that the caller frees next, so not even Ctrl-C skips the wait.
    """

    def __init__(self) -> None:
        self.stopping = False
        self.is_interrupted = False
        self.error: BaseException | None = None
        self._running = 0
        self.is_closed = False
        self._changed = threading.Condition()

    def start(self, work: Callable[[], None]) -> bool:
        """Run `work` on a new thread. Returns False if none can start, as when the interpreter is shutting down."""
        with suppress(RuntimeError):
            threading.Thread(target=self._run, args=(work,), name="ckptkit-io", daemon=True).start()
            return True
        return False

    def fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self._stop(error)

    def _stop(self, cause: BaseException) -> None:
        self.stopping = True
        if not isinstance(cause, Exception):
            self.is_interrupted = True

    def _run(self, work: Callable[[], None]) -> None:
        _this_thread.group = self
        with self._changed:
            if self.is_closed:
                return
            self._running += 1
        try:
            work()
        except BaseException as error:
            self.fail(error)
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    def __enter__(self) -> "ThreadGroup":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._stop(error)
        interruption = None
        while True:
            try:
                with self._changed:
                    self.is_closed = True
                    self._changed.wait_for(lambda: self._running == 0)
                break
            except BaseException as caught:  # from a signal handler
                interruption, self.stopping, self.is_interrupted = caught, True, True
        if interruption is not None:
            raise interruption
        if error is None and self.error is not None:
            raise self.error


def wait(event: threading.Event, seconds: float = math.inf, *, grace: float = 0.0) -> None:
    """Wait for `event`. After Ctrl-C, wait `grace` more seconds and raise, in a group's threads too."""
    group: ThreadGroup | None = getattr(_this_thread, "group", None)
    deadline = time.monotonic() + seconds
    try:
        while group is None or not group.is_interrupted:
            if (left := deadline - time.monotonic()) <= 0 or event.wait(min(left, _SECONDS_BETWEEN_LOOKS)):
                return
    except BaseException:
        event.wait(grace)
        raise
    if not event.wait(grace):
        raise KeyboardInterrupt


def for_each(
    items: Sequence[T],
    work: Callable[[T, memoryview], None],
    buffer_size: int,
    threads: int = THREADS,
    new_buffer: Callable[[int], memoryview] = aligned_buffer,
) -> None:
    """Call `work(item, buffer)` for every item. Each thread reuses one buffer."""
    remaining = iter(range(len(items)))
    taking = threading.Lock()

    def drain() -> None:
        buffer = None
        while not group.stopping:
            with taking:
                index = next(remaining, None)
            if index is None:
                return
            buffer = new_buffer(buffer_size) if buffer is None else buffer
            work(items[index], buffer)

    with ThreadGroup() as group:
        for _ in range(min(threads, len(items)) - 1):
            group.start(drain)
        drain()
