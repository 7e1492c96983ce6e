"""The `ckptkit` command."""

import json
import sys

import click

from ckptkit import audit
from ckptkit._version import VERSION
from ckptkit.cli import render
from ckptkit.errors import CheckpointError

EXIT_DAMAGED = 1
EXIT_NOT_CHECKED = 2


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="ckptkit")
def main() -> None:
    """Check PyTorch checkpoints."""


@main.command()
@click.argument("path")
@click.option("--quick", is_flag=True, help="Check sizes only. It will not find a flipped bit.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--storage-option", "options", multiple=True)
def verify(path: str, quick: bool, as_json: bool, options: list[str]) -> None:
    """Check a run directory, one checkpoint or one torch file. Nothing is changed.

    Exits with 0 if nothing is damaged, 1 if something is, and 2 if it could not check.

    \b
    Example:
      ckptkit verify runs/gpt
    """
    try:
        report = audit.verify(
            path, quick=quick, storage_options={k: json.loads(v) for k, _, v in (o.partition("=") for o in options)}
        )
    except (CheckpointError, OSError, ValueError) as error:
        if as_json:
            click.echo(json.dumps({"path": path, "ok": False, "error": str(error)}))
        click.echo(f"ckptkit: {render.printable(str(error))}", err=True)
        sys.exit(EXIT_NOT_CHECKED)
    except KeyboardInterrupt:
        sys.exit(130)  # click would exit with 1, which means damage
    click.echo(json.dumps(render.as_json(report), indent=2) if as_json else render.as_text(report))
    if any(item.status == "damaged" for item in report.items):
        sys.exit(EXIT_DAMAGED)
    sys.exit(0 if report.ok else EXIT_NOT_CHECKED)
