"""The one order of a run's checkpoints, in whichever places they lie, and the one policy for falling back along it."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from enum import Enum
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar, cast

from ckptkit.run import abandonment, metric_files, names
from ckptkit.run.abandonment import Abandoned, LostRound, has_seen
from ckptkit.run.directory import Run
from ckptkit.run.formats.lineage import History
from ckptkit.run.names import Naming, Slot
from ckptkit.run.notes import RunNotes, read_notes
from ckptkit.run.records import Checkpoint, Committed, Record, Status, is_usable
from ckptkit.run.rules import Best, best_of
from ckptkit.storage.thread_locks import cached_property

T = TypeVar("T")


class Standing(Enum):
    """What a checkpoint is worth to a resume."""

    GOOD = "good"
    HAS_NAN = "has NaN"
    WEIGHTS_ONLY = "weights only"
    DAMAGED = "damaged"
    UNREADABLE = "unreadable"


def standing_of(checkpoint: Checkpoint | None) -> Standing:
    """What a checkpoint is worth to a resume. The argument is None for a damaged one."""
    if checkpoint is None:
        return Standing.DAMAGED
    if checkpoint.weights_only:
        return Standing.WEIGHTS_ONLY
    return Standing.HAS_NAN if checkpoint.has_nan else Standing.GOOD


def is_good(checkpoint: Checkpoint | None) -> bool:
    """Whether its standing is GOOD. A save asks this of each checkpoint, for which `standing_of` is too slow."""
    return checkpoint is not None and not (checkpoint.weights_only or checkpoint.has_nan)


def fallback_order(preferred_first: Iterable[T], standing: Callable[[T], Standing]) -> Iterator[T]:
    """The checkpoints that a resume tries, in turn: the good ones, and then those with NaN.

    An unreadable checkpoint is the last, and its caller must raise: an older one would hide the cause.
    """
    with_nan = []
    for item in preferred_first:
        worth = standing(item)
        if worth in (Standing.GOOD, Standing.UNREADABLE):
            yield item
        if worth is Standing.UNREADABLE:
            return
        if worth is Standing.HAS_NAN:
            with_nan.append(item)
    yield from with_nan


class Listing(NamedTuple):
    """What one look at one place found."""

    records: Mapping[Slot, Record]
    """Those that were ever committed."""
    notes: RunNotes | None = None


class Order:
    """A run's checkpoints, the preferred first: a pure function of its places' listings, of which the nearest is first.

    What was abandoned comes last. Of the rest the furthest step wins, and of equals the later written.
    remembered: what is known of the run's history from checkpoints that are no longer whole.
    """

    def __init__(self, listings: Sequence[Listing], remembered: Iterable[History] = ()) -> None:
        self.copies: dict[str, list[Committed]] = {}
        """By id, the copies of each checkpoint, the nearest first."""
        unread: list[tuple[Record, Listing]] = []
        for listing in listings:
            for record in listing.records.values():
                if isinstance(record, Committed):
                    self.copies.setdefault(record.id, []).append(record)
                else:
                    unread.append((record, listing))
        committed = [each[0] for each in self.copies.values()]
        lost = list(filter(None, map(_lost_round, listings))) if unread else []
        self.latest_first = sorted(committed, key=attrgetter("clock"), reverse=True)
        self.heads = abandonment.heads_of(self.latest_first)
        lineages = filter(None, (head.manifest.lineage for head in self.heads))
        histories = [*(each.history for each in lineages), *(each.history for each in lost), *remembered]
        self.history = abandonment.merged(histories)
        self.abandoned_by_name = abandonment.abandoned_by_name(committed, self.heads, lost)
        self.abandoned = abandonment.find_abandoned(committed, self.history, self.abandoned_by_name)
        self.committed = self._in_order(committed)
        """The nearest copy of each checkpoint whose manifest could be read."""
        self._unread, self.listings = unread, listings

    @classmethod
    def of(cls, run: Run, records: Mapping[Slot, Record] | None = None) -> "Order":
        """The order in one directory by itself."""
        placed = {
            slot: each for slot, each in (run.records() if records is None else records).items() if each.has_place
        }
        needs_notes = not all(isinstance(each, Committed) for each in placed.values())
        return cls([Listing(placed, read_notes(run) if needs_notes else None)])

    def updated(self, listings: Sequence[Listing]) -> "Order":
        """The order of a later look at the places. After an ordinary save or a deletion it looks at no other record."""
        if not (len(listings) == 1 and self._is_one_line):
            return Order(listings)
        before, now, (head,) = self.listings[0].records, listings[0].records, self.heads
        gone = [each for slot, each in before.items() if now.get(slot) is not each]
        come = [now[slot] for slot in now.keys() - before.keys()]
        newest = come[0] if come else head
        is_ordinary = len(come) <= 1 and len(now) == len(before) - len(gone) + len(come) and head.slot in now
        if not (is_ordinary and isinstance(newest, Committed) and (newest is head or _is_next(newest, head))):
            return Order(listings)
        later = copy.copy(self)
        later.listings, later.heads, later.copies = listings, [newest], {**self.copies, newest.id: [newest]}
        kept = self.committed
        if gone:
            gone_ids = set(map(id, gone))
            kept = [each for each in kept if id(each) not in gone_ids]
            for each in gone:
                del later.copies[cast(Committed, each).id]
        later.latest_first = later.committed = kept if newest is head else [newest, *kept]
        return later

    @cached_property
    def _is_one_line(self) -> bool:
        """Whether there is one place, in which each checkpoint has a higher step and a later clock than the last."""
        if len(self.listings) != 1 or len(self.heads) != 1 or self.abandoned or self._unread:
            return False
        in_turn = all(a.progress[0] > b.progress[0] and a.clock > b.clock for a, b in pairwise(self.committed))
        is_each_once = len(self.committed) == len(self.listings[0].records)
        return in_turn and is_each_once and all(each.has_clock for each in self.committed)

    def __iter__(self) -> Iterator[Record]:
        """Each checkpoint once, with its other copy as its twin; and those without a readable manifest."""
        ranked: list[tuple[tuple[bool, float, float], Record]] = [(self._rank(each), each) for each in self.committed]
        ranked += ((self._rank_by_name(record, listing), record) for record, listing in self._unread)
        for _, record in sorted(ranked, key=lambda pair: pair[0], reverse=True):
            yield self.united(record) if isinstance(record, Committed) else record

    @property
    def highest_round(self) -> int:
        return max((slot.round for listing in self.listings for slot in listing.records), default=0)

    def repeats_a_step(self) -> bool:
        """Whether any step was saved twice, or any checkpoint has a second copy."""
        if self._is_one_line:
            return False
        steps = dict(map(attrgetter("progress"), self.committed))
        return len(steps) < sum(map(len, self.copies.values()))

    def including(self, record: Committed) -> "Order":
        """The order if a checkpoint that lies outside the run's places were among them."""
        return Order([*self.listings, Listing({record.own_slot: record})])

    def in_place(self, records: Mapping[Slot, Record]) -> list[Committed]:
        """The checkpoints of one place that have a readable manifest, in the run's order."""
        if len(self.listings) == 1 and records is self.listings[0].records and len(records) == len(self.committed):
            return self.committed
        committed = [each for each in records.values() if isinstance(each, Committed) and each.id in self.copies]
        return self._in_order(sorted(committed, key=attrgetter("slot"), reverse=True))

    def united(self, record: Committed) -> Committed:
        """The copy to read first, with another as its twin. A missing or cut file is damage only if both lack it."""
        first, *others = sorted(self.copies[record.id], key=lambda each: len(each.files), reverse=True)
        return as_twins(first, others[0]) if others else first

    def best(self, rule: Best, *, even_damaged: bool = False) -> list[Committed]:
        """The winners by a rule, the best first. As everywhere in the order, what was abandoned comes last."""
        usable = {each.id: each for each in map(self.united, self.committed) if even_damaged or is_usable(each)}
        checkpoints = {key: each.checkpoint for key, each in usable.items()}
        return [usable[key] for key in best_of(checkpoints, rule, self.abandoned)]

    def recorded_rules(self) -> list[Best]:
        """The Best rules of the run's latest writer that had any."""
        latest = max((each for each in self.committed if each.manifest.best), key=lambda each: each.clock, default=None)
        recorded: Any = latest.manifest.best if latest else ()
        return [Best(metric, mode) for metric, mode in recorded]

    def oldest_first(self) -> list[Record]:
        """For people: by round and step, except that the first in the order comes last."""
        records = list(self)
        newest = next((each for each in records if isinstance(each, Committed)), None)
        records.sort(key=lambda each: (each.own_slot, each.clock) if isinstance(each, Committed) else (each.slot, 0))
        return sorted(records, key=lambda each: each is newest) if len(self.heads) > 1 else records

    def losers(self, winner: Committed) -> list[Committed]:
        """The good checkpoints that a resume from `winner` leaves behind on other lines."""
        if len(self.heads) < 2:
            return []
        living = (each for each in self.committed if each.id not in self.abandoned and is_good_record(each))
        return [each for each in living if not has_seen(winner, each) and not has_seen(each, winner)]

    def witnesses(self) -> set[str]:
        """The ids of the checkpoints without which a roll-back would be forgotten, and so undone."""
        found = set()
        for head in self.heads:
            lineage = head.manifest.lineage
            knows_last = lineage is not None and 0 < lineage.history.last_roll_back == self.history.last_roll_back
            if knows_last or (self.abandoned_by_name and head.own_slot.round):
                found.add(head.id)
        return found

    def is_rolled_back(self, record: Committed) -> bool:
        return self.abandoned.get(record.id) is Abandoned.ROLLED_BACK

    def _in_order(self, records: list[Committed]) -> list[Committed]:
        return sorted(records, key=self._rank if self.abandoned else attrgetter("progress"), reverse=True)

    def _rank(self, record: Committed) -> tuple[bool, float, float]:
        return record.id not in self.abandoned, record.manifest.step, record.clock

    def _rank_by_name(self, record: Record, listing: Listing) -> tuple[bool, float, float]:
        """Without a manifest only the name can tell, and it errs on the side of being heard of."""
        assert record.slot is not None
        number, step, naming = record.slot
        if naming is Naming.TRAINER:
            return number >= 0, step, 0
        neighbours = [each.own_slot for each in listing.records.values() if isinstance(each, Committed)]
        if any(each.round > number and each.step <= step for each in neighbours):
            return False, step, 0
        if not self.committed or number > self.committed[0].own_slot.round:  # it may hold a roll-back
            return True, math.inf, number
        return True, step, 0


def _is_next(record: Committed, head: Committed) -> bool:
    """Whether the writer of a head simply went on from it, so that nothing changes for the checkpoints before."""
    ours, theirs = record.manifest.lineage, head.manifest.lineage
    if ours is None or theirs is None or not record.has_clock:
        return False
    own_count = {ours.writer: theirs.saves_seen.get(ours.writer, 0) + 1}
    knows_the_same = (ours.writer, ours.history, ours.saves_seen) == (
        theirs.writer,
        theirs.history,
        theirs.saves_seen | own_count,
    )
    is_further = record.manifest.step > head.manifest.step and record.clock > head.clock
    return knows_the_same and is_further and not abandonment.find_abandoned([record], ours.history, ())


def is_good_record(record: Record) -> bool:
    return is_usable(record) and is_good(record.checkpoint)


def as_twins(first: Committed, second: Committed) -> Committed:
    faulty_there = {problem.file for problem in second.problems}
    shared = {file.name for file in second.files}
    problems = tuple(each for each in first.problems if each.file in faulty_there or each.file not in shared)
    entries = dict(first.entries)
    if names.DAMAGED_NOTE not in second.entries and len(second.files) == len(first.files):
        entries.pop(names.DAMAGED_NOTE, None)
    if names.PINNED_NOTE in second.entries:
        entries[names.PINNED_NOTE] = second.entries[names.PINNED_NOTE]
    status = Status.DAMAGED if problems else Status.COMMITTED
    added = metric_files.united(first.added, second.added)
    return replace(first, twin=second, added=added, entries=entries, problems=problems, status=status)


def _lost_round(listing: Listing) -> LostRound | None:
    newest, notes = max(listing.records, default=None), listing.notes
    committed = (slot for slot, each in listing.records.items() if isinstance(each, Committed))
    if newest is None or newest.naming is not Naming.OWN or any(slot.round == newest.round for slot in committed):
        return None
    known = notes if notes is not None and notes.round == newest.round else RunNotes()
    return LostRound(newest, known.history, known.round_changes)
