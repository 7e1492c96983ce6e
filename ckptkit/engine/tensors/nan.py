"""Finding NaN and infinities in raw bytes while they are still in the processor's cache.

With NumPy, whose reductions allocate nothing and start no thread team in each of our threads.
"""

import numpy as np

_NATIVE = {"F64": np.float64, "F32": np.float32, "C64": np.float32}
# The bit pattern of the largest magnitude that is not NaN.
_LARGEST_NUMBER = {"F16": 0x7C00, "BF16": 0x7F80, "F8_E5M2": 0x7C, "F8_E4M3": 0x7E}
_INFINITY = {dtype: _LARGEST_NUMBER[dtype] for dtype in ("F16", "BF16", "F8_E5M2")}
_NAN_IS_NEGATIVE_ZERO = ("F8_E4M3FNUZ", "F8_E5M2FNUZ")


def is_finite(data: memoryview, dtype: str) -> bool:
    """Whether these elements of a safetensors `dtype` are free of both NaN and infinities."""
    if dtype in _NATIVE:
        elements = np.frombuffer(data, _NATIVE[dtype])
        with np.errstate(invalid="ignore"):
            return bool(np.isfinite(elements.max()) and np.isfinite(elements.min()))
    return not (_exceeds(data, _INFINITY[dtype] - 1) if dtype in _INFINITY else has_nan(data, dtype))


def count_infinities(data: memoryview, dtype: str) -> int:
    """How many of these elements of a safetensors `dtype` are infinite. A complex one counts for each part."""
    if dtype in _NATIVE:
        return int(np.count_nonzero(np.isinf(np.frombuffer(data, _NATIVE[dtype]))))
    if dtype not in _INFINITY:
        return 0
    _, unsigned, sign = _integers_for(_INFINITY[dtype])
    return int(np.count_nonzero(np.frombuffer(data, unsigned) & (sign - 1) == _INFINITY[dtype]))


def has_nan(data: memoryview, dtype: str) -> bool:
    """Whether these elements of a safetensors `dtype` include NaN. Infinities don't count."""
    if dtype in _NATIVE:
        with np.errstate(invalid="ignore"):
            return bool(np.isnan(np.frombuffer(data, _NATIVE[dtype]).max()))
    if dtype in _LARGEST_NUMBER:
        return _exceeds(data, _LARGEST_NUMBER[dtype])
    return dtype in _NAN_IS_NEGATIVE_ZERO and bool(np.frombuffer(data, "i1").min() == -128)


def _exceeds(data: memoryview, magnitude: int) -> bool:
    """Whether any element's bit pattern, without its sign, is above this one."""
    signed, unsigned, sign = _integers_for(magnitude)
    return bool(np.frombuffer(data, signed).max() > magnitude or np.frombuffer(data, unsigned).max() > sign | magnitude)


def _integers_for(pattern: int) -> tuple[str, str, int]:
    """The signed and the unsigned type of a bit pattern's width, and their sign bit."""
    return ("i2", "u2", 0x8000) if pattern > 0xFF else ("i1", "u1", 0x80)
