"""The `ckptkit` command."""

import os
import sys
import warnings
from contextlib import suppress
from typing import Any

import click

from ckptkit.cli import copy, diff, drill, export, import_, inspect, ls, pin, prune, repair, seal, status, verify
from ckptkit.cli.common import EXIT_DAMAGED, EXIT_FAILED, complain, describe, print_json
from ckptkit.errors import CorruptCheckpointError
from ckptkit.run.version import VERSION

_EXIT_BROKEN_PIPE = 141


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        """Run a command. Any error ends in one line, and in exit status 1 only if it is damage."""
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
                return super().invoke(context)
        except BrokenPipeError:
            _discard_output()
            sys.exit(_EXIT_BROKEN_PIPE)  # click would exit with 1, which means damage
        except click.exceptions.Exit:
            raise
        except Exception as error:
            message = error.format_message() if isinstance(error, click.UsageError) else describe(error)
            if context.meta.get("json"):
                print_json({"ok": False, "error": message})
            complain(message)
            sys.exit(EXIT_DAMAGED if isinstance(error, CorruptCheckpointError) else EXIT_FAILED)
        except KeyboardInterrupt:
            sys.exit(130)  # click would exit with 1, which means damage


def _discard_output() -> None:
    """Keep Python from failing again, and loudly, when it flushes stdout at exit."""
    with suppress(OSError, ValueError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(VERSION, prog_name="ckptkit")
def main() -> None:
    """Check, compare, copy and convert PyTorch checkpoints. A path may be a URL such as s3://bucket/run.

    \b
    Example:
      ckptkit verify outputs/
    """


_LOOKING = (verify.verify, status.status, ls.ls, inspect.inspect, diff.diff, drill.drill)
_WRITING = (seal.seal, export.export, import_.import_, prune.prune, copy.copy, repair.repair, pin.pin)
for _command in _LOOKING + _WRITING:
    main.add_command(_command)
