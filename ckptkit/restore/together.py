"""Choosing a checkpoint on several ranks. Rank 0 names each candidate, and damage that any rank finds rules it out."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from typing import Any, TypeVar

from ckptkit.catalog import names
from ckptkit.catalog.checked import IncompleteFileError
from ckptkit.catalog.choice import Choice
from ckptkit.catalog.records import Committed, Status, inspect, read_manifest
from ckptkit.catalog.run import Run
from ckptkit.errors import DamageError, FormatError, Problem
from ckptkit.ranks import Collective, failures, message
from ckptkit.ranks.visibility import eventually, not_shared
from ckptkit.storage import Entry

T = TypeVar("T")

_LONGEST_GRACE = 3.0
_NOT_THERE = Problem(names.MANIFEST, "the file is missing")


@message
@dataclass
class Candidate:
    """The checkpoint that every rank is to try next."""

    name: str
    checksum: str
    is_thinned: bool
    places: list[int]
    """Where it is to be read, and where its twin lies if it has one: 0 for the directory, 1 for the mirror."""


@dataclass(frozen=True)
class Attempt:
    """All ranks' try at one candidate."""

    call: Collective
    run: Run
    record: Committed

    def on_every_rank(self, work: Callable[[], T]) -> T:
        """Do a stage of the work. If any rank finds damage, all raise the same DamageError."""
        return _on_every_rank(self.call, self.run, self.record if self.call.is_leader else None, work)


def choose_together(
    call: Collective,
    runs: Sequence[Run],
    read: Callable[[Attempt], T],
    choose: Callable[[Run, Callable[[Committed], T]], Choice[T] | None],
) -> Choice[T] | None:
    """Choose a checkpoint that every rank can read.

    Rank 0 runs `choose`, and every rank `read`s each checkpoint that it tries. Call it after a `gather`.
    runs: the directory, and its mirror if it has one.
    """
    run = runs[0]

    def lead(record: Committed) -> T:
        if record.problems:
            raise DamageError(*record.problems)
        name, is_thinned = record.storage.split(record.path)[1], names.THINNED_NOTE in record.entries
        places = [int(each.storage is not run.storage) for each in (record, record.twin) if each is not None]
        call.broadcast(Candidate(name, record.manifest.checksum, is_thinned, places))
        try:
            _on_every_rank(call, run, record, lambda: None)  # meanwhile the others look for it
            result = read(Attempt(call, run, record))
        except DamageError:
            call.gather(None)
            raise
        call.gather(None)
        return result

    if call.is_leader:
        choice = choose(replace(run, patient_until=time.monotonic() + min(call.patience, _LONGEST_GRACE)), lead)
        call.broadcast(choice and choice.warnings)
        return choice
    found: list[tuple[Committed, T]] = []
    while isinstance(order := call.broadcast(None), Candidate):
        found.clear()
        with suppress(DamageError):
            record = _on_every_rank(call, run, None, lambda: _look_for(runs, order))
            found.append((record, read(Attempt(call, run, record))))
        call.gather(None)
    return None if order is None else Choice(*found[0], order)


def _look_for(runs: Sequence[Run], candidate: Candidate) -> Committed:
    (storage, path), *others = (
        (runs[place].storage, runs[place].storage.join(runs[place].path, candidate.name)) for place in candidate.places
    )
    with suppress(FormatError, FileNotFoundError):  # rank 0 found it intact, so this would be a stale view
        if (manifest := read_manifest(storage, path)).checksum == candidate.checksum:
            # Not a listing: with thousands of ranks, each would look at every other's files.
            entries = {names.THINNED_NOTE: Entry(0)} if candidate.is_thinned else {}
            record = Committed(
                storage, path, names.parse_slot(candidate.name), Status.COMMITTED, entries, manifest=manifest
            )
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
            if isinstance(damage, IncompleteFileError) and not call.is_leader:
                return False
            problems.extend(map(astuple, damage.problems))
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
