"""Importing this fills each fresh buffer of ckptkit's with nonsense, so that one that is never filled always shows."""

import ctypes

from ckptkit.state.devices import accelerator

POISON = 0x7B
"""As every byte of a float it gives a huge, finite number, which no check for NaN would catch first."""

_empty = accelerator.empty


def _poisoned(*arguments):
    tensor = _empty(*arguments)
    if tensor.is_cpu and tensor.numel():
        ctypes.memset(tensor.data_ptr(), POISON, tensor.untyped_storage().nbytes())
    return tensor


accelerator.empty = _poisoned
