"""The `diff` command. It needs torch, and imports it only when it runs."""

import sys
from contextlib import ExitStack
from typing import Any

import click

from ckptkit.cli import common
from ckptkit.cli.common import json_option, say, storage_option
from ckptkit.errors import CheckpointError, CorruptCheckpointError, DamageError, FormatError
from ckptkit.readers import opening
from ckptkit.readers.ownership import with_its_checkpoint
from ckptkit.readers.scope import Scope
from ckptkit.readers.tools.interface import Wanted
from ckptkit.storage import locate, system
from ckptkit.storage.progress import Meter

_EXIT_DIFFERENT = 1


@click.command(short_help="Compare two checkpoints.")
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@json_option
@storage_option
def diff(first: str, second: str, as_json: bool, storage_options: dict[str, Any]) -> None:
    """Compare two checkpoints of any kind that `inspect` opens, whatever their sharding. Of a run, its newest.

    Exits with 0 if they are equal, 1 if they differ, and 2 if it cannot tell, as when one is damaged.

    \b
    Example:
      ckptkit diff runs/a/step-00001000 runs/b/step-00001000
    """
    from ckptkit.weights import diff_text
    from ckptkit.weights.differences import compare

    system.allow_many_open_files()
    try:
        with ExitStack() as opened, Meter("Comparing", None) as meter:
            a, b = (_open(path, storage_options, opened) for path in (first, second))
            found = compare(a, b, meter)
    except CorruptCheckpointError as error:  # here status 1 means a difference
        raise CheckpointError(str(error)) from None
    except (DamageError, FormatError) as error:
        raise CheckpointError(f"{first} or {second} is damaged ({error}): `ckptkit verify` tells which") from None
    if as_json:
        entries = {
            entry: {"leaves": found.counts[entry], "differing": len(each)} for entry, each in found.by_entry().items()
        }
        differences = [
            {name: common.json_number(value) for name, value in vars(each).items()} for each in found.differences
        ]
        result = {"equal": not differences, "a": a.path, "b": b.path, "entries": entries, "differences": differences}
        common.print_json({"ok": True, **result, "notes": found.notes})
    else:
        common.print_table([("A", a.path), ("B", b.path)])
        for rows in filter(None, (diff_text.summary(found), diff_text.details(found))):
            say("")
            common.print_table(rows)
        for line in ("", *found.notes, "They differ." if found.differences else "They are equal."):
            say(line)
    sys.exit(_EXIT_DIFFERENT if found.differences else 0)


def _open(given: str, storage_options: dict[str, Any], opened: ExitStack) -> Any:
    from ckptkit.weights.diff_leaves import flatten

    storage, path = locate(given, storage_options)
    place = opened.enter_context(Scope(storage).session(loading=True)).place(path)
    selection = opening.select(with_its_checkpoint(place), Wanted())
    return selection.read(lambda found: flatten(found.open(), found.place.path, opened))
