"""Trainer's best model at the end of a run, which may have been saved on another machine."""

import os
from typing import Any

from ckptkit.errors import CorruptCheckpointError, DamageError, warn
from ckptkit.integrations.attached import AttachedRun
from ckptkit.integrations.trainer import folders
from ckptkit.readers.scope import Scope
from ckptkit.readers.tools.trainer_parts import only_for_resume
from ckptkit.run import copying
from ckptkit.run.directory import Run
from ckptkit.run.names import Naming, Slot
from ckptkit.run.records import Committed, Status, inspect, is_usable
from ckptkit.run.rules import Best, best_of
from ckptkit.run.verification import problems_in
from ckptkit.storage.progress import Meter


def bring_home(run: AttachedRun, step: int | None, rule: Best, *, is_read: bool) -> str | None:
    """On every rank: put the best model into the run's directory, and return its path. If it is lost, the next best.

    is_read: whether to check its files too. They then lie in the run's `folder`, if it has one, or else at that path.
    """
    passed: set[str] = set()
    while True:
        with run.ranks.call("attach") as call:
            call.gather(None)
            found = _fetch(run, step, rule, passed, Meter(on_advance=call.progress)) if call.is_leader else None
            if (found := call.broadcast(found)) is None:
                warn(f"the best model, of step {step}, is lost or damaged, and no other checkpoint has {rule.metric}")
                return None
        path, chosen, is_weights_only, is_checked = found
        try:
            if is_read and not is_checked:
                run.read(path, is_weights_only=is_weights_only, with_generators=False)
        except CorruptCheckpointError:
            continue
        if chosen != step:
            warn(f"the best model, of step {step}, is lost or damaged, so {path} takes its place")
        return os.path.join(os.fspath(run.options.directory or ""), os.path.basename(path))


def _fetch(run: AttachedRun, step: int | None, rule: Best, passed: set[str], meter: Meter) -> list[Any] | None:
    places = run.places
    order = places.look()
    united = (order.united(each) for each in order.committed if each.id not in order.abandoned)
    living: dict[str, Committed] = {each.id: each for each in united if is_usable(each) and each.id not in passed}
    named = [key for key, each in living.items() if each.manifest.step == step and not each.manifest.has_nan]
    folder = places.home.run.path_of(Slot(0, step or 0, Naming.TRAINER))
    if not named and run.options.shared and _has_whole_weights(places.home.run, folder, meter):
        return [folder, step, True, True]
    others = best_of(
        {key: each.checkpoint for key, each in living.items()}, Best(rule.metric, rule.mode, len(living) + 1)
    )
    for record in map(living.__getitem__, (*named, *others)):
        passed.add(record.id)
        path = record.path
        if run.options.shared and record.id not in places.home.inventory.index.by_id:
            try:
                path = places.home.run.path_of(copying.copy_checkpoint(record, places.home.run, meter)[0])
            except DamageError:
                continue
        return [path, record.manifest.step, record.checkpoint.weights_only, False]
    return None


def _has_whole_weights(home: Run, folder: str, meter: Meter) -> bool:
    """For a folder that is no good for a resume, or that Trainer wrote by itself: whether its model can be loaded."""
    if isinstance(record := inspect(home.storage, folder), Committed):
        return not (record.manifest.has_nan or problems_in(record, record.manifest.files_of("weights"), meter))
    if record.status is not Status.ABSENT or not record.entries:
        return False
    damaged = [each.file for each in folders.check(Scope(home.storage, meter=meter), folder).problems]
    return only_for_resume(damaged) == set(damaged)
