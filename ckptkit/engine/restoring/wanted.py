"""Which checkpoint a `step` argument means."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

from ckptkit.errors import NoCheckpointError
from ckptkit.run import names
from ckptkit.run.directory import Run, is_checkpoint_directory, owning_checkpoint
from ckptkit.run.order import Order
from ckptkit.run.place import Place
from ckptkit.run.places import Places
from ckptkit.run.records import Checkpoint, Committed, Record, inspect
from ckptkit.run.rules import whole_number
from ckptkit.run.subfolders import path_in
from ckptkit.storage import PathLike, Storage

Which = int | Checkpoint | PathLike | None
Locate = Callable[[PathLike], tuple[Storage, str]]


@dataclass(frozen=True)
class Wanted:
    """One named folder in `run`, or one step of it, or else its newest good checkpoint."""

    run: Run
    name: str | None = None
    step: int | None = None
    is_elsewhere: bool = False
    """Whether `run` is none of the manager's places."""
    created: datetime | None = None
    """Of a `Checkpoint` that was given, by which it is found again if its own copy has been pruned."""

    def __str__(self) -> str:
        return self.name or ("the newest" if self.step is None else f"step {self.step}")

    @property
    def is_named(self) -> bool:
        """Whether the user chose the checkpoint, and so gave up those that go further."""
        return self.is_elsewhere or self.name is not None or self.step is not None

    def find_named(self, order: Order) -> Record:
        """The folder that was named, with its twin; or its copy in another place, if it is gone or has no manifest."""
        assert self.name is not None
        record = inspect(self.run.storage, path_in(self.run.storage, self.run.path, self.name))
        if self.is_elsewhere:
            return record
        # After a roll-back, another save of the step may have Trainer's name.
        if isinstance(record, Committed) and self.created in (None, record.manifest.created):
            return order.united(record) if record.id in order.copies else record
        if self.created is not None:
            copies = (each for each in order.committed if each.manifest.created == self.created)
        else:
            copies = (each for each in order.committed if each.slot == record.slot)
        found = next(map(order.united, copies), record)
        is_another = isinstance(found, Committed) and found.manifest.created != self.created
        if self.created is not None and (is_another or not found.has_place):
            raise NoCheckpointError(f"there is no checkpoint in {record.path} as it was given: it has been pruned")
        return found


def resolve(which: Which, places: Places, locate: Locate) -> Wanted:
    if not isinstance(which, Checkpoint | str | os.PathLike):
        return Wanted(places.home.run, step=None if which is None else whole_number(which, "step", 0))
    storage, path = locate(which.path if isinstance(which, Checkpoint) else which)

    def place_at(directory: str) -> Place | None:
        real = storage.resolve(directory)
        return next((each for each in places.all if each.run.storage.resolve(each.run.path) == real), None)

    parent, name = storage.split(path)
    run, slot = names.split_slot(storage, path)
    if slot is not None and (place := place_at(run)):
        return Wanted(place.run, slot.name, created=which.created if isinstance(which, Checkpoint) else None)
    try:
        is_directory = storage.stat(path).is_dir
    except FileNotFoundError:
        advice = ". To ask for a step, pass a number" if name.isdigit() else ""
        raise NoCheckpointError(f"there is no checkpoint at {path}: it does not exist{advice}") from None
    if not is_directory:
        if (owner := owning_checkpoint(storage, path)) is None:
            raise not_ours(path)
        return resolve(owner, places, locate)
    if is_checkpoint_directory(storage, path):
        return Wanted(Run(storage, parent), name, is_elsewhere=True)
    return Wanted(places.home.run) if place_at(path) else Wanted(Run(storage, path), is_elsewhere=True)


def not_ours(path: str) -> NoCheckpointError:
    return NoCheckpointError(
        f"{path} is no checkpoint or run of ckptkit's. For another tool's, take its weights with "
        "ckptkit.load_weights, or make it a checkpoint with `ckptkit import`."
    )
