"""Copying a run, or some of its checkpoints, into another run directory. It prunes nothing."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from ckptkit.errors import CheckpointError, DamageError, DirectoryInUseError
from ckptkit.run import copying
from ckptkit.run.abandonment import has_seen
from ckptkit.run.arranging import arrange
from ckptkit.run.directory import MAX_LISTINGS, Run
from ckptkit.run.notes import read_notes, write_notes
from ckptkit.run.order import Order
from ckptkit.run.place import Place
from ckptkit.run.places import Places, require_one_run
from ckptkit.run.records import Committed, Record, VanishedError
from ckptkit.run.writer import RunWriter
from ckptkit.storage.progress import Meter


class Outcome(NamedTuple):
    source: Record
    result: Literal["copied", "present", "damaged", "skipped"]
    size: int = 0
    note: str = ""


def copy_run(
    source: Run, choose: Callable[[], list[Record]], target: Run, meter: Meter, *, weights_only: bool
) -> Iterator[Outcome]:
    """Copy the checkpoints that `choose` lists, newest first. If a writer prunes one meanwhile, it is asked again."""
    writer, done = RunWriter(Places(Place(target)), prunes=False), set[str]()
    chosen = choose()
    writer.open()
    try:
        for _ in range(MAX_LISTINGS):
            _require_same_line(source, chosen, writer.home)
            present = writer.home.inventory.index.by_id
            has_vanished = False
            for record in reversed([each for each in chosen if each.path not in done]):
                try:
                    yield _copy_one(record, writer.home, present, meter, weights_only)
                    done.add(record.path)
                except VanishedError:
                    has_vanished = True
            if not has_vanished or (done and chosen[-1].path in done):
                break
            chosen = choose()
        else:
            raise CheckpointError(f"the checkpoints in {source.path} are being replaced faster than they can be copied")
        writer.home.read_all()
        arrange(writer.home, writer.places.order())
        if (notes := read_notes(source)) is not None and read_notes(target) is None:
            write_notes(target, notes.for_a_copy())
    finally:
        writer.lock.close()


def _require_same_line(source: Run, chosen: list[Record], target: Place) -> None:
    here = source.records() | {each.own_slot: each for each in chosen if isinstance(each, Committed)}
    require_one_run(here, target.inventory.records)
    ours, theirs = Order.of(source, here).heads, Order([target.listing]).heads

    def is_ahead(heads: list[Committed], others: list[Committed]) -> bool:
        return any(not any(has_seen(other, head) for other in others) for head in heads)

    if is_ahead(ours, theirs) and is_ahead(theirs, ours):
        raise DirectoryInUseError(
            f"the run has gone on in two ways, in {source.path} and in {target.run.path}, so nothing was copied. "
            "Copy into another directory."
        )


def _copy_one(
    record: Record, target: Place, present: dict[str, Committed], meter: Meter, weights_only: bool
) -> Outcome:
    if record.error is not None:
        raise record.error
    if not isinstance(record, Committed):
        return Outcome(record, "damaged", note=str(DamageError(*record.problems)))
    if weights_only and not record.has_weights:
        return Outcome(record, "skipped", note="it has no weights entry")
    try:
        there = present.get(record.id)
        slot, size = copying.copy_checkpoint(record, target.run, meter, present=there, weights_only=weights_only)
    except DamageError as damage:
        return Outcome(record, "damaged", note=str(damage))
    target.tidy(below=slot)
    return Outcome(record, "copied" if size else "present", size)
