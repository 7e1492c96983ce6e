"""The format of torch.save before version 1.6: five pickles, and then each storage's length and bytes."""

from contextlib import suppress

from ckptkit.errors import FormatError
from ckptkit.readers.tools import pickles, torch_pickle
from ckptkit.readers.tools.lazy_tree import item_size
from ckptkit.readers.tools.listing import File
from ckptkit.readers.tools.pickled_tree import missing_storage
from ckptkit.readers.tools.torch_file import TorchFile
from ckptkit.readers.tools.torch_pickle import PickledStorage
from ckptkit.run.formats.bounded_json import LimitError
from ckptkit.storage import BLOCK_SIZE, Reader
from ckptkit.storage.base import read_bytes
from ckptkit.storage.streams import SliceReader
from ckptkit.storage.thread_locks import cached_property

_MAGIC = 0x1950A86A20F9469CFC6C
_PICKLED_MAGIC = (b"\x8a\x0a" + _MAGIC.to_bytes(10, "little"), b"L%d" % _MAGIC)
_PICKLES_BEFORE_THE_OBJECT = 3
_LENGTH_SIZE = 8
_SMALL_PICKLE = 1 << 20


class LegacyTorchFile(TorchFile):
    @classmethod
    def detect(cls, file: File) -> bool:
        return any(magic in file.opening[:48] for magic in _PICKLED_MAGIC)

    def check_bytes(self) -> str | None:
        try:
            starts = self._storage_starts
        except pickles.CutPickleError:
            raise FormatError("cut short before its tensors begin") from None
        except LimitError as error:
            return f"torch's legacy format has no checksums, and its length is unknown since {error}"
        for storage, start in () if self.place.session.quick else starts.values():
            length = int.from_bytes(read_bytes(self.place.reader, start - _LENGTH_SIZE, _LENGTH_SIZE), "little")
            if length * item_size(storage.dtype) != storage.size:
                raise FormatError(f"it is altered or blank at byte {start - _LENGTH_SIZE:,}, where a tensor begins")
        return "torch's legacy format has no checksums"

    def read_pickle(self) -> pickles.Trace:
        reader, start = self.place.reader, 0
        for _ in range(_PICKLES_BEFORE_THE_OBJECT):
            start = pickles.trace(reader, start, _SMALL_PICKLE).end
        with suppress(LimitError):
            return pickles.trace(reader, start, _SMALL_PICKLE)
        if self._may_end_within_the_limit(start):
            with suppress(LimitError):
                return pickles.trace(reader, start)
        return pickles.trace_oversized(reader, start)

    def open_storage(self, storage: PickledStorage) -> Reader:
        if storage.key not in self._storage_starts:
            raise missing_storage(storage)
        stored, start = self._storage_starts[storage.key]
        return SliceReader(self.place.reader, start, stored.size)

    @cached_property
    def _storage_starts(self) -> dict[str, tuple[PickledStorage, int]]:
        """Each storage and the offset of its bytes, by key. The last pickle lists the keys in file order."""
        storages, order = torch_pickle.storages_in(self.trace), pickles.trace(self.place.reader, self.trace.end)
        keys = order.value
        if type(keys) is not list or not all(type(key) is str for key in keys) or sorted(keys) != sorted(storages):
            raise FormatError("its list of storages is altered")
        starts, end = {}, order.end
        for key in keys:
            starts[key] = storages[key], end + _LENGTH_SIZE
            end += _LENGTH_SIZE + storages[key].size
        if end > self.place.reader.size:
            raise FormatError(f"cut short by {end - self.place.reader.size:,} bytes")
        return starts

    def _may_end_within_the_limit(self, start: int) -> bool:
        """Whether the pickle may end within the limit, by a quick search for its last byte and the next one's first."""
        reader, protocol = self.place.reader, self.place.opening[:2]
        if reader.size - start <= pickles.MAX_SIZE or not protocol.startswith(b"\x80"):
            return True
        blocks = range(start, start + pickles.MAX_SIZE, BLOCK_SIZE)
        return any(b"." + protocol in read_bytes(reader, block, BLOCK_SIZE + len(protocol)) for block in blocks)
