"""Reading the lazy tensors of another tool's checkpoint, whole or in part."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ckptkit.errors import FormatError, UnsupportedStateError
from ckptkit.readers.tools.lazy_tree import ChunkedTensor, LazyTensor, StridedTensor, extent, item_size
from ckptkit.run.formats.bounded_json import LimitError
from ckptkit.run.formats.shards import Box
from ckptkit.state.devices.memory import allocate, bytes_of
from ckptkit.storage.streams import ReadStream

MAX_GROWTH = 1 << 30
"""The bytes by which expanded tensors, whose elements share memory, may outgrow what their file stores."""


def torch_dtype(tensor: LazyTensor) -> torch.dtype:
    dtype = vars(torch).get(tensor.dtype)  # not getattr, which imports submodules by name
    if not isinstance(dtype, torch.dtype) or dtype.itemsize != item_size(tensor.dtype) or tensor.dtype.startswith("q"):
        raise UnsupportedStateError(f"tensor {tensor.name!r} is of type {tensor.dtype}, which this torch cannot hold")
    return dtype


def read_tensor(tensor: LazyTensor, box: Box | None = None) -> Tensor:
    """The tensor on the CPU, or only the part in `box`. One that is stored whole and without gaps keeps its strides."""
    box = box or Box.whole(tensor.shape)
    if isinstance(tensor, StridedTensor):
        return _read_stored(tensor, box)
    assert isinstance(tensor, ChunkedTensor)
    return _read_chunked(tensor, box)


def check_growth(tensors: Iterable[LazyTensor]) -> None:
    """Refuse a file of a few bytes whose tensors would be written out as terabytes."""
    if sum(max(0, tensor.nbytes - _stored_size(tensor)) for tensor in tensors) > MAX_GROWTH:
        raise LimitError(f"its expanded tensors outgrow their storage by more than the limit of {MAX_GROWTH:,} bytes")


def _stored_size(tensor: LazyTensor) -> int:
    """The bytes that the tensor takes in its files. It raises FormatError unless they hold all of it."""
    if isinstance(tensor, StridedTensor):
        size = extent(tensor.shape, tensor.strides) * item_size(tensor.dtype)
        if size and tensor.start + size > tensor.reader.size:
            raise FormatError(f"tensor {tensor.name!r} lies outside its storage")
        return size
    if not isinstance(tensor, ChunkedTensor):
        return tensor.nbytes  # ckptkit stores each element of its own tensors
    whole, boxes = Box.whole(tensor.shape), [chunk.box for chunk in tensor.chunks]
    fit = all(len(box.offset) == len(box.size) == len(whole.size) and box.overlap(whole) == box for box in boxes)
    if not fit or sum(math.prod(box.size) for box in boxes) != math.prod(tensor.shape):
        raise FormatError(f"the chunks of tensor {tensor.name!r} do not cover it exactly")
    return min(tensor.nbytes, sum(chunk.stored_size for chunk in tensor.chunks))


def _read_stored(tensor: StridedTensor, box: Box) -> Tensor:
    _stored_size(tensor)
    flat, stream = allocate((extent(box.size, tensor.strides),), torch_dtype(tensor)), ReadStream(tensor.reader)
    stream.seek(tensor.start + flat.itemsize * sum(map(math.prod, zip(box.offset, tensor.strides, strict=True))))
    if flat.nbytes and stream.readinto(bytes_of(flat)) != flat.nbytes:
        raise FormatError("cut short while it was being read")
    # Not as_strided, whose result is a view and so cannot be detached or resized in place.
    span = len(flat)
    result = flat.set_(flat.untyped_storage(), 0, box.size, tensor.strides if span else ())
    return result.clone() if span > result.numel() else result  # a slice must not keep the gaps between its rows


def _read_chunked(tensor: ChunkedTensor, box: Box) -> Tensor:
    check_growth([tensor])
    pieces = [(chunk.box, overlap, chunk.open()) for chunk in tensor.chunks if (overlap := chunk.box.overlap(box))]

    def read(chunk_box: Box, overlap: Box, stored: StridedTensor) -> Tensor:
        return _read_stored(stored, Box(tuple(each.start for each in overlap.within(chunk_box)), overlap.size))

    if len(pieces) == 1 and pieces[0][1] == box:
        return read(*pieces[0])
    result = allocate(box.size, torch_dtype(tensor)).zero_()  # chunks that overlap would leave a gap
    for piece in pieces:
        result[piece[1].within(box)].copy_(read(*piece))
    return result
