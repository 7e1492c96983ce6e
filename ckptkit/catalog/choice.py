"""Which checkpoint to read: the newest good one, falling back past damage and NaN alone."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from ckptkit.catalog.names import Slot
from ckptkit.catalog.order import Standing, fallback_order, preferred_records, standing_of
from ckptkit.catalog.places import Union
from ckptkit.catalog.records import Committed, Record, Status, inspect
from ckptkit.catalog.run import MAX_LISTINGS, Run
from ckptkit.errors import CheckpointError, CorruptCheckpointError, DamageError, NoCheckpointError, abbreviate

T = TypeVar("T")

_HAS_NAN = "has NaN in its weights or optimizer state"


class VanishedError(CheckpointError):
    """A writer pruned the checkpoint while it was being read."""


@dataclass(frozen=True)
class Choice(Generic[T]):
    record: Committed
    contents: T
    warnings: list[str]


def read_record(record: Committed, read: Callable[[Committed], T]) -> T:
    """Call `read` on a checkpoint, and tell damage from its having been deleted or thinned meanwhile."""
    try:
        return read(record)
    except DamageError:
        now = inspect(record.storage, record.path)
        if not now.has_place or (isinstance(now, Committed) and now.files != record.files):
            raise VanishedError(f"{record.path} was pruned while it was being read") from None
        raise


def read_one(record: Record, read: Callable[[Committed], T]) -> Choice[T]:
    """Read this checkpoint and no other. `read` finds any file that it needs and lacks."""
    path = record.path
    if record.error is not None:
        raise record.error
    if not record.has_place:
        unfinished = ": its save never finished" if record.status is Status.INCOMPLETE else ""
        raise NoCheckpointError(f"there is no checkpoint in {path}{unfinished}")
    try:
        if not isinstance(record, Committed):
            raise DamageError(*record.problems)
        contents = read_record(record, read)
    except DamageError as damage:
        raise CorruptCheckpointError(f"{path} is damaged ({damage})") from None
    except VanishedError as error:
        raise NoCheckpointError(str(error)) from None
    return Choice(record, contents, [f"{path} {_HAS_NAN}"] if record.checkpoint.has_nan else [])


def choose(
    run: Run,
    read: Callable[[Committed], T],
    *,
    step: int | None = None,
    weights: bool = False,
    on_damage: Callable[[Committed, DamageError], None] = lambda record, damage: None,
    list_both: Callable[[], Union] | None = None,
) -> Choice[T] | None:
    """Read the best checkpoint, or the best copy of `step`. None only if there is none at all.

    `read` raises DamageError for damage. With `weights`, a weights-only checkpoint is as good as any.
    `list_both` lists a run that has a mirror.
    """
    seen_before = None
    proven: dict[str, DamageError] = {}
    for _ in range(MAX_LISTINGS):
        search = _Search(run, read, step, weights, on_damage, proven, list_both() if list_both else None)
        try:
            choice = search.find()
        except VanishedError:
            continue
        if choice is not None:
            return choice
        # A writer may have committed one and pruned another between our listing and our look.
        if search.seen == seen_before:
            search.explain_failure()
            return None
        seen_before = search.seen
    raise CheckpointError(f"the checkpoints in {run.path} are being replaced faster than they can be read")


@dataclass
class _Search(Generic[T]):
    run: Run
    read: Callable[[Committed], T]
    step: int | None
    weights: bool
    on_damage: Callable[[Committed, DamageError], None]
    proven: dict[str, DamageError]
    both: Union | None
    seen: list[tuple[Slot, Status]] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)
    with_nan: list[Committed] = field(default_factory=list)
    wrong_kind: list[Committed] = field(default_factory=list)

    def find(self) -> Choice[T] | None:
        for record in fallback_order(self._candidates(), self._judge):
            if record.error is not None:
                raise record.error
            assert isinstance(record, Committed)
            if choice := self._try(record):
                return choice
        if self.step is None:
            return None
        of_the_step, self.wrong_kind = self.wrong_kind, []  # a step that was asked for is read, whatever it holds
        return next(filter(None, map(self._try, of_the_step)), None)

    def explain_failure(self) -> None:
        if self.damaged:
            which = "no intact checkpoint" + ("" if self.step is None else f" of step {self.step}")
            others = f" {len(self.wrong_kind)} more are of another kind." if self.wrong_kind else ""
            raise CorruptCheckpointError(
                f"{self.run.path} has {which} to use: {abbreviate(self.damaged, 5, '; ')}.{others} "
                "Run `ckptkit verify` on it; to start afresh, use another directory."
            )
        if self.wrong_kind and self.weights:
            raise NoCheckpointError(f"no checkpoint in {self.run.path} was saved with a weights entry")
        if self.wrong_kind:
            raise NoCheckpointError(
                f"{self.run.path} holds only weights-only checkpoints, and a run cannot resume from those. "
                "Use ckptkit.load_weights, or ask for one by its step."
            )
        if self.step is not None:
            steps = sorted(
                {slot.step for slot in (self.both.line if self.both else self.run.slots())} - {self.step}, reverse=True
            )
            raise NoCheckpointError(
                f"{self.run.path} has no checkpoint of step {self.step} (it has: {abbreviate(steps) or 'none'})"
            )

    def _candidates(self) -> Iterable[Record]:
        if self.both is None:
            return preferred_records(self.run, self._newest_first())
        self.seen += [(slot, record.status) for slot, record in self.both.line.items()]
        return (each for each in self.both.preferred(self.run) if each.slot and self.step in (None, each.slot.step))

    def _newest_first(self) -> Iterator[Record]:
        for slot in reversed(self.run.slots()):
            if self.step in (None, slot.step):
                record = self.run.inspect(slot)
                self.seen.append((slot, record.status))
                yield record

    def _judge(self, record: Record) -> Standing:
        """A checkpoint's standing. One that will be passed over is noted, for the warnings and errors."""
        if record.error is not None:
            return Standing.UNREADABLE
        if record.status is Status.DAMAGED or not isinstance(record, Committed):
            self.damaged.append(f"{record.path} is damaged ({DamageError(*record.problems)})")
            return Standing.DAMAGED
        checkpoint = record.checkpoint
        standing = standing_of(replace(checkpoint, weights_only=not record.has_weights) if self.weights else checkpoint)
        if standing is not Standing.GOOD:
            (self.with_nan if standing is Standing.HAS_NAN else self.wrong_kind).append(record)
        return standing

    def _try(self, record: Committed) -> Choice[T] | None:
        if record.path not in self.proven:
            try:
                contents = read_record(record, self.read)
                return Choice(record, contents, self._warnings(record))
            except DamageError as damage:
                # A fresh error: the caught one's traceback holds all that was read so far.
                self.proven[record.path] = DamageError(*damage.problems)
                self.on_damage(record, self.proven[record.path])
        self.damaged.append(f"{record.path} is damaged ({self.proven[record.path]})")
        return None

    def _warnings(self, record: Committed) -> list[str]:
        skipped = [] if record.checkpoint.has_nan else self.with_nan
        reasons = self.damaged + [f"{other.path} {_HAS_NAN}" for other in skipped]
        warnings = [f"{reason}; using step {record.checkpoint.step} instead" for reason in reasons]
        if record.checkpoint.has_nan:
            alone = "; no intact checkpoint is free of it" if self.step is None else ""
            warnings.append(f"{record.path} {_HAS_NAN}{alone}")
        return warnings
