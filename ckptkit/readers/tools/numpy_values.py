"""NumPy's arrays and scalars in a traced pickle, read without NumPy."""

import math
import re
import struct
from contextlib import suppress
from typing import Any

from ckptkit.readers.tools.lazy_tree import NumpyValue
from ckptkit.readers.tools.pickles import NONSENSE, PickleNode, as_bytes
from ckptkit.run.formats.safetensors import is_shape

_NUMERIC_DTYPE = re.compile(r"[<>|](b1|[iu][1248]|f[248]|c8|c16)")
_STRUCT_CODES = {"b1": "?", "i1": "b", "i2": "h", "i4": "i", "i8": "q", "f2": "e", "f4": "f", "f8": "d"}
_STRUCT_CODES |= {"u1": "B", "u2": "H", "u4": "I", "u8": "Q"}


def from_pickle(node: PickleNode) -> NumpyValue | None:
    """The NumPy value that a pickle's node builds, if it is an array or a scalar of plain numbers."""
    with suppress(*NONSENSE):
        if is_scalar := node.kind.endswith("core.multiarray.scalar"):
            (dtype, data), shape, is_fortran = node.arguments, (), False
        elif node.kind.endswith("core.multiarray._reconstruct"):
            _, shape, dtype, is_fortran, data = node.state
        else:
            return None
        code, data = dtype.state[1] + dtype.arguments[0], as_bytes(data)
        if _NUMERIC_DTYPE.fullmatch(code) and is_shape(list(shape)) and len(data) == math.prod(shape) * int(code[2:]):
            return NumpyValue(code, tuple(shape), data, is_scalar, bool(is_fortran))
    return None


def as_number(value: NumpyValue) -> Any:
    """The value of a real scalar, and None for anything else."""
    if not value.is_scalar or (code := _STRUCT_CODES.get(value.dtype[1:])) is None:
        return None
    return struct.unpack((">" if value.dtype[0] == ">" else "<") + code, value.data)[0]
