"""Mending two places of one run from each other."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ckptkit.errors import DamageError, NoCheckpointError, Problem
from ckptkit.run import copying, repair, shared_copy
from ckptkit.run.directory import Run
from ckptkit.run.inventory import Index
from ckptkit.run.places import require_one_run
from ckptkit.run.records import Committed, Record, VanishedError, inspect, is_usable
from ckptkit.run.repair import Repair
from ckptkit.storage.progress import Meter


class Mending(NamedTuple):
    path: str
    repair: Repair


def repair_places(first: Run, second: Run, meter: Meter) -> Iterator[Mending]:
    """Read every checkpoint and every shared copy of frozen tensors in both places, and mend each from the other."""
    listings = [{slot: each for slot, each in run.records().items() if each.has_place} for run in (first, second)]
    for run, records in zip((first, second), listings, strict=True):
        if not records:
            raise NoCheckpointError(f"there is no checkpoint in {run.path}: `ckptkit copy` fills an empty place")
    require_one_run(*listings)
    sides = list(zip((first, second), (second, first), listings, listings[::-1], strict=True))
    # Manifests come first, since a checkpoint without one can lend nothing.
    done = {
        record.path: _mend(record, others.get(slot), meter)
        for _, _, records, others in sides
        for slot, record in records.items()
        if not isinstance(record, Committed)
    }
    for run, other, records, others in sides:
        copies = Index(others).by_id
        for slot, record in records.items():
            copy = isinstance(record, Committed) and (copies.get(record.id) or others.get(slot))
            with suppress(VanishedError):  # a writer has pruned it
                yield done.get(record.path) or _mend(record, inspect(other.storage, copy.path) if copy else None, meter)
        for name in sorted(set(filter(None, map(shared_copy.name_of, run.records().values())))):
            with suppress(VanishedError):
                yield _mend_shared_copy(run, other, name, meter)


def _mend(record: Record, copy: Record | None, meter: Meter) -> Mending:
    try:
        if record.error is not None:
            raise record.error
        is_source = isinstance(copy, Committed) and repair.may_be_copy_of(record, copy, meter)
        return Mending(
            record.path, repair.mend(record, copy if is_source and isinstance(copy, Committed) else None, meter)
        )
    except OSError as error:
        return Mending(record.path, Repair([], [Problem(record.storage.split(record.path)[1], str(error))]))


def _mend_shared_copy(run: Run, other: Run, name: str, meter: Meter) -> Mending:
    record, copy = (inspect(each.storage, each.storage.join(each.path, name)) for each in (run, other))
    if record.has_place:
        return _mend(record, copy, meter)
    problems = [Problem(name, "it is gone")]
    if is_usable(copy):
        try:
            copying.copy_shared(copy, run, meter)
            return Mending(record.path, Repair([file.name for file in copy.files], []))
        except DamageError as damage:
            problems += damage.problems
    return Mending(record.path, Repair([], problems))
