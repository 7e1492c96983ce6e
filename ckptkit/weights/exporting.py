"""Weights for sharing: plain safetensors, written a few tensors at a time."""

import errno
import math
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from ckptkit.engine.tensors.read import in_batches
from ckptkit.errors import DamageError, UnsupportedStateError, abbreviate, warn
from ckptkit.readers.ownership import is_own_checkpoint
from ckptkit.readers.scope import Scope
from ckptkit.readers.tools.accelerate import AccelerateFolder
from ckptkit.readers.tools.file_names import SHARD
from ckptkit.readers.tools.interface import identify
from ckptkit.readers.tools.lazy_tree import LazyTensor
from ckptkit.readers.tools.listing import Folder
from ckptkit.readers.tools.saved_weights import SavedWeights
from ckptkit.readers.tools.trainer_folder import TrainerFolder
from ckptkit.run import commit, subfolders
from ckptkit.run.checked import copy_file
from ckptkit.run.formats import safetensors, seal, weight_index
from ckptkit.run.formats.manifest import EXTRAS, FileRecord
from ckptkit.run.records import Committed
from ckptkit.state.devices.lazy import torch_dtype
from ckptkit.state.devices.memory import DTYPE_NAMES, bytes_of
from ckptkit.storage import BLOCK_SIZE, Storage, Writer
from ckptkit.storage.progress import Meter
from ckptkit.storage.streams import write_stream
from ckptkit.weights.export_check import confirm_readable
from ckptkit.weights.export_tensors import plain_tensors
from ckptkit.weights.reading import ReadTensors, tensor_reader

_SUFFIX = ".safetensors"
_BATCH_SIZE = 64 << 20


@dataclass(frozen=True)
class Exported:
    """What an export wrote: its files, the number and the bytes of its tensors, and the names of its extras."""

    files: list[str]
    tensors: int
    size: int
    extras: list[str]


class Export:
    """One export to `destination`, which is a .safetensors file or a directory that gets model.safetensors.

    Without `overwrite`, the constructor raises FileExistsError if an earlier export is there.
    """

    def __init__(
        self, storage: Storage, destination: str, dtype: str | None, max_shard_size: int | None, *, overwrite: bool
    ) -> None:
        self._storage, self._max_shard_size = storage, max_shard_size or math.inf
        self._dtype: torch.dtype | None = getattr(torch, dtype) if dtype else None
        self._directory, self._stem = destination, "model"
        self._takes_extras, self._overwrite = not destination.endswith(_SUFFIX), overwrite
        if destination.endswith(_SUFFIX):
            self._directory, name = storage.split(destination)
            self._stem = name.removesuffix(_SUFFIX)
        elif destination.endswith((".pt", ".pth", ".bin", ".ckpt")):
            raise ValueError(f"an export is safetensors: name a directory or a {_SUFFIX} file, not {destination}")
        self._index = f"{self._stem}{_SUFFIX}{weight_index.SUFFIX}"
        if not overwrite and (taken := self._existing()):
            raise FileExistsError(errno.EEXIST, "It exists; --force replaces it", self._path(taken[0]))

    def write(self, weights: SavedWeights, meter: Meter) -> Exported:
        tensors, left_out = plain_tensors(weights)
        checkpoint = weights.checkpoint
        storage, earlier = self._storage, self._existing()
        first_names: dict[LazyTensor, str] = {}
        ties = {name: kept for name, each in tensors.items() if (kept := first_names.setdefault(each, name)) != name}
        if not first_names:
            raise UnsupportedStateError("there is no tensor to export")
        if odd := [name for each, name in first_names.items() if self._dtype_of(each) not in DTYPE_NAMES]:
            dtype = torch_dtype(tensors[odd[0]])
            advice = ": convert them with --dtype" if _can_convert(dtype) else ""
            raise UnsupportedStateError(f"{abbreviate(odd, 3)} cannot be exported as {dtype}{advice}")
        if reserved := {safetensors.METADATA_KEY}.intersection(first_names.values()) | {"format"}.intersection(ties):
            raise UnsupportedStateError(f"safetensors reserves the name {reserved.pop()!r} for its own use")
        sizes = {name: math.prod(each.shape) * self._dtype_of(each).itemsize for each, name in first_names.items()}
        groups = list(in_batches(sizes, sizes.__getitem__, self._max_shard_size))
        parts = [f"-{number:05d}-of-{len(groups):05d}" for number in range(1, len(groups) + 1)]
        files = {
            f"{self._stem}{part * (len(groups) > 1)}{_SUFFIX}": group for part, group in zip(parts, groups, strict=True)
        }

        extra_files = self._extras_of(checkpoint)
        meter.expect(sum(sizes.values()))
        storage.make_dir(self._directory)
        storage.remove_abandoned(self._directory)
        with ExitStack() as unpublished:  # none appears until all are written
            read = tensor_reader(weights.contents, unpublished)
            for name, group in files.items():
                members = set(group)
                own_ties = {alias: kept for alias, kept in ties.items() if kept in members}
                writer = unpublished.enter_context(storage.create(self._path(name)))
                self._write_file(writer, {each: tensors[each] for each in group}, read, own_ties, meter)
            if self._index in earlier:  # it must not be found beside a mixture of old and new shards
                storage.remove(self._path(self._index))
                storage.sync_dir(self._directory)
        written = list(files)
        if len(files) > 1:
            storage.sync_dir(self._directory)  # the index must not survive a power cut that its shards do not
            weight_map = {tensor: name for name, group in files.items() for tensor in group}
            storage.write_bytes(self._path(self._index), weight_index.dump(weight_map, sum(sizes.values())))
            written.append(self._index)
        for name in set(earlier).difference(written):
            storage.remove(self._path(name))
        laid = [name for name, file in extra_files.items() if checkpoint and self._lay(checkpoint, file, name)]
        commit.sync_ancestors(storage, self._path(written[0]))
        for message in weights.warnings:
            warn(message)
        if left_out:
            warn(f"these are not tensors, and were left out: {abbreviate(left_out)}")
        return Exported(list(map(self._path, written)), len(sizes), sum(sizes.values()), laid)

    def _extras_of(self, checkpoint: Committed | None) -> dict[str, FileRecord]:
        """The extras to lay beside the weights, by their new paths. One that has the weights' name gives way."""
        files = checkpoint.manifest.extras if checkpoint and self._takes_extras else ()
        by_name = {name: file for file in files if not self._is_weights_file(name := file.name.removeprefix(EXTRAS))}
        for path in (
            () if self._overwrite else (subfolders.path_in(self._storage, self._directory, name) for name in by_name)
        ):
            with suppress(FileNotFoundError):
                self._storage.stat(path)
                raise FileExistsError(errno.EEXIST, "It exists; --force replaces it", path)
        return by_name

    def _lay(self, checkpoint: Committed, file: FileRecord, name: str) -> bool:
        path = subfolders.path_in(self._storage, self._directory, name)
        try:
            self._storage.make_dir(self._storage.split(path)[0])
            copy_file(checkpoint, file, self._storage, path, Meter())
        except DamageError as damage:
            warn(f"{name} is left out, since the extras of {checkpoint.path} are damaged ({damage})")
            return False
        commit.sync_ancestors(self._storage, path)
        return True

    def _write_file(
        self, writer: Writer, stored: dict[str, LazyTensor], read: ReadTensors, ties: dict[str, str], meter: Meter
    ) -> None:
        described = ((name, DTYPE_NAMES[self._dtype_of(each)], each.shape) for name, each in stored.items())
        opening, header = safetensors.lay_out(described, {**ties, "format": "pt"})
        with write_stream(writer) as stream:
            stream.write(opening)
            for spans in in_batches(header.spans, lambda span: span.end - span.start, _BATCH_SIZE):
                batch = [span.name for span in spans]
                tensors = read([stored[name] for name in batch])[::-1]
                for name in batch:
                    for piece in self._converted(name, tensors.pop(), self._dtype_of(stored[name])):
                        meter.advance(stream.write(bytes_of(piece)))
        confirm_readable(writer, opening, header)

    @staticmethod
    def _converted(name: str, tensor: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
        has_overflowed = False
        for piece in tensor.reshape(-1).split(BLOCK_SIZE // 8) if tensor.numel() else ():
            converted = piece.to(dtype, copy=piece.stride(0) != 1, memory_format=torch.contiguous_format)
            if dtype != tensor.dtype and converted.isinf().any():
                has_overflowed |= bool((converted.isinf() & ~piece.double().isinf()).any())
            yield converted
        if has_overflowed:
            warn(f"{name} has values beyond the range of {dtype}, which became infinite")

    def _dtype_of(self, stored: LazyTensor) -> torch.dtype:
        dtype = torch_dtype(stored)
        return self._dtype if self._dtype and _can_convert(dtype) else dtype

    def _path(self, name: str) -> str:
        return self._storage.join(self._directory, name)

    def _existing(self) -> list[str]:
        """The files of an earlier export under this name, in one piece or in any number of shards."""
        try:
            with Scope(self._storage).session() as session:
                folder = Folder(session, self._directory)
                names, is_checkpoint = folder.entries, is_own_checkpoint(folder)
                taken = sorted(filter(self._is_weights_file, names))
                # Weights that another tool resumes from, or that a seal vouches for, are no earlier export.
                if taken and not is_checkpoint:
                    is_checkpoint = seal.NAME in names or isinstance(identify(folder), TrainerFolder | AccelerateFolder)
        except FileNotFoundError:
            return []
        if is_checkpoint:
            raise ValueError(f"{self._directory} is a checkpoint's own directory: export to another")
        return taken

    def _is_weights_file(self, name: str) -> bool:
        shard = SHARD.fullmatch(name)
        is_shard = shard is not None and (shard["stem"], shard["suffix"]) == (self._stem, _SUFFIX)
        return is_shard or name in (self._stem + _SUFFIX, self._index)


def _can_convert(dtype: torch.dtype) -> bool:
    """Whether --dtype applies. torch cannot convert the dtypes that pack two numbers into a byte."""
    return dtype.is_floating_point and not str(dtype).endswith("_x2")
