"""One checkpoint's upload from several disks, through the job's Store.

Rank 0 asks each disk's owner which files it has, gives every file to one that has it, and commits. Unlike in
`copy_team`, it can't stand in for the others, so each owner listens on a thread for as long as rank 0 may ask.
"""

import errno
import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass, field
from functools import partial
from typing import Any

from ckptkit.errors import CheckpointError, DamageError, Problem, abbreviate
from ckptkit.ranks import Collective, failures, message
from ckptkit.ranks.failures import Failure
from ckptkit.ranks.mailbox import Mailbox, StoreLostError
from ckptkit.run import census, commit, subfolders
from ckptkit.run.copying import copy_files
from ckptkit.run.directory import Run
from ckptkit.run.formats.manifest import FileRecord
from ckptkit.run.records import Committed, VanishedError, read_record
from ckptkit.storage import Storage
from ckptkit.storage.progress import Meter

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.005, 0.2
_SECONDS_TO_BE_HEARD = 3.0
_LONGEST_SILENCE = 30.0
"""A thread shows each owner's life whatever its upload does, so this need not outlast an outage of the mirror."""


@message
@dataclass
class Errand:
    """Rank 0's request to one owner: to upload these files of a checkpoint, or without any to say which it has."""

    name: str
    checksum: str
    target: str = ""
    files: list[str] = field(default_factory=list)


@message
@dataclass
class ErrandResult:
    files: list[str] = field(default_factory=list)
    """Those that the disk has, or has uploaded."""
    problems: list[Any] = field(default_factory=list)
    """The fields of a Problem, for each file that proved to be damaged."""
    failure: Any = None
    """The fields of a Failure."""
    has_answered: bool = True


class _Watch:
    """Tells whether a counter in the Store still moves."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._count, self._moved_at = seconds, -1, time.monotonic()

    def is_still(self, count: int) -> bool:
        if count != self._count:
            self._count, self._moved_at = count, time.monotonic()
        return time.monotonic() > self._moved_at + self._seconds


class NodeTeam:
    """The owners of a manager's disks, as one rank sees them. All ranks make the same calls of `wake`.

    is_dropped: whether the manager is gone, so that nothing will call `close`.
    """

    def __init__(
        self,
        mailbox: Mailbox,
        nonce: str,
        call: Collective,
        timeout: float,
        runs: tuple[Run, Run],
        is_dropped: Callable[[], bool],
    ) -> None:
        self.rank, self.wakes = call.rank, 0
        self._mailbox, self._nonce, self._members, self._owners = mailbox, nonce, call.members, list(call.disks.ranks)
        self._silence, (self._home, self._mirror), self._is_dropped = min(timeout, _LONGEST_SILENCE), runs, is_dropped
        self._rested = 0
        """The wakes whose checkpoints the mirror is known to have."""
        self._failure: Failure | None = None
        self._asked, self._asking = Counter[int](), threading.Lock()
        self._silent: dict[int, int] = {}
        """For each owner that was given up, its count of beats at that time."""
        self._listener: threading.Thread | None = None
        self._stopping, self._changing = threading.Event(), threading.Lock()
        self._meter = Meter()

    def listen(self, keep_alive: object) -> None:
        """On every rank: answer rank 0 from now on. `keep_alive` lives for as long as this rank does so."""
        with self._changing:
            if self.rank in self._owners and self._listener is None:
                self._stopping.clear()
                self._mailbox.delete(self._key("gone", self.rank))
                listener = threading.Thread(target=self._listen, args=(keep_alive,), name="ckptkit-node", daemon=True)
                listener.start()
                self._listener = listener

    def wake(self, keep_alive: object) -> None:
        """On every rank, after a save: go on listening until the mirror has it, whatever becomes of the manager."""
        self.wakes += 1

    def rest(self, wakes: int, failure: BaseException | None = None) -> None:
        """For rank 0: tell the others how a pass over the mirror has ended. After a failure it will try again."""
        with self._changing, suppress(StoreLostError):
            self._failure = None if failure is None else failures.describe(failure)
            self._rested = self._rested if failure else max(wakes, self._rested)
            self._mailbox.put({self._key("rested", 0): [self._rested, self._failure]})

    def await_mirror(self, meter: Meter, *, until_closed: bool) -> None:
        """For any other owner: wait until the mirror has all saves so far, and raise if rank 0 ends without that.

        until_closed: also wait for rank 0 to close, since its last look may find more to copy.
        """
        if self.rank not in self._owners or self._stopping.is_set():
            return
        watch = _Watch(self._silence)
        with suppress(StoreLostError):
            while not (self._hear_from_rank_0() or watch.is_still(self._beats(0))):
                if self._rested >= self.wakes and not until_closed:
                    break
                meter.follow(self._meter)
                time.sleep(10 * _SHORTEST_PAUSE)
        if self._rested < self.wakes:
            left = Failure(f"ended before the mirror {self._mirror.path} had the newest checkpoint")
            raise failures.as_error(failures.combine({self._members[0]: self._failure or left}))

    def close(self) -> None:
        self._stopping.set()
        if (listener := self._listener) is not None:
            listener.join()

    def copy(self, source: Committed, files: list[FileRecord], storage: Storage, directory: str, meter: Meter) -> None:
        """For rank 0: `copy_files`, from whichever disks have them. A file that one has damaged comes from another."""
        name, checksum = source.storage.split(source.path)[1], source.manifest.checksum
        answers = self._ask(dict.fromkeys(self._owners, Errand(name, checksum)), meter)
        holders: dict[str, list[int]] = {file.name: [] for file in files}
        for owner, answer in answers.items():
            for held in holders.keys() & answer.files:
                holders[held].append(owner)
        left, problems = files, list[Problem]()
        while left:
            if stranded := [file.name for file in left if not holders[file.name]]:
                self._raise_failure(answers)
                if damage := [each for each in problems if each.file in stranded]:
                    raise DamageError(*damage)
                raise VanishedError(f"no node has {abbreviate(stranded, 3)} of {name} any more")
            shares = _divide(left, holders)
            results = self._ask(
                {owner: Errand(name, checksum, directory, each) for owner, each in shares.items()}, meter
            )
            self._raise_failure({owner: each for owner, each in results.items() if each.has_answered})
            answers |= results
            problems += (
                Problem(file, text, tuple(held)) for each in results.values() for file, text, held in each.problems
            )
            for owner, share in shares.items():
                for each in share:
                    holders[each].remove(owner)
            done = {each for result in results.values() for each in result.files}
            by_others = done.difference(shares.get(0, ()))
            meter.advance(sum(file.size for file in left if file.name in by_others))
            left = [file for file in left if file.name not in done]

    def _raise_failure(self, results: Mapping[int, ErrandResult]) -> None:
        if failed := {self._members[owner]: Failure(*each.failure) for owner, each in results.items() if each.failure}:
            raise failures.as_error(failures.combine(failed))

    def _ask(self, errands: Mapping[int, Errand], meter: Meter) -> dict[int, ErrandResult]:
        """Run an errand on each of these disks at once. An owner is waited for as long as it lives."""
        with self._turn_to_ask(meter):
            waiting = {owner: _Watch(self._silence) for owner in errands if owner}
            self._asked.update(list(waiting))
            with suppress(StoreLostError):  # the wait below finds that out
                self._mailbox.put({self._key(f"errand/{self._asked[each]}", each): errands[each] for each in waiting})
            results = {0: self._run(errands[0], meter)} if 0 in errands else {}
            pause = _SHORTEST_PAUSE
            while waiting:
                for owner, watch in list(waiting.items()):
                    if (result := self._result_of(owner, watch)) is not None:
                        results[owner] = result
                        del waiting[owner]
                meter.advance()
                time.sleep(pause if waiting else 0)
                pause = min(1.2 * pause, _LONGEST_PAUSE / 2)
            return results

    @contextmanager
    def _turn_to_ask(self, meter: Meter) -> Iterator[None]:
        """A restore may have to wait for the mirror's thread, and the other ranks must see that it is alive."""
        while not self._asking.acquire(timeout=_LONGEST_PAUSE):
            meter.advance()
        try:
            yield
        finally:
            self._asking.release()

    def _result_of(self, owner: int, watch: _Watch) -> ErrandResult | None:
        key = self._key(f"result/{self._asked[owner]}", owner)
        with suppress(StoreLostError):
            has_left, beats = self._mailbox.has(self._key("gone", owner)), self._beats(owner)
            if self._mailbox.has(key):
                result: ErrandResult = self._mailbox.get([key])[0]
                self._mailbox.delete(key)
                return result
            if not (has_left or beats == self._silent.get(owner) or watch.is_still(beats)):
                return None
            self._silent[owner] = beats
        cause = Failure("has ended or died, and its disk has files that the mirror lacks", "OSError", errno.EHOSTDOWN)
        return ErrandResult(failure=cause, has_answered=False)

    def _listen(self, keep_alive: object) -> None:
        worker, pause = None, _SHORTEST_PAUSE
        with suppress(StoreLostError):
            while not self._stopping.wait(pause):
                has_ended = bool(self.rank) and self._hear_from_rank_0()
                if self._is_dropped() and (has_ended or self._rested >= self.wakes):
                    break
                self._mailbox.add(self._key("beats", self.rank), 1)
                pause = min(1.2 * pause, _LONGEST_PAUSE, self._silence / 8)
                number = self._asked[self.rank] + 1
                if not (worker and worker.is_alive()) and self._mailbox.has(self._key(f"errand/{number}", self.rank)):
                    self._asked[self.rank], pause = number, _SHORTEST_PAUSE
                    worker = threading.Thread(target=self._answer, args=(number,), name="ckptkit-mirror", daemon=True)
                    worker.start()
        with self._changing:
            with suppress(StoreLostError):
                self._take_leave()
            self._listener = None

    def _take_leave(self) -> None:
        """Rank 0 may host the Store, so it gives the others a moment to hear how it has ended."""
        self._mailbox.put({self._key("gone", self.rank): True})
        deadline = time.monotonic() + min(_SECONDS_TO_BE_HEARD, self._silence)
        for owner in self._owners[1:] if self.rank == 0 else ():
            while time.monotonic() < deadline and not self._mailbox.has(self._key("gone", owner)):
                time.sleep(_SHORTEST_PAUSE)

    def _answer(self, number: int) -> None:
        def stop_if_closed() -> None:
            if self._stopping.is_set():
                raise CheckpointError("the manager was closed")

        with suppress(StoreLostError):
            (errand,) = self._mailbox.get([key := self._key(f"errand/{number}", self.rank)])
            self._mailbox.delete(key)
            if self._mailbox.has(self._key(f"errand/{number + 1}", self.rank)):
                return  # rank 0 had given this owner up, and has moved on
            self._meter = Meter(on_advance=stop_if_closed)
            result = self._run(errand, self._meter)
            if errand.files:  # if rank 0 has abandoned the copy meanwhile, these files would look like damage
                commit.withdraw(self._mirror.storage, errand.target, errand.files)
            with self._changing:
                if self._listener is not None:
                    self._mailbox.put({self._key(f"result/{number}", self.rank): result})

    def _run(self, errand: Errand, meter: Meter) -> ErrandResult:
        def copy_one(file: FileRecord, source: Committed) -> None:
            copy_files(source, [file], storage, errand.target, meter)

        result, storage = ErrandResult(), self._mirror.storage
        try:
            if (source := self._home.find(errand.name, errand.checksum)) is None:
                return result
            extras = {file.name for file in source.manifest.extras} - source.part.absent
            if not errand.files:
                return ErrandResult(sorted(census.intact_files(source) | extras))
            storage.make_dir(errand.target)
            with subfolders.writing(storage, errand.target, errand.files):
                for file in itertools.chain(source.files, source.manifest.extras):
                    try:
                        if file.name in errand.files:
                            read_record(source, partial(copy_one, file))
                            result.files.append(file.name)
                    except DamageError as damage:
                        result.problems += map(astuple, damage.problems)
            storage.sync_dir(errand.target)  # rank 0's sync does not reach the names that another machine has made
        except Exception as error:  # rank 0 raises it, once the others have stopped writing
            return ErrandResult(failure=failures.describe(error))
        return result

    def _hear_from_rank_0(self) -> bool:
        """Note how its last pass over the mirror has ended, and return whether it has stopped listening."""
        has_ended = self._mailbox.has(self._key("gone", 0))
        if self._mailbox.has(key := self._key("rested", 0)):
            rested, failure = self._mailbox.get([key])[0]
            self._rested, self._failure = max(rested, self._rested), failure and Failure(*failure)
        return has_ended

    def _beats(self, owner: int) -> int:
        return self._mailbox.add(self._key("beats", owner), 0)

    def _key(self, kind: str, rank: int) -> str:
        return f"{self._nonce}/nodes/{kind}/{rank}"


def _divide(files: Sequence[FileRecord], holders: Mapping[str, list[int]]) -> dict[int, list[str]]:
    """Give each file to the holder that has the least so far, starting with those that leave no choice."""
    shares: dict[int, list[str]] = {}
    loads = Counter[int]()
    for file in sorted(files, key=lambda file: (len(holders[file.name]) > 1, -file.size)):
        owner = min(holders[file.name], key=lambda each: (loads[each], each))
        shares.setdefault(owner, []).append(file.name)
        loads[owner] += file.size
    return shares
