"""Finding NaN in raw bytes while they are still in the processor's cache.

With NumPy, whose reductions allocate nothing and start no thread team in each of our threads.
"""

import numpy as np

_NATIVE = {"F64": np.float64, "F32": np.float32, "C64": np.float32}
# The bit pattern of the largest magnitude that is not NaN.
_LARGEST_NUMBER = {"F16": 0x7C00, "BF16": 0x7F80, "F8_E5M2": 0x7C, "F8_E4M3": 0x7E}
_NAN_IS_NEGATIVE_ZERO = ("F8_E4M3FNUZ", "F8_E5M2FNUZ")


def has_nan(data: memoryview, dtype: str) -> bool:
    """Whether these elements of a safetensors `dtype` include NaN. Infinities don't count."""
    if dtype in _NATIVE:
        with np.errstate(invalid="ignore"):
            return bool(np.isnan(np.frombuffer(data, _NATIVE[dtype]).max()))
    if dtype in _LARGEST_NUMBER:
        largest = _LARGEST_NUMBER[dtype]
        signed, unsigned, sign = ("i2", "u2", 0x8000) if largest > 0xFF else ("i1", "u1", 0x80)
        return bool(np.frombuffer(data, signed).max() > largest or np.frombuffer(data, unsigned).max() > sign | largest)
    return dtype in _NAN_IS_NEGATIVE_ZERO and bool(np.frombuffer(data, "i1").min() == -128)
