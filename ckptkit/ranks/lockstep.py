"""What the ranks tell each other between training steps, without waiting for each other.

A rank that acted on its own news would save while another waits in the next step's all-reduce. So each
posts its news at one boundary, and all act on it at the next. A boundary is one counter in the Store,
to which every rank adds one, and its news in higher bits. A thread does that during the next step.
"""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import NamedTuple

from ckptkit.ranks import failures
from ckptkit.ranks.failures import Failure
from ckptkit.ranks.mailbox import Mailbox, StoreLostError
from ckptkit.ranks.pulse import STOPPED, Pulse

_FIELD = 1 << 20
_STOPPING, _FAILED, _DUE = _FIELD, _FIELD**2, _FIELD**3
_LONGEST_PAUSE = 0.02
_SECONDS_BEFORE_SUSPICION = 1.0


class News(NamedTuple):
    exit_status: int = 0
    """Not zero if the run must stop, for a signal or for its deadline."""
    save_failed: bool = False
    save_is_due: bool = False


NO_NEWS = News()


class Lockstep:
    """The single-process case: news takes effect at this step, with no exchange."""

    is_leader = True
    delay = 0
    """The steps that pass between posting news and acting on it."""

    def exchange(self, news: News) -> News:
        """Post this rank's news, and return what all ranks act on now."""
        return news

    def leave(self) -> None:
        """Tell ranks that go on not to wait for this one."""

    def forget_news(self) -> None:
        """Drop the news that was posted last, since the ranks are about to tell each other in a call."""

    def clear(self) -> None:
        """Delete the last keys from the Store, once every rank has forgotten its news."""


class StoreLockstep(Lockstep):
    delay = 1

    def __init__(
        self, mailbox: Mailbox, nonce: str, rank: int, members: Sequence[int], timeout: float, pulse: Pulse
    ) -> None:
        self.is_leader, self._pulse = rank == 0, pulse
        self._mailbox, self._nonce, self._rank, self._members, self._timeout = mailbox, nonce, rank, members, timeout
        self._boundary = 0
        self._courier = ThreadPoolExecutor(1, "ckptkit-steps")
        self._errand: Future[int] | None = None
        self._is_awaited = threading.Event()

    def exchange(self, news: News) -> News:
        try:
            agreed = self._collect()
        except StoreLostError as lost:
            raise failures.store_lost(self._members[0]) from lost
        self._boundary += 1
        self._errand = self._courier.submit(self._post, self._boundary, news)
        return agreed

    def leave(self) -> None:
        self._courier.shutdown()
        with suppress(StoreLostError):
            self._mailbox.put({self._key("left", self._boundary + 1): self._members[self._rank]})

    def forget_news(self) -> None:
        errand, self._errand = self._errand, None
        wait([errand] if errand else [])

    def close(self) -> None:
        self._courier.shutdown()

    def clear(self) -> None:
        last_few = range(self._boundary - 1, self._boundary + 1) if self.is_leader else ()
        with suppress(StoreLostError):
            self._mailbox.delete(*(self._key(kind, number) for number in last_few for kind in ("sum", "status")))

    def _post(self, boundary: int, news: News) -> int:
        """Runs beside the next step. Returns the sum: whole, unless some rank is well behind."""
        key, size = self._key("sum", boundary), len(self._members)
        if news.exit_status:
            self._mailbox.put({self._key("status", boundary): news.exit_status})
        own = 1 + _STOPPING * bool(news.exit_status) + _FAILED * news.save_failed + _DUE * news.save_is_due
        total = self._mailbox.add(key, own)
        if total % _FIELD == size:  # the last to post: so all ranks have read the sum before
            self._mailbox.delete(self._key("sum", boundary - 1))
        elif not self._is_awaited.wait(_LONGEST_PAUSE):
            total = self._mailbox.add(key, 0)
        return total

    def _collect(self) -> News:
        if self._errand is None:
            return NO_NEWS
        self._is_awaited.set()
        total = self._errand.result()
        self._is_awaited.clear()
        if total % _FIELD < len(self._members):
            total = self._await_all(self._boundary)
        status = self._mailbox.get([self._key("status", self._boundary)])[0] if total // _STOPPING % _FIELD else 0
        return News(status, bool(total // _FAILED % _FIELD), total >= _DUE)

    def _await_all(self, boundary: int) -> int:
        """Wait until every rank has sent its news. That takes no time if the steps have a collective in them."""
        started, pause, here = time.monotonic(), 0.0002, None
        while (total := self._mailbox.add(self._key("sum", boundary), 0)) % _FIELD < len(self._members):
            if pause == _LONGEST_PAUSE:
                here = here or self._show_presence(boundary)
                self._check_on_others(boundary, time.monotonic() - started)
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        if here:
            self._mailbox.delete(here)
        return total

    def _show_presence(self, boundary: int) -> str:
        key = self._key(f"waiting/{self._rank}", boundary)
        self._mailbox.put({key: True})
        return key

    def _check_on_others(self, boundary: int, waited: float) -> None:
        watched = range(1, len(self._members)) if self.is_leader else [0]
        if self._mailbox.has(key := self._key("left", boundary)):
            absent, cause = self._mailbox.get([key]), "left steps() by a break or an error, while other ranks went on"
        elif waited >= _SECONDS_BEFORE_SUSPICION and (dead := self._pulse.stopped(watched)):
            absent, cause = [self._members[rank] for rank in dead], STOPPED
        elif waited >= self._timeout:
            ranks = enumerate(self._members)
            absent = [member for rank, member in ranks if not self._mailbox.has(self._key(f"waiting/{rank}", boundary))]
            cause = f"did not finish a step within {self._timeout:g} s of the others: it has died or hangs"
        else:
            return
        if absent:
            raise failures.as_error(failures.combine(dict.fromkeys(absent, Failure(cause))))

    def _key(self, kind: str, boundary: int) -> str:
        return f"{self._nonce}/{boundary}/{kind}"
