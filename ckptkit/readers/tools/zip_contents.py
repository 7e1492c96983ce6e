"""The bytes of a zip archive's records: reading them, and comparing them with their CRCs."""

import threading
from bisect import bisect_right
from contextlib import suppress
from typing import Any

from zlib_ng import zlib_ng

from ckptkit.errors import FormatError
from ckptkit.readers.tools.zip_archive import ZipRecord
from ckptkit.storage import BLOCK_SIZE, Reader
from ckptkit.storage.base import read_bytes
from ckptkit.storage.parallel import for_each
from ckptkit.storage.progress import Meter
from ckptkit.storage.streams import SliceReader

_INFLATE_AT_ONCE = 1 << 20


def open_record(reader: Reader, record: ZipRecord) -> Reader:
    """A reader of a record's contents. torch.save never compresses, but torch.load accepts a repacked archive."""
    stored = SliceReader(reader, record.start, record.size)
    return _InflatingReader(stored, record.full_size) if record.is_deflated else stored


def damaged_records(reader: Reader, records: list[ZipRecord], meter: Meter) -> list[ZipRecord]:
    crcs = _stored_crcs(reader, [record for record in records if not record.is_deflated], meter)
    return [each for each in records if each.crc != (_inflated_crc(reader, each) if each.is_deflated else crcs[each])]


class CrcMismatchError(Exception):
    """A record that was read through a `CheckingReader` is damaged."""


class CheckingReader:
    """An archive whose stored records are compared with their CRCs as they are read, so that one pass does both.

    The read that completes a damaged record raises, before its caller can use the bytes.
    """

    def __init__(self, reader: Reader, records: list[ZipRecord]) -> None:
        self.size, self.threads = reader.size, reader.threads
        self._reader, self._records, self._starts = reader, records, [each.start for each in records]
        self._pieces: dict[ZipRecord, dict[int, tuple[int, int]]] = {record: {} for record in records}
        self._turn = threading.Lock()

    def read_into(self, offset: int, buffer: memoryview) -> int:
        count, record = self._reader.read_into(offset, buffer), self._records[bisect_right(self._starts, offset) - 1]
        if count and record.start <= offset <= record.start + record.size - count:
            piece = zlib_ng.crc32(buffer[:count]), count
            with self._turn:
                if record in self._pieces:
                    self._pieces[record][offset] = piece
                    self._check_if_complete(record)
        return count

    def check_the_rest(self) -> None:
        """Read the records that nobody has read whole."""
        if damaged_records(self._reader, list(self._pieces), Meter()):
            raise CrcMismatchError

    def _check_if_complete(self, record: ZipRecord) -> None:
        pieces, crc, position = self._pieces[record], 0, record.start
        if sum(count for _, count in pieces.values()) < record.size:
            return
        while position in pieces:
            crc, position = zlib_ng.crc32_combine(crc, *pieces[position]), position + pieces[position][1]
        if position == record.start + record.size:
            if crc != record.crc:
                raise CrcMismatchError
            del self._pieces[record]


def _stored_crcs(reader: Reader, records: list[ZipRecord], meter: Meter) -> dict[ZipRecord, int]:
    """Read the file in aligned blocks on threads, then join each record's partial CRCs."""
    in_block: dict[int, list[ZipRecord]] = {}
    for record in records:
        for start in _block_starts(record):
            in_block.setdefault(start, []).append(record)
    partial: dict[tuple[ZipRecord, int], tuple[int, int]] = {}

    def check(start: int, buffer: memoryview) -> None:
        block = buffer[: reader.size - start]
        if reader.read_into(start, block) != len(block):
            raise FormatError("cut short while it was being read")
        for record in in_block[start]:
            piece = block[max(0, record.start - start) : record.start + record.size - start]
            partial[record, start] = zlib_ng.crc32(piece), len(piece)
        meter.advance(len(block))

    meter.expect(sum(min(BLOCK_SIZE, reader.size - start) for start in in_block))
    for_each(list(in_block), check, min(BLOCK_SIZE, reader.size), reader.threads)
    crcs = dict.fromkeys(records, 0)
    for record in records:
        for start in _block_starts(record):
            crcs[record] = zlib_ng.crc32_combine(crcs[record], *partial[record, start])
    return crcs


def _block_starts(record: ZipRecord) -> range:
    end = record.start + record.size if record.size else 0
    return range(record.start - record.start % BLOCK_SIZE, end, BLOCK_SIZE)


def _inflated_crc(reader: Reader, record: ZipRecord) -> int | None:
    """The CRC of a compressed record's contents. None if it cannot be inflated to its full size."""
    inflated, crc = open_record(reader, record), 0
    with suppress(FormatError):
        for start in range(0, inflated.size, BLOCK_SIZE):
            crc = zlib_ng.crc32(read_bytes(inflated, start, BLOCK_SIZE), crc)
        return crc
    return None


class _InflatingReader:
    """A deflated record. Reading forward is cheap; reading backward starts again from the record's beginning."""

    threads = 1

    def __init__(self, deflated: Reader, size: int) -> None:
        self.size, self._deflated = size, deflated
        self._turn = threading.Lock()
        self._inflater: Any = None
        self._consumed = self._produced = 0

    def read_into(self, offset: int, buffer: memoryview) -> int:
        end = min(self.size, offset + len(buffer))
        if offset >= end:
            return 0
        with self._turn:
            if self._inflater is None or offset < self._produced:
                self._inflater, self._consumed, self._produced = zlib_ng.decompressobj(-zlib_ng.MAX_WBITS), 0, 0
            while self._produced < offset:
                self._inflate(offset - self._produced)
            while (done := self._produced - offset) < end - offset:
                data = self._inflate(end - self._produced)
                buffer[done : done + len(data)] = data
            if end == self.size:
                self._inflater = None  # a file has one of these for each storage, and each holds a window
        return end - offset

    def _inflate(self, wanted: int) -> bytes:
        if not (source := self._inflater.unconsumed_tail):
            source = read_bytes(self._deflated, self._consumed, _INFLATE_AT_ONCE)
            self._consumed += len(source)
        try:
            data: bytes = self._inflater.decompress(source, min(wanted, _INFLATE_AT_ONCE))
        except zlib_ng.error:  # type: ignore[misc]
            raise FormatError("a compressed record is altered") from None
        if not data and (self._inflater.eof or not source):
            raise FormatError("a compressed record is shorter than it claims")
        self._produced += len(data)
        return data
