"""The tensors of a state, each under a unique name, with what a save must know of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from torch import Tensor

from ckptkit.run.formats.safetensors import METADATA_KEY
from ckptkit.run.formats.shards import Box
from ckptkit.state import torch_private
from ckptkit.state.walk import Path


class Spread(IntEnum):
    """How a tensor relates to its namesakes on other ranks. A tensor met twice takes the higher."""

    UNKNOWN = 0  # compared in full, and kept for each rank where it differs
    BUFFER = 1  # the same, but rank 0's stands for all on another number of ranks
    REPLICATED = 2  # must be the same everywhere
    PER_RANK = 3
    SHARD = 4


class Freezing(NamedTuple):
    """How a `Trainable` wants its frozen tensors handled."""

    is_copied: bool
    """Whether they go into the run's shared copy."""
    original: Mapping[Path, tuple[Box | None, str]]
    """If not: by path within the module, the box and checksum that each had when the `Trainable` was made."""


class Frozen(NamedTuple):
    rule: Freezing
    path: Path
    """Within the module."""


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
    frozen: Frozen | None = None
    """Set if a save should try to leave it out."""
    dtensor: Any = None
    """For a shard of a DTensor, that DTensor."""

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.shard_of[0] if self.shard_of else tuple(self.tensor.shape)

    @property
    def box(self) -> Box | None:
        """The part of the whole that this rank holds. None if it has no element."""
        if self.shard_of:
            return self.shard_of[1]
        return Box.whole(self.tensor.shape) if self.tensor.numel() else None


class TensorTable:
    """Names the tensors of a state, and copies none. Its other attributes apply to each tensor that is added."""

    def __init__(self) -> None:
        self.listed: dict[str, TensorEntry] = {}
        self.in_weights = False
        self.spread = Spread.UNKNOWN
        self.scan_for_nan = False
        self.freezing: tuple[Freezing, int] | None = None
        """Within a frozen part of a `Trainable`: its rule, and the length of the module's own path."""
        self._names_by_view: dict[Any, str] = {}

    def add(self, tensor: Tensor, path: Path, shard_of: tuple[tuple[int, ...], Box | None] | None = None) -> str:
        if shard_of is None and self.spread is Spread.SHARD:  # all of it, but on this rank alone
            shard_of = tuple(tensor.shape), Box.whole(tensor.shape) if tensor.numel() else None
        spread = Spread.SHARD if shard_of else self.spread
        # Tied tensors are the same view of the same storage. `listed` keeps each storage alive.
        view = (torch_private.storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride())
        key = (*view, tensor.dtype, tensor.is_conj(), tensor.is_neg(), shard_of)
        frozen = self.freezing and Frozen(self.freezing[0], path[self.freezing[1] :])
        if (name := self._names_by_view.get(key)) is None:
            name = self._names_by_view[key] = self._unused_name(path)
            self.listed[name] = TensorEntry(
                tensor, path[0], self.in_weights, spread, self.scan_for_nan, shard_of, frozen
            )
        else:
            listed = self.listed[name]
            listed.spread, listed.scan_for_nan = max(listed.spread, spread), listed.scan_for_nan or self.scan_for_nan
        return name

    def treat_as(self, spread: Spread, outer: Spread) -> None:
        """Set the spread for a part of an object, unless the whole object, as `outer`, belongs to one rank."""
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
