"""Adding metrics to a committed checkpoint, and bringing them to its other copy."""

from collections.abc import Sequence
from contextlib import suppress

from ckptkit.errors import NoCheckpointError, warn
from ckptkit.run import followers, metric_files, names, pins
from ckptkit.run.directory import Run
from ckptkit.run.order import Listing, Order
from ckptkit.run.place import Place
from ckptkit.run.records import Checkpoint, Committed
from ckptkit.storage import Storage

_LOOKS = 3
"""A Trainer's folder may be renamed under a write."""


def add(runs: Sequence[Run], which: int | Checkpoint, metrics: dict[str, float]) -> None:
    """Add metrics to a checkpoint, or to the preferred save of a step, in each of these places that has it."""
    data, record = metric_files.dump(metrics), _find(runs, which)
    name, is_stored = metric_files.new_name(record.id, record.added), False
    for run in runs if metrics else ():
        try:
            # A look of its own, after the last write: a copy that is committed later gets the file from there.
            for _ in range(_LOOKS):
                copies = [each for each in _saves_of(run, record.manifest.step) if each.id == record.id]
                stored = [_store(each, name, data) for each in copies]
                is_stored |= any(stored)
                if all(stored):
                    break
        except OSError as error:
            if not is_stored:
                raise
            warn(f"the metrics of step {record.manifest.step} are recorded, but not yet in {run.path}: {error}")
    if metrics and not is_stored:
        raise NoCheckpointError(f"{record.path} was pruned before its metrics could be added")


def copy_into(source: Committed, storage: Storage, directory: str) -> None:
    """Write a checkpoint's added metrics into a copy that is about to be committed."""
    for name, metrics in source.added.items():
        _write(storage, storage.join(directory, name), metric_files.dump(metrics))


def carry_over(record: Committed, new_id: str) -> None:
    """Give a checkpoint's added metrics to the manifest that is about to replace its own."""
    for name, metrics in record.added.items():
        path = record.storage.join(record.path, name.replace(record.id, new_id, 1))
        _write(record.storage, path, metric_files.dump(metrics))
    # The new manifest must not survive a power cut that its metrics do not.
    record.storage.sync_dir(record.path)


def pass_on(source: Committed, copy: Committed) -> None:
    """Give a committed copy the metrics that it lacks, or has only damaged."""
    for name in _lacking(source, copy):
        _store(copy, name, metric_files.dump(source.added[name]))


def exchange(home: Place, mirror: Place) -> None:
    """Give each of two places the other's metrics, and only then the records that say who has finished with what."""
    home.followers.refresh()
    if names.FOLLOWERS in mirror.inventory.other_names or mirror.followers.by_key:
        mirror.followers.refresh()
    at_home, in_mirror = home.followers.by_key, mirror.followers.by_key
    with suppress(
        OSError
    ):  # a directory that is full or read-only must not stop its mirror, which keeps them meanwhile
        _pass_all_on(mirror, home)
        home.followers.take_copies(in_mirror.values())
    _pass_all_on(home, mirror)
    # Without a Best rule, a mirror has no use for what a follower of the directory is waiting for.
    if followers.has_best_rule(mirror.rules):
        mirror.followers.take_copies(at_home.values())


def unshared(source: Place, target: Place) -> dict[str, tuple[Committed, Committed]]:
    """By id, each checkpoint of `source` that has metrics which its copy in `target` lacks, with that copy."""
    there = target.inventory.index.by_id
    return {
        key: (record, there[key])
        for key, record in source.inventory.index.by_id.items()
        if record.added and key in there and _lacking(record, there[key])
    }


def warn_of_lost(order: Order, metric: str) -> None:
    """Warn of each checkpoint that may be the best by a score that can no longer be read."""
    for record in map(order.united, order.committed):
        if metric_files.may_have_lost(record.added, metric):
            warn(f"a record of the metrics of {record.path} is damaged, so it may be the best: add {metric!r} again")


def _pass_all_on(source: Place, target: Place) -> None:
    for record, copy in unshared(source, target).values():
        pass_on(record, copy)
        target.inventory.look_at(copy.slot or copy.own_slot)


def _lacking(source: Committed, copy: Committed) -> list[str]:
    return [name for name, each in source.added.items() if name not in copy.added or (each and not copy.added[name])]


def _write(storage: Storage, path: str, data: bytes) -> None:
    directory, name = storage.split(path)
    if not storage.can_rename(directory) and name in storage.names(directory):  # a damaged or unfinished one
        storage.remove(path)
    storage.write_bytes(path, data)


def _store(record: Committed, name: str, data: bytes) -> bool:
    """Write one file of metrics. False if the checkpoint has been pruned."""
    storage, path = record.storage, record.storage.join(record.path, name)
    with suppress(FileNotFoundError):
        _write(storage, path, data)
        # The metrics are acknowledged next, so their name must last.
        storage.sync_dir(record.path)
        # A deletion takes the manifest first, and then all the files that it finds.
        if names.MANIFEST in storage.names(record.path):
            followers.give_notice(record, name)
            return True
    storage.remove(path)
    storage.remove_dir(record.path)
    return False


def _saves_of(run: Run, step: int) -> list[Committed]:
    records = [run.inspect(slot) for slot in run.slots() if slot.step == step]
    if error := next((each.error for each in records if isinstance(each.error, OSError)), None):
        raise error
    return [each for each in records if isinstance(each, Committed)]


def _find(runs: Sequence[Run], which: int | Checkpoint) -> Committed:
    if isinstance(which, Checkpoint):
        saves = (each for run in runs for each in _saves_of(run, which.step) if each.manifest.created == which.created)
        if (record := next(saves, None)) is None:
            raise NoCheckpointError(f"{which.path} has been pruned, or is not a checkpoint of {runs[0].path}")
        return record
    found = _saves_of(runs[0], which)
    for run in runs[1:]:
        with suppress(OSError):  # `add` warns of it, or the look below raises
            found += _saves_of(run, which)
    if len({each.id for each in found}) == 1:
        return max(found, key=lambda each: max(each.added, default=""))
    order = Order([Listing({slot: each for slot, each in run.records().items() if each.has_place}) for run in runs])
    return pins.of_step(runs[0].path, order, which)[-1]
