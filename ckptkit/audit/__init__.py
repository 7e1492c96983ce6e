"""Checking checkpoints without loading them, changing them or importing torch."""

from ckptkit.audit.files import verify_file, with_backups
from ckptkit.audit.report import Item, Report
from ckptkit.audit.scope import Scope
from ckptkit.audit.walk import verify_directory
from ckptkit.catalog.run import owning_checkpoint
from ckptkit.errors import NoCheckpointError
from ckptkit.storage import PathLike, StorageOptions, locate

__all__ = ["Item", "Report", "Scope", "verify", "verify_in"]


def verify(path: PathLike, *, quick: bool = False, storage_options: StorageOptions = None) -> Report:
    """Check a file, or every checkpoint in and below a directory, whichever tool wrote it. `quick` checks sizes only.

    Damage is reported, not raised. A path that is missing raises FileNotFoundError, and one that
    holds no checkpoint NoCheckpointError.
    """
    storage, location = locate(path, storage_options)
    return verify_in(Scope(storage, quick), location)


def verify_in(scope: Scope, path: str) -> Report:
    storage, entry = scope.storage, scope.storage.stat(path)
    owner = owning_checkpoint(storage, path) if entry.size is not None else None
    items: list[Item] = []
    choices: list[Item | None] = []
    if entry.is_dir or owner:
        found = verify_directory(scope, path := owner or path)
        items, choices = found.items, found.choices
    elif entry.size is not None and (item := verify_file(scope, path, storage.split(path)[1], expected=True)[0]):
        items = with_backups(scope, item)
        choices = [items[0] if items[0].is_sound else None]
    if not items:
        raise NoCheckpointError(f"there is no checkpoint in {path}")
    # A run's own choice stands, whatever else lies in its directory.
    own = [each for each in choices if each and each.checkpoint and storage.split(each.path)[0] == path]
    resume_from = own[0] if own else choices[0] if len(choices) == 1 else None
    return Report(path, tuple(items), resume_from, scope.quick, tuple(filter(None, choices)))
