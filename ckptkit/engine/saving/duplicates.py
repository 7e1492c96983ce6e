"""Giving each disk the files that its ranks have the contents of, byte for byte as another disk has them.

A file that is mostly replicated also holds a few small tensors of its writer's own, such as its generators. The writer
lends those, so that a checkpoint has the same files on any number of disks.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ckptkit.engine.saving.assignment import Assignment, Outline
from ckptkit.ranks import message
from ckptkit.ranks.disks import Disks
from ckptkit.ranks.messages import as_bytes, as_text, dump
from ckptkit.run.formats.shards import Box
from ckptkit.state.devices.memory import DTYPE_NAMES, DTYPES, bytes_of

SMALL = 4 << 20
"""So many bytes of one rank's may travel to the other disks through the job's Store."""
OWN_FILES = ""
"""In place of a shared file's name: the files that hold a rank's shards and its own tensors."""


@message
@dataclass
class Loan:
    """What another rank needs, beside the tensors that it has itself, to write the same file."""

    name: str
    role: Any
    rank: int | None
    metadata: dict[str, str]
    tensors: dict[str, Any]
    """In the file's order: None for one that the borrower has, and otherwise its dtype, shape and bytes."""


def lent(tensor: Tensor) -> list[Any]:
    flat = tensor.detach().to("cpu").resolve_conj().resolve_neg().contiguous()
    return [DTYPE_NAMES[flat.dtype], list(flat.shape), as_text(bytes(bytes_of(flat)) if flat.numel() else b"")]


def borrowed(dtype: str, shape: list[int], text: str) -> Tensor:
    tensor = torch.empty(shape, dtype=DTYPES[dtype], device="cpu")
    if tensor.numel():
        bytes_of(tensor)[:] = as_bytes(text)
    return tensor


def assign(disks: Disks, outlines: list[Outline], assignments: list[Assignment], everywhere: set[str]) -> None:
    """Have each file written again on every other disk that has a rank with all but a few bytes of it.

    everywhere: the tensors that all ranks have alike.
    """
    twins: dict[bytes, list[int]] = {}
    kinds = [dump([each.shards, each.replicated()]) for each in outlines]
    for rank, kind in enumerate(kinds):
        twins.setdefault(kind, []).append(rank)
    everywhere = everywhere | set.intersection(*(set(_held_whole(each)) for each in outlines))
    loads = Counter[int]()
    for writer, (outline, assignment) in enumerate(zip(outlines, assignments, strict=True)):
        sizes, shards = outline.sizes(), {name for *_, members in outline.shards for name in members}
        bundles = {name: members for name, (_, members) in assignment.shared.items()} | {OWN_FILES: assignment.own}
        for bundle, members in bundles.items():
            ranks: Iterable[int] = range(len(outlines))
            common = everywhere.intersection(members) if bundle else set()
            if sum(sizes[name] for name in members if name not in common) > SMALL or (not bundle and shards):
                ranks = twins[kinds[writer]]
                # Tensors in a rank's own files may differ from its twins' under the same name. Shards may not.
                common |= (shards | set(outline.replicated() if bundle else ())).intersection(members)
            lacking = [name for name in members if name not in common]
            if not common or sum(map(sizes.__getitem__, lacking)) > SMALL:
                continue  # if it is small, it is passed on once it is written
            by_disk: dict[int, list[int]] = {}
            for rank in ranks:
                by_disk.setdefault(disks.owner_of[rank], []).append(rank)
            del by_disk[disks.owner_of[writer]]
            held = [name for name in members if name in common]
            for candidates in by_disk.values():
                chosen = min(candidates, key=loads.__getitem__)
                loads[chosen] += sum(map(sizes.__getitem__, held))
                assignments[chosen].duplicates.append((writer, bundle, held))
                assignment.lends[bundle] = lacking


def _held_whole(outline: Outline) -> Iterator[str]:
    for _, _, shape, box, members in outline.shards:
        if box and Box(*map(tuple, box)) == Box.whole(shape):
            yield from members
