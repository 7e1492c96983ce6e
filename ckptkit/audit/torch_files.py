"""Checking a file that torch.save wrote, by the CRCs that torch.load ignores."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from zlib_ng import zlib_ng

from ckptkit.catalog.checked import damaged_tensors
from ckptkit.errors import DamageError, FormatError, Problem, abbreviate
from ckptkit.formats import pickles, safetensors, torch_legacy, torch_pickle, torch_zip
from ckptkit.formats.torch_zip import ZipRecord
from ckptkit.progress import Meter
from ckptkit.storage import BLOCK_SIZE, Reader
from ckptkit.storage.base import read_bytes
from ckptkit.storage.parallel import for_each


def is_zip(reader: Reader) -> bool:
    return read_bytes(reader, 0, 4) == torch_zip.SIGNATURE


def is_safetensors(reader: Reader) -> bool:
    opening = read_bytes(reader, 0, 10)
    return opening[4:9] == b"\0\0\0\0{" and opening[9:] in b'"} \n' and any(opening[:4])


def check_torch_file(reader: Reader, name: str, *, quick: bool = False, meter: Meter | None = None) -> str | None:
    """Raise DamageError, or return why the contents could not be checked, or None if they match."""
    try:
        if is_zip(reader):
            return _check_zip(reader, name, quick, meter or Meter())
        if is_safetensors(reader):
            safetensors.read_header(reader)
            return "a safetensors file has no checksums"
        if torch_legacy.is_legacy(read_bytes(reader, 0, 512)):
            torch_legacy.check_length(reader)
            return "torch's legacy format has no checksums"
        raise FormatError(what_else(reader))
    except FormatError as error:
        raise DamageError(Problem(name, str(error))) from None


def read_pickle(reader: Reader) -> Any:
    """What the file's pickle would build, as stand-ins. Its CRC is not checked."""
    try:
        if not is_zip(reader):
            return torch_legacy.read_pickle(reader)
        record = next(record for record in torch_zip.records(reader) if record.name == "data.pkl")
        data = bytearray()
        for part in _contents(reader, record):
            data += part
            if len(data) > pickles.MAX_SIZE:
                raise FormatError(f"its pickle is beyond the limit of {pickles.MAX_SIZE:,} bytes")
        return pickles.trace(bytes(data))
    except (*pickles.NONSENSE, zlib_ng.error):  # type: ignore[misc]
        raise FormatError("its pickle cannot be followed") from None


def what_else(reader: Reader) -> str:
    """What a file is that should be a checkpoint and is not."""
    opening = read_bytes(reader, 0, 512)
    if not opening:
        return "the file is empty"
    if not any(opening):
        samples = (read_bytes(reader, reader.size * part // 16, 4096) for part in range(16))
        is_blank = not any(map(any, (*samples, read_bytes(reader, max(0, reader.size - 4096), 4096))))
        return f"it {'is all' if is_blank else 'starts with'} zeros: its contents never reached the disk"
    if opening.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, not the checkpoint: run `git lfs pull`"
    if opening.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "it is an HTML page, not the checkpoint: download it again"
    if torch_zip.SIGNATURE.startswith(opening):
        return f"cut short after {len(opening)} bytes"
    return f"neither torch.save nor safetensors wrote it: it starts with {opening[:8]!r}"


def _check_zip(reader: Reader, name: str, quick: bool, meter: Meter) -> str | None:
    records = torch_zip.records(reader)
    if not any(record.crc for record in records):
        return "it was saved with torch's CRCs switched off"
    if quick:
        return "only its structure was checked"
    crcs = _stored_crcs(reader, [record for record in records if not record.deflated], meter)
    damaged = [
        record
        for record in records
        if record.crc != (_inflated_crc(reader, record) if record.deflated else crcs[record])
    ]
    if damaged:
        raise DamageError(*_name_damage(reader, name, records, damaged))
    return None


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


def _contents(reader: Reader, record: ZipRecord) -> Iterator[bytes]:
    inflater = zlib_ng.decompressobj(-zlib_ng.MAX_WBITS)
    for done in range(0, record.size, BLOCK_SIZE):
        data = read_bytes(reader, record.start + done, min(BLOCK_SIZE, record.size - done))
        if not record.deflated:
            yield data
        while record.deflated and not inflater.eof and (part := inflater.decompress(data, BLOCK_SIZE)):
            yield part
            data = inflater.unconsumed_tail


def _inflated_crc(reader: Reader, record: ZipRecord) -> int | None:
    """torch.save never compresses, but torch.load accepts an archive that a zip tool has repacked."""
    crc = 0
    with suppress(zlib_ng.error):  # type: ignore[arg-type]
        for part in _contents(reader, record):
            crc = zlib_ng.crc32(part, crc)
        return crc
    return None


def _name_damage(reader: Reader, name: str, records: list[ZipRecord], damaged: list[ZipRecord]) -> list[Problem]:
    pickled = next(record for record in records if record.name == "data.pkl")
    by_key: dict[str, list[str]] = {}
    with suppress(FormatError):
        by_key = {} if pickled in damaged else torch_pickle.tensor_names(read_pickle(reader))
    named = {record.name: by_key.get(record.name.removeprefix("data/"), []) for record in damaged}
    tensors = [tensor for found in named.values() for tensor in found]
    others = [record for record, found in named.items() if not found]
    problems = [damaged_tensors(name, tensors)] if tensors else []
    return problems + ([Problem(name, f"checksum mismatch in record {abbreviate(others)}")] if others else [])
