"""The two messages of a plan: what one rank holds, and what it is to write."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from typing import Any

from ckptkit.ranks import message
from ckptkit.run.formats.manifest import Role
from ckptkit.run.formats.safetensors import ITEM_SIZES
from ckptkit.state.table import Spread

_REPLICATED = f"{Spread.REPLICATED.value}:"


@dataclass
class Outline:
    """What one rank holds. Outlines that `unpack` gives share their lists and dicts, so nothing may change one."""

    shards: list[list[Any]]
    """For tensors that are cut alike: their role, dtype and whole shape, this rank's box, and their names."""
    per_rank: dict[str, int]
    """The bytes of each tensor that belongs to this rank alone."""
    partitions: dict[str, list[Any]]
    """For each ZeRO optimizer: this rank's part of the tree, and whether it holds each parameter's state."""
    saves_parameters: bool | None = None
    entries: dict[str, str] = field(default_factory=dict)
    """A digest of each entry's tree."""
    fingerprints: dict[str, str] = field(default_factory=dict)
    """For each plain tensor, SPREAD:BYTES:DIGEST. A replicated one's digest is only of its dtype and shape."""
    on_accelerators: list[str] = field(default_factory=list)
    """The replicated tensors whose checksums can be made on their device."""
    replicated_weights: list[str] = field(default_factory=list)
    """The replicated tensors that belong to the weights entry."""

    def pack(self) -> list[Any]:
        """As a message: the boxes, and each other field as a text, which is mostly the same on all ranks."""
        unplaced = [[role, dtype, shape, members] for role, dtype, shape, _, members in self.shards]
        texts = [json.dumps(each, separators=(",", ":")) for each in (unplaced, *list(vars(self).values())[1:])]
        return [[box for *_, box, _ in self.shards], texts]

    @classmethod
    def unpack(cls, packed: Iterable[list[Any]]) -> "list[Outline]":
        """Every rank's outline. Rank 0 parses each text once, however many ranks have sent it."""
        parse, outlines = cache(json.loads), []
        for boxes, texts in packed:
            unplaced, *others = map(parse, texts)
            shards = [[*each[:3], box, each[3]] for each, box in zip(unplaced, boxes, strict=True)]
            outlines.append(cls(shards, *others))
        return outlines

    def sizes(self) -> dict[str, int]:
        """The bytes that this rank has of each tensor."""
        sizes = {name: spread_and_size(each)[1] for name, each in self.fingerprints.items()} | self.per_rank
        for _, dtype, _, box, members in self.shards:
            sizes |= dict.fromkeys(members, math.prod(box[1]) * ITEM_SIZES[dtype] if box else 0)
        return sizes

    def replicated(self) -> dict[str, str]:
        """The fingerprints of the tensors that must be the same on all ranks that have them."""
        return {name: each for name, each in self.fingerprints.items() if each.startswith(_REPLICATED)}


@message
@dataclass
class Assignment:
    """What one rank writes."""

    shared: dict[str, tuple[Role, list[str]]] = field(default_factory=dict)
    """By file name, the role and the tensors that this rank writes for all."""
    own: list[str] = field(default_factory=list)
    """The shards, and the tensors of its own, that go into this rank's files."""
    entries: list[str] = field(default_factory=list)
    """The entries whose trees differ from rank 0's."""
    absent: list[str] = field(default_factory=list)
    """The entries that rank 0 has and this rank lacks."""
    conflicting: list[str] = field(default_factory=list)
    """The parameters that rank 0 lacks, and that another rank has with another shape or dtype."""
    compared_by_host: list[str] = field(default_factory=list)
    """The replicated tensors that this rank has on an accelerator, and another has not."""
    partitions: dict[str, list[Any]] = field(default_factory=dict)
    weight_map: dict[str, str] = field(default_factory=dict)
    """For rank 0, if the weights take several files: the file of each."""
    ranks_on_host: int = 1
    duplicates: list[tuple[int, str, list[str]]] = field(default_factory=list)
    """What this rank writes again for its disk: the first writer, a file's name, and the tensors that it has of it."""
    lends: dict[str, list[str]] = field(default_factory=dict)
    """For this rank's files that others write again, the tensors that those lack."""
    disk_size: int = 0
    """For a disk's owner: an estimate of the bytes that the disk gets."""

    @property
    def tensor_names(self) -> list[str]:
        groups = [*(members for _, members in self.shared.values()), self.own, *(each[2] for each in self.duplicates)]
        return list(dict.fromkeys(name for members in groups for name in members))


def interned(assignments: Iterable[Assignment]) -> list[Assignment]:
    """The same list, with one object for neighbours that are equal, so that their message is packed once."""
    return list(accumulate(assignments, lambda last, each: last if each == last else each))


def spread_and_size(fingerprint: str) -> tuple[Spread, int]:
    spread, size, _ = fingerprint.split(":", 2)
    return Spread(int(spread)), int(size)
