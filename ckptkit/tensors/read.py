"""Reading safetensors files: each thread reads a block, checks it and deals it out to its tensors."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ckptkit.catalog.checked import CheckedFile
from ckptkit.errors import DamageError, Problem
from ckptkit.formats.bounded_json import is_count
from ckptkit.formats.manifest import FileRecord
from ckptkit.formats.safetensors import Span
from ckptkit.formats.shards import Box, ShardGroup
from ckptkit.progress import Meter
from ckptkit.storage.parallel import for_each
from ckptkit.tensors.memory import DTYPES, Window, allocate, is_dense


class Parts:
    """What was read of tensors that are wanted only in part. A meta tensor stands in for each whole."""

    def __init__(self) -> None:
        self._by_storage: dict[int, tuple[Tensor, Box | None, Tensor | None]] = {}

    def add(self, shape: Sequence[int], dtype: torch.dtype, box: Box | None, part: Tensor | None) -> Tensor:
        stand_in = torch.empty(shape, dtype=dtype, device="meta")
        self._by_storage[stand_in.untyped_storage()._cdata] = stand_in, box, part
        return stand_in

    def box_of(self, saved: Tensor, box: Box | None) -> Tensor:
        """That box of a saved tensor, with no other elements in its storage."""
        if box is None:
            return torch.empty(0, dtype=saved.dtype, device="cpu")
        if not saved.is_meta:
            return saved.detach()[box.within(Box.whole(saved.shape))].clone(memory_format=torch.contiguous_format)
        _, read, part = self._by_storage[saved.untyped_storage()._cdata]
        assert read == box and part is not None, "the box that was read is not the one that is needed"
        return part


class TensorReader:
    """Collects the tensors that `strides` names: whole, or only the part that `boxes` gives, if any.

    `rank` is the saved rank whose own tensors take the place of shared ones. Its files must come first.
    """

    def __init__(
        self,
        strides: Mapping[str, Any],
        boxes: Mapping[str, Box | None],
        shards: Iterable[ShardGroup],
        rank: int | None,
    ) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.parts = Parts()
        self._strides, self._boxes, self._rank = strides, boxes, rank
        self._sharded: set[str] = set()
        self._shards_to_read: dict[tuple[str, int | None], dict[str, tuple[Window, str, Box]]] = {}
        for group in shards:
            self._sharded.update(group.names)
            self._expect_shards(group)

    def needs(self, file: FileRecord) -> bool:
        """Whether it holds a shard that overlaps what is wanted."""
        return file.holds_tensors and (file.role, file.rank) in self._shards_to_read

    def lacking(self) -> list[str]:
        unread = {name for shards in self._shards_to_read.values() for name in shards}
        return sorted(unread | (self._strides.keys() - self.tensors.keys()))

    def read(self, files: Sequence[CheckedFile], *, every_block: bool, meter: Meter) -> None:
        windows: dict[str, dict[str, Window]] = {file.name: {} for file in files}
        blocks: list[tuple[CheckedFile, int]] = []
        for file in files:
            needed: set[int] = set()
            for span in file.header.spans if file.record.holds_tensors else ():
                if (window := self._window(file, span)) and window.end > window.start:
                    windows[file.name][span.name] = window
                    first, last = span.start + window.start, span.start + window.end - 1
                    needed.update(range(first // file.block_size, last // file.block_size + 1))
            blocks += [(file, index) for index in (range(len(file.record.blocks)) if every_block else sorted(needed))]

        def read_block(item: tuple[CheckedFile, int], buffer: memoryview) -> None:
            file, index = item
            block, base, wanted = file.read_block(index, buffer), index * file.block_size, windows[file.name]
            for span, start, end in file.header.pieces(base, base + len(block)) if wanted else ():
                if span and span.name in wanted:
                    wanted[span.name].copy_from(block[start - base : end - base], start - span.start)
            meter.advance(len(block))

        meter.expect(sum(min(file.block_size, file.record.size - index * file.block_size) for file, index in blocks))
        if files:
            for_each(blocks, read_block, max(file.buffer_size for file in files), files[0].threads)

    def _expect_shards(self, group: ShardGroup) -> None:
        overlapping: dict[Box, dict[int, Box]] = {}
        for name in filter(self._strides.__contains__, group.names):
            if (made := self._allocate(name, group.shape, group.dtype, None)) is None:
                continue
            tensor, wanted = made
            if wanted not in overlapping:
                overlapping[wanted] = {rank: box for rank, box in group.parts.items() if box.overlap(wanted)}
            for rank, box in overlapping[wanted].items():
                expected = Window(tensor, wanted, box), group.dtype, box
                self._shards_to_read.setdefault((group.role, rank), {})[name] = expected

    def _window(self, file: CheckedFile, span: Span) -> Window | None:
        stride = self._strides.get(span.name)
        fits = span.start % DTYPES[span.dtype].itemsize == 0
        if span.name in self._sharded:
            expected = self._shards_to_read.get((file.record.role, file.record.rank), {}).pop(span.name, None)
            if expected is None or (fits and expected[1] == span.dtype and expected[2].size == span.shape):
                return expected and expected[0]
        elif span.name not in self._strides or span.name in self.tensors or file.record.rank not in (None, self._rank):
            return None
        elif fits and (stride is None or _is_layout(span.shape, stride)):
            made, whole = self._allocate(span.name, span.shape, span.dtype, stride), Box.whole(span.shape)
            return Window(*made, whole) if made and made[0].numel() else None
        raise DamageError(Problem(file.name, f"tensor {span.name!r} has an impossible layout", (span.name,)))

    def _allocate(self, name: str, shape: tuple[int, ...], dtype: str, stride: Any) -> tuple[Tensor, Box] | None:
        """The tensor to fill and the box that it holds. None if nothing of it is wanted."""
        if name not in self._boxes:
            self.tensors[name] = allocate(shape, DTYPES[dtype], stride)
            return self.tensors[name], Box.whole(shape)
        box = self._boxes[name]
        part = None if box is None else allocate(box.size, DTYPES[dtype])
        self.tensors[name] = self.parts.add(shape, DTYPES[dtype], box, part)
        return None if box is None or part is None else (part, box)


def _is_layout(shape: tuple[int, ...], stride: Any) -> bool:
    return type(stride) is list and len(stride) == len(shape) and all(map(is_count, stride)) and is_dense(shape, stride)
