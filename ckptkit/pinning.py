"""A manager's `pin` and `unpin`, in both of its places."""

from ckptkit.access import RunAccess
from ckptkit.catalog import pins
from ckptkit.catalog.records import Checkpoint, Committed, Record
from ckptkit.catalog.rules import whole_number
from ckptkit.errors import NoCheckpointError, warn


def pin(access: RunAccess, records: list[Record], step: int | Checkpoint) -> None:
    record, local = _copies_of(access, records, step)[-1], access.writer.run.storage
    for copy in filter(None, (record, record.twin)):
        try:
            pins.pin(copy)
        except (OSError, NoCheckpointError) as error:
            if copy.storage is local or record.twin is None:
                raise
            warn(f"{copy.path} will be pinned once the mirror takes it: {error}")
    if record.slot is not None:
        with access.writer.lock.turn:
            access.writer.inventory.forget(record.slot)
        if access.mirror is not None:  # for a copy that is on its way
            access.mirror.keeper.pin_later(record.slot)


def unpin(access: RunAccess, records: list[Record], step: int | Checkpoint) -> None:
    for record in _copies_of(access, records, step):
        if access.mirror is not None and record.slot is not None:
            access.mirror.keeper.pin_later(record.slot, undo=True)
        for copy in filter(None, (record, record.twin)):
            pins.unpin(copy)


def _copies_of(access: RunAccess, records: list[Record], step: int | Checkpoint) -> list[Committed]:
    if isinstance(step, Checkpoint):
        found = [
            each
            for each in pins.of_step(access.writer.run.path, records, step.step)
            if each.checkpoint.created == step.created
        ]
        if not found:
            raise NoCheckpointError(f"{step.path} is not a checkpoint of {access.writer.run.path}")
        return found
    return pins.of_step(access.writer.run.path, records, whole_number(step, "step", 0))
