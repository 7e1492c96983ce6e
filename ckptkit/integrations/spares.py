"""Giving each node the files that a framework writes on rank 0 alone, so that a run outlives that node.

Rank 0 sends all of its files but the tensors that every replica has. Each other disk's owner writes them with its own
tensors, and keeps those that come out byte for byte like rank 0's.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ckptkit.engine.saving.duplicates import borrowed, lent
from ckptkit.integrations.deferred import DeferredFile, DeferredWrites, Snapshot, can_defer
from ckptkit.ranks import Collective, message
from ckptkit.ranks.messages import as_bytes, as_text
from ckptkit.storage.progress import Meter

MOST_SENT = 64 << 20
"""So many bytes may travel through the job's Store. A large tokenizer has about half as many."""
_LARGEST_BUFFER_SENT = 1 << 20


@message
@dataclass
class Recipe:
    """Rank 0's folder, without the replicated tensors. Paths are relative to it."""

    deferred: list[list[Any]]
    """The fields of each DeferredFile."""
    tensors: list[Any]
    """By number: the tensor's place among the replicated ones, or its dtype, shape and bytes."""
    replicated: int
    others: dict[str, str]


def replicated_among(tensors: Iterable[Tensor], model: nn.Module) -> list[Tensor]:
    """Those that are alike on all replicas. Small buffers, such as batch norm's statistics, need not be."""
    small = {id(each) for each in model.buffers() if each.nbytes <= _LARGEST_BUFFER_SENT}
    return list(filter(can_defer, (each.detach() for each in tensors if id(each) not in small)))


class SpareFiles:
    """One rank's part in one save. Make it in place of the snapshot, once the framework has written its folder.

    is_keeper: whether this rank owns another disk than rank 0's.
    """

    def __init__(self, folder: str, deferred: DeferredWrites, replicated: Sequence[Tensor], *, is_keeper: bool) -> None:
        self._folder, self._is_keeper = Path(folder), is_keeper
        self._numbers = list(map(deferred.include if is_keeper else deferred.number_of, replicated))
        self._snapshot = deferred.snapshot()

    def write(self, call: Collective, meter: Meter) -> None:
        call.gather(None)  # the folder is complete but for the deferred files
        sent = self._recipe() if call.is_leader else None
        recipe = call.scatter([sent if 0 < rank == owner else None for rank, owner in enumerate(call.disks.owner_of)])
        own = self._snapshot
        spare = self._follow(recipe) if recipe is not None and self._is_keeper else Snapshot()
        written = {self._name(each.path): each.write(own.tensors, meter, is_hashed=bool(sent)) for each in own.files}
        again = {self._name(each.path): each.write(spare.tensors, meter, is_hashed=True) for each in spare.files}
        call.gather(None)
        expected = call.broadcast(written)
        for name, blocks in again.items():
            if blocks != expected[name]:  # the replicas differ, so the file counts as sharded
                os.remove(self._folder / name)

    def _recipe(self) -> Recipe | None:
        """None if the framework's state is sharded, or too much of it is rank 0's own."""
        files, tensors = self._snapshot.files, self._snapshot.tensors
        places = {number: place for place, number in enumerate(self._numbers) if number is not None}
        deferred = {Path(each.path) for each in files}
        others = [each for each in self._folder.rglob("*") if each.is_file() and each not in deferred]
        size = sum(each.stat().st_size for each in others) + sum(len(each.pickled or b"") for each in files)
        size += sum(each.nbytes for number, each in enumerate(tensors) if number not in places)
        if not files or size > MOST_SENT:
            return None
        return Recipe(
            [[self._name(e.path), e.pickled and as_text(e.pickled), e.numbers, e.metadata] for e in files],
            [places[number] if number in places else lent(each) for number, each in enumerate(tensors)],
            len(self._numbers),
            {self._name(each): as_text(each.read_bytes()) for each in others},
        )

    def _follow(self, recipe: Recipe) -> Snapshot:
        """Write the small files, and return the others. A file that is there already is not a spare."""
        copies = [self._snapshot.tensors[each] for each in self._numbers if each is not None and self._snapshot.tensors]
        if len(copies) != recipe.replicated:
            return Snapshot()
        for name, text in recipe.others.items():
            if self._claim(name):
                (self._folder / name).write_bytes(as_bytes(text))
        files = (DeferredFile(name, text and as_bytes(text), *rest) for name, text, *rest in recipe.deferred)
        return Snapshot(
            [replace(each, path=str(self._folder / each.path)) for each in files if self._claim(each.path)],
            [copies[each] if type(each) is int else borrowed(*each) for each in recipe.tensors],
        )

    def _claim(self, name: str) -> bool:
        (path := self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def _name(self, path: str | Path) -> str:
        return Path(path).relative_to(self._folder).as_posix()
