"""Messages between ranks: plain JSON values, and dataclasses of them that arrive as dataclasses."""

import base64
import json
from typing import Any, TypeVar

T = TypeVar("T")

_TYPE_KEY = "\0type"
_kinds: dict[str, type] = {}


def message(kind: type[T]) -> type[T]:
    """Let instances of this dataclass travel between ranks. A tuple in a field arrives as a list."""
    _kinds[kind.__name__] = kind
    return kind


def dump(value: Any) -> bytes:
    return _ENCODER.encode(value).encode()


def parse(data: bytes) -> Any:
    return _DECODER.decode(data.decode())


def as_text(data: bytes) -> str:
    """Bytes in a form that a message can hold."""
    return base64.b64encode(data).decode()


def as_bytes(text: str) -> bytes:
    return base64.b64decode(text)


def _as_object(value: Any) -> dict[str, Any]:
    if _kinds.get(type(value).__name__) is not type(value):
        raise TypeError(f"a {type(value).__name__} is not a message")
    return {_TYPE_KEY: type(value).__name__, **vars(value)}


def _from_object(fields: dict[str, Any]) -> Any:
    return _kinds[fields.pop(_TYPE_KEY)](**fields) if _TYPE_KEY in fields else fields


_ENCODER = json.JSONEncoder(separators=(",", ":"), default=_as_object)
_DECODER = json.JSONDecoder(object_hook=_from_object)
