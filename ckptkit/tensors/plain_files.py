"""Tensors from files that no manifest covers."""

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
    dtype, shape = torch_layout(span)
    return read_range(reader, span.start, shape, dtype)


def read_range(reader: Reader, start: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    tensor, stream = allocate(shape, dtype), ReadStream(reader)
    stream.seek(start)
    if tensor.nbytes and stream.readinto(bytes_of(tensor)) != tensor.nbytes:
        raise FormatError("cut short while it was being read")
    return tensor


def torch_layout(span: Span) -> tuple[torch.dtype, tuple[int, ...]]:
    if span.dtype in DTYPES:
        return DTYPES[span.dtype], span.shape
    if span.dtype == "F8_E8M0" and hasattr(torch, "float8_e8m0fnu"):
        return torch.float8_e8m0fnu, span.shape
    if span.dtype == "F4" and span.shape and span.shape[-1] % 2 == 0 and hasattr(torch, "float4_e2m1fn_x2"):
        return torch.float4_e2m1fn_x2, (*span.shape[:-1], span.shape[-1] // 2)
    raise ValueError(f"tensor {span.name!r} is of type {span.dtype}, which torch lacks")
