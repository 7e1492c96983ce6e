"""`copy`."""

import sys
from typing import Any

import click

from ckptkit.cli import common, picking
from ckptkit.cli.common import EXIT_DAMAGED, json_option, say, storage_option
from ckptkit.errors import NoCheckpointError
from ckptkit.run.directory import Run, is_checkpoint_directory
from ckptkit.run.places import require_apart
from ckptkit.run.records import Record
from ckptkit.run.run_copy import Outcome, copy_run
from ckptkit.storage import locate
from ckptkit.storage.progress import Meter, size_text


@click.command(short_help="Copy a run or one checkpoint to another place, checking every block.")
@click.argument("source", metavar="SRC")
@click.argument("destination", metavar="DEST")
@click.option("--step", type=click.IntRange(0), help="Only this checkpoint of the run.")
@common.best_option
@click.option("--weights-only", is_flag=True, help="Leave out all but the weights and the extras.")
@json_option
@storage_option
def copy(
    source: str,
    destination: str,
    step: int | None,
    best: str | None,
    weights_only: bool,
    as_json: bool,
    storage_options: dict[str, Any],
) -> None:
    """Copy a run, or one checkpoint, into the run directory DEST. Run again, it copies only what is missing.

    Each checkpoint appears whole or not at all, damage is never copied, and a writer may go on saving to SRC.

    \b
    Example:
      ckptkit copy runs/gpt s3://bucket/gpt --best val_loss:min --weights-only
    """
    (storage, path), target = locate(source, storage_options), Run(*locate(destination, storage_options))
    if not storage.stat(path).is_dir:
        raise NoCheckpointError(f"{path} is a file: copy takes a run of ckptkit's, or one checkpoint's directory")
    is_one = is_checkpoint_directory(storage, path)
    require_apart(Run(storage, path), target)
    if best is not None and not is_one:
        picking.refuse_if_elsewhere(Run(storage, path), best, common.same_command)

    def choose() -> list[Record]:
        if is_one or step is not None or best is not None:
            return [picking.read_chosen(storage, path, lambda record: record, step=step, best=best, weights=False)]
        if not (records := [each for each in Run(storage, path).records().values() if each.has_place]):
            raise NoCheckpointError(f"{path} is not a ckptkit run")
        return records

    with Meter("Copying", None) as meter:
        outcomes = list(copy_run(Run(storage, path), choose, target, meter, weights_only=weights_only))[::-1]
    is_damaged = any(each.result == "damaged" for each in outcomes)
    if as_json:
        common.print_json({"ok": not is_damaged, "path": target.path, "checkpoints": list(map(_as_json, outcomes))})
    else:
        rows = [
            (storage.split(each.source.path)[1], each.result, each.note or size_text(each.size) * bool(each.size))
            for each in outcomes
        ]
        common.print_table(rows, status_column=1)
        copied = [each.size for each in outcomes if each.size]
        say(f"Copied {len(copied)} of {len(outcomes)}, {size_text(sum(copied))}, to {target.path}.")
        if any(each.result == "present" for each in outcomes):
            say("Those that were present were not read again: `ckptkit verify` checks them.")
    sys.exit(EXIT_DAMAGED if is_damaged else 0)


def _as_json(outcome: Outcome) -> dict[str, Any]:
    record = outcome.source
    step = record.slot and record.slot.step
    return {"step": step, "source": record.path, "result": outcome.result, "size": outcome.size, "note": outcome.note}
