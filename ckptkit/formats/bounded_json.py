"""JSON with limits on size and nesting, checked before parsing."""

import json
from itertools import accumulate
from typing import Any, NoReturn

from ckptkit.errors import FormatError
from ckptkit.storage.base import Reader, read_bytes

MAX_NESTING = 256

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_CHANGE = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def dump(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False, check_circular=False).encode()


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise FormatError(f"{size:,} bytes of JSON is beyond the limit of {limit:,}")


def read_within(reader: Reader, limit: int) -> bytes:
    """The whole file. One that is too large is refused before it is read."""
    check_size(reader.size, limit)
    return read_bytes(reader, 0, reader.size)


def parse_object(data: bytes, limit: int) -> dict[str, Any]:
    check_size(len(data), limit)
    if _nesting(data) > MAX_NESTING:
        raise FormatError(f"JSON nests deeper than the limit of {MAX_NESTING} levels")
    try:
        value = json.loads(data.decode(), parse_constant=_refuse_constant)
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


def _nesting(data: bytes) -> int:
    structure = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    outside_strings = b"".join(structure.replace(b'""', b"").split(b'"')[::2])
    if b"[" * (MAX_NESTING + 1) in outside_strings:
        return MAX_NESTING + 1
    return max(accumulate(memoryview(outside_strings.translate(_DEPTH_CHANGE)).cast("b")), default=0)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")
