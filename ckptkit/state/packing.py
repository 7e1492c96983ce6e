"""Long lists of floats or ints, which are stored as tensors and not as JSON."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

SHORTEST = 4096
"""The fewest items of a sequence that is packed."""

_LONGEST_STRETCH = 1 << 20
"""So that a restore can let go of the numbers that it has unpacked."""
_INT64 = range(-(2**63), 2**63)


class Stretch(NamedTuple):
    """A slice of a sequence, and the dtype that holds each of its items exactly, if there is one."""

    start: int
    stop: int
    dtype: torch.dtype | None


class PackedList:
    """A saved list whose numbers are still in tensors. It is unpacked once, straight into the list that keeps them."""

    def __init__(self, parts: Iterable[torch.Tensor | list[Any]]) -> None:
        self._parts = deque(parts)

    def unpack_into(self, target: list[Any]) -> list[Any]:
        """Make these the list's items. Each part is let go as soon as it is used."""
        target.clear()
        while self._parts:
            if isinstance(part := self._parts.popleft(), list):
                target += part
                continue
            for start in range(0, len(part), SHORTEST):
                target += part[start : start + SHORTEST].tolist()
        return target


def stretches_in(items: Sequence[Any]) -> Iterator[Stretch]:
    """Cut a sequence into stretches. An item of another type keeps only its neighbours from being packed."""
    stretch = Stretch(0, 0, None)
    for start in range(0, len(items), SHORTEST):
        piece = items[start : start + SHORTEST]
        dtype = _dtype_of(piece)
        if start and (dtype != stretch.dtype or start - stretch.start >= _LONGEST_STRETCH):
            yield stretch
            stretch = Stretch(start, start, None)
        stretch = Stretch(stretch.start, start + len(piece), dtype)
    yield stretch


def _dtype_of(piece: Sequence[Any]) -> torch.dtype | None:
    kinds = set(map(type, piece))
    if kinds == {int} and min(piece) in _INT64 and max(piece) in _INT64:
        return torch.int64
    return torch.float64 if kinds == {float} else None
