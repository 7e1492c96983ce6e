"""Checking ckptkit's own directories."""

from collections.abc import Iterable

from ckptkit.errors import DamageError, Problem
from ckptkit.readers.scope import Scope
from ckptkit.readers.tools.items import Item
from ckptkit.run import names, shared_copy
from ckptkit.run.directory import MAX_LISTINGS, Run
from ckptkit.run.order import Order, Standing, fallback_order, standing_of
from ckptkit.run.records import Committed, Record, Status, VanishedError, inspect, read_record
from ckptkit.run.verification import check_files, problems_in
from ckptkit.storage.progress import size_text

PART = "one node's part"


def verify_run(scope: Scope, run: Run) -> tuple[list[Item], Item | None]:
    """An item for each shared copy and each checkpoint, oldest first, and the checkpoint that a resume would use."""
    for _ in range(MAX_LISTINGS):
        records = run.records().values()
        found = [verify_checkpoint(scope, record) for record in records]
        items = list(filter(None, found))
        was_committed = any(record.status is Status.COMMITTED for record in records)
        if not was_committed or any(item.status != "incomplete" for item in items):
            break  # otherwise a writer pruned them all while we read, and there are newer ones
    placed = {item.path: item for item in items if item.status != "incomplete"}
    preferred = Order.of(run, {record.slot: record for record in records if record.slot and record.path in placed})
    first = next(fallback_order((placed[record.path] for record in preferred), _standing), None)
    return verify_shared_copies(scope, records) + items, first if first and first.is_sound else None


def verify_checkpoint(scope: Scope, record: Record) -> Item | None:
    """Check one checkpoint. It gives None if the directory is not a checkpoint, or no longer one."""
    storage, quick = scope.storage, scope.quick
    step = record.slot.step if record.slot else None
    if record.status is Status.ABSENT:
        return None
    if record.status is Status.INCOMPLETE:
        return Item(record.path, "incomplete", step, note="a save or a deletion that has not finished")
    if record.error is not None:
        return Item(record.path, "unreadable", step, note=str(record.error))
    if not isinstance(record, Committed):
        return Item(record.path, "damaged", step, problems=record.problems)
    checkpoint, problems = record.checkpoint, record.problems
    if quick and not problems and names.DAMAGED_NOTE in record.entries:
        problems = (Problem(names.DAMAGED_NOTE, "a restore found damage here; a full check will name it"),)
    elif not quick:
        try:
            read_record(record, lambda record: check_files(record, scope.meter))
        except DamageError as damage:
            problems = damage.problems
        except VanishedError:
            return verify_checkpoint(scope, inspect(storage, record.path))
        except OSError as error:
            return Item(record.path, "unreadable", checkpoint.step, checkpoint, note=str(error))
    if problems:
        return Item(record.path, "damaged", checkpoint.step, checkpoint, problems)
    damaged = [] if quick else problems_in(record, record.manifest.extras, scope.meter)
    note = f"its extras are damaged, which no resume needs: {DamageError(*damaged)}" if damaged else ""
    return Item(
        record.path,
        "unchecked" if quick else "ok",
        checkpoint.step,
        checkpoint,
        note="; ".join(filter(None, [_note_on_part(record), note])),
        lacks_state=checkpoint.weights_only,
        has_nan=checkpoint.has_nan,
    )


def verify_shared_copies(scope: Scope, records: Iterable[Record]) -> list[Item]:
    """An item for each copy of frozen tensors that these checkpoints share. Its faults are none of theirs."""
    users = {shared_copy.name_of(record): record for record in records if isinstance(record, Committed)}
    items = []
    for user in users.values():
        if (copy := shared_copy.find(user)) is None:
            continue
        item = verify_checkpoint(scope, copy) if copy.has_place or copy.error else None
        if item is None and not inspect(user.storage, user.path).has_place:
            continue  # a writer has pruned both
        item = item or Item(copy.path, "damaged", problems=(Problem(names.MANIFEST, "it is gone"),))
        need = Problem(scope.storage.split(copy.path)[1], "without these frozen tensors a resume needs the same base")
        problems, note = (*item.problems, need) if item.problems else (), item.note or "the frozen tensors"
        items.append(Item(item.path, item.status, problems=problems, note=note, kind="frozen", lacks_state=True))
    return items


def _note_on_part(record: Committed) -> str:
    here = [file for file in record.files if file.name not in record.part.absent]
    if len(here) == len(record.files):
        return ""
    size = f"{size_text(sum(file.size for file in here))} of {size_text(record.checkpoint.size)}"
    return f"{PART}, {size}{', has NaN' * record.manifest.has_nan}, of a run mirrored to {record.part.mirror}"


def _standing(item: Item) -> Standing:
    if item.status == "unreadable":
        return Standing.UNREADABLE
    return standing_of(item.checkpoint if item.is_sound else None)
