"""Tensors from a safetensors file that no manifest covers."""

import torch
from torch import Tensor

from ckptkit.errors import FormatError
from ckptkit.formats import safetensors
from ckptkit.formats.safetensors import Span
from ckptkit.storage import Reader
from ckptkit.storage.streams import ReadStream
from ckptkit.tensors.memory import DTYPES, allocate, bytes_of


def read_safetensors(reader: Reader) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Its tensors and its metadata. The library reads only local paths, and through mmap."""
    header = safetensors.read_header(reader)
    return {span.name: read_span(reader, span) for span in header.spans}, header.metadata


def read_span(reader: Reader, span: Span) -> Tensor:
    dtype, shape = DTYPES.get(span.dtype), span.shape
    if span.dtype == "F8_E8M0":
        dtype = torch.float8_e8m0fnu
    elif span.dtype == "F4" and shape and shape[-1] % 2 == 0:
        dtype, shape = torch.float4_e2m1fn_x2, (*shape[:-1], shape[-1] // 2)
    if dtype is None:
        raise ValueError(f"tensor {span.name!r} is of type {span.dtype}, which torch lacks")
    tensor, stream = allocate(shape, dtype), ReadStream(reader)
    stream.seek(span.start)
    if tensor.nbytes and stream.readinto(bytes_of(tensor)) != tensor.nbytes:
        raise FormatError("cut short while it was being read")
    return tensor
