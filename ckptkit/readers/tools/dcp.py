"""A folder of torch.distributed.checkpoint: a `.metadata`, and `.distcp` files that hold the items in a row."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial
from typing import Any

from ckptkit.errors import DamageError, FormatError, Problem, UnsupportedStateError
from ckptkit.readers.tools import dcp_metadata, dcp_state, impostors, recorded_steps
from ckptkit.readers.tools.dcp_metadata import DcpItem, Range
from ckptkit.readers.tools.interface import FolderFormat
from ckptkit.readers.tools.items import Item, ItemKind, combined
from ckptkit.readers.tools.lazy_tree import Chunk, ChunkedTensor, Opaque, StridedTensor, Tree, item_size
from ckptkit.readers.tools.listing import File, Folder
from ckptkit.readers.tools.torch_zip import ZipTorchFile
from ckptkit.run.checked import damaged_tensors
from ckptkit.run.formats.bounded_json import LimitError
from ckptkit.run.formats.shards import Box
from ckptkit.storage.base import read_bytes
from ckptkit.storage.streams import SliceReader
from ckptkit.storage.thread_locks import cached_property

_METADATA = ".metadata"
_RANK_METADATA = re.compile(r"__([0-9]+)\.metadata")
_RANK_DATA = re.compile(r"__([0-9]+)_[0-9]+\.distcp")
_ZIP_END_SIZE = 22
_NOT_TORCHS = "is compressed, or holds safetensors"
_UNFINISHED = "the file is missing, so the save never finished"


class DcpFolder(FolderFormat):
    can_be_part = True

    @classmethod
    def detect(cls, folder: Folder) -> bool:
        if any(name.endswith(".distcp") for name in folder.entries):
            return True
        # Other tools use that name too.
        return folder.has_file(_METADATA) and b"torch.distributed" in folder.file(_METADATA).opening[:64]

    @property
    def kind(self) -> ItemKind:
        return "dcp"

    def examine(self) -> Item:
        parts, problems = [], list(self._metadata[2])
        for name, ranges in self._ranges_by_file.items():
            try:
                note = self._check_ranges(self._whole_file(name), ranges)
                parts.append(self.item("unchecked" if note else "ok", note=note or ""))
            except DamageError as damage:
                problems += damage.problems
        item = combined(self.place.path, self.kind, parts, problems)
        with suppress(FormatError, DamageError, UnsupportedStateError):
            counters = (entry for entry in self._metadata[0].values() if set(entry.keys) <= recorded_steps.KEYS)
            item = item.at(recorded_steps.position_in(self._nested(counters)))
        return item

    def check_for_reading(self) -> None:
        """Check the files' sizes. Each item's CRCs are checked when it is first read, and not otherwise."""
        if problems := self._metadata[2]:
            raise DamageError(*problems)
        for name in self._ranges_by_file:
            self._whole_file(name)

    def open(self) -> Tree:
        root = self._nested(self._metadata[0].values())
        return Tree(root, recorded_steps.position_in(root), weights=dcp_state.weights_in(root))

    def open_state(self, tree: Tree) -> Any:
        return dcp_state.as_live_state(tree.root)

    def files(self) -> list[File]:
        return [self.place.file(name) for name in (*self._metadata_names, *self._ranges_by_file)]

    @cached_property
    def _metadata_names(self) -> list[str]:
        """The names of the metadata files.

        When it is saved without collectives, each rank writes a metadata file of its own.
        """
        if _METADATA in self.place.entries:
            return [_METADATA]
        return list(filter(_RANK_METADATA.fullmatch, self.place.entries))

    @cached_property
    def _metadata(self) -> tuple[dict[str, DcpItem], list[Range], list[Problem]]:
        """The items by their flat names, all the ranges, and what is wrong with the metadata files."""
        entries: dict[str, DcpItem] = {}
        ranges, problems = [], [Problem(name, _UNFINISHED) for name in self._missing_metadata()]
        for name in self._metadata_names:
            try:
                metadata = dcp_metadata.read(self.place.file(name))
            except LimitError as error:
                raise LimitError(f"{name}: {error}") from None
            except FormatError as error:
                problems.append(Problem(name, str(error)))
                continue
            ranges += metadata.ranges
            for key, entry in metadata.entries.items():
                known = entries.setdefault(key, entry)
                for box, where in entry.ranges.items() if known is not entry else ():
                    known.ranges.setdefault(box, where)
        if not problems and _METADATA not in self._metadata_names:
            partial_tensors = [key for key, entry in entries.items() if entry.dtype and not _is_covered(entry)]
            message = "a rank's files are missing, and with them parts of {}"
            problems += [Problem(_METADATA, message.format(key), (key,)) for key in partial_tensors[:1]]
        return entries, ranges, problems

    def _missing_metadata(self) -> list[str]:
        if self._metadata_names in ([], [_METADATA]):
            return [] if self._metadata_names else [_METADATA]
        ranks = sorted({match[1] for match in map(_RANK_DATA.fullmatch, self.place.entries) if match})
        return [name for rank in ranks if (name := f"__{rank}{_METADATA}") not in self.place.entries]

    @cached_property
    def _ranges_by_file(self) -> dict[str, list[Range]]:
        by_file: dict[str, list[Range]] = {}
        for each in sorted(set(self._metadata[1]), key=lambda each: (each.file, each.start, each.item)):
            by_file.setdefault(each.file, []).append(each)
        return by_file

    @cached_property
    def _whole_files(self) -> dict[str, File]:
        return {}

    def _whole_file(self, name: str) -> File:
        """A data file, once it is known to be there and to reach the end of its last item."""
        if name not in self._whole_files:
            ranges = self._ranges_by_file[name]
            try:
                file = self.place.file(name)
                if (missing := max(each.start + each.size for each in ranges) - file.reader.size) > 0:
                    raise FormatError(impostors.failed_copy(file) or f"cut short by {missing:,} bytes")
                if sum(each.size for each in ranges) > file.reader.size:  # else a small file could take any time
                    raise FormatError("its items overlap, according to the metadata")
            except (FileNotFoundError, FormatError) as error:
                cause = str(error) if isinstance(error, FormatError) else "the file is missing"
                raise DamageError(Problem(name, cause)) from None
            self._whole_files[name] = file
        return self._whole_files[name]

    def _check_ranges(self, file: File, ranges: list[Range]) -> str | None:
        """Raise DamageError, or return why some of the file has no checksums, or None if all of them match."""
        if self.place.session.quick:
            return "only its sizes were checked"
        if any(each.is_transformed for each in ranges) or file.opening[8:9] == b"{":
            return f"it {_NOT_TORCHS}, and so has no checksums"
        note, damaged = None, []
        for each in ranges:
            item = self._item_file(each)
            try:
                note = item.check_crcs() or note
            except (FormatError, DamageError):
                entry = self._metadata[0].get(each.item)
                if (entry and entry.dtype) or _looks_like_torchs(item.place):
                    damaged.append(each.item)
                note = "some of its items have no checksums"
        if damaged:
            raise DamageError(damaged_tensors(ranges[0].file, list(dict.fromkeys(damaged))))
        return note

    def _item_file(self, where: Range) -> ZipTorchFile:
        file = self._whole_file(where.file)
        return ZipTorchFile(
            File.from_reader(file.session, file.path, SliceReader(file.reader, where.start, where.size))
        )

    def _open_item(self, where: Range) -> Any:
        item = self._item_file(where)
        try:
            item.check_crcs()
            return item.open().root
        except LimitError:
            raise
        except (FormatError, DamageError):
            raise DamageError(damaged_tensors(where.file, [where.item])) from None

    def _nested(self, entries: Iterable[DcpItem]) -> dict[Any, Any]:
        return dcp_state.nested((entry.keys, self._node(entry)) for entry in entries)

    def _node(self, entry: DcpItem) -> Any:
        if entry.dtype is None:
            where = entry.ranges.get(None)
            if where is None or where.is_transformed or not _looks_like_torchs(self._item_file(where).place):
                return Opaque("bytes")
            return self._open_item(where)
        name, nbytes = "/".join(map(str, entry.keys)), math.prod(entry.shape) * item_size(entry.dtype)
        return ChunkedTensor(
            name=name,
            dtype=entry.dtype,
            shape=entry.shape,
            nbytes=nbytes,
            identity=(self.place.path, entry.keys),
            chunks=[
                Chunk(box, nbytes if where.is_transformed else where.size, cache(partial(self._open_chunk, entry, box)))
                for box, where in entry.ranges.items()
                if box
            ],
        )

    def _open_chunk(self, entry: DcpItem, box: Box) -> StridedTensor:
        where = entry.ranges[box]
        if where.is_transformed or self._whole_file(where.file).opening[8:9] == b"{":
            raise UnsupportedStateError(f"{where.file} in {self.place.path} {_NOT_TORCHS}, which ckptkit does not read")
        tensor = self._open_item(where)
        if not isinstance(tensor, StridedTensor):
            raise UnsupportedStateError(f"{where.item} in {self.place.path} is quantized or otherwise no plain tensor")
        if (tensor.dtype, tensor.shape) != (entry.dtype, box.size):
            raise DamageError(
                Problem(where.file, f"{where.item} is from another save than the metadata", (where.item,))
            )
        return tensor


def _is_covered(entry: DcpItem) -> bool:
    return sum(math.prod(box.size) for box in entry.ranges if box) >= math.prod(entry.shape)


def _looks_like_torchs(item: File) -> bool:
    """Whether an item that is no tensor is, or was, a file of torch.save's. A planner may store bytes of its own."""
    ending = read_bytes(item.reader, max(0, item.reader.size - _ZIP_END_SIZE), 2)
    return read_bytes(item.reader, 0, 2) == b"PK" or ending in (b"PK", b"\0\0")
