"""Tensors stored in parts, each part a box in one rank's file."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

from ckptkit.errors import FormatError
from ckptkit.run.formats.bounded_json import field, is_count
from ckptkit.run.formats.safetensors import ITEM_SIZES, is_shape


class Box(NamedTuple):
    offset: tuple[int, ...]
    size: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    def overlap(self, other: "Box") -> "Box | None":
        starts = tuple(map(max, self.offset, other.offset))
        ends = map(min, map(sum, zip(*self, strict=True)), map(sum, zip(*other, strict=True)))
        size = tuple(end - start for start, end in zip(starts, ends, strict=True))
        return Box(starts, size) if all(length > 0 for length in size) else None

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """The index that picks this box out of a tensor that holds `outer`."""
        return tuple(
            slice(start - base, start - base + length) for start, length, base in zip(*self, outer.offset, strict=True)
        )


class ShardGroup(NamedTuple):
    """Tensors that are cut alike. `parts` gives each writing rank's box."""

    role: str
    dtype: str
    shape: tuple[int, ...]
    names: tuple[str, ...]
    parts: dict[int, Box]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype] * len(self.names)


def tiles(boxes: Iterable[Box], shape: Sequence[int]) -> bool:
    """Whether the boxes form a grid that covers the shape exactly once."""
    cells = list(boxes)
    if not math.prod(shape):
        return not cells
    count = 1
    for axis, length in enumerate(shape):
        end, intervals = 0, sorted({(box.offset[axis], box.size[axis]) for box in cells})
        for start, size in intervals:
            if start != end or not size:
                return False
            end += size
        if end != length:
            return False
        count *= len(intervals)
    return len(cells) == len(set(cells)) == count


def dump(group: ShardGroup) -> dict[str, Any]:
    parts = [[rank, *box] for rank, box in group.parts.items()]
    return {"role": group.role, "dtype": group.dtype, "shape": group.shape, "tensors": group.names, "parts": parts}


def parse(entry: Any) -> ShardGroup:
    role, dtype, shape = field(entry, "role", str), field(entry, "dtype", str), field(entry, "shape", list)
    names, listed = field(entry, "tensors", list), field(entry, "parts", list)
    if dtype not in ITEM_SIZES or not is_shape(shape) or not all(type(name) is str for name in names):
        raise FormatError("a group of shards has an invalid type, shape or name")
    parts = _parse_parts(listed, len(shape))
    if not tiles(parts.values(), shape):
        raise FormatError("a tensor's shards do not cover it")
    return ShardGroup(role, dtype, tuple(shape), tuple(names), parts)


def _parse_parts(listed: list[Any], dimensions: int) -> dict[int, Box]:
    """It checks column by column, since a group has a part for each of perhaps thousands of ranks."""
    if _are_lists(listed, 3) and _are_lists(sides := [side for part in listed for side in part[1:]], dimensions):
        numbers = [*(part[0] for part in listed), *chain.from_iterable(sides)]
        if set(map(type, numbers)) <= {int} and is_count(min(numbers, default=0)) and is_count(max(numbers, default=0)):
            return {rank: Box(tuple(offset), tuple(size)) for rank, offset, size in listed}
    raise FormatError("a shard has an invalid rank or box")


def _are_lists(values: list[Any], length: int) -> bool:
    return set(map(type, values)) <= {list} and set(map(len, values)) <= {length}
