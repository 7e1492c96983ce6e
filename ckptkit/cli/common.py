"""What the commands share: options, exit statuses, and printing text that came from files."""

import json
import math
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from typing import Any

import click

from ckptkit.errors import CheckpointError
from ckptkit.run.formats.manifest import metrics_to_json
from ckptkit.run.records import Checkpoint
from ckptkit.storage.urls import without_credentials

EXIT_DAMAGED = 1
EXIT_FAILED = 2
EXPECTED_ERRORS = (CheckpointError, OSError, ValueError, ImportError)

_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_COLOURS = {"ok": "green", "damaged": "red", "unreadable": "red", "unchecked": "yellow", "incomplete": "yellow"}


def _parse_storage_options(context: click.Context, parameter: click.Parameter, given: Sequence[str]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key, equals, value in (each.partition("=") for each in given):
        if not equals:
            raise click.BadParameter("it must be KEY=VALUE")
        options[key] = value
        with suppress(ValueError):
            # A secret may be all digits.
            options[key] = value if value[:1].isdigit() and key in ("key", "secret", "password") else json.loads(value)
    return options


def _note_json(context: click.Context, parameter: click.Parameter, wanted: bool) -> bool:
    context.meta["json"] = wanted
    return wanted


storage_option = click.option(
    "--storage-option",
    "-o",
    "storage_options",
    metavar="KEY=VALUE",
    multiple=True,
    callback=_parse_storage_options,
    help="For a URL's fsspec driver. The value may be JSON.",
)
best_option = click.option(
    "--best",
    is_flag=False,
    flag_value="",
    metavar="[METRIC[:min|max]]",
    help="The run's best checkpoint; without a metric, by the run's own Best rule.",
)
json_option = click.option("--json", "as_json", is_flag=True, callback=_note_json, help="Print the result as JSON.")


def same_command(source: str) -> list[str]:
    """The words of the running command, with another source. Storage options may be secret, and are left out."""
    context = click.get_current_context()
    words = [context.info_name or "", source, without_credentials(context.params["destination"])]
    for option in context.command.params:
        value = context.params.get(option.name or "")
        if isinstance(option, click.Option) and option.name != "storage_options" and (value or value == ""):
            words += [option.opts[0]] if option.is_flag or value == "" else [option.opts[0], str(value)]
    return words


def parse_time(text: str) -> timedelta | None:
    """A length of time such as 30m, 1.5h or 1d. None if the text is none."""
    match = re.fullmatch(rf"([0-9][0-9_]{{0,11}}(?:\.[0-9]+)?)({'|'.join(_SECONDS)})", text)
    return match and timedelta(seconds=min(float(match[1]) * _SECONDS[match[2]], 10**12))


def age_text(time: datetime) -> str:
    seconds = max(0, (datetime.now(timezone.utc) - time).total_seconds())
    units = (("d", 86400), ("h", 3600), ("min", 60))
    return next((f"{seconds / size:.0f} {unit}" for unit, size in units if seconds >= 2 * size), f"{seconds:.0f} s")


def printable(text: str) -> str:
    """The text with escapes for control codes and for what stdout cannot encode, since names come from files."""
    escaped = (
        text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    )
    encoding = sys.stdout.encoding or "ascii"
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str) -> None:
    click.echo(printable(text))


def complain(message: str) -> None:
    click.echo(f"ckptkit: {printable(message)}", err=True)


def describe(error: Exception) -> str:
    if not isinstance(error, EXPECTED_ERRORS):
        cause = "out of memory" if isinstance(error, MemoryError) else f"unexpected {type(error).__name__}"
        return without_credentials(f"{cause}: {error}".partition("\n")[0].removesuffix(": "))
    if isinstance(error, OSError) and error.strerror and error.filename:
        return without_credentials(f"{error.filename}: {error.strerror}")
    return without_credentials(str(error))


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2, allow_nan=False))


def json_number(value: Any) -> Any:
    """The value, but as text if it is NaN or infinite."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def print_table(rows: Sequence[Sequence[str]], *, status_column: int | None = None, right: Sequence[int] = ()) -> None:
    """Print plain columns, whatever the terminal's width, so that a pipe gets the same text."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = [cell.rjust(widths[i]) if i in right else cell.ljust(widths[i]) for i, cell in enumerate(row)]
        if status_column is not None and not os.environ.get("NO_COLOR") and (status := row[status_column]) in _COLOURS:
            padded[status_column] = padded[status_column].replace(status, click.style(status, fg=_COLOURS[status]))
        click.echo("  ".join(padded).rstrip())


def checkpoint_as_json(checkpoint: Checkpoint) -> dict[str, Any]:
    """The fields of a checkpoint, without `info`, which may hold tokens."""
    return {
        **{name: value for name, value in vars(checkpoint).items() if name != "info"},
        "created": checkpoint.created.isoformat(),
        "metrics": metrics_to_json(checkpoint.metrics),
    }
