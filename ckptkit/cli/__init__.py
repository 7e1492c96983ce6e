"""The `ckptkit` command."""

import sys
import warnings
from typing import Any

import click

from ckptkit._version import VERSION
from ckptkit.cli import convert, copy, look, pin, prune, verify
from ckptkit.cli.common import EXIT_DAMAGED, EXIT_FAILED, EXPECTED_ERRORS, complain, describe, print_json
from ckptkit.errors import CorruptCheckpointError


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        """Whatever a user can cause ends in one line."""
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
                return super().invoke(context)
        except BrokenPipeError:
            raise  # click ends quietly
        except (*EXPECTED_ERRORS, click.UsageError) as error:
            message = error.format_message() if isinstance(error, click.UsageError) else describe(error)
            if context.meta.get("json"):
                print_json({"ok": False, "error": message})
            complain(message)
            sys.exit(EXIT_DAMAGED if isinstance(error, CorruptCheckpointError) else EXIT_FAILED)
        except KeyboardInterrupt:
            sys.exit(130)  # click would exit with 1, which means damage


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(VERSION, prog_name="ckptkit")
def main() -> None:
    """Check, list and convert PyTorch checkpoints. A path may be a URL such as s3://bucket/run.

    \b
    Example:
      ckptkit verify outputs/
    """


for _command in (
    verify.verify,
    verify.seal,
    look.ls,
    look.inspect,
    convert.export,
    convert.import_file,
    prune.prune,
    copy.copy,
    pin.pin,
):
    main.add_command(_command)
