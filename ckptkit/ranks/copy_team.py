"""Sharing one checkpoint's upload among the ranks, through the job's Store.

Rank 0 posts a job with a share for each rank. A rank takes its share by being the first to count it, and rank 0 does
any share that nobody has taken after a moment. So no copy depends on another rank being there.
"""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from ckptkit.errors import CheckpointError
from ckptkit.ranks import message
from ckptkit.ranks.mailbox import Mailbox, StoreLostError
from ckptkit.run import subfolders
from ckptkit.run.copying import copy_files
from ckptkit.run.directory import Run
from ckptkit.run.formats.manifest import FileRecord
from ckptkit.run.records import Committed, Status, read_manifest
from ckptkit.storage import Storage
from ckptkit.storage.progress import Meter

_SECONDS_TO_TAKE = 3.0
_SECONDS_TO_LINGER = 0.5
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5


@message
@dataclass
class Share:
    """One rank's part of a job."""

    name: str
    """The checkpoint's folder in the run's directory."""
    target: str
    """Its folder in the mirror."""
    files: list[str]


class Team:
    """The ranks of one manager, as one of them sees them. All have the same `nonce`."""

    def __init__(
        self, mailbox: Mailbox, nonce: str, rank: int, size: int, timeout: float, home: Run, mirror: Run
    ) -> None:
        self.rank = rank
        self.wakes = 0
        """The saves so far. The other ranks look for work until rank 0 has dealt with as many."""
        self._mailbox, self._nonce, self._size, self._timeout = mailbox, nonce, size, timeout
        self._home, self._mirror = home, mirror
        self._job = self._rested = 0
        self._helper: threading.Thread | None = None
        self._counting, self._woken = threading.Lock(), threading.Event()
        self._is_closing = False

    def wake(self, keep_alive: object) -> None:
        """On every rank, after a save. `keep_alive` lives for as long as this rank looks for work."""
        with self._counting:
            self.wakes, self._is_closing = self.wakes + 1, False
            if self.rank and self._helper is None:
                helper = threading.Thread(target=self._help_out, args=(keep_alive,), name="ckptkit-mirror", daemon=True)
                helper.start()
                self._helper = helper
        self._woken.set()

    def rest(self, wakes: int, failure: BaseException | None = None) -> None:
        """For rank 0: let the others stop looking for work, unless there has been another save."""
        with self._counting:
            more, self._rested = wakes - self._rested, max(wakes, self._rested)
        with suppress(StoreLostError):
            if more > 0:
                self._mailbox.add(self._key(0, "rested", 0), more)

    def close(self) -> None:
        """Return once no rank is looking for work. Rank 0 may host the Store, and must not take it from under them."""
        self._is_closing = True
        self._woken.set()
        if (helper := self._helper) is not None:
            helper.join()
        if self.rank == 0:
            self.rest(self.wakes)
            deadline, all_left = time.monotonic() + _SECONDS_TO_TAKE, self.wakes * (self._size - 1)
            with suppress(StoreLostError):
                while self._mailbox.add(self._key(0, "left", 0), 0) < all_left and time.monotonic() < deadline:
                    time.sleep(_SHORTEST_PAUSE)

    def copy(self, source: Committed, files: list[FileRecord], storage: Storage, directory: str, meter: Meter) -> None:
        """For rank 0: `copy_files`, on all ranks. It returns or raises only once no rank is writing any more."""
        if self._rested >= self.wakes:  # a later try, for which nobody is looking
            copy_files(source, files, storage, directory, meter)
            return
        shares, job = _divide(files, self._size), self._job + 1
        try:
            name, target = source.storage.split(source.path)[1], storage.split(directory)[1]
            posts = {
                self._key(job, "share", rank): Share(name, target, [each.name for each in share])
                for rank, share in shares.items()
                if rank
            }
            self._mailbox.put(posts)
            self._job = self._mailbox.add(self._key(0, "jobs", 0), 1)
        except StoreLostError:
            copy_files(source, files, storage, directory, meter)
            return
        posted, others = time.monotonic(), [rank for rank in shares if rank]
        failure: BaseException | None = None
        try:
            copy_files(source, shares.get(0, []), storage, directory, meter)
        except BaseException as error:
            failure = error
        for rank in others:
            while not failure and time.monotonic() < posted + _SECONDS_TO_TAKE and not self._is_taken(job, rank):
                time.sleep(_SHORTEST_PAUSE)
            try:
                # Whatever kept another rank from its share, rank 0 finds out for itself whether it is in the way here.
                is_done = self._was_done_by_its_rank(job, rank, meter) and _are_there(shares[rank], storage, directory)
                if not is_done and not failure:
                    copy_files(source, shares[rank], storage, directory, meter)
                elif not failure:
                    meter.advance(sum(file.size for file in shares[rank]))
            except BaseException as error:
                failure = failure or error
        if failure is not None:
            raise failure

    def _help_out(self, keep_alive: object) -> None:
        """For any other rank: do this rank's share of each job, until rank 0 rests, or the jobs stop after `close`."""
        pause, quiet_since, mailbox = _SHORTEST_PAUSE, time.monotonic(), self._mailbox
        with suppress(StoreLostError):
            while not self._leaves(mailbox.add(self._key(0, "rested", 0), 0), quiet_since):
                if (job := mailbox.add(self._key(0, "jobs", 0), 0)) != self._job:
                    self._job = job
                    self._do_share(job)
                elif not self._woken.wait(pause):
                    pause = min(1.5 * pause, _LONGEST_PAUSE)
                    continue
                self._woken.clear()
                pause, quiet_since = _SHORTEST_PAUSE, time.monotonic()

    def _leaves(self, rested: int, quiet_since: float) -> bool:
        with self._counting:
            if rested < self.wakes and not (self._is_closing and time.monotonic() > quiet_since + _SECONDS_TO_LINGER):
                return False
            more, self._rested = self.wakes - self._rested, self.wakes
            self._mailbox.add(self._key(0, "left", 0), more)
            self._helper = None
            return True

    def _do_share(self, job: int) -> None:
        directory, mirror = self._home, self._mirror
        key = self._key(job, "share", self.rank)
        if not self._mailbox.has(key) or self._mailbox.add(self._key(job, "taken", self.rank), 1) != 1:
            return
        (share,), is_done = self._mailbox.get([key]), False
        beat = Meter(on_advance=lambda: self._beat(job))
        with suppress(OSError, CheckpointError):  # rank 0 then tries it, and reports what goes wrong
            path = directory.storage.join(directory.path, share.name)
            target = mirror.storage.join(mirror.path, share.target)
            source = Committed(
                directory.storage, path, None, Status.COMMITTED, manifest=read_manifest(directory.storage, path)
            )
            mirror.storage.make_dir(target)
            files = [file for file in source.files if file.name in share.files]
            with subfolders.writing(mirror.storage, target, share.files):
                copy_files(source, files, mirror.storage, target, beat)
            mirror.storage.sync_dir(target)  # rank 0's sync does not reach the names that another machine has made
            is_done = True
        self._mailbox.put({self._key(job, "done", self.rank): is_done})

    def _beat(self, job: int) -> None:
        self._mailbox.add(self._key(job, "taken", self.rank), 1)

    def _is_taken(self, job: int, rank: int) -> bool:
        with suppress(StoreLostError):
            return self._mailbox.add(self._key(job, "taken", rank), 0) > 0
        return True

    def _was_done_by_its_rank(self, job: int, rank: int, meter: Meter) -> bool:
        """Wait for a rank that has taken its share, for as long as it makes progress."""
        taken, done, mailbox = self._key(job, "taken", rank), self._key(job, "done", rank), self._mailbox
        with suppress(StoreLostError):
            beats, alive_at = mailbox.add(taken, 1), time.monotonic()
            while beats > 1 and not mailbox.has(done) and time.monotonic() < alive_at + self._timeout:
                time.sleep(2 * _SHORTEST_PAUSE)
                meter.advance()
                if (now := mailbox.add(taken, 0)) != beats:
                    beats, alive_at = now, time.monotonic()
            is_done = mailbox.has(done) and mailbox.get([done])[0]
            mailbox.delete(self._key(job, "share", rank), done, *[taken] * (beats > 1))
            return bool(is_done)
        return False

    def _key(self, job: int, kind: str, rank: int) -> str:
        return f"{self._nonce}/mirror/{job}/{kind}/{rank}"


def _are_there(files: Sequence[FileRecord], storage: Storage, directory: str) -> bool:
    """Whether this rank sees the files. Another machine may have a disk of its own under the mirror's path."""
    with suppress(FileNotFoundError):
        return all(storage.stat(subfolders.path_in(storage, directory, file.name)).size == file.size for file in files)
    return False


def _divide(files: Sequence[FileRecord], size: int) -> dict[int, list[FileRecord]]:
    """A rank's own files go to that rank, and each other file to the rank that has the least so far."""
    shares: dict[int, list[FileRecord]] = {}
    loads = [0] * size
    for file in sorted(files, key=lambda file: (file.rank is None, -file.size)):
        rank = loads.index(min(loads)) if file.rank is None else file.rank % size
        shares.setdefault(rank, []).append(file)
        loads[rank] += file.size
    return shares
