"""One collective call: rounds in which every rank reports to rank 0 and waits for its reply.

`gather` and `scatter` alternate, starting with `gather`. An exception in the `with` block takes the
place of that rank's next message, and ends the call with the same RankError everywhere.

Rank 0 opens a call by posting a fresh nonce, which all its other keys contain. So no rank counts
calls, and neither a call that only some ranks made nor keys from before a restart can confuse the next.
After its first round a call may go on in the background, beside later ones.
"""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from ckptkit.errors import RankError
from ckptkit.ranks import failures
from ckptkit.ranks.disks import Disks
from ckptkit.ranks.failures import Failure
from ckptkit.ranks.mailbox import Mailbox, StoreLostError
from ckptkit.ranks.pulse import STOPPED, Pulse
from ckptkit.storage.progress import Meter

_OPEN = "open"
_LOOKS_PER_TIMEOUT = 8
_LONGEST_PATIENCE = 90.0  # NFS may cache a directory for 60 seconds
_LONGEST_FAREWELL = 10.0


class Collective:
    """One call on all ranks. This class is the single-process case.

    members: the ranks' numbers in the whole job, for messages.
    """

    def __init__(self, rank: int = 0, members: Sequence[int] = (0,), timeout: float = 0.0) -> None:
        self.rank = rank
        self.members = members
        self.size = len(members)
        self.is_leader = rank == 0
        self.disks = Disks([0] * self.size)
        """Which ranks share a disk. Until a probe says otherwise, all do."""
        self.patience = min(timeout / 2, _LONGEST_PATIENCE)
        """Seconds to wait for a file that another rank has written to become visible."""
        self._cleanups: list[Callable[[], None]] = []

    @property
    def owns_disk(self) -> bool:
        return self.disks.owner_of[self.rank] == self.rank

    def gather(self, report: Any) -> list[Any]:
        """Every rank's report on rank 0; an empty list elsewhere."""
        return [report]

    def scatter(self, replies: Sequence[Any]) -> Any:
        """This rank's reply. Only rank 0's argument counts."""
        return replies[0]

    def broadcast(self, reply: Any) -> Any:
        return self.scatter([reply] * self.size if self.is_leader else [])

    def agree(self) -> None:
        """Return once every rank has come this far without an error."""
        self.gather(None)
        self.broadcast(None)

    def on_any_rank(self, is_true: bool) -> bool:
        """Whether any rank passed True."""
        return bool(self.broadcast(any(self.gather(is_true))))

    def progress(self) -> None:
        """Show that this rank is working. Cheap, and safe from any thread."""

    def meter(self, label: str, shown: bool | None) -> Meter:
        """A meter that tells the other ranks of this rank's progress, and may show a bar on rank 0."""
        return Meter(label, shown if self.is_leader else False, self.progress)

    def on_failure(self, cleanup: Callable[[], None]) -> None:
        """Register a cleanup. On rank 0 it runs after the others have stopped working and before they return."""
        self._cleanups.append(cleanup)

    def require_same(self, what: str, values: Sequence[Any]) -> None:
        """Raise on rank 0 unless the values that `gather` gave it are all equal."""
        ranks: dict[str, list[int]] = {}
        for member, value in zip(self.members, values, strict=False):
            ranks.setdefault(str(value), []).append(member)
        if len(ranks) > 1:
            sides = [f"{value} on {failures.name_ranks(members)}" for value, members in list(ranks.items())[:4]]
            raise RankError(f"the ranks disagree on {what}: {'; '.join(sides)}")

    def __enter__(self) -> "Collective":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._clean_up()

    def _clean_up(self) -> None:
        while self._cleanups:
            self._cleanups.pop()()


class _StoreCollective(Collective):
    def __init__(
        self, mailbox: Mailbox, name: str, rank: int, members: Sequence[int], timeout: float, pulse: Pulse | None = None
    ) -> None:
        super().__init__(rank, members, timeout)
        self._mailbox, self._name, self._timeout = mailbox, name, timeout
        self._pulse, self._has_lost_a_pulse = pulse, False
        self._nonce: str | None = None
        self._round = 0
        self._has_reported = False
        self._next_beat = time.monotonic() + timeout / _LOOKS_PER_TIMEOUT

    def progress(self) -> None:
        if self._nonce and time.monotonic() >= self._next_beat:
            self._next_beat = time.monotonic() + self._timeout / _LOOKS_PER_TIMEOUT / 2
            with suppress(StoreLostError):  # the next message will find that out
                self._mailbox.add(self._beat_key(self.rank), 1)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            shared = self._finish(error)
        except StoreLostError as lost:
            shared, error = self._store_lost(), error or lost
        finally:
            if error is not None:
                self._clean_up()
        if shared is not None and shared is not error and isinstance(error, Exception):
            raise shared from error

    def _finish(self, error: BaseException | None) -> RankError | None:
        """End this rank's part, and return the error that all ranks share."""
        raise NotImplementedError

    def _store_lost(self) -> RankError:
        return failures.store_lost(self.members[0])

    def _key(self, kind: str, rank: int) -> str:
        return f"{self._nonce}/{self._round}/{kind}/{rank}"

    def _replied_key(self, number: int) -> str:
        return f"{self._nonce}/{number}/replied"

    def _beat_key(self, rank: int) -> str:
        return f"{self._nonce}/beat/{rank}"

    def _wait_for(self, keys: dict[int, str]) -> list[int]:
        """Wait for each rank's key. Returns the ranks that went a whole timeout without progress, or have died."""

        def dead() -> list[int]:
            return self._pulse.stopped(pending) if self._pulse else []

        pending, looked = dict(keys), time.monotonic()
        beats, alive_at = dict.fromkeys(keys, 0), dict.fromkeys(keys, looked)
        while pending:
            left = min(alive_at[rank] for rank in pending) + self._timeout - time.monotonic()
            gives_up = (lambda: bool(dead())) if self._pulse else None
            if self._mailbox.wait(list(pending.values()), min(left, self._timeout / _LOOKS_PER_TIMEOUT), gives_up):
                break
            self.progress()
            pending = {rank: key for rank, key in pending.items() if not self._mailbox.has(key)}
            if silent := dead():
                self._has_lost_a_pulse = True
                return silent
            for rank in pending if self._nonce else ():
                if (beat := self._mailbox.add(self._beat_key(rank), 0)) != beats[rank]:
                    beats[rank], alive_at[rank] = beat, looked  # it was some time after the last look
            looked = time.monotonic()
            if silent := [rank for rank in pending if looked - alive_at[rank] >= self._timeout]:
                return silent
        return []

    def _silence(self, has_joined: bool) -> Failure:
        if self._has_lost_a_pulse:
            return Failure(STOPPED)
        if has_joined:
            return Failure(f"made no progress in {self._name}() for {self._timeout:g} s: it has died or hangs")
        in_steps = ", request_save() and request_stop() included" if self._name in ("save", "steps") else ""
        return Failure(
            f"did not join {self._name}() within {self._timeout:g} s. Every rank must make every call{in_steps}"
        )


class LeaderCollective(_StoreCollective):
    _listening = 0
    """How many ranks wait for this round's reply."""

    def gather(self, report: Any) -> list[Any]:
        envelopes, failed = self._collect()
        if failed:
            raise failures.as_error(failures.combine(failed))
        self.require_same("the call", [f"{self._name}()", *(f"{envelope['call']}()" for envelope in envelopes)])
        return [report, *(envelope["report"] for envelope in envelopes)]

    def scatter(self, replies: Sequence[Any]) -> Any:
        envelopes = {id(reply): {"reply": reply} for reply in replies}  # the same reply is packed once
        self._reply([envelopes[id(reply)] for reply in replies])
        return replies[0]

    def _open(self) -> None:
        stale = self._mailbox.get([_OPEN])[0] if self._mailbox.has(_OPEN) else None
        nonce = os.urandom(12).hex()
        self._mailbox.put({_OPEN: nonce})
        if stale is not None:  # a rank 0 died with its call open; send on whoever joined that one
            self._nonce = stale
            self._post_replies([{"superseded": True}] * self.size)
        self._nonce = nonce

    def _collect(self) -> tuple[list[Any], dict[int, Failure]]:
        if self._nonce is None:
            self._open()
        self._has_reported, self._listening = True, 0
        keys = {rank: self._key("report", rank) for rank in range(1, self.size)}
        silent = self._wait_for(keys)
        arrived = [rank for rank in keys if not silent or self._mailbox.has(keys[rank])]
        envelopes = self._mailbox.get([keys[rank] for rank in arrived])
        self._listening = sum(not envelope.get("left") for envelope in envelopes)
        failed = dict.fromkeys(silent, self._silence(has_joined=self._round > 0))
        failed |= {
            rank: Failure(*each["error"]) for rank, each in zip(arrived, envelopes, strict=True) if "error" in each
        }
        return envelopes, {self.members[rank]: failure for rank, failure in failed.items()}

    def _reply(self, envelopes: Sequence[Any]) -> None:
        if self._round == 0:
            self._mailbox.delete(_OPEN)  # first, so that no rank can join this call twice
        self._post_replies(envelopes)
        self._round, self._has_reported = self._round + 1, False

    def _post_replies(self, envelopes: Sequence[Any]) -> None:
        self._mailbox.put({self._key("reply", rank): envelopes[rank] for rank in range(1, self.size)})
        # Ranks wait for this key: a reply that was read and deleted while the batch was being set can come back.
        self._mailbox.put({self._replied_key(self._round): True})

    def _finish(self, error: BaseException | None) -> RankError | None:
        if isinstance(error, StoreLostError):
            return self._store_lost()
        failure = None
        if error is not None:
            failed = {self.members[0]: failures.describe(error)}
            if not self._has_reported:
                self._listening = 0
                if isinstance(error, Exception):  # Ctrl-C waits for nobody
                    failed |= self._collect()[1]
            # A RankError already says whose fault it is.
            failure = failed[self.members[0]] if isinstance(error, RankError) else failures.combine(failed)
            self._clean_up()
            if self._nonce is None:
                return None
            self._reply([{"error": failure, "listening": self._listening}] * self.size)
        with suppress(StoreLostError):  # the verdict stands
            # This process may host the store, and must not exit before the others have their reply.
            farewell = min(self._timeout, _LONGEST_FAREWELL)
            is_over = self._listening and self._mailbox.wait([f"{self._nonce}/over"], farewell)
            if is_over and self._listening == self.size - 1:  # otherwise a late rank still needs its verdict
                self._mailbox.delete(*map(self._replied_key, range(self._round)))
            self._mailbox.delete(f"{self._nonce}/over", f"{self._nonce}/done", self._beat_key(0))
        return error if isinstance(error, RankError) else failure and failures.as_error(failure)


class FollowerCollective(_StoreCollective):
    _verdict: RankError | None = None
    _listening: int | None = None
    _envelope: dict[str, Any]

    def gather(self, report: Any) -> list[Any]:
        self._post({"call": self._name, "report": report})
        return []

    def scatter(self, replies: Sequence[Any]) -> Any:
        while True:
            reply_key = self._key("reply", self.rank)
            self._await_leader(self._replied_key(self._round))
            (envelope,) = self._mailbox.get([reply_key])
            self._mailbox.delete(reply_key, self._key("report", self.rank))
            if "superseded" not in envelope:
                break
            self._nonce = None
            self._post(self._envelope)
        self._round, self._has_reported = self._round + 1, False
        self._listening = envelope.get("listening", self.size - 1)
        if "error" in envelope:
            self._verdict = failures.as_error(Failure(*envelope["error"]))
            raise self._verdict
        return envelope["reply"]

    def _post(self, envelope: dict[str, Any]) -> None:
        if self._nonce is None:
            self._await_leader(_OPEN)
            (self._nonce,) = self._mailbox.get([_OPEN])
        self._envelope = envelope
        self._mailbox.put({self._key("report", self.rank): envelope})
        self._has_reported = True

    def _await_leader(self, key: str) -> None:
        if self._wait_for({0: key}):
            self._listening = None
            self._verdict = failures.as_error(failures.combine({self.members[0]: self._silence(key != _OPEN)}))
            raise self._verdict

    def _finish(self, error: BaseException | None) -> RankError | None:
        if isinstance(error, StoreLostError):
            return self._store_lost()
        if error is not None and self._verdict is None:
            report = {"call": self._name, "error": failures.describe(error)}
            if not isinstance(error, Exception):  # Ctrl-C waits for nobody
                if self._nonce is not None:
                    self._round += self._has_reported
                    self._post({**report, "left": True})
                return None
            with suppress(RankError):
                self._post(report)
                self.scatter([])
        if self._listening is not None:
            with suppress(StoreLostError):  # rank 0 may exit at any moment now
                self._mailbox.delete(self._beat_key(self.rank))
                if self._mailbox.add(f"{self._nonce}/done", 1) == self._listening:
                    self._mailbox.put({f"{self._nonce}/over": True})
        return self._verdict
