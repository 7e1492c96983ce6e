"""`ls` and `inspect`."""

from dataclasses import asdict
from datetime import datetime, timezone
from typing import Any

import click

from ckptkit.audit.outlines import Row, outline_checkpoint, outline_file
from ckptkit.audit.report import ADVICE
from ckptkit.catalog.records import Committed, Record, Status, is_usable
from ckptkit.catalog.run import Run
from ckptkit.cli import common, picking
from ckptkit.cli.common import json_option, say, storage_option
from ckptkit.errors import CorruptCheckpointError, DamageError, NoCheckpointError
from ckptkit.progress import size_text
from ckptkit.storage import locate

_LONGEST_VALUE = 100
_WIDEST_NAME = 64


@click.command(short_help="List a run's checkpoints.")
@click.argument("run")
@click.option("--best", metavar="METRIC:min|max", multiple=True, help="What to mark; by default, the run's Best rules.")
@json_option
@storage_option
def ls(run: str, best: list[str], as_json: bool, storage_options: dict[str, Any]) -> None:
    """List a run's checkpoints, oldest first. It reads manifests and sizes only: `verify` finds a flipped bit.

    \b
    Example:
      ckptkit ls runs/gpt --best val_loss:min
    """
    storage, path = locate(run, storage_options)
    storage.stat(path)
    records = [each for each in Run(storage, path).records().values() if each.status is not Status.ABSENT]
    if not records:
        raise NoCheckpointError(f"{path} is not a ckptkit run: try `ckptkit verify` on it")
    marks = {each.path: _own_marks(each) for each in records}
    for rule in list(map(picking.parse_best, best)) or picking.recorded_rules(records):
        for winner in picking.winners(records, rule):
            marks[winner].append(f"best {rule.metric}")
    if as_json:
        common.print_json(
            {"ok": True, "path": path, "checkpoints": [_as_json(each, marks[each.path]) for each in records]}
        )
        return
    rows = [(*_columns(each), ", ".join(marks[each.path])) for each in records]
    common.print_table([("STEP", "AGE", "SIZE", "KIND", "METRICS", "MARKS"), *rows], status_column=5, right=(0, 1, 2))


@click.command(short_help="Show what a checkpoint or file holds.")
@click.argument("path")
@click.option("--step", type=click.IntRange(0), help="Of a run; by default its newest good checkpoint.")
@click.option("--depth", type=click.IntRange(1), help="Show this many levels only.")
@json_option
@storage_option
def inspect(path: str, step: int | None, depth: int | None, as_json: bool, storage_options: dict[str, Any]) -> None:
    """Show the tree of a checkpoint, a torch.save file or a safetensors file, without running its pickle.

    \b
    Example:
      ckptkit inspect model.pt --depth 2
    """
    storage, path = locate(path, storage_options)
    if storage.stat(path).is_dir:
        outline = lambda record: (record.path, outline_checkpoint(storage, record))  # noqa: E731
        has_full = any(
            is_usable(each) and not each.checkpoint.weights_only for each in Run(storage, path).records().values()
        )
        path, rows = picking.read_chosen(storage, path, outline, step=step, best=None, weights=not has_full)
    elif step is not None:
        raise ValueError(f"{path} is a file: --step chooses among a run's checkpoints")
    else:
        try:
            with storage.open(path) as reader:
                rows = outline_file(reader, path)
        except DamageError as damage:
            raise CorruptCheckpointError(f"{damage}. {ADVICE}") from None
    rows = [row for row in rows if depth is None or len(row.path) <= depth]
    if as_json:
        common.print_json({"ok": True, "path": path, "nodes": list(map(asdict, rows))})
        return
    labels = ["  " * len(row.path) + row.path[-1] if row.path else path for row in rows]
    width = min(_WIDEST_NAME, max(map(len, labels[1:]), default=0))
    for label, row in zip(labels, rows, strict=True):
        say(f"{label:<{width}}  {_summary(row)}")


def _own_marks(record: Record) -> list[str]:
    if record.status in (Status.INCOMPLETE, Status.UNREADABLE):
        return [record.status.value]
    return (
        ["damaged"] * (not is_usable(record))
        + ["NaN"] * (isinstance(record, Committed) and record.manifest.has_nan)
        + ["pinned"] * (".pinned" in record.entries)
    )


def _as_json(record: Record, marks: list[str]) -> dict[str, Any]:
    known = common.checkpoint_as_json(record.checkpoint) if isinstance(record, Committed) else {}
    return {"step": record.slot and record.slot.step, "path": record.path, **known, "marks": marks}


def _columns(record: Record) -> tuple[str, ...]:
    assert record.slot is not None
    step = f"{record.slot.step}" + (f"-r{record.slot.round}" if record.slot.round else "")
    if not isinstance(record, Committed):
        return step, "", "", "", ""
    checkpoint = record.checkpoint
    metrics = " ".join(
        f"{name}={value:{'d' if isinstance(value, int) else '.5g'}}" for name, value in checkpoint.metrics.items()
    )
    seconds = max(0, (datetime.now(timezone.utc) - checkpoint.created).total_seconds())
    units = (("d", 86400), ("h", 3600), ("min", 60))
    age = next((f"{seconds / size:.0f} {unit}" for unit, size in units if seconds >= 2 * size), f"{seconds:.0f} s")
    return step, age, size_text(checkpoint.size), "weights" if checkpoint.weights_only else "full", metrics


def _summary(row: Row) -> str:
    if row.type == "value":
        text = repr(row.value)
        return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."
    size = f", {size_text(row.size)}" if row.size else ""
    if row.shape is None:
        return row.type + size
    return f"{'' if row.type == 'tensor' else f'{row.type} '}{row.dtype} {list(row.shape)}{size}"
