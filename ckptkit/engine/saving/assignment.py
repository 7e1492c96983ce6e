"""The two messages of a plan: what one rank holds, and what it is to write."""

import math
from dataclasses import dataclass, field
from typing import Any

from ckptkit.ranks import message
from ckptkit.run.formats.manifest import Role
from ckptkit.run.formats.safetensors import ITEM_SIZES
from ckptkit.state.table import Spread

_REPLICATED = f"{Spread.REPLICATED.value}:"


@message
@dataclass
class Outline:
    """What one rank holds."""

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
    """For each plain tensor, SPREAD:BYTES:DIGEST. Rank 0 holds one for every tensor of every rank, and its garbage
    collector would visit a list. A replicated tensor's digest is only of its dtype and shape: see `replicas`."""
    on_accelerators: list[str] = field(default_factory=list)
    """The replicated tensors whose checksums can be made on their device."""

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


def spread_and_size(fingerprint: str) -> tuple[Spread, int]:
    spread, size, _ = fingerprint.split(":", 2)
    return Spread(int(spread)), int(size)
