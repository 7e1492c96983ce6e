"""What a framework's `resume_from_checkpoint` or `ckpt_path` stands for, in a job that is requeued with it."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from ckptkit.errors import DirectoryInUseError, tell, warn
from ckptkit.ranks import message
from ckptkit.run import names
from ckptkit.run.directory import holds_run, is_checkpoint_directory, owning_checkpoint
from ckptkit.run.order import Order, is_good_record
from ckptkit.run.places import Places
from ckptkit.run.records import Committed, has_manifest, inspect
from ckptkit.storage import Storage, locate
from ckptkit.storage.urls import without_credentials

STARTED_FROM, IS_LAST = "started_from", "is_last"
"""The keys in a checkpoint's info: every path that its run was started from, and whether training ended with it."""

_MOST_PATHS = 400


@message
@dataclass
class Resumption:
    path: str | None = None
    """None for the newest good checkpoint of all places."""
    paths: list[str] = field(default_factory=list)
    """What the next saves record under STARTED_FROM."""
    is_foreign: bool = False
    """Whether the framework wrote `path` by itself."""
    is_weights_only: bool = False


def is_path(request: object) -> bool:
    return isinstance(request, str | os.PathLike) and request not in ("last", "latest", "hpc", "True", "true", "")


def without_a_job(request: object, newest: str | None, directory: str) -> object:
    """What a framework that has to resume by itself is given. It keeps no record, so a path counts only at first."""
    if newest is not None and request is False:
        raise DirectoryInUseError(f"{directory} already holds a run, and False asks not to resume it")
    if newest is not None and is_path(request) and os.path.realpath(str(request)) != os.path.realpath(newest):
        warn(f"{directory} already holds a run, so it goes on from {newest}. To start from {request}, use another")
    return newest or (request if is_path(request) else None)


def decide(request: object, places: Places, of_a_plain_run: Callable[[], str | None]) -> Resumption:
    """On rank 0. The paths travel in the manifests, so a roll-back and its record are committed as one."""
    order, run = places.look(), places.home.run.path
    is_empty = next(iter(order), None) is None
    paths = [path for each in order.latest_first[::-1] for path in each.manifest.info.get(STARTED_FROM, ())]
    paths = list(dict.fromkeys(paths))[-_MOST_PATHS:]
    if request is False and not is_empty:
        raise DirectoryInUseError(
            f"{run} already holds a run, and False asks not to resume it. Leave the argument out to go on with the "
            "run, or use another directory."
        )
    if not is_path(request):
        if not (request is None or isinstance(request, bool | str)):
            raise TypeError(f"the checkpoint to resume from must be a path, True or None, not {request!r}")
        if is_empty and request is not False and (plain := of_a_plain_run()) is not None:
            return Resumption(plain, is_foreign=True)
        return _newest(order, paths)
    assert isinstance(request, str | os.PathLike)
    storage, path = locate(request)
    real, home = storage.resolve(path), places.home.run.storage.resolve(run)
    # The run may lie elsewhere on the next machine.
    within = "." + real[len(home) :] if real.startswith(storage.join(home, "")) else real
    spellings = [without_credentials(each) for each in (os.fsdecode(request).rstrip("/"), within)]
    if not set(spellings).isdisjoint(paths):
        tell(
            f"{run} has been started from {path} before, so it goes on from its newest checkpoint. To go back to that "
            "one once more, give the path of a copy of its folder"
        )
        return _newest(order, paths)
    paths += dict.fromkeys(spellings)
    path = _checkpoint_around(storage, path)
    parent, slot = names.split_slot(storage, path)
    own = {place.run.storage.resolve(place.run.path): place for place in places.all}
    if storage.resolve(path) in own:
        return _newest(order, paths)
    record = inspect(storage, path)
    if slot is not None and (place := own.get(storage.resolve(parent))) is not None:
        held = list(place.inventory.records.values()) if record.has_place else list(order)
        named = next((each for each in held if each.slot == slot), None)
        living = [each for each in held if is_good_record(each) and isinstance(each, Committed)]
        steps = [each.manifest.step for each in living if each.id not in order.abandoned]
        is_abandoned = isinstance(named, Committed) and named.id in order.abandoned
        # The framework's own search gives the highest folder, whatever state it is in.
        if (named is not None or record.entries) and slot.step >= max(steps, default=0) and not is_abandoned:
            return _newest(order, paths)
        record = named or record
    if isinstance(record, Committed):
        return Resumption(path, paths, is_weights_only=record.checkpoint.weights_only)
    if not _is_foreign(storage, path):
        return Resumption(path, paths)
    if not is_empty:
        raise DirectoryInUseError(
            f"{run} already holds a run, and {path} is none of its checkpoints. Leave the path out to go on with the "
            "run, or use another directory to start from that checkpoint."
        )
    return Resumption(path, paths, is_foreign=True)


def _newest(order: Order, paths: list[str]) -> Resumption:
    """A run that has ended with only its weights is not taken back to an earlier, full checkpoint."""
    for last in order.committed[:1]:
        if last.checkpoint.weights_only and last.manifest.info.get(IS_LAST) and not last.problems:
            return Resumption(last.path, paths, is_weights_only=True)
    return Resumption(None, paths)


def _checkpoint_around(storage: Storage, path: str) -> str:
    """For the path of a framework's file in one of ckptkit's checkpoints, that checkpoint."""
    parent = storage.split(path)[0]
    is_inside = names.is_own_name(storage.split(parent)[1]) or (
        path.endswith(".ckpt") and has_manifest(storage, parent)
    )
    return parent if is_inside else path


def _is_foreign(storage: Storage, path: str) -> bool:
    """False also for a path where there is nothing, which the restore reports."""
    try:
        if not storage.stat(path).is_dir:
            return owning_checkpoint(storage, path) is None
    except FileNotFoundError:
        return False
    return not (is_checkpoint_directory(storage, path) or holds_run(storage, path, storage.names(path)))
