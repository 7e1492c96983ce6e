"""The mean of one model over several checkpoints, made a few tensors at a time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from ckptkit.errors import DamageError, StateMismatchError, abbreviate
from ckptkit.readers.bundles import Bundle
from ckptkit.readers.tools.lazy_tree import LazyTensor
from ckptkit.state.devices.lazy import torch_dtype
from ckptkit.storage import BLOCK_SIZE
from ckptkit.weights.export_tensors import can_convert, plain_tensors, ties_in
from ckptkit.weights.reading import tensor_reader

_PIECE_LENGTH = BLOCK_SIZE // 8


class MemberDamageError(DamageError):
    """Damage to the checkpoint at `path`, which is one of several that are being read."""

    path: str


class Mean:
    """The model `name` of one or more bundles, of which the newest is first. The mean of one is that one, bit for bit.

    The constructor raises StateMismatchError unless all have the same names, shapes, dtypes and ties.
    """

    def __init__(self, bundles: Sequence[Bundle], name: str, opened: ExitStack) -> None:
        self._members = []
        for bundle in bundles:
            with _blaming(bundle.path):
                tensors, left_out = plain_tensors(bundle.models[name])
                self._members.append((bundle.path, tensors, tensor_reader(bundle.models[name].contents, opened)))
            if bundle is bundles[0]:
                self.tensors, self.left_out = tensors, left_out
            elif differences := list(_differences(self.tensors, tensors)):
                raise mismatch(bundles[0], bundle, abbreviate(differences, 3, "; "))

    def read(self, names: list[str]) -> list[Tensor]:
        """These tensors on the CPU. A mean still has the wider dtype of its sum, so that it is rounded only once."""
        count = len(self._members)
        averaged = [name for name in names if count > 1 and _can_average(torch_dtype(self.tensors[name]))]
        # A power of two changes no digit, and keeps a sum of the largest numbers finite.
        scale = 0.5 ** math.ceil(math.log2(count))
        results: dict[str, Tensor] = {}
        for number in range(count):
            self._add(number, averaged if number else names, set(averaged), scale, results)
        for name in averaged:
            _as_real(results[name]).div_(count * scale)
        return [results[name] for name in names]

    def _add(self, number: int, names: list[str], averaged: set[str], scale: float, sums: dict[str, Tensor]) -> None:
        path, stored, read = self._members[number]
        with _blaming(path):
            tensors = read([stored[name] for name in names]) if names else []
        for name, tensor in zip(names, tensors, strict=True):
            if name not in averaged:
                sums[name] = tensor
                continue
            if name not in sums:  # adding to -0.0 keeps the sign of a zero
                sums[name] = torch.zeros(tensor.shape, dtype=_wider(tensor.dtype)).neg_()
            flat = (_as_real(each).reshape(-1).split(_PIECE_LENGTH) for each in (sums[name], tensor))
            for total, piece in zip(*flat, strict=True):
                total.add_(piece.to(total.dtype), alpha=scale)


def mismatch(first: Bundle, other: Bundle, difference: str) -> StateMismatchError:
    return StateMismatchError(f"{first.path} and {other.path} do not match, so they have no mean: {difference}")


def _differences(ours: dict[str, LazyTensor], theirs: dict[str, LazyTensor]) -> Iterator[str]:
    yield from (f"only one has {name}" for name in sorted(ours.keys() ^ theirs.keys()))
    shared = [name for name in ours if name in theirs]
    our_ties, their_ties = (ties_in({name: each[name] for name in shared}) for each in (ours, theirs))
    for name in shared:
        first, second = (f"{each[name].dtype} {list(each[name].shape)}" for each in (ours, theirs))
        if first != second:
            yield f"{name} is {first} in one and {second} in the other"
        elif our_ties.get(name) != their_ties.get(name):
            yield f"{name} is tied to {our_ties.get(name) or their_ties[name]} in only one"


def _can_average(dtype: torch.dtype) -> bool:
    return can_convert(dtype) or dtype.is_complex


def _wider(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float32 if dtype.itemsize <= 2 else torch.float64


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


@contextmanager
def _blaming(path: str) -> Iterator[None]:
    try:
        yield
    except DamageError as damage:
        blamed = MemberDamageError(*damage.problems)
        blamed.path = path
        raise blamed from None
