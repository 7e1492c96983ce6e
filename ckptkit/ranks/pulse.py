"""Telling a rank that has died from one that is slow, for a job that is ending and cannot wait for its timeout."""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from ckptkit.ranks import exit_hooks
from ckptkit.ranks.mailbox import Mailbox, StoreLostError

_SECONDS_PER_BEAT = 1.0
_MISSED_BEATS = 8
_HURRY = 1 << 40

STOPPED = f"gave no sign of life for {_MISSED_BEATS * _SECONDS_PER_BEAT:g} s while the job was ending: it has died"


class Pulse:
    """A counter in the Store for each rank, which a thread raises every second whatever the rank is doing.

    Native code can hold that thread up too, so a silent rank is given up only once `is_hurried` says so.
    """

    def __init__(self, mailbox: Mailbox, nonce: str, rank: int, is_hurried: Callable[[], bool]) -> None:
        self._mailbox, self._nonce, self._rank, self._is_hurried = mailbox, nonce, rank, is_hurried
        self._is_urged = self._has_urged = False
        self._seen: dict[int, tuple[int, int, float]] = {}
        """For each rank its counter, the looks since that changed, and the time of the last look."""
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="ckptkit-pulse", daemon=True)
        self._thread.start()
        exit_hooks.finish_last(self.close)  # a thread that is in torch's code as the interpreter ends would abort it

    def stopped(self, ranks: Iterable[int]) -> list[int]:
        """Which of the ranks that this one waits for are taken for dead. It must be asked again and again."""
        if self._is_over.is_set():
            return []
        silent = [rank for rank in ranks if self._missed_beats(rank) >= _MISSED_BEATS]
        if self._is_hurried() and not self._has_urged:  # rank 0 may be waiting for a third
            self._has_urged = True
            self._mailbox.add(self._key(0), _HURRY)
        return silent if self._is_hurried() or self._is_urged else []

    def close(self) -> None:
        self._is_over.set()
        self._thread.join()
        exit_hooks.forget(self.close)

    def _missed_beats(self, rank: int) -> int:
        # Looks are counted and not seconds, since this rank may have been held up as well.
        count, missed, looked = self._seen.get(rank, (-1, 0, -_SECONDS_PER_BEAT))
        if (now := time.monotonic()) >= looked + _SECONDS_PER_BEAT:
            latest = self._mailbox.add(self._key(rank), 0)
            missed = missed + 1 if latest % _HURRY == count else 0
            self._seen[rank] = latest % _HURRY, missed, now
        return missed

    def _beat(self) -> None:
        with suppress(StoreLostError):  # the next message will find that out
            while not self._is_over.wait(_SECONDS_PER_BEAT):
                self._is_urged = self._mailbox.add(self._key(self._rank), 1) >= _HURRY
                if self._has_urged and not self._is_hurried():  # the job goes on after all
                    self._has_urged = False
                    self._mailbox.add(self._key(0), -_HURRY)
            self._mailbox.delete(self._key(self._rank))

    def _key(self, rank: int) -> str:
        return f"{self._nonce}/pulse/{rank}"
