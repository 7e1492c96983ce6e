"""A tensor whose values stay in a file or a list until a slice is used, so that a save can copy it piece by piece."""

import array
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ckptkit.readers.tools.lazy_tree import ChunkedTensor, LazyTensor, StridedTensor, row_major_strides
from ckptkit.run.formats.shards import Box
from ckptkit.state import torch_private
from ckptkit.state.devices.accelerator import HOST
from ckptkit.state.devices.lazy import read_tensor, torch_dtype

_VIEWS_OF_THE_WHOLE = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)
_TYPE_CODES = {torch.float64: "d", torch.int64: "q"}
_NUMBERS_AT_A_TIME = 1 << 16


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


def defer_numbers(numbers: Sequence[Any], start: int, stop: int, dtype: torch.dtype) -> Tensor:
    """A slice of a list of floats or ints, as a float64 or int64 tensor that takes no memory."""

    def read(box: Box) -> Tensor:
        first = start + box.offset[0]
        packed = array.array(_TYPE_CODES[dtype], numbers[first : first + box.size[0]])
        return torch.frombuffer(packed, dtype=dtype) if packed else torch.empty(0, dtype=dtype, device="cpu")

    return _DeferredNumbers(read, dtype, Box.whole((stop - start,)))


def is_row_major(tensor: StridedTensor) -> bool:
    strides = zip(tensor.shape, tensor.strides, row_major_strides(tensor.shape), strict=True)
    return all(size == 1 or stride == expected for size, stride, expected in strides)


class _Deferred(Tensor):
    """Slicing gives another deferred tensor. Any other operation reads the values and works on those."""

    read: Callable[[Box], Tensor]
    box: Box

    def __new__(cls, read: Callable[[Box], Tensor], dtype: torch.dtype, box: Box) -> "_Deferred":
        # Strides of zero say that it is not contiguous, so that nobody takes the address of its bytes.
        self: _Deferred = torch_private.tensor_without_storage(cls, box.size, (0,) * len(box.size), dtype)
        self.read, self.box = read, box
        return self

    __torch_function__ = torch_private.NO_TORCH_FUNCTION  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:  # type: ignore[override]
        first = arguments[0]
        if operation in _VIEWS_OF_THE_WHOLE:
            return cls(first.read, first.dtype, first.box)
        if operation is torch.ops.aten.slice.Tensor and len(arguments) == 4:
            offset, size, axis = list(first.box.offset), list(first.box.size), arguments[1]
            indices = range(size[axis])[arguments[2] : arguments[3]]
            offset[axis], size[axis] = offset[axis] + indices.start, len(indices)
            return cls(first.read, first.dtype, Box(tuple(offset), tuple(size)))
        return operation(*map(_with_values, arguments), **(options or {}))


class _DeferredNumbers(_Deferred):
    """A deferred vector that is copied in small pieces, since each takes twice its size on the way.

    What a save does with it never reaches `__torch_dispatch__`, whose first use makes torch import DTensor and SymPy.
    """

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:  # type: ignore[override]
        padded: list[Any] = [*arguments, None, None]
        first, second = padded[:2]
        if function is Tensor.detach or (function is Tensor.to and arguments[1:] == (HOST,) and not options):
            return first
        if function is Tensor.__getitem__:
            index = second[0] if type(second) is tuple and len(second) == 1 else second
            if type(index) is slice and index.step is None:
                part = range(first.box.offset[0], first.box.offset[0] + first.box.size[0])[index]
                return cls(first.read, first.dtype, Box((part.start,), (len(part),)))
        if function is Tensor.copy_ and type(second) is cls and first.shape == second.shape:
            for start in range(0, len(first), _NUMBERS_AT_A_TIME):
                piece = first[start : start + _NUMBERS_AT_A_TIME]
                piece.copy_(second.read(Box((second.box.offset[0] + start,), (len(piece),))))
            return first
        return torch_private.NO_TORCH_FUNCTION(function, types, arguments, options or {})


def _with_values(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return type(argument)(map(_with_values, argument))
    return argument.read(argument.box) if isinstance(argument, _Deferred) else argument
