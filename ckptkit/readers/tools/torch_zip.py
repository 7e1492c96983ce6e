"""The zip archives of torch: those of torch.save, and TorchScript, torch.export and torch.package."""

import pickle
import re
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ckptkit.errors import DamageError, FormatError, Problem, abbreviate
from ckptkit.readers.tools import pickles, torch_pickle, zip_archive, zip_contents
from ckptkit.readers.tools.items import Item
from ckptkit.readers.tools.lazy_tree import Opaque, StridedTensor, Tree, tensors_in
from ckptkit.readers.tools.listing import File
from ckptkit.readers.tools.pickled_tree import missing_storage
from ckptkit.readers.tools.torch_file import TorchFile
from ckptkit.readers.tools.torch_pickle import PickledStorage
from ckptkit.readers.tools.zip_archive import NoIndexError, ZipRecord
from ckptkit.run.checked import damaged_tensors
from ckptkit.run.formats.bounded_json import LimitError
from ckptkit.storage import Reader
from ckptkit.storage.base import read_bytes
from ckptkit.storage.progress import Meter, size_text
from ckptkit.storage.thread_locks import cached_property

_PICKLE = "data.pkl"
_NO_PICKLE = "the archive has no data.pkl: the save failed, or torch.save did not write it"
_LARGEST_PICKLE_TO_EXPLAIN = 4 << 20
_FIRST_RECORD = re.compile(rb"[^/]+/(data\.pkl|data/[0-9]+|data/weights/.+|\.data/.+)")


class Program(NamedTuple):
    """A kind of archive that holds code along with its weights, and that only its own `loader` can open."""

    description: str
    loader: str


_EXPORTED = Program("a torch.export archive", "torch.export.load")
_PROGRAMS_BY_RECORD = {
    "constants.pkl": Program("a TorchScript archive", "torch.jit.load"),
    ".data/extern_modules": Program("a torch.package archive", "torch.package.PackageImporter"),
    "archive_format": _EXPORTED,
    "serialized_exported_program.json": _EXPORTED,
}
# A torch.save that fails leaves a valid archive with only the closing records.
_OWN_RECORDS = frozenset((_PICKLE, *_PROGRAMS_BY_RECORD, "version", ".data/version", ".data/serialization_id"))


class ZipTorchFile(TorchFile):
    @classmethod
    def detect(cls, file: File) -> bool:
        if not file.opening.startswith(zip_archive.SIGNATURE):
            return False
        first_name = zip_archive.first_record(file.reader)[0]
        if first_name.endswith(b"/data.pkl"):
            return True
        try:
            return not _OWN_RECORDS.isdisjoint(map(_without_top_folder, zip_archive.read_names(file.reader)))
        except FormatError:
            return file.is_expected or _FIRST_RECORD.fullmatch(first_name) is not None

    @cached_property
    def program(self) -> Program | None:
        return next((program for name, program in _PROGRAMS_BY_RECORD.items() if name in self._records), None)

    def examine(self) -> Item:
        if self.program is None:
            return super().examine()
        why_unchecked = self.check_bytes()
        note = "; ".join(filter(None, (self.program.description, why_unchecked)))
        return replace(self.item("unchecked" if why_unchecked else "ok", note=note), lacks_state=True)

    def check_bytes(self) -> str | None:
        why_unchecked = self.check_crcs()
        if self.program is None and (why_unchecked or self._may_lack_storages()):
            self._check_storages()
        return why_unchecked

    def check_crcs(self) -> str | None:
        """The part of `check_bytes` that does not follow the pickle."""
        session = self.place.session
        if _PICKLE not in self._records and self.program is None:
            raise FormatError(_NO_PICKLE)
        if not any(record.crc for record in self._all_records):
            return "it was saved with torch's CRCs switched off"
        if session.quick:
            return "only its structure was checked"
        if damaged := zip_contents.damaged_records(self.place.reader, self._all_records, session.meter):
            raise ChecksumError(*self._name_damage(damaged))
        return None

    def checking_reader(self) -> zip_contents.CheckingReader | None:
        """A reader that checks the CRCs as it goes. None if the archive has none, or is compressed."""
        records = self._all_records
        can_check = any(each.crc for each in records) and not any(each.is_deflated for each in records)
        return zip_contents.CheckingReader(self.place.reader, records) if can_check else None

    def open(self) -> Tree:
        if self.program is None:
            return super().open()
        sizes = {name: size_text(record.full_size) for name, record in self._records.items()}
        tree = super().open() if _PICKLE in self._records else Tree(Opaque(self.program.description, sizes))
        reason = f"is {self.program.description}, whose weights only {self.program.loader} can read"
        return replace(tree, why_no_weights=reason)

    def torch_reader(self) -> Reader | None:
        return None if self.program else self.place.reader

    def read_pickle(self) -> pickles.Trace:
        if _PICKLE not in self._records:
            raise FormatError(_NO_PICKLE)
        reader, record = self.place.reader, self._records[_PICKLE]
        try:
            return pickles.trace_whole(zip_contents.open_record(reader, record))
        except LimitError:
            raise
        except FormatError:
            if record.crc and zip_contents.damaged_records(reader, [record], Meter()):
                raise FormatError(f"checksum mismatch in record {_PICKLE}") from None
            if not record.crc and read_bytes(zip_contents.open_record(reader, record), 0, 1) == pickle.PROTO:
                raise
        # A pickle module of the user's may write what it likes.
        raise LimitError(f"its {_PICKLE} is not a standard pickle")

    def open_storage(self, storage: PickledStorage) -> Reader | None:
        if (record := self._records.get(f"data/{storage.key}")) is None:
            raise missing_storage(storage)
        if record not in self._storages:
            self._storages[record] = zip_contents.open_record(self.place.reader, record)
        return None if self._is_big_endian else self._storages[record]

    @cached_property
    def _storages(self) -> dict[ZipRecord, Reader]:
        return {}

    @cached_property
    def _all_records(self) -> list[ZipRecord]:
        try:
            return zip_archive.read_records(self.place.reader)
        except NoIndexError:
            raise FormatError(self._why_no_index()) from None

    @cached_property
    def _records(self) -> dict[str, ZipRecord]:
        return {_without_top_folder(record.name): record for record in self._all_records}

    @cached_property
    def _is_big_endian(self) -> bool:
        record = self._records.get("byteorder")
        return record is not None and read_bytes(zip_contents.open_record(self.place.reader, record), 0, 9) == b"big"

    def _check_storages(self) -> None:
        """Raise if the archive lacks a tensor's record, as after an exception in the middle of torch.save."""
        try:
            storages = torch_pickle.storages_in(self.trace)
        except LimitError:
            return  # the CRCs are all that can be checked
        for storage in storages.values():
            if (record := self._records.get(f"data/{storage.key}")) is None or record.full_size < storage.size:
                raise missing_storage(storage)

    def _may_lack_storages(self) -> bool:
        """Whether a storage may be missing, without following the pickle: keys count from 0, so look for the next."""
        keys = {name.removeprefix("data/") for name in self._records if name.startswith("data/")}
        pickled = zip_contents.open_record(self.place.reader, self._records[_PICKLE])
        if keys != set(map(str, range(len(keys)))) or pickled.size > pickles.MAX_SIZE:
            return True
        data, key = read_bytes(pickled, 0, pickled.size), str(len(keys)).encode()
        spellings = (pickle.BINUNICODE + len(key).to_bytes(4, "little"), pickle.SHORT_BINUNICODE + bytes([len(key)]))
        return not keys or not data.startswith(pickle.PROTO) or any(prefix + key in data for prefix in spellings)

    def _name_damage(self, damaged: list[ZipRecord]) -> list[Problem]:
        names_by_reader: dict[Reader, list[str]] = {}
        if _PICKLE in self._records and self._records[_PICKLE] not in damaged:
            with suppress(FormatError):
                for tensor in tensors_in(self.open().root):
                    if isinstance(tensor, StridedTensor) and tensor.name:
                        names_by_reader.setdefault(tensor.reader, []).append(tensor.name)
        named = {each: names_by_reader.get(self._storages[each], []) for each in damaged if each in self._storages}
        tensors = [name for names in named.values() for name in reversed(names)]
        others = [_without_top_folder(record.name) for record in damaged if not named.get(record)]
        problems = [damaged_tensors(self.place.name, tensors)] if tensors else []
        if others:
            problems.append(Problem(self.place.name, f"checksum mismatch in record {abbreviate(others)}"))
        return problems

    def _why_no_index(self) -> str:
        """Why the archive has no index. The pickle at its start tells about how long the file should be."""
        reader = self.place.reader
        name, start = zip_archive.first_record(reader)
        try:
            if name.endswith(b"/data.pkl") or start >= reader.size:
                trace = pickles.trace(reader, start, _LARGEST_PICKLE_TO_EXPLAIN)
                sizes = [storage.size for storage in torch_pickle.storages_in(trace).values()]
                least = trace.end + sum(sizes) + zip_archive.least_overhead(len(sizes), len(name) - 2)
                if least > reader.size:
                    return f"cut short by at least {least - reader.size:,} bytes: it has {reader.size:,}"
        except pickles.CutPickleError:
            return f"cut short after {reader.size:,} bytes, before its tensors begin"
        except FormatError:
            pass
        if not any(read_bytes(reader, reader.size - min(reader.size, 4096), 4096)):
            return "it ends in zeros: the rest of it never reached the disk"
        return "cut short, or altered near its end: the index there cannot be read"


class ChecksumError(DamageError):
    """The archive is whole, but the bytes of some records differ from those that their CRCs were computed for."""


def _without_top_folder(name: str) -> str:
    """A record's name without the one folder that torch puts all records in. Early torch.export had none."""
    return name.partition("/")[2] or name
