"""Keeping one mirror up to date: a thread that copies, commits and prunes there, and tries again after a failure."""

import errno
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

from ckptkit.errors import CheckpointError
from ckptkit.run.catching_up import CatchUp
from ckptkit.run.formats.manifest import FileRecord
from ckptkit.run.notes import JobRecord
from ckptkit.run.place import Place
from ckptkit.run.places import Places
from ckptkit.run.records import Committed
from ckptkit.storage import Storage
from ckptkit.storage.progress import Meter
from ckptkit.storage.thread_locks import SafeCondition

FIRST_RETRY, LONGEST_RETRY = 1.0, 60.0
_SECONDS_OF_SILENCE = 2.0


class Helpers(Protocol):
    """The other ranks, which take a share of each upload."""

    wakes: int
    """How often they have been called to work."""

    def copy(
        self, source: Committed, files: list[FileRecord], storage: Storage, directory: str, meter: Meter
    ) -> None: ...

    def rest(self, wakes: int, failure: BaseException | None = None) -> None:
        """Tell them that the work of so many calls is over, or has failed for now."""


class Copier:
    """The thread that keeps one mirror up to date. It exists only while there is something to do or to try again."""

    def __init__(self, places: Places, mirror: Place) -> None:
        self.mirror = mirror
        self.keep_alive: object = None
        """Lives for as long as the thread does."""
        self._helpers: Helpers | None = None
        self.work = CatchUp(places, mirror, self._between_blocks, self._has_news, self._note_newest)
        self._changed = SafeCondition()
        self._asked = self._answered = self._in_hand = self._has_newest_since = 0
        self._failure: BaseException | None = None
        self._is_running = self._is_stopping = False
        self._may_copy = threading.Event()
        self._may_copy.set()

    @property
    def warnings(self) -> deque[str]:
        """For the training thread to give."""
        return self.work.warnings

    @property
    def is_at_rest(self) -> bool:
        """Whether the mirror was found to have all that it should, and nothing has been asked since."""
        return self._answered == self._asked and self._failure is None

    @property
    def lacks_newest(self) -> bool:
        return self._has_newest_since < self._asked

    def share_with(self, helpers: Helpers) -> None:
        self._helpers, self.work.copy_files = helpers, helpers.copy

    def catch_up(self) -> None:
        """Have the thread copy what the mirror lacks. It does not wait."""
        with self._changed:
            self._ask()

    def record(self, job: JobRecord, seconds: float) -> None:
        """Have the thread record the state of the job, and wait a moment for that unless the mirror is failing."""
        with self._changed:
            self.mirror.job = job._replace(in_mirror=True)
            is_healthy = self._failure is None and not self.lacks_newest
            ticket = self._ask()
            self._changed.wait_for(
                lambda: max(self._answered, self._has_newest_since) >= ticket, seconds if is_healthy else 0
            )

    def wait(
        self,
        meter: Meter,
        *,
        newest_only: bool = False,
        is_late: Callable[[], bool] = bool,
        longest_outage: float = float("inf"),
    ) -> None:
        """Wait until a new look finds in the mirror all that it should have, and raise what keeps it from that.

        It gives up on a store that has failed for `longest_outage` seconds, and once `is_late` says so, on a copy that
        makes no progress.
        """
        with self._changed:
            ticket, progress, moved_at = self._ask(), None, time.monotonic()
            while self._answered < ticket and not (newest_only and self._has_newest_since >= ticket):
                if progress != (progress := (self.work.meter, self.work.meter.done)):
                    moved_at = time.monotonic()
                elif time.monotonic() > moved_at + _SECONDS_OF_SILENCE and is_late():
                    raise TimeoutError(errno.ETIMEDOUT, "The copy stands still, and the deadline has come")
                if (outage := self.mirror.run.storage.seconds_of_outage()) > longest_outage:
                    raise TimeoutError(errno.ETIMEDOUT, f"The store has been failing for {outage:.0f} s")
                self._changed.wait(0.1)
                meter.follow(self.work.meter)
            if self._failure is not None and not (newest_only and self._has_newest_since >= ticket):
                raise self._failure

    def await_rest(self, seconds: float, is_late: Callable[[], bool]) -> None:
        """Wait a limited time for the copies that are under way. It asks for no new look, and raises nothing."""
        end = time.monotonic() + seconds
        with self._changed:
            while self._answered < self._asked and self._is_running and time.monotonic() < end and not is_late():
                self._changed.wait(0.1)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Pause the copy inside this `with`, to leave the processors to a save."""
        try:
            self._may_copy.clear()
            yield
        finally:
            self._may_copy.set()

    def stop(self) -> None:
        with self._changed:
            self._is_stopping = True
            self._changed.notify_all()

    def _ask(self) -> int:
        self._asked += 1
        self._is_stopping = False
        if not self._is_running:
            # A daemon, so that a store that hangs can't hold the process. An exit hook waits for its copies.
            threading.Thread(target=self._run, name="ckptkit-mirror", daemon=True).start()
            self._is_running = True
        self._changed.notify_all()
        return self._asked

    def _run(self) -> None:
        pause = 0.0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_stopping or self._asked > self._answered, pause)
                if self._is_stopping or self.is_at_rest:
                    self._is_running = False
                    return
                self._in_hand, failure = self._asked, None
            wakes = self._helpers.wakes if self._helpers else 0
            try:
                if not self.work.run():
                    continue
            except BaseException as error:  # whoever waits must get an answer
                failure = error
                if not self._is_stopping:
                    with suppress(BaseException):
                        self.work.note_outcome(error)
            if self._helpers is not None:
                self._helpers.rest(wakes, failure)
            with self._changed:
                if failure is not None and self._failure is None and not self._is_stopping:
                    path = self.mirror.run.path
                    self.warnings.append(f"the mirror {path} is failing, and will be tried again: {failure}")
                self._answered, self._failure = self._in_hand, failure
                self._changed.notify_all()
            pause = 0.0 if failure is None else min(2 * pause or FIRST_RETRY, LONGEST_RETRY)

    def _has_news(self) -> bool:
        return self._asked > self._in_hand

    def _note_newest(self) -> None:
        with self._changed:
            self._has_newest_since = self._in_hand
            self._changed.notify_all()

    def _between_blocks(self) -> None:
        self._may_copy.wait()
        if self._is_stopping:
            raise CheckpointError("the manager was closed")
