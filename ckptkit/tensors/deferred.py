"""A tensor that stays in another tool's file until a slice of it is used, so that a save can copy it piece by piece."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ckptkit.foreign.tree import ChunkedTensor, LazyTensor, StridedTensor, row_major_strides
from ckptkit.formats.shards import Box
from ckptkit.tensors.lazy import read_tensor, torch_dtype

_VIEWS_OF_THE_WHOLE = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


class Deferrer:
    """Makes deferred tensors, and reads their slices. Threads may share it."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._held: tuple[LazyTensor, Tensor] | None = None

    def defer(self, source: LazyTensor) -> Tensor:
        return _Deferred(lambda box: self._read(source, box), torch_dtype(source), Box.whole(source.shape))

    def _read(self, source: LazyTensor, box: Box) -> Tensor:
        with self._turn:
            chunks = source.chunks if isinstance(source, ChunkedTensor) else []
            if not all(is_row_major(chunk.open()) for chunk in chunks if chunk.box.overlap(box)):
                # Each slice of a transposed chunk spans all of its bytes, so it is read once and held.
                if self._held is None or self._held[0] is not source:
                    self._held = None
                    self._held = source, read_tensor(source)
                return self._held[1][box.within(Box.whole(source.shape))]
        return read_tensor(source, box)


def is_row_major(tensor: StridedTensor) -> bool:
    strides = zip(tensor.shape, tensor.strides, row_major_strides(tensor.shape), strict=True)
    return all(size == 1 or stride == expected for size, stride, expected in strides)


class _Deferred(Tensor):
    """Slicing gives another deferred tensor. Any other operation reads the values and works on those."""

    read: Callable[[Box], Tensor]
    box: Box

    def __new__(cls, read: Callable[[Box], Tensor], dtype: torch.dtype, box: Box) -> "_Deferred":
        # Strides of zero say that it is not contiguous, so that nobody takes the address of its bytes.
        strides, device = (0,) * len(box.size), torch.device("cpu")
        self = Tensor._make_wrapper_subclass(cls, box.size, strides=strides, dtype=dtype, device=device)
        self.read, self.box = read, box
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:  # type: ignore[override]
        first = arguments[0]
        if operation in _VIEWS_OF_THE_WHOLE:
            return _Deferred(first.read, first.dtype, first.box)
        if operation is torch.ops.aten.slice.Tensor and len(arguments) == 4:
            offset, size, axis = list(first.box.offset), list(first.box.size), arguments[1]
            indices = range(size[axis])[arguments[2] : arguments[3]]
            offset[axis], size[axis] = offset[axis] + indices.start, len(indices)
            return _Deferred(first.read, first.dtype, Box(tuple(offset), tuple(size)))
        return operation(*map(_with_values, arguments), **(options or {}))


def _with_values(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return type(argument)(map(_with_values, argument))
    return argument.read(argument.box) if isinstance(argument, _Deferred) else argument
