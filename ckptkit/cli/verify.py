"""The `verify` command."""

import os
import sys
from dataclasses import asdict
from typing import Any

import click

from ckptkit.cli import common
from ckptkit.cli.common import EXIT_DAMAGED, EXIT_FAILED, json_option, say, storage_option
from ckptkit.readers.backup_fallback import ADVICE
from ckptkit.readers.own_checks import PART
from ckptkit.readers.report import VerifyReport
from ckptkit.readers.scope import Scope
from ckptkit.readers.tools.items import Item
from ckptkit.readers.verifying import verify_in
from ckptkit.run.names import parse_slot
from ckptkit.storage import locate
from ckptkit.storage.progress import Meter, size_text
from ckptkit.storage.urls import without_credentials

_JSON_FIELDS = ("path", "status", "step", "checkpoint", "problems", "note", "kind", "can_resume")
_RESUMED = ("trainer", "lightning", "folder")
"""The kinds of item that someone may have expected to resume from."""


@click.command(short_help="Find damage, and the checkpoint to resume from.")
@click.argument("paths", nargs=-1, required=True)
@click.option("--quick", is_flag=True, help="Check sizes only. It will not find a flipped bit.")
@click.option("--strict", is_flag=True, help="Also exit with 1 for what has no checksums.")
@json_option
@storage_option
def verify(paths: list[str], quick: bool, strict: bool, as_json: bool, storage_options: dict[str, Any]) -> None:
    """Check files, and every checkpoint in and below directories. Nothing is changed, and no pickle is run.

    It knows ckptkit's runs, torch's files, safetensors, sharded models, and the checkpoints of Lightning, Hugging
    Face's Trainer, Accelerate, DeepSpeed and torch.distributed.checkpoint.

    Exits with 0 if nothing is damaged, 1 if something is, and 2 if it could not check.

    \b
    Example:
      ckptkit verify runs/gpt model.pt
    """
    reports, errors = [], []
    for path in paths:
        try:
            storage, location = locate(path, storage_options)
            with Meter("Checking", None) as meter:
                reports.append(verify_in(Scope(storage, quick, meter), location))
        except Exception as error:  # whatever went wrong with one path, the others are still checked
            if len(paths) == 1:
                raise
            errors.append({"path": without_credentials(path), "error": common.describe(error)})
            common.complain(errors[-1]["error"])
            continue
        if not as_json:
            _print(reports[-1], without_credentials(path) if len(paths) > 1 else None)
    statuses = {item.status for report in reports for item in report.items}
    is_faulty = "damaged" in statuses or (strict and "unchecked" in statuses)
    is_checked = not errors and all(report.ok for report in reports)
    if as_json:
        common.print_json({"ok": is_checked and not is_faulty, "quick": quick, **_as_json(reports), "errors": errors})
    elif quick:
        say("Quick check: sizes only. Run without --quick to compare checksums.")
    sys.exit(EXIT_DAMAGED if is_faulty else 0 if is_checked else EXIT_FAILED)


def _print(report: VerifyReport, given_as: str | None) -> None:
    """Print a line for each item, and the conclusion. `given_as` goes before each name, to tell several paths apart."""

    def name_of(item: Item) -> str:
        is_below = item.path.startswith(report.path.rstrip(os.sep) + os.sep) or item.path.startswith(report.path + "/")
        if not is_below:
            return given_as if given_as and item.path == report.path else os.path.basename(item.path)
        relative = item.path[len(report.path) :].lstrip("/" + os.sep)
        return f"{given_as.rstrip('/')}/{relative}" if given_as else relative

    common.print_table([(name_of(item), item.status, _details(item)) for item in report.items], status_column=1)
    for chosen in report.newest_good:
        if chosen.note.startswith(PART):
            say(f"This is {PART} of step {chosen.step}. A resume also needs the other nodes' parts, or the mirror.")
        elif chosen.checkpoint and chosen.path == report.path:
            say(f"A run can resume from step {chosen.step}.")
        elif chosen.checkpoint and parse_slot(os.path.basename(chosen.path)):
            nan = ", which has NaN" if chosen.checkpoint.has_nan else ""
            say(f"A resume will use step {chosen.step} ({name_of(chosen)}){nan}.")
        elif os.path.basename(chosen.path).startswith(".") and chosen.path != report.path:
            say(f"ckptkit.load will use the backup {name_of(chosen)}.")
        elif chosen.path != report.path:
            say(f"The newest good checkpoint is {name_of(chosen)}: resume from that.")
    if not report.newest_good and (conclusion := _without_a_choice(report)):
        say(conclusion)


def _without_a_choice(report: VerifyReport) -> str | None:
    statuses = {item.status for item in report.items}
    if "unreadable" in statuses:
        is_own = any(item.status == "unreadable" and item.kind == "ckptkit" for item in report.items)
        if is_own or "damaged" not in statuses:
            return "A resume will fail until the unreadable checkpoint can be read." if is_own else None
    if statuses == {"incomplete"}:
        return "There is no checkpoint here: no save has finished."
    if any(item.is_sound and item.checkpoint and item.checkpoint.weights_only for item in report.items):
        return "Nothing to resume from: only weights are intact. ckptkit.load_weights reads them."
    if "damaged" in statuses:
        return ADVICE
    if not any(item.can_resume for item in report.items) and any(item.kind in _RESUMED for item in report.items):
        return "Nothing to resume from: no checkpoint here has a usable training state."
    return None


def _details(item: Item) -> str:
    name = os.path.basename(item.path)
    if item.problems:
        return "; ".join(problem.message if problem.file == name else str(problem) for problem in item.problems)
    if item.note or not item.checkpoint:
        return item.note
    kind = "weights only" if item.checkpoint.weights_only else "full"
    return f"{kind}, {size_text(item.checkpoint.size)}" + (", has NaN" if item.checkpoint.has_nan else "")


def _as_json(reports: list[VerifyReport]) -> dict[str, Any]:
    def fields(item: Item) -> dict[str, Any]:
        values = {name: getattr(item, name) for name in _JSON_FIELDS}
        checkpoint = item.checkpoint and common.checkpoint_as_json(item.checkpoint)
        return {**values, "checkpoint": checkpoint, "problems": list(map(asdict, item.problems))}

    chosen = reports[0].resume_from if len(reports) == 1 else None
    return {
        "paths": [report.path for report in reports],
        "resume_from": chosen and fields(chosen),
        "newest_good": [item.path for report in reports for item in report.newest_good],
        "items": [fields(item) for report in reports for item in report.items],
    }
