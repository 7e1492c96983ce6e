"""A tensor's bytes in row-major order, whatever its strides or device."""

import ctypes
import math
import sys
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from ckptkit.errors import CheckpointError
from ckptkit.formats.shards import Box
from ckptkit.storage import system
from ckptkit.tensors import cuda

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
INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

if sys.byteorder != "little":
    raise CheckpointError("safetensors files are little-endian, and ckptkit does not convert them")


def allocate(shape: Sequence[int], dtype: torch.dtype, stride: Sequence[int] | None = None) -> Tensor:
    """A CPU tensor with storage of its own, so that an optimizer may adopt it and the rest be freed."""
    size = math.prod(shape) * dtype.itemsize
    if size < system.HUGE_PAGE:
        if stride is None:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.empty_strided(shape, stride, dtype=dtype, device="cpu")
    # Not from malloc: it touches each allocation's first page, which costs the huge page around it.
    storage = torch.frombuffer(system.aligned_buffer(size), dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, stride or ())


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


def synchronize(tensors: Iterable[Tensor]) -> None:
    """Finish queued kernels: other threads copy on another stream than the caller's."""
    for device in {tensor.device for tensor in tensors if not tensor.is_cpu}:
        if device.type in ("cuda", "xpu"):
            getattr(torch, device.type).synchronize(device)


class TensorBytes:
    """Copies ranges of a tensor's bytes to and from a buffer, which is `start` bytes into the tensor."""

    __slots__ = ("_address", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        is_flat = tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        # By address, since Tensor.numpy() would leave the storage unable to resize for good.
        self._address = tensor.data_ptr() if is_flat else 0

    def copy_to(self, buffer: memoryview, start: int) -> None:
        if self._address:
            ctypes.memmove(system.address_of(buffer), self._address + start, len(buffer))
        elif cuda.is_cuda(self.tensor):
            with cuda.side_stream(self.tensor.device):
                for part, buffered in self._pairs(buffer, start):
                    buffered.copy_(part.resolve_conj().resolve_neg().contiguous(), non_blocking=True)
        else:
            for part, buffered in self._pairs(buffer, start):
                buffered.copy_(part.cpu())  # not every backend copies across

    def copy_from(self, buffer: memoryview, start: int) -> None:
        if self._address:
            ctypes.memmove(self._address + start, system.address_of(buffer), len(buffer))
        else:
            for part, buffered in self._pairs(buffer, start):
                part.copy_(buffered)

    def _pairs(self, buffer: memoryview, start: int) -> Iterator[tuple[Tensor, Tensor]]:
        tensor, whole = self.tensor.detach(), Box.whole(self.tensor.shape)
        for box, buffered in _as_boxes(buffer, start, tensor.dtype, whole):
            yield tensor[box.within(whole)], buffered


class Window:
    """Where the bytes of a stored `piece` go, in a tensor that holds the `wanted` box of the same whole.

    Only the piece's bytes from `start` to `end` matter. The boxes must overlap.
    """

    def __init__(self, tensor: Tensor, wanted: Box, piece: Box) -> None:
        self._tensor, self._wanted, self._piece = tensor, wanted, piece
        self._rows: TensorBytes | None = None
        if wanted == piece:
            self.start, self.end, self._rows = 0, tensor.nbytes, TensorBytes(tensor)
            return
        overlap = wanted.overlap(piece)
        assert overlap is not None
        first = last = 0
        for index, length in zip(overlap.within(piece), piece.size, strict=True):
            first, last = first * length + index.start, last * length + index.stop - 1
        self.start, self.end = first * tensor.itemsize, (last + 1) * tensor.itemsize
        if overlap.size[1:] == piece.size[1:]:  # whole rows, so one run of bytes
            self._rows = TensorBytes(tensor[overlap.within(wanted)])

    def copy_from(self, buffer: memoryview, start: int) -> None:
        """Take what is wanted from a buffer that is `start` bytes into the piece."""
        first, end = max(start, self.start), min(start + len(buffer), self.end)
        if first >= end:
            return
        buffer = buffer[first - start : end - start]
        if self._rows is not None:
            self._rows.copy_from(buffer, first - self.start)
            return
        for box, buffered in _as_boxes(buffer, first, self._tensor.dtype, self._piece):
            if overlap := box.overlap(self._wanted):
                self._tensor[overlap.within(self._wanted)].copy_(buffered[overlap.within(box)])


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
