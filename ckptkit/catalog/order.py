"""The order in which a run's checkpoints are preferred, and the one policy for falling back along it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum
from itertools import tee
from typing import TypeVar

from ckptkit.catalog.names import Slot
from ckptkit.catalog.notes import read_notes
from ckptkit.catalog.records import Checkpoint, Committed, Record
from ckptkit.catalog.run import Run
from ckptkit.formats.lineage import RollBack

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
    return standing_of(checkpoint) is Standing.GOOD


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


def by_preference(newest_first: Iterable[Slot], roll_backs: Sequence[RollBack]) -> Iterator[tuple[Slot, bool]]:
    """Pair each slot with whether it was abandoned, and put those last: going back never jumps forward."""
    abandoned = []
    lowest = None
    for slot in newest_first:
        is_rolled_over = any(slot.round < each.next_round and slot > (each.round, each.step) for each in roll_backs)
        if is_rolled_over or (lowest is not None and slot.step > lowest):
            abandoned.append(slot)
        else:
            lowest = slot.step
            yield slot, False
    for slot in abandoned:
        yield slot, True


def preferred_records(run: Run, newest_first: Iterable[Record]) -> Iterator[Record]:
    """A run's checkpoints, the preferred first. It takes no more of `newest_first` than it must."""
    found: dict[Slot, Record] = {}
    for_lineage, placed = tee(record for record in newest_first if record.has_place)

    def slots() -> Iterator[Slot]:
        for record in placed:
            assert record.slot is not None
            found[record.slot] = record
            yield record.slot

    for slot, _ in by_preference(slots(), roll_backs_of(run, for_lineage)):
        yield found[slot]


def roll_backs_of(run: Run, newest_first: Iterable[Record]) -> tuple[RollBack, ...]:
    """The roll-backs that led to the newest round."""
    newest_round = None
    for record in newest_first:
        assert record.slot is not None
        newest_round = record.slot.round if newest_round is None else newest_round
        if record.slot.round < newest_round:
            break
        if isinstance(record, Committed):
            return record.manifest.roll_backs
    notes = read_notes(run) if newest_round else None
    return notes.roll_backs if notes and notes.round == newest_round else ()
