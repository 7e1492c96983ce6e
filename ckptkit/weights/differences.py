"""What differs between two checkpoints."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from ckptkit.engine.tensors.read import in_batches
from ckptkit.errors import abbreviate
from ckptkit.state.values import torch_name
from ckptkit.storage.progress import Meter
from ckptkit.weights.diff_leaves import Flat, Keys, Unread

DifferenceKind = Literal["only in A", "only in B", "shape", "dtype", "value", "elements"]

_BATCH_SIZE = 32 << 20
_PIECE = 1 << 19
_LONGEST_VALUE = 100


@dataclass
class Difference:
    """One key at which the checkpoints differ. `a` and `b` describe what each has there."""

    keys: Keys
    kind: DifferenceKind
    a: str | None
    b: str | None
    rank: int = 0
    elements: int | None = None
    """How many elements of two tensors of one shape differ, out of `of`."""
    of: int | None = None
    largest: float | None = None
    """The largest absolute difference between those that are finite in both."""
    distance: float | None = None
    """The Euclidean distance over the same elements, if the tensors are of floating point."""


@dataclass
class Comparison:
    """Everything that differs between two checkpoints, and notes on what could not be compared."""

    counts: dict[str, int] = field(default_factory=dict)
    """By entry, the number of its values and tensors."""
    differences: list[Difference] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def distance(self) -> float:
        """The Euclidean distance over all tensors of floating point."""
        return math.hypot(*(each.distance or 0.0 for each in self.differences))

    def by_entry(self) -> dict[str, list[Difference]]:
        found: dict[str, list[Difference]] = {entry: [] for entry in self.counts}
        for each in self.differences:
            found[_entry_of(each.keys)].append(each)
        return found


def compare(a: Flat, b: Flat, meter: Meter) -> Comparison:
    result = Comparison()
    ours, theirs = _under_an_entry(a, b), _under_an_entry(b, a)
    is_same_size = a.world_size == b.world_size
    has_generators = is_same_size and bool(a.generators and b.generators)
    if has_generators:
        ours, theirs = ours | a.generators, theirs | b.generators
    elif a.generators and b.generators:
        result.notes.append("They were saved on different numbers of ranks, so their random numbers are not compared.")
    if not is_same_size and (own := sorted({*a.per_rank, *b.per_rank} - a.merged - b.merged)):
        result.notes.append(f"Each rank had its own {abbreviate(own)}, and only rank 0's is compared.")
    _compare_leaves(ours, theirs, 0, result, meter)
    for rank in range(1, a.world_size or 1) if is_same_size else ():
        with ExitStack() as opened:
            assert a.of_rank is not None and b.of_rank is not None
            views = [
                each.leaves | (each.generators if has_generators else {})
                for each in (a.of_rank(rank, opened), b.of_rank(rank, opened))
            ]
            own_keys = {
                keys
                for view, first in zip(views, (ours, theirs), strict=True)
                for keys, leaf in view.items()
                if _entry_of(keys) not in a.merged | b.merged and (keys not in first or not _is_same(leaf, first[keys]))
            }
            left, right = ({keys: leaf for keys, leaf in view.items() if keys in own_keys} for view in views)
            _compare_leaves(left, right, rank, result, meter)
    return result


def _under_an_entry(side: Flat, other: Flat) -> dict[Keys, Any]:
    """One side's leaves. A bare state dict is taken for the other checkpoint's weights."""
    if not side.is_bare or (not other.is_bare and not side.leaves.keys().isdisjoint(other.leaves)):
        return side.leaves
    holders = (keys[0] for keys in other.leaves if keys[1:] in side.leaves)
    entry = other.weights_entry or next(holders, "model")
    return {(entry, *keys): leaf for keys, leaf in side.leaves.items()}


def _compare_leaves(a: Mapping[Keys, Any], b: Mapping[Keys, Any], rank: int, result: Comparison, meter: Meter) -> None:
    found: dict[Keys, Difference] = {}
    tensors: list[Keys] = []
    for keys in (every_key := {**a, **b}):
        result.counts[_entry_of(keys)] = result.counts.get(_entry_of(keys), 0) + 1
        left, right = a.get(keys), b.get(keys)
        if keys not in a or keys not in b:
            kind: DifferenceKind = "only in A" if keys in a else "only in B"
            ours, theirs = (_describe(each[keys]) if keys in each else None for each in (a, b))
            found[keys] = Difference(keys, kind, ours, theirs, rank)
        elif isinstance(left, Unread) and isinstance(right, Unread) and left.shape == right.shape:
            tensors.append(keys)
        elif not _is_same(left, right):
            kind = "shape" if isinstance(left, Unread) and isinstance(right, Unread) else "value"
            found[keys] = Difference(keys, kind, _describe(left), _describe(right), rank)
    meter.expect(sum(a[keys].nbytes for keys in tensors))
    for batch in in_batches(tensors, lambda keys: a[keys].nbytes, _BATCH_SIZE):
        for keys, left, right in zip(batch, _read(batch, a), _read(batch, b), strict=True):
            count, largest, distance = _measure(left, right)
            if count or left.dtype != right.dtype:
                kind = "elements" if left.dtype == right.dtype else "dtype"
                described = _describe(a[keys]), _describe(b[keys])
                if kind == "elements" and left.numel() == 1 and left.itemsize > 1:
                    described = repr(left.item()), repr(right.item())
                found[keys] = Difference(keys, kind, *described, rank, count, left.numel(), largest, distance)
            meter.advance(left.nbytes)
        del left, right
    result.differences += (found[keys] for keys in every_key if keys in found)


def _measure(a: Tensor, b: Tensor) -> tuple[int, float, float | None]:
    """How many elements differ, the largest difference, and the distance. NaN equals NaN."""
    count, largest, distance = 0, 0.0, 0.0
    for left, right in zip(_pieces(a), _pieces(b), strict=True):
        if left.dtype == right.dtype:
            if torch.equal(*(each.view(torch.uint8) for each in (left, right))):
                continue
            bytewise = left.view(torch.uint8) != right.view(torch.uint8)
            differs = bytewise.view(len(left), -1).any(1)
        left, right = _widened(left), _widened(right)
        differs = (differs if a.dtype == b.dtype else left != right) & ~(left.isnan() & right.isnan())
        gaps = (left - right).abs().nan_to_num_(0.0, 0.0)
        count += int(differs.sum())
        largest, distance = max(largest, float(gaps.max())), math.hypot(distance, float(gaps.norm()))
    return count, largest, distance if a.is_floating_point() or a.is_complex() else None


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    flat = tensor.detach().reshape(-1)
    return (each.clone(memory_format=torch.contiguous_format) for each in flat.split(_PIECE) if len(each))


def _widened(piece: Tensor) -> Tensor:
    is_packed = "_x2" in str(piece.dtype) or "bits" in str(piece.dtype)
    return (piece.view(torch.uint8) if is_packed else piece).to(
        torch.complex128 if piece.is_complex() else torch.float64
    )


def _read(batch: list[Keys], leaves: Mapping[Keys, Unread]) -> list[Tensor]:
    tensors: dict[Keys, Tensor] = {}
    for read in {leaves[keys].read for keys in batch}:
        group = [keys for keys in batch if leaves[keys].read is read]
        tensors.update(zip(group, read([leaves[keys].source for keys in group]), strict=True))
    return [tensors[keys] for keys in batch]


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, float) and isinstance(b, float):
        return a == b or (math.isnan(a) and math.isnan(b))
    return ((isinstance(a, str) and isinstance(b, str)) or type(a) is type(b)) and bool(a == b)


def _entry_of(keys: Keys) -> str:
    return keys[0] if keys else "the value"


def _describe(leaf: Any) -> str:
    if isinstance(leaf, Unread):
        return f"{torch_name(leaf.dtype)} {list(leaf.shape)}"
    text = hex(leaf) if type(leaf) is int and abs(leaf) > 2**256 else repr(leaf)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."
