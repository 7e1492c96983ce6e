"""The header of a safetensors file, and where each tensor's bytes lie."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ckptkit.errors import FormatError
from ckptkit.run.formats import bounded_json
from ckptkit.storage.base import Reader, read_bytes

MAX_HEADER_SIZE = 100_000_000  # the safetensors library's own limit
METADATA_KEY = "__metadata__"
ITEM_SIZES = {
    **dict.fromkeys(("F64", "I64", "U64", "C64"), 8),
    **dict.fromkeys(("F32", "I32", "U32"), 4),
    **dict.fromkeys(("F16", "BF16", "I16", "U16"), 2),
    **dict.fromkeys(("BOOL", "I8", "U8", "F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ"), 1),
}

_BITS = {name: 8 * size for name, size in ITEM_SIZES.items()}
_BITS_IN_OTHER_FILES = _BITS | {"F8_E8M0": 8, "F6_E2M3": 6, "F6_E3M2": 6, "F4": 4}
_DATA_ALIGNMENT = 4096
_MAX_DIMENSIONS = 64
_SPARE_VALUES = 1_000_000
_VALUES_PER_TENSOR = 20


class Span(NamedTuple):
    """One tensor's place. Offsets count from the start of the file."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


class Header:
    def __init__(self, data_start: int, spans: list[Span], metadata: dict[str, str]) -> None:
        self.data_start = data_start
        self.spans = spans
        self.metadata = metadata
        self.file_size = spans[-1].end if spans else data_start
        self._filled = [span for span in spans if span.end > span.start]
        self._starts = [span.start for span in self._filled]

    def pieces(self, start: int, end: int) -> Iterator[tuple[Span | None, int, int]]:
        """Cut a range of the file at the tensors' edges. None stands for the header."""
        if start < self.data_start:
            yield None, start, min(end, self.data_start)
        first = max(0, bisect_right(self._starts, start) - 1)
        for span in self._filled[first : bisect_left(self._starts, end)]:
            yield span, max(start, span.start), min(end, span.end)


def lay_out(tensors: Iterable[tuple[str, str, tuple[int, ...]]], metadata: dict[str, str]) -> tuple[bytes, Header]:
    """The bytes that open a file of these (name, dtype, shape), and the resulting layout."""
    body: dict[str, Any] = {METADATA_KEY: metadata}
    places, end = [], 0
    # Wider types first: every element is then aligned, and none straddles two blocks.
    for name, dtype, shape in sorted(tensors, key=lambda tensor: -ITEM_SIZES[tensor[1]]):
        start, end = end, end + math.prod(shape) * ITEM_SIZES[dtype]
        body[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
        places.append((name, dtype, shape, start, end))
    text = bounded_json.dump(body)
    text += b" " * (-(8 + len(text)) % _DATA_ALIGNMENT)
    bounded_json.check_size(len(text), MAX_HEADER_SIZE)
    base = 8 + len(text)
    spans = [Span(name, dtype, shape, base + start, base + end) for name, dtype, shape, start, end in places]
    return len(text).to_bytes(8, "little") + text, Header(base, spans, metadata)


def data_start(opening: bytes, file_size: int) -> int:
    """Where the header ends, from the first eight bytes."""
    length = int.from_bytes(opening[:8], "little")
    bounded_json.check_size(length, MAX_HEADER_SIZE)
    if 8 + length > file_size:
        raise FormatError(f"cut short inside its header, by more than {8 + length - file_size:,} bytes")
    return 8 + length


def is_safetensors(reader: Reader) -> bool:
    """Whether a file starts as a safetensors file does: a plausible length, and then a JSON object."""
    opening = read_bytes(reader, 0, 10)
    return opening[4:9] == b"\0\0\0\0{" and opening[9:] in b'"} \n' and any(opening[:4])


def read_header(reader: Reader) -> Header:
    """The header of any tool's file, which may have dtypes that ckptkit itself never writes."""
    base = data_start(read_bytes(reader, 0, 8), reader.size)
    return _parse_text(bounded_json.read_range(reader, 8, base - 8), base, reader.size, _BITS_IN_OTHER_FILES)


def parse(opening: bytes, file_size: int) -> Header:
    """Parse the header of a file that ckptkit wrote. `opening` must reach at least to `data_start`."""
    base = data_start(opening, file_size)
    return _parse_text(opening[8:base], base, file_size, _BITS)


def _parse_text(text: bytes | bytearray, base: int, file_size: int, bits: dict[str, int]) -> Header:
    max_values = _SPARE_VALUES + _VALUES_PER_TENSOR * text.count(b'"data_offsets"')
    body = bounded_json.parse_object(text, MAX_HEADER_SIZE, max_values=max_values)
    metadata = body.pop(METADATA_KEY, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise FormatError("the header's metadata is not a map of strings")
    spans = sorted((_parse_span(name, entry, base, bits) for name, entry in body.items()), key=lambda span: span[3:])
    position = base
    for span in spans:
        if span.start != position:
            raise FormatError(f"tensor {span.name!r} overlaps another or follows a gap")
        position = span.end
    if position > file_size:
        raise FormatError(f"cut short by {position - file_size:,} bytes: it has {file_size:,} of {position:,}")
    if position < file_size:
        raise FormatError(f"too long: {file_size:,} bytes where the header describes {position:,}")
    return Header(base, spans, metadata)


def is_shape(value: Any) -> bool:
    return (
        type(value) is list
        and len(value) <= _MAX_DIMENSIONS
        and all(map(bounded_json.is_count, value))
        and math.prod(filter(None, value)) < 2**60
    )


def _parse_span(name: str, entry: Any, base: int, bits: dict[str, int]) -> Span:
    try:
        dtype, shape, (start, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
        if is_shape(shape) and type(start) is type(end) is int and 8 * (end - start) == math.prod(shape) * bits[dtype]:
            return Span(name, dtype, tuple(shape), base + start, base + end)
    except (KeyError, TypeError, ValueError):
        pass
    raise FormatError(f"tensor {name[:200]!r} has an invalid type, shape or range")
