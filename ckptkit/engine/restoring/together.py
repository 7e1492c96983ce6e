"""Choosing a checkpoint on several ranks. Rank 0 names each candidate, and damage that any rank finds rules it out."""

import socket
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from typing import Any, TypeVar

from ckptkit.engine.restoring.wanted import Wanted, not_ours
from ckptkit.errors import DamageError, FormatError, Problem
from ckptkit.ranks import Collective, failures, message
from ckptkit.ranks.visibility import await_sight, eventually, not_shared, probing
from ckptkit.run import names
from ckptkit.run.checked import IncompleteFileError
from ckptkit.run.choice import Candidate, OneCheckpoint, Search
from ckptkit.run.directory import Run
from ckptkit.run.order import Listing, Order
from ckptkit.run.parts import OnAnotherNodeError
from ckptkit.run.places import Places
from ckptkit.run.records import Committed, Status, inspect, read_manifest
from ckptkit.run.subfolders import path_in
from ckptkit.storage import Entry

T = TypeVar("T")

_LONGEST_GRACE = 3.0
_NOT_THERE = Problem(names.MANIFEST, "the file is missing")


@message
@dataclass
class Offer:
    """The checkpoint that every rank is to try next."""

    copies: list[Any]
    """Where it is to be read, and where its twin lies if it has one: the number of a place, and a name there."""
    checksum: str
    is_thinned: bool
    warnings: list[str]
    is_before_nan: bool


@dataclass(frozen=True)
class Attempt:
    """All ranks' try at one candidate."""

    call: Collective
    run: Run
    record: Committed
    warnings: list[str]
    """To give if it succeeds."""
    ranks_on_host: int
    is_before_nan: bool

    def on_every_rank(self, work: Callable[[], T]) -> T:
        """Do a stage of the work. If any rank finds damage, all raise the same DamageError."""
        return _on_every_rank(self.call, self.run, self.record if self.call.is_leader else None, work)


class Attempts:
    """The candidates of one restore, on every rank. The caller stops at the first that works, or reports its damage."""

    def __init__(self, call: Collective, places: Places, wanted: Wanted) -> None:
        self.order = Order([Listing({})])
        """On rank 0: the run's order when the latest candidate was chosen."""
        self.damaged: set[str] = set()
        self._call, self._places, self._wanted = call, places, wanted
        self._runs = [wanted.run] if wanted.is_elsewhere else [place.run for place in places.all]
        self._search: Search | OneCheckpoint | None = None

    def __iter__(self) -> Iterator[Attempt]:
        """It ends only on a first run."""
        call, run, ranks_on_host = self._call, self._wanted.run, self._meet()
        self._find_disks()
        candidates = self._candidates()
        while True:
            candidate = self._next(candidates) if call.is_leader else None
            if (offer := call.broadcast(candidate and self._offer(candidate))) is None:
                return
            own = candidate and candidate.record
            try:
                record = _on_every_rank(call, run, own, lambda: own or self._look_for(offer))  # noqa: B023
            except DamageError as damage:
                self.rule_out(own, damage)
            else:
                yield Attempt(call, run, record, offer.warnings, ranks_on_host, offer.is_before_nan)

    def rule_out(self, record: Committed | None, damage: DamageError) -> None:
        self._call.gather(None)
        if record is not None and self._search is not None:
            self._note(self._search, record, damage)

    def mend_own_disk(self, record: Committed, damaged_files: list[str]) -> None:
        """After a read: rewrite the damage on a disk that rank 0 does not see."""

    def close(self) -> None:
        """Release what the search has needed."""

    def _next(self, candidates: Iterator[Candidate]) -> Candidate | None:
        return next(candidates, None)

    def _note(self, search: Search | OneCheckpoint, record: Committed, damage: DamageError) -> None:
        if search.rule_out(record, damage):
            self.damaged.add(record.id)
            if (place := self._places.place_of(record)) is not None:
                place.note_damaged(record, damage)

    def _meet(self) -> int:
        """Check that the ranks mean the same. Returns how many are on this rank's machine."""
        call = self._call
        reports = call.gather([self._places.describe_others(), str(self._wanted), socket.gethostname()])
        call.require_same("the mirror", [each[0] for each in reports])
        call.require_same("what to read", [each[1] for each in reports])
        crowding = Counter(host for _, _, host in reports)
        return int(call.scatter([crowding[host] for _, _, host in reports]))

    def _find_disks(self) -> None:
        """Check that the ranks share the directory. It ends with a `gather`."""
        call, home = self._call, self._places.home.run
        call.gather(None)
        with probing(call, home) as probe:
            if (shown := call.broadcast(probe)) is not None:
                await_sight(call, home, home.storage.join(home.path, shown))
            call.gather(None)

    def _candidates(self) -> Iterator[Candidate]:
        wanted, patience = self._wanted, min(self._call.patience, _LONGEST_GRACE)
        if wanted.name is not None:
            self._search = OneCheckpoint(wanted.find_named(self._look()))
        elif wanted.is_elsewhere:
            self._look()
            self._search = Search(wanted.run.path, lambda: Order.of(wanted.run), patience=patience)
        else:
            wanted.run.refuse_checkpoint_directory()
            self._search = Search(wanted.run.path, self._look, step=wanted.step, patience=patience)
        for candidate in self._search:
            if candidate.record.problems:
                self._note(self._search, candidate.record, DamageError(*candidate.record.problems))
            else:
                yield candidate
        if wanted.is_elsewhere:
            raise not_ours(wanted.run.path)
        self._places.require_nothing_lost()

    def _look(self) -> Order:
        wanted = self._wanted
        slot = None if wanted.is_elsewhere or wanted.name is None else names.parse_slot(wanted.name)
        step = slot.step if slot else wanted.step
        self.order = self._places.look() if step is None else self._places.look_for(step)
        return self.order

    def _offer(self, candidate: Candidate) -> Offer:
        record, storages = candidate.record, [run.storage for run in self._runs]
        copies = []
        for each in filter(None, (record, record.twin)):
            run = self._runs[number := storages.index(each.storage)]
            is_in_slot = each.slot is not None and run.path_of(each.slot) == each.path
            copies.append([number, each.slot.name if each.slot and is_in_slot else run.storage.split(each.path)[1]])
        is_thinned = names.THINNED_NOTE in record.entries
        return Offer(copies, record.manifest.checksum, is_thinned, candidate.warnings, candidate.is_before_nan)

    def _look_for(self, offer: Offer) -> Committed:
        runs = ((self._runs[number], name) for number, name in offer.copies)
        (storage, path), *others = ((run.storage, path_in(run.storage, run.path, name)) for run, name in runs)
        with suppress(FormatError, FileNotFoundError):  # rank 0 found it intact, so this would be a stale view
            if (manifest := read_manifest(storage, path)).checksum == offer.checksum:
                # Not a listing: with thousands of ranks, each would look at every other's files.
                entries, slot = (
                    {names.THINNED_NOTE: Entry(0)} if offer.is_thinned else {},
                    names.parse_slot(offer.copies[0][1]),
                )
                record = Committed(storage, path, slot, Status.COMMITTED, entries, manifest=manifest)
                return replace(record, twin=next((replace(record, storage=s, path=p) for s, p in others), None))
        raise IncompleteFileError(_NOT_THERE)


def _on_every_rank(call: Collective, run: Run, leaders_record: Committed | None, work: Callable[[], T]) -> T:
    results: list[T] = []
    problems: list[Any] = []

    def try_once() -> bool:
        """Do the work, and return False if a file can't be seen yet."""
        try:
            results.append(work())
        except DamageError as damage:
            if isinstance(damage, IncompleteFileError) and not (call.is_leader or call.disks.are_several):
                return False
            problems.extend(map(astuple, damage.problems))
        except OnAnotherNodeError as error:
            if not call.disks.are_several:
                raise
            problems.append(astuple(Problem(error.file, "it lies on another node")))
        return True

    has_seen_all = try_once() if call.is_leader else eventually(call, try_once)
    outcomes = call.gather(problems if has_seen_all else None)
    verdict = call.broadcast(leaders_record and _all_problems(call, run, leaders_record, outcomes))
    if verdict:
        raise DamageError(*(Problem(file, text, tuple(tensors)) for file, text, tensors in verdict))
    return results[0]


def _all_problems(call: Collective, run: Run, record: Committed, outcomes: Sequence[Any]) -> list[Any]:
    """What the ranks found. An outcome of None is from a rank that never saw some file."""
    problems = [(file, text, tuple(tensors)) for each in outcomes for file, text, tensors in each or ()]
    if blind := [call.members[rank] for rank, each in enumerate(outcomes) if each is None]:
        now = inspect(record.storage, record.path)
        if isinstance(now, Committed) and now.files == record.files and not now.problems:  # neither pruned nor damaged
            raise failures.as_error(failures.combine(dict.fromkeys(blind, failures.Failure(not_shared(call, run)))))
        problems += map(astuple, now.problems or [_NOT_THERE])
    return list(dict.fromkeys(problems))
