"""Which checkpoint a `step` argument means."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from ckptkit.catalog import names
from ckptkit.catalog.choice import Choice, choose, read_one
from ckptkit.catalog.places import Union
from ckptkit.catalog.records import Checkpoint, Committed, Record, inspect
from ckptkit.catalog.rules import whole_number
from ckptkit.catalog.run import Run, is_checkpoint_directory, owning_checkpoint
from ckptkit.errors import DamageError, NoCheckpointError
from ckptkit.storage import PathLike, Storage

T = TypeVar("T")

Which = int | Checkpoint | PathLike | None
Locate = Callable[[PathLike], tuple[Storage, str]]


@dataclass(frozen=True)
class Wanted:
    """One named directory in `run`, or one step of it, or else its newest good checkpoint."""

    run: Run
    name: str | None = None
    step: int | None = None
    is_elsewhere: bool = False
    """Whether `run` is another directory than the manager's."""
    is_in_mirror: bool = False

    def __str__(self) -> str:
        return self.name or ("the newest" if self.step is None else f"step {self.step}")

    def choose(
        self,
        run: Run,
        read: Callable[[Committed], T],
        on_damage: Callable[[Committed, DamageError], None],
        list_both: Callable[[], Union] | None,
    ) -> Choice[T] | None:
        """Read the wanted checkpoint. `list_both` lists the manager's run, if that has a mirror."""
        if self.name is not None:
            return read_one(self._named(run, None if self.is_elsewhere or not list_both else list_both()), read)
        if not self.is_elsewhere:
            run.refuse_checkpoint_directory()
            return choose(run, read, step=self.step, on_damage=on_damage, list_both=list_both)
        if (choice := choose(run, read)) is None:
            raise _not_ours(run.path)
        return choice

    def _named(self, run: Run, both: Union | None) -> Record:
        assert self.name is not None
        namesakes = [each for each in both.in_order() if each.slot and each.slot.name == self.name] if both else []
        exact = (each for each in namesakes if (each.storage is not run.storage) == self.is_in_mirror)
        return (
            next(exact, None)
            or next(iter(namesakes), None)
            or inspect(run.storage, run.storage.join(run.path, self.name))
        )


def resolve(which: Which, own: Run, mirror: Run | None, locate: Locate) -> Wanted:
    if not isinstance(which, Checkpoint | str | os.PathLike):
        return Wanted(own, step=None if which is None else whole_number(which, "step", 0))
    storage, path = locate(which.path if isinstance(which, Checkpoint) else which)

    def is_at(run: Run | None, directory: str) -> bool:
        return run is not None and storage.resolve(directory) == run.storage.resolve(run.path)

    parent, name = storage.split(path)
    if names.parse_slot(name) and (is_at(own, parent) or is_at(mirror, parent)):
        return Wanted(own, name, is_in_mirror=is_at(mirror, parent))
    try:
        is_directory = storage.stat(path).is_dir
    except FileNotFoundError:
        advice = ". To ask for a step, pass a number" if name.isdigit() else ""
        raise NoCheckpointError(f"there is no checkpoint at {path}: it does not exist{advice}") from None
    if not is_directory:
        if (owner := owning_checkpoint(storage, path)) is None:
            raise _not_ours(path)
        return resolve(owner, own, mirror, locate)
    if is_checkpoint_directory(storage, path):
        return Wanted(Run(storage, parent), name, is_elsewhere=True)
    return Wanted(own) if is_at(own, path) or is_at(mirror, path) else Wanted(Run(storage, path), is_elsewhere=True)


def _not_ours(path: str) -> NoCheckpointError:
    return NoCheckpointError(
        f"{path} is no checkpoint or run of ckptkit's. For another tool's, take its weights with "
        "ckptkit.load_weights, or make it a checkpoint with `ckptkit import`."
    )
