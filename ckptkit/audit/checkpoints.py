"""Checking ckptkit's own directories."""

from ckptkit.audit.report import Item
from ckptkit.audit.scope import Scope
from ckptkit.catalog import names
from ckptkit.catalog.checked import CheckedFile, damaged_tensors, open_files
from ckptkit.catalog.choice import VanishedError, read_record
from ckptkit.catalog.records import Record, Status, inspect
from ckptkit.catalog.run import MAX_LISTINGS, Run, by_preference
from ckptkit.errors import DamageError, Problem
from ckptkit.progress import Meter
from ckptkit.storage.parallel import for_each


def verify_run(scope: Scope, run: Run) -> tuple[list[Item], Item | None]:
    """An item for each checkpoint, oldest first, and the one that a resume would use."""
    for _ in range(MAX_LISTINGS):
        records = run.records().values()
        found = [verify_checkpoint(scope, record) for record in records]
        items = list(filter(None, found))
        was_committed = any(record.status is Status.COMMITTED for record in records)
        if not was_committed or any(item.status != "incomplete" for item in items):
            break  # otherwise a writer pruned them all while we read, and there are newer ones
    return items, _resume_from(items)


def verify_checkpoint(scope: Scope, record: Record) -> Item | None:
    """None if the directory is not a checkpoint, or no longer one."""
    storage, quick = scope.storage, scope.quick
    step = record.slot.step if record.slot else None
    if record.status is Status.ABSENT:
        return None
    if record.status is Status.INCOMPLETE:
        return Item(record.path, "incomplete", step, note="a save or a deletion that has not finished")
    if record.error is not None:
        return Item(record.path, "unreadable", step, note=str(record.error))
    if record.manifest is None:
        return Item(record.path, "damaged", step, problems=record.problems)
    checkpoint, problems = record.checkpoint, record.problems
    if quick and not problems and names.DAMAGED_NOTE in record.entries:
        problems = (Problem(names.DAMAGED_NOTE, "a restore found damage here; a full check will name it"),)
    elif not quick:
        try:
            read_record(storage, record, lambda record: _check_files(scope, record))
        except DamageError as damage:
            problems = damage.problems
        except VanishedError:
            return verify_checkpoint(scope, inspect(storage, record.path))
        except OSError as error:
            return Item(record.path, "unreadable", checkpoint.step, checkpoint, note=str(error))
    if problems:
        return Item(record.path, "damaged", checkpoint.step, checkpoint, problems)
    can_resume = not (checkpoint.weights_only or checkpoint.has_nan)
    return Item(record.path, "unchecked" if quick else "ok", checkpoint.step, checkpoint, can_resume=can_resume)


def _check_files(scope: Scope, record: Record) -> None:
    """Unlike a restore, go on after the first problem."""
    problems: list[Problem] = []
    for file in record.files:
        try:
            with open_files(scope.storage, record, [file]) as (checked,):
                found = check_blocks(checked, scope.meter)
                problems += found
                if not found:
                    checked.check_structure()
        except DamageError as damage:
            problems += damage.problems
    if problems:
        raise DamageError(*problems)


def check_blocks(file: CheckedFile, meter: Meter) -> list[Problem]:
    by_block: dict[int, Problem] = {}

    def check(index: int, buffer: memoryview) -> None:
        try:
            file.read_block(index, buffer)
        except DamageError as damage:
            by_block[index] = damage.problems[0]
        meter.advance(min(file.block_size, file.record.size - index * file.block_size))

    meter.expect(file.record.size)
    for_each(range(len(file.record.blocks)), check, file.buffer_size, file.threads)
    problems = [by_block[index] for index in sorted(by_block)]
    tensors = list(dict.fromkeys(name for problem in problems for name in problem.tensors))
    others = list(dict.fromkeys(problem for problem in problems if not problem.tensors))
    return others + ([damaged_tensors(file.name, tensors)] if tensors else [])


def _resume_from(items: list[Item]) -> Item | None:
    placed = [item for item in reversed(items) if item.status != "incomplete"]
    with_nan = None
    for item, _ in by_preference(placed, lambda item: item.step or 0):
        if item.status == "unreadable":
            return None  # a restore raises here, since an older checkpoint would hide the cause
        if item.is_sound and item.checkpoint and not item.checkpoint.weights_only:
            if not item.checkpoint.has_nan:
                return item
            with_nan = with_nan or item
    return with_nan
