"""JSON with limits on size, nesting and the number of values, checked before parsing."""

import json
import math
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NoReturn

from ckptkit.errors import FormatError
from ckptkit.storage.base import Reader, read_bytes

MAX_NESTING = 256

_PIECE_SIZE = 1 << 20
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGE = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


class LimitError(FormatError):
    """Input beyond what a parser handles. That is damage only in ckptkit's own files, which never pass a limit."""


def dump(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False, check_circular=False).encode()


def read_range(reader: Reader, start: int, size: int) -> bytearray:
    """Up to `size` bytes from `start`, held only once in memory."""
    data = bytearray(size)
    with memoryview(data) as view:
        count = reader.read_into(start, view) if size else 0
    return data if count == size else data[:count]


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise FormatError(f"{size:,} bytes of JSON is beyond the limit of {limit:,}")


def read_within(reader: Reader, limit: int) -> bytes:
    """The whole file. One that is too large is refused before it is read."""
    check_size(reader.size, limit)
    return read_bytes(reader, 0, reader.size)


def parse_object(
    data: bytes | bytearray, limit: int, *, max_values: float = math.inf, allow_nan: bool = False
) -> dict[str, Any]:
    """The JSON object in `data`, which may have `limit` bytes and `max_values` values, containers included."""
    check_size(len(data), limit)
    _check_structure(data, max_values)
    try:
        value = json.loads(data.decode(), parse_constant=None if allow_nan else _refuse_constant)
    except ValueError as error:
        raise FormatError(f"not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise FormatError("not a JSON object")
    return value


def field(parent: Any, key: str, kind: type) -> Any:
    """`parent[key]`, which must be of exactly this type."""
    value = parent.get(key) if isinstance(parent, dict) else None
    if type(value) is not kind:
        raise FormatError(f"{key!r} is missing or not of type {kind.__name__}")
    return value


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def count(parent: Any, key: str) -> int:
    value: int = field(parent, key, int)
    if not is_count(value):
        raise FormatError(f"{key!r} is out of range")
    return value


def _check_structure(data: bytes | bytearray, max_values: float) -> None:
    """Measure the nesting and count the values, a piece at a time, so that a refusal costs little time or memory."""
    depth = values = 0
    for structure in _structure_outside_strings(data):
        closings = structure.count(b"]") + structure.count(b"}")
        values += len(structure) - closings
        if values > max_values:
            raise LimitError(f"its JSON has more values than the limit of {max_values:,} for a file like this")
        changes = memoryview(structure.translate(_DEPTH_CHANGE, b",")).cast("b")
        if max(accumulate(changes, initial=depth)) > MAX_NESTING:
            raise FormatError(f"JSON nests deeper than the limit of {MAX_NESTING} levels")
        depth += len(changes) - 2 * closings


def _structure_outside_strings(data: bytes | bytearray) -> Iterator[bytes]:
    """The brackets and commas of each piece of `data`, without those inside strings."""
    in_string, open_escape = 0, b""
    for start in range(0, len(data), _PIECE_SIZE):
        piece = (open_escape + data[start : start + _PIECE_SIZE]).replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" if piece.endswith(b"\\") else b""
        between_quotes = piece.translate(None, _NOT_STRUCTURE).replace(b'""', b"").split(b'"')
        yield b"".join(between_quotes[in_string::2])
        in_string = (in_string + len(between_quotes) - 1) % 2


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")
