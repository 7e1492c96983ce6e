"""The `seal` command."""

import errno
from collections.abc import Sequence
from typing import Any

import click

from ckptkit.cli import common
from ckptkit.cli.common import json_option, say, storage_option
from ckptkit.errors import CorruptCheckpointError, DamageError, warn
from ckptkit.readers.nan_search import has_nan
from ckptkit.readers.resealing import reseal
from ckptkit.readers.scope import Scope
from ckptkit.readers.seals import make_seal
from ckptkit.readers.verifying import verify_in
from ckptkit.run.formats.manifest import FileRecord
from ckptkit.run.formats.seal import NAME as SEAL_NAME
from ckptkit.run.records import Committed, inspect
from ckptkit.storage import locate
from ckptkit.storage.progress import Meter, size_text


@click.command(short_help="Record checksums for another tool's folder.")
@click.argument("directory")
@click.option("--force", is_flag=True, help="Replace an earlier seal, and seal what looks damaged.")
@json_option
@storage_option
def seal(directory: str, force: bool, as_json: bool, storage_options: dict[str, Any]) -> None:
    """Check a folder, sync it, and record the checksums of all its files. `verify` then holds it to them.

    \b
    Example:
      ckptkit seal outputs/checkpoint-500
    """
    storage, path = locate(directory, storage_options)
    record = inspect(storage, path)
    if force and isinstance(record, Committed) and any(file.is_editable for file in record.files):
        with Meter("Sealing", None) as meter:
            _report(path, reseal(Scope(storage, meter=meter), record), as_json)
        return
    is_sealed = SEAL_NAME in storage.names(path)
    if is_sealed and not force:
        raise FileExistsError(errno.EEXIST, "It is already sealed; --force seals it as it is now", path)
    with Meter("Checking", None) as meter:
        report = verify_in(Scope(storage, quick=is_sealed, meter=meter), path)
    items = report.items
    if any(item.checkpoint for item in items):
        raise ValueError(f"{path} holds ckptkit's own checkpoints, which have checksums already")
    if not force and (problems := [problem for item in items for problem in item.problems]):
        raise CorruptCheckpointError(f"{path} is damaged, and a seal would vouch for it ({DamageError(*problems)})")
    with Meter("Sealing", None) as meter:
        scope = Scope(storage, meter=meter)
        files = make_seal(scope, path, has_nan=has_nan(scope, path)).files
    if len(items) > 1 and (newest := [item.path for item in report.newest_good if item.path != path]):
        warn(
            f"{path} holds a series of checkpoints, and is now judged as one: deleting any of them counts as damage, "
            f"and verify names none to resume from. To avoid that, delete {SEAL_NAME} there, and seal one checkpoint's "
            f"folder at a time. The newest is {newest[0]}."
        )
    _report(path, files, as_json)


def _report(path: str, files: Sequence[FileRecord], as_json: bool) -> None:
    size = sum(file.size for file in files)
    if as_json:
        common.print_json({"ok": True, "path": path, "files": [file.name for file in files], "size": size})
    else:
        say(f"Sealed {len(files)} files, {size_text(size)}, in {path}.")
