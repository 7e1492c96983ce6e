"""Keeping a Trainer's directory as Trainer reads it: `checkpoint-N` is the run's living save of step N."""

from ckptkit.run import trainer_names
from ckptkit.run.names import Naming, Slot
from ckptkit.run.order import Order
from ckptkit.run.place import Place, warning_on_failure
from ckptkit.run.records import Committed, Status


def arrange(place: Place, order: Order) -> None:
    """Move what was abandoned to `_abandoned/`, and the rest out of it. A kill on the way does no harm."""
    inventory, storage = place.inventory, place.run.storage
    records = {slot: each for slot, each in inventory.records.items() if slot.naming is not Naming.OWN}
    if not (records and trainer_names.can_move_folders(storage, place.run.path)):
        return
    living: dict[int, Committed] = {}
    for each in order.in_place(records):
        if each.id not in order.abandoned:
            living.setdefault(each.manifest.step, each)
    if not living:
        return
    with warning_on_failure(f"give the folders in {place.run.path} their names"):
        moved = []
        for slot, record in records.items():
            is_shown, is_living = slot == Slot(0, slot.step, Naming.TRAINER), living.get(slot.step) is record
            if is_living and not is_shown:
                trainer_names.bring_forward(storage, record.path)
                moved += [slot, Slot(0, slot.step, Naming.TRAINER)]
            elif slot.round >= 0 and not (is_living or slot in moved):
                # Without a manifest nothing says what it is, but Trainer must not resume from it.
                is_in_the_way = record.status is Status.DAMAGED and slot.step > max(living)
                if is_in_the_way or (isinstance(record, Committed) and record.id in order.copies):
                    trainer_names.put_aside(storage, record.path)
                    moved.append(slot)
        for slot in moved:
            inventory.forget(slot)
        if moved:
            inventory.refresh()
