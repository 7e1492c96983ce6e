"""A tensor's bytes in row-major order, whatever its strides or device."""

import ctypes
import math
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from ckptkit.errors import CheckpointError
from ckptkit.run.formats.shards import Box
from ckptkit.state.devices import accelerator
from ckptkit.state.devices.accelerator import HOST
from ckptkit.state.devices.transfers import Pair, has_lazy_sign
from ckptkit.storage import system

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

if sys.byteorder != "little":
    raise CheckpointError("safetensors files are little-endian, and ckptkit does not convert them")


def allocate(
    shape: Sequence[int], dtype: torch.dtype, stride: Sequence[int] | None = None, device: torch.device = HOST
) -> Tensor:
    """A tensor with ordinary storage of its own, so that an optimizer may adopt it and the rest be freed."""
    tensor = accelerator.empty(shape, stride, dtype, device)
    if device == HOST and tensor.nbytes >= system.HUGE_PAGE:
        system.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def has_plain_storage(value: object) -> TypeGuard[Tensor]:
    """Whether a value is an ordinary tensor: strided elements in a storage with an address."""
    if type(value) not in (Tensor, nn.Parameter):
        return False
    assert isinstance(value, Tensor)
    is_special = value.layout is not torch.strided or value.is_nested or value.is_quantized
    return not is_special and (value.is_cpu or value.device.type not in ("meta", "lazy", "xla"))


def is_flat_on_host(tensor: Tensor) -> bool:
    """Whether the tensor's memory is its bytes in row-major order, and can be reached by address."""
    return accelerator.device_of(tensor) is HOST and tensor.is_contiguous() and not has_lazy_sign(tensor)


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, for as long as the caller holds the tensor."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def is_dense(shape: Sequence[int], stride: Sequence[int]) -> bool:
    """Whether these strides only reorder the dimensions, with no gap and no overlap."""
    expected = 1
    for step, size in sorted((step, size) for step, size in zip(stride, shape, strict=True) if size != 1):
        if step != expected:
            return False
        expected *= size
    return True


def gather_bytes(tensor: Tensor, start: int, buffer: memoryview) -> list[Pair]:
    """Fill a buffer with a tensor's bytes from `start` on. Returns the copies that remain for `Transfers`."""
    if is_flat_on_host(tensor):
        # By address, since Tensor.numpy() would leave the storage unable to resize for good.
        ctypes.memmove(system.address_of(buffer), tensor.data_ptr() + start, len(buffer))
        return []
    whole, detached = Box.whole(tensor.shape), tensor.detach()
    return [(buffered, detached[box.within(whole)]) for box, buffered in _as_boxes(buffer, start, tensor.dtype, whole)]


class Request(NamedTuple):
    """A stored tensor, or one box of it, that is to be read into `target`."""

    name: str
    target: Tensor
    box: Box | None = None


class Window:
    """Where the bytes of a stored `piece` go, in a tensor that holds the `wanted` box of the same whole.

    Only the piece's bytes from `start` to `end` matter. The boxes must overlap. `dtype` is the piece's.
    """

    __slots__ = ("_dtype", "_piece", "_wanted", "address", "end", "start", "tensor")

    def __init__(self, tensor: Tensor, wanted: Box, piece: Box, dtype: torch.dtype) -> None:
        self.tensor, self._wanted, self._piece, self._dtype = tensor, wanted, piece, dtype
        self.start, self.end, offset = 0, tensor.numel() * dtype.itemsize, 0
        is_one_run = wanted == piece
        if not is_one_run:
            overlap = wanted.overlap(piece)
            assert overlap is not None
            first = last = 0
            for index, length in zip(overlap.within(piece), piece.size, strict=True):
                first, last = first * length + index.start, last * length + index.stop - 1
            self.start, self.end = first * dtype.itemsize, (last + 1) * dtype.itemsize
            is_one_run = overlap.size[1:] == piece.size[1:] == wanted.size[1:]  # whole rows on both sides
            offset = (overlap.offset[0] - wanted.offset[0]) * math.prod(wanted.size[1:]) * dtype.itemsize
        is_direct = is_one_run and tensor.dtype == dtype and is_flat_on_host(tensor)
        self.address = tensor.data_ptr() + offset if is_direct else 0
        """Where the byte at `start` goes, if the rest follow it there. Otherwise 0."""

    def take(self, buffer: memoryview, start: int) -> list[Pair]:
        """Take what is wanted from a buffer that is `start` bytes into the piece. Returns the copies that remain."""
        first, end = max(start, self.start), min(start + len(buffer), self.end)
        if first >= end:
            return []
        buffer = buffer[first - start : end - start]
        if self.address:
            ctypes.memmove(self.address + first - self.start, system.address_of(buffer), len(buffer))
            return []
        target, wanted = self.tensor.detach(), self._wanted
        return [
            (target[overlap.within(wanted)], buffered[overlap.within(box)])
            for box, buffered in _as_boxes(buffer, first, self._dtype, self._piece)
            if (overlap := box.overlap(wanted))
        ]


def in_sections(tensor: Tensor, limit: int) -> Iterator[Tensor]:
    """The tensor as views of at most `limit` elements, in row-major order. Its shape alone decides the cuts."""
    if tensor.numel() <= limit:
        yield tensor
    elif (row := tensor.numel() // len(tensor)) <= limit:
        yield from tensor.split(limit // row)
    else:
        for each in tensor:
            yield from in_sections(each, limit)


def _as_boxes(buffer: memoryview, start: int, dtype: torch.dtype, whole: Box) -> Iterator[tuple[Box, Tensor]]:
    """A buffer that is `start` bytes into a row-major box, as a few smaller boxes and their elements."""
    flat = torch.frombuffer(buffer, dtype=dtype)
    first, done = start // flat.itemsize, 0
    for box in _sections(whole, first, first + flat.numel()):
        count = math.prod(box.size)
        yield box, flat[done : done + count].view(box.size)
        done += count


def _sections(box: Box, start: int, stop: int, axis: int = 0) -> Iterator[Box]:
    """Boxes that together hold elements `start` to `stop` of `box`, in row-major order."""
    if stop - start == math.prod(box.size):
        yield box
        return

    def rows(first: int, count: int) -> Box:
        offset, size = list(box.offset), list(box.size)
        offset[axis], size[axis] = offset[axis] + first, count
        return Box(tuple(offset), tuple(size))

    row = math.prod(box.size[axis + 1 :])
    first, last = start // row, stop // row
    if start % row:
        yield from _sections(rows(first, 1), start % row, min(row, stop - first * row), axis + 1)
        first += 1
    if first < last:
        yield rows(first, last - first)
    if stop % row and first <= last:
        yield from _sections(rows(last, 1), 0, stop % row, axis + 1)
