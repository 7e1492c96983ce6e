"""The `inspect` command."""

from typing import Any

import click

from ckptkit.cli import common
from ckptkit.cli.common import best_option, json_option, printable, storage_option
from ckptkit.cli.picking import picker_for
from ckptkit.readers import opening
from ckptkit.readers.scope import Scope
from ckptkit.readers.tools.interface import Wanted
from ckptkit.readers.tools.outline import Row
from ckptkit.storage import locate
from ckptkit.storage.progress import size_text

_LONGEST_VALUE = 100
_LONGEST_NAME = 1000
_WIDEST_NAME = 64


@click.command(short_help="Show what a checkpoint or file holds.")
@click.argument("path")
@click.option("--step", type=click.IntRange(0), help="Of a run; by default its newest good checkpoint.")
@best_option
@click.option("--depth", type=click.IntRange(1), help="Show this many levels only.")
@json_option
@storage_option
def inspect(
    path: str, step: int | None, best: str | None, depth: int | None, as_json: bool, storage_options: dict[str, Any]
) -> None:
    """Show the tree of any checkpoint that `verify` knows, without reading its tensors or running its pickle.

    \b
    Example:
      ckptkit inspect model.pt --depth 2
    """
    storage, path = locate(path, storage_options)
    with Scope(storage, quick=True).session() as session:
        selection = opening.select(session.place(path), Wanted(picker=picker_for(step, best)))
        path, rows, info = selection.read(lambda found: (found.place.path, found.outline(), found.info()))
    rows = [row for row in rows if depth is None or len(row.path) <= depth]
    if as_json:
        common.print_json({"ok": True, "path": path, "info": info, "nodes": list(map(vars, rows))})
        return
    labels = ["  " * len(row.path) + row.path[-1][:_LONGEST_NAME] if row.path else path for row in rows]
    width = min(_WIDEST_NAME, max(map(len, labels[1:]), default=0))
    click.echo(
        "\n".join(printable(f"{label:<{width}}  {_summary(row)}") for label, row in zip(labels, rows, strict=True))
    )
    if info:
        click.echo("\ninfo, which is recorded and never restored")
        common.print_table([(f"  {key}", _summary(Row((), "value", value=value))) for key, value in info.items()])


def _summary(row: Row) -> str:
    if row.type == "value":
        text = repr(row.value)
        return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."
    size = f", {size_text(row.size)}" if row.size else ""
    if row.shape is None:
        return row.type + size
    return f"{'' if row.type == 'tensor' else f'{row.type} '}{row.dtype} {list(row.shape)}{size}"
