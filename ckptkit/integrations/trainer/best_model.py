"""Trainer's best model at the end of a run, which may have been saved on another machine."""

import os
from typing import Any

from ckptkit.errors import CorruptCheckpointError, DamageError, warn
from ckptkit.integrations.attached import AttachedRun
from ckptkit.run import copying
from ckptkit.run.records import Committed, is_usable
from ckptkit.run.rules import Best, best_of
from ckptkit.storage.progress import Meter


def bring_home(run: AttachedRun, step: int | None, rule: Best, *, is_read: bool) -> str | None:
    """On every rank: put the best model into the run's directory, and return its path. If it is lost, the next best.

    is_read: whether to check its files too, and make them the run's `folder`.
    """
    passed: set[str] = set()
    while True:
        with run.ranks.call("attach") as call:
            call.gather(None)
            found = _fetch(run, step, rule, passed, Meter(on_advance=call.progress)) if call.is_leader else None
            if (found := call.broadcast(found)) is None:
                warn(f"the best model, of step {step}, is lost or damaged, and no other checkpoint has {rule.metric}")
                return None
        path, chosen, is_weights_only = found
        try:
            if is_read:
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
        return [path, record.manifest.step, record.checkpoint.weights_only]
    return None
