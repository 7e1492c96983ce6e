"""The first format of torch.save: a tar archive with the members "pickle", "tensors" and "storages"."""

import struct
from collections.abc import Iterator
from typing import Any

from ckptkit.errors import FormatError
from ckptkit.readers.tools import pickles, tar_archive, torch_pickle
from ckptkit.readers.tools.lazy_tree import item_size
from ckptkit.readers.tools.listing import File
from ckptkit.readers.tools.pickled_tree import missing_storage
from ckptkit.readers.tools.torch_file import TorchFile
from ckptkit.readers.tools.torch_pickle import PickledStorage, PickledTensor
from ckptkit.run.formats.bounded_json import LimitError, is_count
from ckptkit.storage import Reader
from ckptkit.storage.base import read_bytes
from ckptkit.storage.streams import SliceReader
from ckptkit.storage.thread_locks import cached_property

MAX_TENSORS = 1_000_000

_MEMBERS = ("sys_info", "pickle", "tensors", "storages")
_SMALL_PICKLE = 1 << 16


class TarTorchFile(TorchFile):
    @classmethod
    def detect(cls, file: File) -> bool:
        return tar_archive.is_tar(file.opening) and tar_archive.first_name(file.opening) in _MEMBERS

    def check_bytes(self) -> str | None:
        self._member("pickle")
        self.tensors_by_id()
        return "torch's tar format has no checksums"

    def torch_reader(self) -> None:
        """None, since torch.load reads this format only from a file of the operating system's, and never safely."""

    def read_pickle(self) -> pickles.Trace:
        return pickles.trace_whole(self._member("pickle"))

    def open_storage(self, storage: PickledStorage) -> Reader:
        if storage.key not in self._storages:
            raise missing_storage(storage)
        return self._storages[storage.key][1]

    def tensors_by_id(self) -> dict[str, PickledTensor]:
        return self._tensors

    @cached_property
    def _members(self) -> dict[str, tar_archive.Member]:
        return tar_archive.read_members(self.place.reader)

    def _member(self, name: str) -> Reader:
        if name not in self._members:
            raise FormatError(f"the archive has no member {name!r}: the save never finished")
        return SliceReader(self.place.reader, *self._members[name])

    @cached_property
    def _storages(self) -> dict[str, tuple[PickledStorage, Reader]]:
        """Each storage and its bytes, by key. After the storages comes a list of views of them."""
        table, storages = _Table(self._member("storages")), {}
        try:
            for key, _, class_name in table.entries():
                dtype = torch_pickle.storage_dtype(class_name)
                data = table.take(table.integers(1)[0] * item_size(dtype))
                storages[_as_id(key)] = PickledStorage(_as_id(key), dtype, data.size), data
            for key, whole, offset, count in table.unpickle() if not table.is_at_end else ():
                storage, data = storages[_as_id(whole)]
                start, size = (_as_count(each) * item_size(storage.dtype) for each in (offset, count))
                view = SliceReader(data, start, max(0, min(size, data.size - start)))
                storages[_as_id(key)] = PickledStorage(_as_id(key), storage.dtype, view.size), view
        except pickles.NONSENSE:
            raise FormatError("its table of storages is altered") from None
        return storages

    @cached_property
    def _tensors(self) -> dict[str, PickledTensor]:
        storages, tensors = self._storages, {}
        if "tensors" not in self._members and all(map(torch_pickle.as_storage, self.trace.persistent_ids)):
            return {}  # some writers of this format describe the tensors in the pickle, as later formats do
        table = _Table(self._member("tensors"))
        try:
            for key, storage_key, _ in table.entries():
                storage, dimensions = storages[_as_id(storage_key)][0], table.integers(1)[0] & 0xFF
                shape, strides = torch_pickle.as_shape(table.integers(dimensions)), table.integers(dimensions)
                # Before torch had scalars, a tensor without dimensions was empty.
                layout = (shape, strides) if dimensions or storage.size else ((0,), (1,))
                tensors[_as_id(key)] = PickledTensor(storage, storage.dtype, table.integers(1)[0], *layout)
        except pickles.NONSENSE:
            raise FormatError("its table of tensors is altered") from None
        return tensors


class _Table:
    """A member that holds a pickled count, and then for each entry a pickle that raw bytes follow."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._position = reader, 0

    @property
    def is_at_end(self) -> bool:
        return self._position == self._reader.size

    def entries(self) -> Iterator[Any]:
        if (count := _as_count(self.unpickle(_SMALL_PICKLE))) > MAX_TENSORS:
            raise LimitError(f"it has more tensors than the limit of {MAX_TENSORS:,}")
        return (self.unpickle(_SMALL_PICKLE) for _ in range(count))

    def unpickle(self, max_size: int = pickles.MAX_SIZE) -> Any:
        value, self._position, _ = pickles.trace(self._reader, self._position, max_size)
        return value

    def take(self, size: int) -> Reader:
        if self._position + size > self._reader.size:
            raise ValueError
        self._position += size
        return SliceReader(self._reader, self._position - size, size)

    def integers(self, count: int) -> tuple[int, ...]:
        return tuple(map(_as_count, struct.unpack(f"<{count}q", read_bytes(self.take(8 * count), 0, 8 * count))))


def _as_id(key: Any) -> str:
    return key if type(key) is str else str(_as_count(key))


def _as_count(value: Any) -> int:
    if not is_count(value):
        raise ValueError
    return int(value)
