"""`prune`."""

import re
import sys
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

import click

from ckptkit.cli import common, picking
from ckptkit.cli.common import json_option, say, storage_option
from ckptkit.errors import CheckpointError, NoCheckpointError
from ckptkit.readers import checked_pruning
from ckptkit.readers.checked_pruning import Decision
from ckptkit.readers.scope import Scope
from ckptkit.run.directory import Run
from ckptkit.run.rules import Every, Last, Rule
from ckptkit.storage import locate
from ckptkit.storage.progress import Meter


@click.command(short_help="Delete or thin a run's checkpoints by the retention rules.")
@click.argument("run")
@click.option("--last", type=click.IntRange(1), metavar="N", help="Keep the newest N.")
@click.option("--every", multiple=True, metavar="INTERVAL", help="Keep one for every so many steps, or 30m, 6h, 1d.")
@click.option("--best", multiple=True, metavar="METRIC:min|max[:N]", help="Keep the N best; by default one.")
@click.option("--weights-last", type=click.IntRange(1), metavar="N", help="Like --last, keeping only the weights.")
@click.option("--weights-every", multiple=True, metavar="INTERVAL", help="Like --every, keeping only the weights.")
@click.option(
    "--weights-best", multiple=True, metavar="METRIC:min|max[:N]", help="Like --best, keeping only the weights."
)
@click.option(
    "--damaged", is_flag=True, help="Delete damaged checkpoints too, if a good one remains. Try repair first."
)
@click.option("--abandoned", is_flag=True, help="Delete abandoned checkpoints too, if a good one remains.")
@click.option("--dry-run", is_flag=True, help="Give each decision and its reason, and change nothing.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@click.option("--no-writer", is_flag=True, help="Where nothing can lock: an unfinished save's writer is dead.")
@json_option
@storage_option
def prune(
    run: str,
    damaged: bool,
    abandoned: bool,
    dry_run: bool,
    yes: bool,
    no_writer: bool,
    as_json: bool,
    storage_options: Any,
    **flags: Any,
) -> None:
    """Keep the union of the rules, and delete the rest. What stays is verified first.

    \b
    Example:
      ckptkit prune runs/gpt --last 3 --every 10000 --weights-best val_loss:min --dry-run
    """
    rules = _rules(flags["last"], flags["every"], flags["best"], False)
    rules += _rules(flags["weights_last"], flags["weights_every"], flags["weights_best"], True)
    if not (rules or damaged or abandoned):
        raise ValueError("say what to keep, as in --last 3, or pass --damaged or --abandoned")
    target = Run(*locate(run, storage_options))
    if not target.slots():
        raise NoCheckpointError(f"{target.path} is not a ckptkit run")
    with nullcontext() if dry_run else checked_pruning.as_only_writer(target, trust_absence=no_writer):
        with Meter("Checking", None) as meter:
            decisions = checked_pruning.plan(
                Scope(target.storage, meter=meter), target, rules, damaged=damaged, abandoned=abandoned
            )
        count = sum(decision.action != "keep" for decision in decisions)
        if not as_json:
            common.print_table(
                [(target.storage.split(each.record.path)[1], each.action, each.reason) for each in decisions]
            )
        if count and not dry_run:
            if not yes:
                _confirm(count)
            checked_pruning.carry_out(target, decisions)
    if as_json:
        common.print_json(
            {"ok": True, "path": target.path, "dry_run": dry_run, "decisions": list(map(_as_json, decisions))}
        )
    else:
        say("Nothing was changed." if dry_run or not count else f"Deleted or thinned {count} of {len(decisions)}.")


def _rules(last: int | None, every: list[str], best: list[str], weights_only: bool) -> list[Rule]:
    rules: list[Rule] = [Last(last, weights_only=weights_only)] if last else []
    rules += (Every(_interval(text), weights_only=weights_only) for text in every)
    return [*rules, *(picking.parse_best(text, weights_only=weights_only) for text in best)]


def _interval(text: str) -> int | timedelta:
    if re.fullmatch(r"[0-9][0-9_]{0,11}", text):
        return int(text)
    if (time := common.parse_time(text)) is None:
        raise ValueError(f"{text!r} is neither a number of steps nor a time such as 30m, 6h or 1d")
    return time


def _confirm(count: int) -> None:
    """Ask the user whether to go ahead. The question goes to stderr, since stdout may be JSON."""
    click.echo(f"Delete or thin {count} checkpoints? [y/N] ", nl=False, err=True)
    answer = sys.stdin.readline()
    if not (answer and sys.stdin.isatty()):
        click.echo(err=True)
    if answer.strip().lower() not in ("y", "yes"):
        raise CheckpointError("nothing was changed; --yes goes ahead without asking")


def _as_json(decision: Decision) -> dict[str, Any]:
    record = decision.record
    return {
        "step": record.slot and record.slot.step,
        "path": record.path,
        "action": decision.action,
        "reason": decision.reason,
    }
