"""`pin`."""

from typing import Any

import click

from ckptkit.cli import common
from ckptkit.cli.common import json_option, say, storage_option
from ckptkit.run import pins
from ckptkit.run.directory import Run
from ckptkit.run.order import Order
from ckptkit.storage import locate


@click.command(short_help="Keep a checkpoint whatever the retention rules say.")
@click.argument("run")
@click.option("--step", type=click.IntRange(0), required=True, help="The checkpoint to keep.")
@click.option("--undo", is_flag=True, help="Let the rules decide on it again.")
@json_option
@storage_option
def pin(run: str, step: int, undo: bool, as_json: bool, storage_options: dict[str, Any]) -> None:
    """Keep a checkpoint from being removed, thinned or replaced. It works beside a writer, and fails if it is too late.

    \b
    Example:
      ckptkit pin runs/gpt --step 2000
    """
    storage, path = locate(run, storage_options)
    storage.stat(path)
    saves = pins.of_step(path, Order.of(Run(storage, path)), step)
    if undo:
        for record in saves:
            pins.unpin(record)
    else:
        pins.pin(saves[-1])
    if as_json:
        common.print_json({"ok": True, "step": step, "path": saves[-1].path, "pinned": not undo})
    else:
        say(f"{'Unpinned' if undo else 'Pinned'} {saves[-1].path}.")
