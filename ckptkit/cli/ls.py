"""`ls`."""

import shlex
from typing import Any, TypeGuard

import click

from ckptkit.cli import common, picking
from ckptkit.cli.common import json_option, storage_option
from ckptkit.errors import NoCheckpointError
from ckptkit.readers.ownership import own_directory
from ckptkit.readers.scope import Scope
from ckptkit.run import elsewhere
from ckptkit.run import records as catalog_records
from ckptkit.run.directory import Run, is_checkpoint_directory
from ckptkit.run.notes import Elsewhere
from ckptkit.run.order import Order
from ckptkit.run.records import Committed, Record, Status, is_usable
from ckptkit.run.rules import Best
from ckptkit.storage import Storage, locate
from ckptkit.storage.progress import size_text


@click.command(short_help="List a run's checkpoints.")
@click.argument("run")
@click.option("--best", metavar="METRIC:min|max", multiple=True, help="What to mark; by default, the run's Best rules.")
@json_option
@storage_option
def ls(run: str, best: list[str], as_json: bool, storage_options: dict[str, Any]) -> None:
    """List a run's checkpoints, oldest first, or show one checkpoint.

    It reads manifests and sizes only: `verify` finds a flipped bit.

    \b
    Example:
      ckptkit ls runs/gpt --best val_loss:min
    """
    storage, path = locate(run, storage_options)
    records, is_run = _records_at(storage, path)
    if not records:
        raise NoCheckpointError(f"{path} is not a ckptkit run or checkpoint: try `ckptkit verify` on it")
    marks = {each.path: _own_marks(each) for each in records}
    outside = _add_marks(Run(storage, path), records, list(map(picking.parse_best, best)), marks) if is_run else []
    if as_json:
        checkpoints = [_as_json(each, marks[each.path]) for each in records]
        others = [{"step": each.step, "place": each.place, "host": each.host, "mark": mark} for mark, each in outside]
        common.print_json({"ok": True, "path": path, "checkpoints": checkpoints, "elsewhere": others})
        return
    rows = [(*_columns(each), ", ".join(marks[each.path])) for each in records]
    common.print_table([("STEP", "AGE", "SIZE", "KIND", "METRICS", "MARKS"), *rows], status_column=5, right=(0, 1, 2))
    for mirror in dict.fromkeys(each.part.mirror for each in records if _is_part(each)):
        listing = shlex.join(["ckptkit", "ls", mirror])
        common.say(f"A part is what one node holds of a checkpoint. The mirror has whole ones. See: {listing}")
    for mark, each in outside:
        listing = shlex.join(["ckptkit", "ls", each.place])
        common.say(f"The run's {mark} is step {each.step}, which lies in {elsewhere.describe(each)}. See: {listing}")


def _add_marks(
    run: Run, records: list[Record], rules: list[Best], marks: dict[str, list[str]]
) -> list[tuple[str, Elsewhere]]:
    """Mark the abandoned and the best. Returns the marks that belong to checkpoints in the run's other places."""
    order, entries = Order.of(run, {each.slot: each for each in records if each.slot}), elsewhere.recorded(run)
    outside = [("newest checkpoint", each) for each in filter(None, [elsewhere.newer(entries, order)])]
    for record in records:
        marks[record.path] += ["abandoned"] * (isinstance(record, Committed) and record.id in order.abandoned)
    for rule in rules or order.recorded_rules():
        winners = order.best(rule)
        if (better := elsewhere.better(entries, order, rule)) is not None:
            outside.append((f"best {rule.metric}", better))
            winners = winners[: rule.n - 1]
        for winner in winners:
            marks[winner.path].append(f"best {rule.metric}")
    return outside


def _records_at(storage: Storage, path: str) -> tuple[list[Record], bool]:
    """The checkpoints of a run, or the one checkpoint that the path is or is a file of; and whether it is a run."""
    with Scope(storage).session() as session:
        directory = own_directory(session.place(path))
    if directory is None:
        return [], False
    is_run = not is_checkpoint_directory(storage, directory)
    found = Run(storage, directory).records().values() if is_run else [catalog_records.inspect(storage, directory)]
    return [record for record in found if record.status is not Status.ABSENT], is_run


def _step_of(record: Record) -> int | None:
    """A checkpoint's step: from its name, or from its manifest if it was renamed."""
    return record.slot.step if record.slot else record.manifest.step if isinstance(record, Committed) else None


def _is_part(record: Record) -> TypeGuard[Committed]:
    return isinstance(record, Committed) and any(file.name in record.part.absent for file in record.files)


def _own_marks(record: Record) -> list[str]:
    if record.status in (Status.INCOMPLETE, Status.UNREADABLE):
        return [record.status.value]
    checkpoint = record.checkpoint if isinstance(record, Committed) else None
    marks = {
        "damaged": not is_usable(record),
        "part": _is_part(record),
        "NaN": checkpoint and checkpoint.has_nan,
        "pinned": checkpoint and checkpoint.pinned,
    }
    return [mark for mark, applies in marks.items() if applies]


def _as_json(record: Record, marks: list[str]) -> dict[str, Any]:
    known = {}
    if isinstance(record, Committed):
        known = {**common.checkpoint_as_json(record.checkpoint), "info": record.checkpoint.info}
    return {"step": _step_of(record), "path": record.path, **known, "marks": marks}


def _columns(record: Record) -> tuple[str, ...]:
    number = _step_of(record)
    step = f"{'?' if number is None else number}" + (
        f"-r{record.slot.round}" if record.slot and record.slot.round > 0 else ""
    )
    if not isinstance(record, Committed):
        return step, "", "", "", ""
    checkpoint = record.checkpoint
    metrics = " ".join(
        f"{name}={value:{'d' if isinstance(value, int) else '.5g'}}" for name, value in checkpoint.metrics.items()
    )
    age = common.age_text(checkpoint.created)
    return step, age, size_text(checkpoint.size), "weights" if checkpoint.weights_only else "full", metrics
