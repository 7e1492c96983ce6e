"""The records of a zip archive: where their bytes lie, and what their CRCs should be."""

import struct
import zipfile
from itertools import pairwise
from typing import NamedTuple

from ckptkit.errors import FormatError
from ckptkit.run.formats.bounded_json import LimitError
from ckptkit.storage.base import Reader, read_bytes
from ckptkit.storage.streams import ReadStream

SIGNATURE = b"PK\x03\x04"
MAX_RECORDS = 1_000_000

_MAX_INDEX_SIZE = 256 << 20
_LONGEST_INDEX_ENTRY = 1024
_LONGEST_COMMENT = 0xFFFF
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_INDEX_ENTRY = struct.Struct("<28x3H12x")
_END = struct.Struct("<4s4H2LH")
_END64 = struct.Struct("<4sQ4x2L4Q")
_END64_LOCATOR = struct.Struct("<4sLQL")
_END_SIGNATURE, _LOCATOR_SIGNATURE = b"PK\x05\x06", b"PK\x06\x07"
_CLOSING_SIZE = _END64.size + _END64_LOCATOR.size + _END.size
_ENCRYPTED_OR_PATCHED = 0x2061
_UTF8_NAME = 0x800
_DIRECTORY_ATTRIBUTE = 0x10


class NoIndexError(FormatError):
    """The index at the end of the archive is missing or cannot be parsed, as in a file that was cut short."""


class ZipRecord(NamedTuple):
    """One member of an archive. `size` counts its bytes in the file, and `full_size` its bytes once inflated."""

    name: str
    start: int
    size: int
    full_size: int
    crc: int
    is_deflated: bool


def read_records(reader: Reader) -> list[ZipRecord]:
    """The records in file order, after checking the fields that no CRC covers but that torch's reader acts on."""
    entries, comment_size, directory_start = _read_index(reader)
    _check_end(reader, comment_size, len(entries), directory_start)
    _check_last_entry(reader, entries, directory_start)
    records = [_locate(reader, entry, directory_start) for entry in entries if not _is_folder(entry)]
    records.sort(key=lambda record: record.start)
    for record, following in pairwise(records):
        if record.start + record.size > following.start:  # else a small file could take any time to check
            raise FormatError(f"record {record.name!r} overlaps another")
    return records


def read_names(reader: Reader) -> list[str]:
    """The names in the index. It reads nothing else of the archive."""
    return [entry.filename for entry in _read_index(reader)[0]]


def first_record(reader: Reader) -> tuple[bytes, int]:
    """The name of the first record and the offset of its bytes, from its own header."""
    _, name_size, extra_size = _LOCAL_HEADER.unpack(read_bytes(reader, 0, _LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size))
    return read_bytes(reader, _LOCAL_HEADER.size, name_size), _LOCAL_HEADER.size + name_size + extra_size


def least_overhead(count: int, name_size: int) -> int:
    """The fewest bytes that the headers and the index take for `count` records."""
    return count * (_LOCAL_HEADER.size + _INDEX_ENTRY.size + 2 * name_size) + _END.size


def _read_index(reader: Reader) -> tuple[list[zipfile.ZipInfo], int, int]:
    """The index's entries, the size of the archive's comment, and the offset of the index."""
    _check_limits(reader)
    try:
        with zipfile.ZipFile(ReadStream(reader)) as archive:
            return archive.infolist(), len(archive.comment), archive.start_dir
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OverflowError, struct.error) as error:
        if isinstance(error.__context__, OSError):  # zipfile reports a failed read as a bad file
            raise error.__context__ from None
        raise NoIndexError("the index at its end cannot be read") from None


def _check_limits(reader: Reader) -> None:
    """Refuse a huge index by the closing records, before zipfile spends a minute on it."""
    tail = read_bytes(reader, max(0, reader.size - _CLOSING_SIZE), _CLOSING_SIZE)
    if not tail[-_END.size :].startswith(_END_SIGNATURE):
        longest = _CLOSING_SIZE + _LONGEST_COMMENT + 1
        tail = read_bytes(reader, max(0, reader.size - longest), longest)
        tail = tail[: tail.rfind(_END_SIGNATURE) + _END.size] if _END_SIGNATURE in tail else b""
    tail = tail[-_CLOSING_SIZE:].rjust(_CLOSING_SIZE)
    count, size = _END.unpack(tail[-_END.size :])[4:6]
    if tail.startswith(_LOCATOR_SIGNATURE, _END64.size):
        count, size = _END64.unpack_from(tail)[5:7]
    if size > reader.size or count * _INDEX_ENTRY.size > size:
        raise NoIndexError("the index at its end cannot be read")
    if count > MAX_RECORDS or size > min(_MAX_INDEX_SIZE, (1 << 20) + count * _LONGEST_INDEX_ENTRY):
        raise LimitError(
            f"its index, {count:,} records in {size:,} bytes, is beyond the limit of {MAX_RECORDS:,} records "
            f"of {_LONGEST_INDEX_ENTRY:,} bytes each and {_MAX_INDEX_SIZE:,} in all"
        )


def _is_folder(entry: zipfile.ZipInfo) -> bool:
    return entry.filename.endswith("/") and entry.file_size == 0


def _raw_name(entry: zipfile.ZipInfo) -> bytes:
    return entry.orig_filename.encode("utf-8" if entry.flag_bits & _UTF8_NAME else "cp437")


def _check_last_entry(reader: Reader, entries: list[zipfile.ZipInfo], directory_start: int) -> None:
    """Refuse a last entry that claims to reach past the index, as torch does and zipfile does not."""
    lengths = [(len(_raw_name(entry)), len(entry.extra), len(entry.comment)) for entry in entries]
    start = directory_start + sum(_INDEX_ENTRY.size + sum(each) for each in lengths[:-1])
    if lengths and _INDEX_ENTRY.unpack(read_bytes(reader, start, _INDEX_ENTRY.size)) != lengths[-1]:
        raise FormatError("the index at the end of the file is altered")


def _locate(reader: Reader, entry: zipfile.ZipInfo, directory_start: int) -> ZipRecord:
    name = _raw_name(entry)
    header = read_bytes(reader, max(0, entry.header_offset), _LOCAL_HEADER.size + len(name))
    signature, name_size, extra_size = _LOCAL_HEADER.unpack_from(header.ljust(_LOCAL_HEADER.size))
    start = entry.header_offset + _LOCAL_HEADER.size + name_size + extra_size
    deflated = entry.compress_type == zipfile.ZIP_DEFLATED
    stored = entry.compress_type == zipfile.ZIP_STORED and entry.compress_size == entry.file_size
    if (
        (signature, name_size, header[_LOCAL_HEADER.size :]) != (SIGNATURE, len(name), name)
        or start + entry.compress_size > directory_start
        or not (stored or deflated)
        or entry.volume
        or entry.flag_bits & _ENCRYPTED_OR_PATCHED
        # torch skips a record marked as a directory, and returns uninitialised memory for it.
        or entry.external_attr & _DIRECTORY_ATTRIBUTE
    ):
        raise FormatError(f"the header of record {entry.filename!r} is altered")
    return ZipRecord(entry.filename, start, entry.compress_size, entry.file_size, entry.CRC, deflated)


def _check_end(reader: Reader, comment_size: int, count: int, directory_start: int) -> None:
    """Refuse wrong values in the closing records, as torch does and zipfile does not."""
    tail_start = reader.size - comment_size - _CLOSING_SIZE
    tail = read_bytes(reader, max(0, tail_start), _CLOSING_SIZE).rjust(_CLOSING_SIZE)
    signature, disk, first_disk, here, total, _, offset, claimed_comment = _END.unpack(tail[-_END.size :])
    if signature != _END_SIGNATURE:
        raise FormatError("bytes follow the end of the archive")
    locator, _, end64_start, disks = _END64_LOCATOR.unpack_from(tail, _END64.size)
    sound = claimed_comment == comment_size
    if locator == _LOCATOR_SIGNATURE:
        signature, length, disk, first_disk, here, total, _, offset = _END64.unpack_from(tail)
        sound &= (signature, length, end64_start, disks) == (b"PK\x06\x06", _END64.size - 12, tail_start, 1)
    if not sound or (disk, first_disk, here, total, offset) != (0, 0, count, count, directory_start):
        raise FormatError("the index at the end of the file is altered")
