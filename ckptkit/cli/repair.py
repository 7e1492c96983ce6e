"""`repair`."""

import sys
from typing import Any

import click

from ckptkit.cli import common
from ckptkit.cli.common import EXIT_DAMAGED, json_option, say, storage_option
from ckptkit.errors import DamageError, abbreviate
from ckptkit.run.directory import Run
from ckptkit.run.places import require_apart
from ckptkit.run.run_repair import Mending, repair_places
from ckptkit.storage import locate
from ckptkit.storage.progress import Meter


@click.command(short_help="Mend two places of one run from each other.")
@click.argument("run")
@click.argument("other")
@json_option
@storage_option
def repair(run: str, other: str, as_json: bool, storage_options: dict[str, Any]) -> None:
    """Read a run and its mirror or copy in full, and rewrite each damaged file from the good blocks of both.

    It exits with 1 if something could not be mended. A writer may go on saving meanwhile.

    \b
    Example:
      ckptkit repair runs/gpt s3://bucket/gpt
    """
    first, second = (Run(*locate(path, storage_options)) for path in (run, other))
    require_apart(first, second)
    with Meter("Checking", None) as meter:
        outcomes = list(repair_places(first, second, meter))
    results = list(map(_result, outcomes))
    if as_json:
        common.print_json({"ok": "damaged" not in results, "checkpoints": list(map(_as_json, outcomes))})
    else:
        common.print_table([(each.path, _result(each), _details(each)) for each in outcomes], status_column=1)
        say(f"Mended {results.count('mended')} of {len(results)}, and {results.count('damaged')} could not be mended.")
    sys.exit(EXIT_DAMAGED if "damaged" in results else 0)


def _result(outcome: Mending) -> str:
    return "damaged" if outcome.repair.problems else "mended" if outcome.repair.mended else "ok"


def _details(outcome: Mending) -> str:
    mended, problems, _ = outcome.repair
    return str(DamageError(*problems)) if problems else abbreviate(mended)


def _as_json(outcome: Mending) -> dict[str, Any]:
    mended, problems, _ = outcome.repair
    return {"path": outcome.path, "result": _result(outcome), "mended": mended, "problems": list(map(str, problems))}
