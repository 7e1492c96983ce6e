"""Small immutable values that JSON lacks, each as a node with a "type" and a "value"."""

import pathlib
from collections.abc import Callable
from datetime import date, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple
from uuid import UUID

import torch
from torch.torch_version import TorchVersion


class _Kind(NamedTuple):
    name: str
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


def torch_constant(name: str, kind: type) -> Any:
    # vars, since getattr on torch imports submodules by name.
    value = vars(torch).get(name)
    if not isinstance(value, kind):
        raise ValueError(f"this version of torch has no {kind.__name__} named {name!r}")
    return value


def torch_name(value: Any) -> str:
    return str(value).removeprefix("torch.")


def _constant(kind: type) -> _Kind:
    return _Kind(kind.__name__, torch_name, lambda name: torch_constant(name, kind))


_PATH = _Kind("Path", str, pathlib.Path)

_KINDS: dict[type, _Kind] = {
    int: _Kind("int", hex, lambda text: int(text, 16)),
    float: _Kind("float", repr, float),
    complex: _Kind("complex", lambda z: [repr(z.real), repr(z.imag)], lambda parts: complex(*map(float, parts))),
    range: _Kind(
        "range", lambda r: [hex(r.start), hex(r.stop), hex(r.step)], lambda parts: range(*(int(p, 16) for p in parts))
    ),
    UUID: _Kind("UUID", str, UUID),
    Decimal: _Kind("Decimal", str, Decimal),
    Fraction: _Kind(
        "Fraction", lambda f: [hex(f.numerator), hex(f.denominator)], lambda p: Fraction(int(p[0], 16), int(p[1], 16))
    ),
    date: _Kind("date", date.isoformat, date.fromisoformat),
    timedelta: _Kind("timedelta", lambda t: [t.days, t.seconds, t.microseconds], lambda parts: timedelta(*parts)),
    pathlib.PosixPath: _PATH,
    pathlib.WindowsPath: _PATH,
    pathlib.PurePosixPath: _Kind("PurePosixPath", str, pathlib.PurePosixPath),
    pathlib.PureWindowsPath: _Kind("PureWindowsPath", str, pathlib.PureWindowsPath),
    TorchVersion: _Kind("TorchVersion", str, TorchVersion),
    torch.Size: _Kind("Size", list, torch.Size),
    torch.device: _Kind("device", str, torch.device),
    torch.dtype: _constant(torch.dtype),
    torch.layout: _constant(torch.layout),
    torch.memory_format: _constant(torch.memory_format),
    torch.qscheme: _constant(torch.qscheme),
}

DECODERS = {kind.name: kind.decode for kind in _KINDS.values()}


def encode(value: Any) -> dict[str, Any] | None:
    """The node of a small immutable value.

    None if the value is of no kind known here. A subclass is not: it would come back as its base.
    """
    kind = _KINDS.get(type(value))
    return kind and {"type": kind.name, "value": kind.encode(value)}
