"""Which checkpoint to read: the newest good one, falling back past damage and NaN alone."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

from ckptkit.errors import CheckpointError, CorruptCheckpointError, DamageError, NoCheckpointError, abbreviate
from ckptkit.run import names
from ckptkit.run.directory import MAX_LISTINGS, Run
from ckptkit.run.order import Order, Standing, fallback_order, standing_of
from ckptkit.run.records import Committed, Record, Status, has_vanished

T = TypeVar("T")

_HAS_NAN = "has NaN in its weights or optimizer state"


class Candidate(NamedTuple):
    record: Committed
    warnings: list[str]
    """To give if it turns out to be intact."""
    is_before_nan: bool = False
    """Whether it is taken because a later one has NaN."""


@dataclass(frozen=True)
class Choice(Generic[T]):
    record: Committed
    contents: T
    warnings: list[str]


class Search:
    """The checkpoints to try for one read, in turn. The caller stops at the first that it can read.

    look: gives the run's order as it is now.
    step: the only step to take. It is read whatever it holds.
    weights: whether a weights-only checkpoint is as good as any.
    patience: seconds for which a file that the newest checkpoint lacks may only be late.
    """

    def __init__(
        self,
        path: str,
        look: Callable[[], Order],
        *,
        step: int | None = None,
        weights: bool = False,
        patience: float = 0,
    ) -> None:
        self._path, self._look, self._step, self._weights = path, look, step, weights
        self._patient_until = time.monotonic() + patience
        self._proven: dict[str, DamageError] = {}
        self._has_lost_one = False
        self._damaged: list[str] = []
        self._with_nan: list[Committed] = []
        self._wrong_kind: list[Committed] = []

    def __iter__(self) -> Iterator[Candidate]:
        """It ends only if the run has no checkpoint at all, and raises if none will do."""
        seen_before = None
        for _ in range(MAX_LISTINGS):
            order, records = self._look_patiently()
            self._has_lost_one, self._damaged, self._with_nan, self._wrong_kind = False, [], [], []
            for record in self._in_turn(records):
                if record.path not in self._proven:
                    yield Candidate(record, self._warnings(record, order), bool(self._with_nan))
                if self._has_lost_one:
                    break
                self._damaged.append(f"{record.path} is damaged ({self._proven[record.path]})")
            else:
                # A writer may have committed one and pruned another between our listing and our look.
                if (seen := [(each.path, each.status) for each in records]) == seen_before:
                    self._explain_failure(order)
                    return
                seen_before = seen
        raise CheckpointError(f"the checkpoints in {self._path} are being replaced faster than they can be read")

    def rule_out(self, record: Committed, damage: DamageError) -> bool:
        """Go on after a candidate could not be read. Returns whether it is damaged, and not merely pruned since."""
        self._has_lost_one = has_vanished(record)
        if not self._has_lost_one:
            # A fresh error: the caught one's traceback holds all that was read so far.
            self._proven[record.path] = DamageError(*damage.problems)
        return not self._has_lost_one

    def _look_patiently(self) -> tuple[Order, list[Record]]:
        while True:
            order = self._look()
            records = [each for each in order if each.slot and self._step in (None, each.slot.step)]
            if not any(map(_lacks_files, records[:1])) or time.monotonic() >= self._patient_until:
                return order, records
            time.sleep(0.1)

    def _in_turn(self, records: list[Record]) -> Iterator[Committed]:
        for record in fallback_order(records, self._judge):
            if record.error is not None:
                raise record.error
            assert isinstance(record, Committed)
            yield record
        if self._step is not None:
            of_the_step, self._wrong_kind = self._wrong_kind, []
            yield from of_the_step

    def _judge(self, record: Record) -> Standing:
        """A checkpoint's standing. One that will be passed over is noted, for the warnings and errors."""
        if record.error is not None:
            return Standing.UNREADABLE
        if record.status is Status.DAMAGED or not isinstance(record, Committed):
            self._damaged.append(f"{record.path} is damaged ({DamageError(*record.problems)})")
            return Standing.DAMAGED
        checkpoint = record.checkpoint
        standing = standing_of(
            replace(checkpoint, weights_only=not (record.has_weights or record.tool_entries))
            if self._weights
            else checkpoint
        )
        if standing is not Standing.GOOD:
            (self._with_nan if standing is Standing.HAS_NAN else self._wrong_kind).append(record)
        return standing

    def _warnings(self, record: Committed, order: Order) -> list[str]:
        skipped = [] if record.checkpoint.has_nan else self._with_nan
        reasons = self._damaged + [f"{other.path} {_HAS_NAN}" for other in skipped]
        warnings = [f"{reason}; using step {record.checkpoint.step} instead" for reason in reasons]
        if record.checkpoint.has_nan:
            alone = "; no intact checkpoint is free of it" if self._step is None else ""
            warnings.append(f"{record.path} {_HAS_NAN}{alone}")
        losers = [each.path for each in order.losers(record) if each.path not in self._proven]
        if losers and self._step is None:
            warnings.append(
                f"the run has gone on in more than one way. The furthest line is taken, with {record.path}, and not "
                f"{abbreviate(losers, 3)}. To take another, pass its path to restore()."
            )
        return warnings

    def _explain_failure(self, order: Order) -> None:
        if self._damaged:
            which = "no intact checkpoint" + ("" if self._step is None else f" of step {self._step}")
            others = f" {len(self._wrong_kind)} more are of another kind." if self._wrong_kind else ""
            raise CorruptCheckpointError(
                f"{self._path} has {which} to use: {abbreviate(self._damaged, 5, '; ')}.{others} "
                "Run `ckptkit verify` on it; to start afresh, use another directory."
            )
        if self._wrong_kind and self._weights:
            raise NoCheckpointError(f"no checkpoint in {self._path} was saved with a weights entry")
        if self._wrong_kind:
            raise NoCheckpointError(
                f"{self._path} holds only weights-only checkpoints, and a run cannot resume from those. "
                "Use ckptkit.load_weights, or ask for one by its step."
            )
        if self._step is not None:
            steps = sorted({each.slot.step for each in order if each.slot} - {self._step}, reverse=True)
            raise NoCheckpointError(
                f"{self._path} has no checkpoint of step {self._step} (it has: {abbreviate(steps) or 'none'})"
            )


class OneCheckpoint:
    """A search for one checkpoint, which is never swapped for another."""

    def __init__(self, record: Record) -> None:
        self._record = record

    def __iter__(self) -> Iterator[Candidate]:
        record = self._record
        if record.error is not None:
            raise record.error
        if not record.has_place:
            unfinished = ": its save never finished" if record.status is Status.INCOMPLETE else ""
            raise NoCheckpointError(f"there is no checkpoint in {record.path}{unfinished}")
        if not isinstance(record, Committed):
            raise _damaged(record, DamageError(*record.problems))
        yield Candidate(record, [f"{record.path} {_HAS_NAN}"] if record.checkpoint.has_nan else [])

    def rule_out(self, record: Committed, damage: DamageError) -> bool:
        if has_vanished(record):
            raise NoCheckpointError(f"{record.path} was pruned while it was being read") from None
        raise _damaged(record, damage) from None


def read_one(record: Record, read: Callable[[Committed], T]) -> Choice[T]:
    """Read this checkpoint and no other. `read` finds any file that it needs and lacks."""
    choice = _read_first(OneCheckpoint(record), read)
    assert choice is not None
    return choice


def choose(
    run: Run, read: Callable[[Committed], T], *, step: int | None = None, weights: bool = False
) -> Choice[T] | None:
    """Read the best checkpoint of one directory, or the best save of `step`. None only if there is none at all."""
    return _read_first(Search(run.path, lambda: Order.of(run), step=step, weights=weights), read)


def _read_first(search: Search | OneCheckpoint, read: Callable[[Committed], T]) -> Choice[T] | None:
    for record, warnings, _ in search:
        try:
            return Choice(record, read(record), warnings)
        except DamageError as damage:
            search.rule_out(record, damage)
    return None


def _damaged(record: Record, damage: DamageError) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"{record.path} is damaged ({damage})")


def _lacks_files(record: Record) -> bool:
    return record.status is Status.DAMAGED and (isinstance(record, Committed) or names.MANIFEST not in record.entries)
