"""The zip archive that torch.save writes: its records, where their bytes lie and their CRCs."""

import io
import struct
import zipfile
from contextlib import suppress
from typing import NamedTuple

from ckptkit.errors import FormatError
from ckptkit.formats import pickles
from ckptkit.formats.torch_pickle import as_storage
from ckptkit.storage.base import Reader, read_bytes
from ckptkit.storage.streams import ReadStream

SIGNATURE = b"PK\x03\x04"

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_INDEX_ENTRY = struct.Struct("<28x3H12x")
_END = struct.Struct("<4s4H2LH")
_END64 = struct.Struct("<4sQ4x2L4Q")
_END64_LOCATOR = struct.Struct("<4sLQL")
_ENCRYPTED_OR_PATCHED = 0x2061
_UTF8_NAME = 0x800
_DIRECTORY_ATTRIBUTE = 0x10


class ZipRecord(NamedTuple):
    """`name` lacks the archive's top folder: "data.pkl", "data/0"."""

    name: str
    start: int
    size: int
    crc: int
    deflated: bool


def records(reader: Reader) -> list[ZipRecord]:
    """The records in file order, after checking what no CRC covers but torch's reader acts on."""
    try:
        with zipfile.ZipFile(ReadStream(reader)) as archive:
            entries, comment, directory_start = archive.infolist(), archive.comment, archive.start_dir
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OverflowError, struct.error) as error:
        if isinstance(error.__context__, OSError):  # zipfile reports a failed read as a bad file
            raise error.__context__ from None
        raise FormatError(_why_no_index(reader)) from None
    _check_end(reader, len(comment), len(entries), directory_start)
    _check_last_entry(reader, entries, directory_start)
    found = [_locate(reader, entry, directory_start) for entry in entries if not _is_folder(entry)]
    if not any(record.name == "data.pkl" for record in found):
        raise FormatError("the archive has no data.pkl: the save failed, or torch.save did not write it")
    return sorted(found, key=lambda record: record.start)


def is_torchs(reader: Reader) -> bool:
    """Whether a zip archive is torch.save's. It writes the pickle first; a tool that repacks it may not."""
    if _first_record(reader)[0].endswith(b"/data.pkl"):
        return True
    with suppress(FormatError):
        return bool(records(reader))
    return False


def _first_record(reader: Reader) -> tuple[bytes, int]:
    """Its name, and where its bytes start."""
    _, name_size, extra_size = _LOCAL_HEADER.unpack(read_bytes(reader, 0, _LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size))
    return read_bytes(reader, _LOCAL_HEADER.size, name_size), _LOCAL_HEADER.size + name_size + extra_size


def _why_no_index(reader: Reader) -> str:
    """The pickle at the start says how large each tensor is, and so about how long the file should be."""
    (name, start), persistent = _first_record(reader), list[pickles.PickleNode]()
    stream = io.BufferedReader(ReadStream(reader))
    stream.seek(start)
    try:
        pickles.trace(stream, persistent)
    except pickles.NONSENSE:
        if stream.tell() >= reader.size:
            return f"cut short after {reader.size:,} bytes, before its tensors begin"
    sizes = {storage.key: storage.size for storage in map(as_storage, persistent) if storage}
    framing = len(sizes) * (_LOCAL_HEADER.size + _INDEX_ENTRY.size + 2 * (len(name) - 2)) + _END.size
    if (missing := stream.tell() + sum(sizes.values()) + framing - reader.size) > 0:
        return f"cut short by at least {missing:,} bytes: it has {reader.size:,}"
    if not any(read_bytes(reader, reader.size - min(reader.size, 4096), 4096)):
        return "it ends in zeros: the rest of it never reached the disk"
    return "cut short in its last few bytes, or altered there: the index at its end cannot be read"


def _is_folder(entry: zipfile.ZipInfo) -> bool:
    return entry.filename.endswith("/") and entry.file_size == 0


def _raw_name(entry: zipfile.ZipInfo) -> bytes:
    return entry.orig_filename.encode("utf-8" if entry.flag_bits & _UTF8_NAME else "cp437")


def _check_last_entry(reader: Reader, entries: list[zipfile.ZipInfo], directory_start: int) -> None:
    """zipfile forgives one that claims to reach past the index; torch does not."""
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
    return ZipRecord(entry.filename.partition("/")[2], start, entry.compress_size, entry.CRC, deflated)


def _check_end(reader: Reader, comment_size: int, count: int, directory_start: int) -> None:
    """zipfile forgives wrong values in the closing records; torch does not."""
    longest = _END64.size + _END64_LOCATOR.size + _END.size
    tail_start = reader.size - comment_size - longest
    tail = read_bytes(reader, max(0, tail_start), longest).rjust(longest)
    signature, disk, first_disk, here, total, _, offset, claimed_comment = _END.unpack(tail[-_END.size :])
    if signature != b"PK\x05\x06":
        raise FormatError("bytes follow the end of the archive")
    locator, _, end64_start, disks = _END64_LOCATOR.unpack_from(tail, _END64.size)
    sound = claimed_comment == comment_size
    if locator == b"PK\x06\x07":
        signature, length, disk, first_disk, here, total, _, offset = _END64.unpack_from(tail)
        sound &= (signature, length, end64_start, disks) == (b"PK\x06\x06", _END64.size - 12, tail_start, 1)
    if not sound or (disk, first_disk, here, total, offset) != (0, 0, count, count, directory_start):
        raise FormatError("the index at the end of the file is altered")
