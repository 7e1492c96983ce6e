"""`drill`. It needs torch, and imports it only when it runs."""

import os
import shlex
import shutil
import signal
import sys
from typing import Any

import click

from ckptkit.cli import common
from ckptkit.cli.common import EXIT_FAILED, json_option, say
from ckptkit.drill.inside.launchers import objection_to
from ckptkit.errors import abbreviate
from ckptkit.storage.progress import size_text

_EXIT_STATUSES = {"passed": 0, "failed": 1, "undecided": EXIT_FAILED}
_DIFFERENCES_FOR_AN_ENTRY = 3
_FILES_SHOWN = 20


@click.command(
    short_help="Prove that a training script resumes exactly.", context_settings={"allow_interspersed_args": False}
)
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
@click.option("--steps", type=click.IntRange(2), default=6, show_default=True, help="How many steps to train.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=1800,
    show_default=True,
    metavar="SECONDS",
    help="The limit for each run of the command.",
)
@json_option
def drill(command: list[str], steps: int, timeout: float, as_json: bool) -> None:
    """Train a few steps with your own command, resume from halfway in a new process, and compare the two ends.

    The script must loop over CheckpointManager.steps(), and the code after its loop does not run. Its checkpoints, and
    the files that it writes, renames or removes, go to a scratch directory under TMPDIR. What it sends over the network
    is sent for real. A launcher that drops the environment, such as ssh or docker, is refused.

    Exits with 0 if the resume is exact, 1 if it is not, and 2 if it cannot tell.

    \b
    Example:
      ckptkit drill -- torchrun --nproc-per-node 2 train.py --lr 3e-4
    """
    if objection := objection_to(command):
        raise ValueError(objection)
    if shutil.which(command[0]) is None:
        hint = f". Write: ckptkit drill -- python {shlex.join(command)}" if command[0].endswith(".py") else ""
        raise ValueError(f"{command[0]} is no program that can be run{hint}")

    from ckptkit.drill.trials import run_drill

    ending = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    earlier = {number: signal.signal(number, lambda number, frame: sys.exit(128 + number)) for number in ending}
    try:
        verdict = run_drill(command, steps, timeout, lambda line: click.echo(line, err=True))
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    (_print_json if as_json else _print)(verdict)
    sys.exit(_EXIT_STATUSES[verdict.result])


def _print(verdict: Any) -> None:
    from ckptkit.weights import diff_text

    for line in verdict.output.splitlines():
        say(f"  | {line}")
    say(f"{verdict.result.upper()}. {verdict.headline}")
    if verdict.comparison is not None:
        say("A is the first run, and B the resume:")
        rows = diff_text.summary(verdict.comparison) + diff_text.details(verdict.comparison, _DIFFERENCES_FOR_AN_ENTRY)
        common.print_table([(f"  {name}", what) for name, what in rows])
    if verdict.causes:
        say("Likely causes, in order:")
    for number, cause in enumerate(verdict.causes, 1):
        say(f"  {number}. {cause}")
    for note in verdict.notes:
        say(note)
    if verdict.not_restored:
        names = abbreviate([f"`{name}`" for name in verdict.not_restored])
        say(
            f"The resume did not bring back {names}. Add to the state what decides anything later, as a best loss does."
        )
    if verdict.files:
        say("It changed these only in the scratch directory, which is gone:")
        for path, change in list(verdict.files.items())[:_FILES_SHOWN]:
            say(f"  {change}  {path.removeprefix(os.path.join(os.getcwd(), ''))}")
        if (more := len(verdict.files) - _FILES_SHOWN) > 0:
            say(f"  and {more:,} more, which --json lists")
    if "size" in (figures := verdict.figures):
        say(
            f"A checkpoint takes {size_text(figures['size'])}, a save stalls training for {figures['stall']:.2f} s, "
            f"and a restore takes {figures['seconds_to_restore']:.2f} s."
        )


def _print_json(verdict: Any) -> None:
    entries = verdict.comparison.by_entry() if verdict.comparison else {}
    names = ("result", "headline", "causes", "notes", "not_restored", "files", "output")
    fields = {name: getattr(verdict, name) for name in names}
    differing = [entry for entry, found in entries.items() if found]
    figures = {name: common.json_number(value) for name, value in verdict.figures.items()}
    common.print_json({"ok": verdict.result == "passed", **fields, "differing_entries": differing, **figures})
