"""Moving a checkpoint's folder to and from Trainer's name for it, which only a finished one may have."""

from ckptkit.run import names
from ckptkit.run.names import Naming, Slot
from ckptkit.run.records import Record, Status
from ckptkit.storage import Storage


def can_move_folders(storage: Storage, run: str) -> bool:
    """Whether a folder gets another name in one step. A store or a mounted bucket would copy it file by file."""
    if storage.has_local_paths:
        storage.make_dir(run)
    return storage.has_local_paths and storage.locks_reach_everyone(run)


def is_closed(there: Record) -> bool:
    """Whether a name that holds no checkpoint may still not be written to."""
    run, slot = names.split_slot(there.storage, there.path)
    if slot is None or slot.naming is not Naming.TRAINER or there.has_place:
        return False
    return can_move_folders(there.storage, run) or (there.status is Status.ABSENT and bool(there.entries))


def bring_forward(storage: Storage, path: str) -> str:
    """Give a committed folder Trainer's name, and return its path. What has that name goes to `_abandoned/`."""
    run, slot = names.split_slot(storage, path)
    if slot is None or slot.naming is Naming.OWN or not can_move_folders(storage, run):
        return path
    proper = Slot(0, slot.step, Naming.TRAINER)
    if slot == proper:
        return path
    if _exists(storage, target := names.slot_path(storage, run, proper)):
        put_aside(storage, target)
    return _move(storage, run, path, target)


def put_aside(storage: Storage, path: str) -> str:
    """Move a folder to `_abandoned/`, where Trainer does not look, and return its path."""
    run, slot = names.split_slot(storage, path)
    assert slot is not None
    storage.make_dir(storage.join(run, names.ABANDONED))
    slot = Slot(-1, slot.step, Naming.TRAINER)
    while _exists(storage, target := names.slot_path(storage, run, slot)):
        slot = slot._replace(round=slot.round - 1)
    return _move(storage, run, path, target)


def hide(storage: Storage, path: str) -> str:
    """Before a deletion: take Trainer's name from a folder, and return its path."""
    run, slot = names.split_slot(storage, path)
    if slot is None or slot.naming is not Naming.TRAINER or not can_move_folders(storage, run):
        return path
    slot = slot.alternative
    while _exists(storage, target := names.slot_path(storage, run, slot)):
        slot = slot.alternative
    return _move(storage, run, path, target)


def _exists(storage: Storage, path: str) -> bool:
    parent, name = storage.split(path)
    return name in storage.names(parent)


def _move(storage: Storage, run: str, source: str, target: str) -> str:
    storage.rename(source, target)
    # The new name is handed out next, or the files go: the old name must not come back after a power cut.
    for parent in dict.fromkeys([storage.split(target)[0], storage.split(source)[0], run]):
        storage.sync_dir(parent)
    if storage.split(source)[0] != run:
        storage.remove_dir(storage.split(source)[0])
    return target
