"""Reading safetensors files: each thread reads a block, checks it and deals it out to its tensors."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from ckptkit.catalog.checked import CheckedFile
from ckptkit.errors import DamageError, Problem
from ckptkit.formats.bounded_json import is_count
from ckptkit.formats.safetensors import Span
from ckptkit.storage.parallel import for_each
from ckptkit.tensors.memory import DTYPES, TensorBytes, allocate, is_dense


def read_tensors(files: Sequence[CheckedFile], strides: Mapping[str, list[int] | None]) -> dict[str, Tensor]:
    """Check every block of the files, and return the tensors that `strides` names, with those strides."""
    tensors: dict[str, Tensor] = {}
    destinations: dict[str, dict[str, TensorBytes]] = {file.name: {} for file in files}
    for file in files:
        for span in file.header.spans if file.record.holds_tensors else ():
            if span.name in strides and span.name not in tensors:
                tensors[span.name] = _allocate(file, span, strides[span.name])
                destinations[file.name][span.name] = TensorBytes(tensors[span.name])

    def read_block(item: tuple[CheckedFile, int], buffer: memoryview) -> None:
        file, index = item
        block, base, wanted = file.read_block(index, buffer), index * file.block_size, destinations[file.name]
        for span, start, end in file.header.pieces(base, base + len(block)) if wanted else ():
            if span and span.name in wanted:
                wanted[span.name].copy_from(block[start - base : end - base], start - span.start)

    blocks = [(file, index) for file in files for index in range(len(file.record.blocks))]
    for_each(blocks, read_block, max((file.buffer_size for file in files), default=0))
    return tensors


def _allocate(file: CheckedFile, span: Span, stride: list[int] | None) -> Tensor:
    dtype = DTYPES[span.dtype]
    fits = stride is None or (
        type(stride) is list
        and len(stride) == len(span.shape)
        and all(map(is_count, stride))
        and is_dense(span.shape, stride)
    )
    if not fits or span.start % dtype.itemsize:
        raise DamageError(Problem(file.name, f"tensor {span.name!r} has an impossible layout", (span.name,)))
    return allocate(span.shape, dtype, stride)
