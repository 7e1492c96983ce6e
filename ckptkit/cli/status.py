"""`status`."""

import shlex
import sys
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import click

from ckptkit.cli import common
from ckptkit.cli.common import EXIT_FAILED, age_text, json_option, say, storage_option
from ckptkit.errors import CheckpointError, NoCheckpointError
from ckptkit.run.status import RunStatus, find_runs, status_of
from ckptkit.storage import locate

_EXIT_OVERDUE = 1


@click.command(short_help="Show whether runs are going on, how they ended, and where their mirrors stand.")
@click.argument("paths", nargs=-1, required=True)
@click.option(
    "--max-age",
    metavar="TIME",
    help="Exit with 1 if an unfinished run, or its mirror, has nothing newer than this: 90s, 30m, 2h or 1d.",
)
@json_option
@storage_option
def status(paths: list[str], max_age: str | None, as_json: bool, storage_options: dict[str, Any]) -> None:
    """Give a line for each run in or below the paths. It changes nothing, and opens no mirror.

    \b
    Example:
      ckptkit status runs/ --max-age 2h
    """
    limit = None if max_age is None else common.parse_time(max_age)
    if max_age is not None and limit is None:
        raise ValueError(f"--max-age takes a time such as 90s, 30m, 2h or 1d, not {max_age!r}")
    errors: list[Exception] = []
    found = {each.path: each for path in paths for each in _statuses(path, storage_options, errors)}
    if not found:
        raise errors[0]
    rows = [(each, each.overdue(limit) if limit is not None else []) for each in found.values()]
    is_overdue = any(overdue for _, overdue in rows)
    if as_json:
        runs, messages = [_as_json(*row) for row in rows], list(map(common.describe, errors))
        common.print_json({"ok": not (is_overdue or errors), "runs": runs, "errors": messages})
    else:
        common.print_table(
            [("RUN", "STATE", "STEP", "AGE", "MIRROR", "AGE", "NOTES"), *(_columns(*row) for row in rows)]
        )
        for each, overdue in rows:
            if each.mirror and (each.mirror.error or "mirror" in overdue):
                say(f"To look at the mirror of {each.path}: {shlex.join(['ckptkit', 'status', each.mirror.place])}")
    for error in errors:
        common.complain(common.describe(error))
    if errors or is_overdue:
        sys.exit(EXIT_FAILED if errors else _EXIT_OVERDUE)


def _statuses(given: str, storage_options: dict[str, Any], errors: list[Exception]) -> list[RunStatus]:
    """Of the runs at one path. One that cannot be read goes to `errors`, and hides no other."""
    storage, path = locate(given, storage_options)
    found, errors_before = [], len(errors)
    for run in find_runs(storage, path, errors.append):
        try:
            found.append(status_of(run))
        except (OSError, CheckpointError) as error:
            errors.append(error)
    if not found and len(errors) == errors_before:
        errors.append(NoCheckpointError(f"there is no ckptkit run in or below {path}"))
    return found


def _columns(run: RunStatus, overdue: Sequence[str]) -> tuple[str, ...]:
    job, mirror, notes = run.job, run.mirror, [f"the {each} is overdue" for each in overdue]
    if job and job.error:
        notes.append(job.error)
    if job and run.state == "unknown":
        notes.append(f"recorded as running {age_text(datetime.fromisoformat(job.since))} ago")
    if mirror and mirror.error:
        notes.append(f"the mirror is failing: {mirror.error}")
    for each in run.followers:
        who = "a follower with a damaged record" if each.name is None else f"the follower {each.name!r}"
        notes.append(f"{who} holds {len(each.held_steps)}, last seen {age_text(each.last_seen)} ago")
    newest = (str(run.newest.step), age_text(run.newest.created)) if run.newest else ("none", "")
    copied = ("none" if mirror else "", "")
    if mirror and mirror.created:
        copied = str(mirror.step), age_text(datetime.fromisoformat(mirror.created))
    return run.path, run.state, *newest, *copied, "; ".join(notes)


def _as_json(run: RunStatus, overdue: Sequence[str]) -> dict[str, Any]:
    job, mirror = run.job, run.mirror
    return {
        "path": run.path,
        "state": run.state,
        "since": job and job.since,
        "error": job and job.error,
        "step": run.newest and run.newest.step,
        "created": run.newest and run.newest.created.isoformat(),
        "mirror": mirror and mirror.place,
        "mirror_step": mirror and mirror.step,
        "mirror_created": mirror and mirror.created,
        "mirror_error": mirror and mirror.error,
        "followers": [
            {"name": each.name, "last_seen": each.last_seen.isoformat(), "held_steps": each.held_steps}
            for each in run.followers
        ],
        "overdue": overdue,
    }
