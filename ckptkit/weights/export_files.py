"""One model of an export as safetensors files, written a few tensors at a time."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ckptkit.engine.tensors.read import in_batches
from ckptkit.errors import UnsupportedStateError, abbreviate, warn
from ckptkit.readers.pretrained import ADAPTER
from ckptkit.readers.tools.file_names import SHARD
from ckptkit.readers.tools.lazy_tree import LazyTensor
from ckptkit.run.formats import safetensors, weight_index
from ckptkit.state.devices.lazy import torch_dtype
from ckptkit.state.devices.memory import DTYPE_NAMES, bytes_of
from ckptkit.storage import BLOCK_SIZE, Writer
from ckptkit.storage.progress import Meter, size_text
from ckptkit.storage.streams import write_stream
from ckptkit.weights.averaging import Mean
from ckptkit.weights.export_check import confirm_readable
from ckptkit.weights.export_tensors import can_convert, ties_in

SUFFIX = ".safetensors"

_BATCH_SIZE = 64 << 20


class ModelFiles:
    """The files of one model, whose paths start with `stem`. The constructor raises if it cannot be exported.

    `files` has the names of each file's tensors, and `sizes` each tensor's bytes.
    """

    def __init__(self, stem: str, model: Mean, dtype: torch.dtype | None, max_shard_size: float) -> None:
        self._model, self._dtype, self.index = model, dtype, index_of(stem)
        tensors, is_adapter = model.tensors, stem.rpartition("/")[2] == ADAPTER
        self._ties = {} if is_adapter else ties_in(tensors)  # peft wants every name in the file
        stored = {name: each for name, each in tensors.items() if name not in self._ties}
        if not stored:
            raise UnsupportedStateError("there is no tensor to export")
        if odd := [name for name, each in stored.items() if self._dtype_of(each) not in DTYPE_NAMES]:
            dtype = torch_dtype(tensors[odd[0]])
            advice = ": convert them with --dtype" if can_convert(dtype) else ""
            raise UnsupportedStateError(f"{abbreviate(odd, 3)} cannot be exported as {dtype}{advice}")
        if reserved := {safetensors.METADATA_KEY}.intersection(stored) | {"format"}.intersection(self._ties):
            raise UnsupportedStateError(f"safetensors reserves the name {reserved.pop()!r} for its own use")
        self.sizes = {name: math.prod(each.shape) * self._dtype_of(each).itemsize for name, each in stored.items()}
        groups = list(in_batches(self.sizes, self.sizes.__getitem__, max_shard_size))
        if is_adapter and len(groups) > 1:
            raise UnsupportedStateError(
                f"peft cannot load an adapter from shards, and this one has {size_text(sum(self.sizes.values()))}: "
                "leave out --max-shard-size"
            )
        parts = [f"-{number:05d}-of-{len(groups):05d}" for number in range(1, len(groups) + 1)]
        self.files = {
            f"{stem}{part * (len(groups) > 1)}{SUFFIX}": group for part, group in zip(parts, groups, strict=True)
        }

    def index_bytes(self) -> bytes:
        weight_map = {tensor: name for name, group in self.files.items() for tensor in group}
        return weight_index.dump(weight_map, sum(self.sizes.values()))

    def write(self, file: str, writer: Writer, meter: Meter) -> None:
        stored = {name: self._model.tensors[name] for name in self.files[file]}
        ties = {alias: kept for alias, kept in self._ties.items() if kept in stored}
        described = ((name, DTYPE_NAMES[self._dtype_of(each)], each.shape) for name, each in stored.items())
        opening, header = safetensors.lay_out(described, {**ties, "format": "pt"})
        with write_stream(writer) as stream:
            stream.write(opening)
            for spans in in_batches(header.spans, lambda span: span.end - span.start, _BATCH_SIZE):
                batch = [span.name for span in spans]
                tensors = self._model.read(batch)[::-1]
                for name in batch:
                    for piece in _converted(name, tensors.pop(), self._dtype_of(stored[name])):
                        meter.advance(stream.write(bytes_of(piece)))
        confirm_readable(writer, opening, header)

    def _dtype_of(self, stored: LazyTensor) -> torch.dtype:
        dtype = torch_dtype(stored)
        return self._dtype if self._dtype and can_convert(dtype) else dtype


def index_of(stem: str) -> str:
    return f"{stem}{SUFFIX}{weight_index.SUFFIX}"


def is_file_of(stem: str, path: str) -> bool:
    """Whether a path is that of the model's one file, of a shard among any number, or of its index."""
    shard = SHARD.fullmatch(path)
    is_shard = shard is not None and (shard["stem"], shard["suffix"]) == (stem, SUFFIX)
    return is_shard or path in (stem + SUFFIX, index_of(stem))


def _converted(name: str, tensor: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    has_overflowed, may_overflow = False, dtype != tensor.dtype and dtype.itemsize > 1  # float8 is only rounded back
    for piece in tensor.reshape(-1).split(BLOCK_SIZE // 8) if tensor.numel() else ():
        converted = piece.to(dtype, copy=piece.stride(0) != 1, memory_format=torch.contiguous_format)
        if may_overflow and not dtype.is_complex and converted.isinf().any():
            has_overflowed |= bool((converted.isinf() & ~piece.double().isinf()).any())
        yield converted
    if has_overflowed:
        warn(f"{name} has values beyond the range of {dtype}, which became infinite")
