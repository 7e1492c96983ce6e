"""Taking over the folders that a plain Trainer has written, so that they are checked, pruned and copied like ours."""

import os
import shutil
from dataclasses import dataclass
from functools import partial

from ckptkit.errors import CorruptCheckpointError, DamageError, abbreviate, logger, warn
from ckptkit.integrations.attached import AttachedRun
from ckptkit.integrations.resuming import warn_of_unfinished_first_save
from ckptkit.integrations.trainer import folders
from ckptkit.ranks import Collective, message
from ckptkit.readers.nan_search import with_nan_noted
from ckptkit.readers.scope import Scope
from ckptkit.readers.tools.trainer_state import best_step, metrics_at
from ckptkit.run import names
from ckptkit.run.formats import seal, tool_paths
from ckptkit.run.records import Status, inspect
from ckptkit.storage import locate
from ckptkit.storage.local import LocalStorage
from ckptkit.storage.progress import Meter


@message
@dataclass
class _Adoptee:
    step: int
    path: str
    metrics: dict[str, float]
    is_weights_only: bool


def adopt(run: AttachedRun, count: int, named: str | None) -> None:
    """On every rank: commit the newest `count` good folders that go further than the run, the best, and the `named`.

    No file is copied. Other folders stay as they are, since reading all of them could take hours.
    """
    with run.ranks.call("attach") as call:
        call.gather(None)
        chosen: list[_Adoptee] = call.broadcast(_choose(call, run, count, named)[::-1] if call.is_leader else None)
    storage, home = run.places.home.run.storage, run.places.home.run.path
    for folder in chosen:
        shelf = set(run.places.home.run.slots()) if call.is_leader else set()
        write = partial(link_files, folder.path, is_writer=call.is_leader)
        run.save_instead(folder.step, write, folder.metrics, weights_only=folder.is_weights_only)
        if call.is_leader:
            logger.info("took over %s, which Trainer wrote by itself", folder.path)
            for slot in set(run.places.home.run.slots()) - shelf:
                # The folder has made way for the checkpoint, which has the very same files.
                is_aside = slot.round < 0 and slot.step == folder.step
                if is_aside and not (old := run.places.home.run.inspect(slot)).has_place:
                    shutil.rmtree(old.path)
            storage.remove_dir(storage.join(home, names.ABANDONED))


def link_files(source: str, folder: str, *, is_writer: bool) -> None:
    """Give Trainer's files in one folder second names in another."""
    for name in filter(_is_trainers, os.listdir(source)) if is_writer else ():
        if os.path.isdir(path := os.path.join(source, name)):
            shutil.copytree(path, os.path.join(folder, name), copy_function=_link)
        else:
            _link(path, os.path.join(folder, name))


def trainers_files(folder: str) -> dict[str, tuple[int, int]]:
    """The size and the time of each of Trainer's files in a folder, by its path there."""
    tops = [os.path.join(folder, name) for name in filter(_is_trainers, os.listdir(folder))]
    below = (os.path.join(parent, name) for top in tops for parent, _, files in os.walk(top) for name in files)
    statuses = {
        os.path.relpath(path, folder).replace(os.sep, "/"): os.stat(path)
        for path in (*filter(os.path.isfile, tops), *below)
    }
    return {path: (status.st_size, status.st_mtime_ns) for path, status in statuses.items()}


def _link(source: str, target: str) -> None:
    LocalStorage().duplicate(os.path.realpath(source), target)


def _is_trainers(name: str) -> bool:
    return not (tool_paths.is_reserved(name) or name == seal.NAME)


def _choose(call: Collective, run: AttachedRun, count: int, named: str | None) -> list[_Adoptee]:
    """Newest first. It warns of each folder that it passes for damage, and raises if that leaves nothing."""
    assert run.options.directory is not None
    storage, directory = locate(run.options.directory)
    found = [each for each in folders.in_directory(storage, directory) if _is_unclaimed(each[1])]
    if not found:
        return []
    order = run.places.look()
    reached = max((each.slot.step for each in order.committed[:1] if each.slot), default=-1)
    found = [(step, path) for step, path in reversed(found) if step > reached]
    if found and not order.committed and all(folders.is_unfinished_first_save(storage, path) for _, path in found):
        warn_of_unfinished_first_save(found[-1][1])
        return []
    scope = Scope(storage, meter=Meter(on_advance=call.progress))
    wanted, chosen, damaged = {named and os.path.realpath(named)}, list[_Adoptee](), list[str]()
    best: int | None = None
    for step, path in found:
        if count <= 0 and step != best and os.path.realpath(path) not in wanted:
            continue
        item = with_nan_noted(scope, folders.check(scope, path))
        if item.status == "unreadable":
            raise OSError(f"cannot check {path}: {item.note}")
        if not item.is_sound:
            damaged.append(f"{path} is damaged ({DamageError(*item.problems)})")
            continue
        state = folders.read_state(storage, path)
        best = best_step(state) if best is None and not item.has_nan else best
        chosen.append(_Adoptee(step, path, metrics_at(step, state.get("log_history", [])), item.lacks_state))
        count -= not item.has_nan
    if damaged and not (chosen or order.committed):
        raise CorruptCheckpointError(
            f"{directory} has no intact checkpoint to resume from: {abbreviate(damaged, 5, '; ')}. "
            "To start afresh, remove them or use another directory."
        )
    for reason in damaged:
        warn(f"{reason}, so it is passed over")
    return chosen


def _is_unclaimed(path: str) -> bool:
    return inspect(*locate(path)).status is Status.ABSENT
