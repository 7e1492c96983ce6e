"""The tensors of a state, each under a unique name, with what a save must know of it."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from torch import Tensor

from ckptkit import torch_private
from ckptkit.formats.safetensors import METADATA_KEY
from ckptkit.formats.shards import Box
from ckptkit.state.walk import Path


class Spread(IntEnum):
    """How a tensor relates to its namesakes on other ranks. A tensor met twice takes the higher."""

    UNKNOWN = 0  # compared in full, and kept for each rank where it differs
    BUFFER = 1  # the same, but rank 0's stands for all on another number of ranks
    REPLICATED = 2  # must be the same everywhere
    PER_RANK = 3
    SHARD = 4


@dataclass(slots=True)
class TensorEntry:
    tensor: Tensor
    entry: str
    in_weights: bool
    spread: Spread
    scan_for_nan: bool
    """If this tensor holds NaN, the checkpoint is flagged and a resume skips it."""
    shard_of: tuple[tuple[int, ...], Box | None] | None = None
    """For a shard: the shape of the whole, and this rank's box if it has one."""


class TensorTable:
    """It keeps references and copies nothing. `in_weights`, `spread` and `scan_for_nan` apply to what is added."""

    def __init__(self) -> None:
        self.listed: dict[str, TensorEntry] = {}
        self.in_weights = False
        self.spread = Spread.UNKNOWN
        self.scan_for_nan = False
        self._names_by_view: dict[Any, str] = {}

    def add(self, tensor: Tensor, path: Path, shard_of: tuple[tuple[int, ...], Box | None] | None = None) -> str:
        if shard_of is None and self.spread is Spread.SHARD:  # all of it, but on this rank alone
            shard_of = tuple(tensor.shape), Box.whole(tensor.shape) if tensor.numel() else None
        spread = Spread.SHARD if shard_of else self.spread
        # Tied tensors are the same view of the same storage. `listed` keeps each storage alive.
        view = (torch_private.storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride())
        key = (*view, tensor.dtype, tensor.is_conj(), tensor.is_neg(), shard_of)
        if (name := self._names_by_view.get(key)) is None:
            name = self._names_by_view[key] = self._unused_name(path)
            self.listed[name] = TensorEntry(tensor, path[0], self.in_weights, spread, self.scan_for_nan, shard_of)
        else:
            listed = self.listed[name]
            listed.spread, listed.scan_for_nan = max(listed.spread, spread), listed.scan_for_nan or self.scan_for_nan
        return name

    def treat_as(self, spread: Spread, outer: Spread) -> None:
        """For a part of an object. What was said of the whole object holds for its parts."""
        self.spread = outer if outer >= Spread.PER_RANK else spread

    def _unused_name(self, path: Path) -> str:
        """Weights go by their own keys, so that other tools can load them; the rest by key path."""
        wanted = ".".join(map(str, path[1:] or path)) if self.in_weights else "/".join(map(str, path))
        if not wanted.isascii():
            wanted = wanted.encode(errors="backslashreplace").decode()  # safetensors refuses lone surrogates
        name = wanted
        while name in self.listed or name == METADATA_KEY:
            name = f"{name}#{len(self.listed)}"
        return name
