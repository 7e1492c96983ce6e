"""Checking checkpoints without loading them, changing them or importing torch."""

from ckptkit.audit.checkpoints import verify_checkpoint, verify_run
from ckptkit.audit.report import Item, Report
from ckptkit.audit.torch_files import check_torch_file
from ckptkit.catalog import backups
from ckptkit.catalog.records import inspect
from ckptkit.catalog.run import Run, is_checkpoint_directory, owning_checkpoint
from ckptkit.errors import DamageError, NoCheckpointError
from ckptkit.storage import PathLike, Storage, StorageOptions, locate

__all__ = ["Item", "Report", "verify"]


def verify(path: PathLike, *, quick: bool = False, storage_options: StorageOptions = None) -> Report:
    """Check a run directory, one checkpoint or one torch file. `quick` checks sizes only.

    Damage is reported, not raised. A path that is missing raises FileNotFoundError, and one that
    holds no checkpoint NoCheckpointError.
    """
    storage, location = locate(path, storage_options)
    if storage.stat(location).size is not None:
        location = owning_checkpoint(storage, location) or location
    entry = storage.stat(location)
    if entry.size is not None:
        items, resume_from = _verify_file_and_backups(storage, location, quick)
    elif not entry.is_dir:
        items, resume_from = [], None
    elif is_checkpoint_directory(storage, location):
        item = verify_checkpoint(storage, inspect(storage, location), quick)
        items = [item] if item else []
        resume_from = item if item and item.is_sound and item.checkpoint and not item.checkpoint.weights_only else None
    else:
        items, resume_from = verify_run(Run(storage, location), quick)
    if not items:
        raise NoCheckpointError(f"there is no checkpoint in {location}")
    return Report(location, tuple(items), resume_from, quick)


def _verify_file_and_backups(storage: Storage, path: str, quick: bool) -> tuple[list[Item], Item | None]:
    """Follow `ckptkit.load`: backups matter only when the file itself is damaged."""
    items = [_verify_file(storage, path, quick)]
    if not items[0].is_sound:
        for backup in backups.newest_first(storage, storage.resolve(path)):
            items.insert(0, _verify_file(storage, backup, quick))
            if items[0].is_sound:
                break
    return items, items[0] if items[0].is_sound else None


def _verify_file(storage: Storage, path: str, quick: bool) -> Item:
    name = storage.split(path)[1]
    try:
        with storage.open(path, once=True) as reader:
            why_unchecked = check_torch_file(reader, name, quick=quick)
    except DamageError as damage:
        return Item(path, "damaged", problems=damage.problems)
    return Item(path, "unchecked", note=why_unchecked) if why_unchecked else Item(path, "ok")
