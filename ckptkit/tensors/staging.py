"""A copy of the tensors in host memory, so that training can go on while they are written."""

import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ckptkit.storage import BLOCK_SIZE, system
from ckptkit.tensors import cuda
from ckptkit.tensors.memory import TensorBytes, synchronize

_ALIGNMENT = 64
_USABLE_SHARE = 0.9


class Staging:
    """One buffer, reused from save to save: fresh memory takes ten times as long to fill."""

    def __init__(self) -> None:
        self._buffer = memoryview(b"")
        self._layout: list[tuple[torch.Size, torch.dtype]] = []
        self._starts: list[int] = []
        self._copies: list[Tensor] = []
        self._unpin: Any = None

    def copy(self, tensors: Sequence[Tensor], free_memory: int | None) -> list[Tensor] | None:
        """Contiguous CPU copies that last until the next call. None if the memory can't be had."""
        # Tensors made in inference mode could not be refilled outside it.
        with torch.inference_mode(False), torch.no_grad():
            layout = [(tensor.shape, tensor.dtype) for tensor in tensors]
            if layout != self._layout and not self._lay_out(tensors, free_memory):
                return None
            self._layout = layout
            if self._unpin is None and self._buffer and (device := cuda.first_device(tensors)):
                self._unpin = weakref.finalize(self, cuda.pin(self._buffer, device))
                self._unpin.atexit = False  # CUDA may be gone by then
            self._fill(tensors)
        return self._copies

    def release(self) -> None:
        if self._unpin is not None:
            self._unpin()
        self._buffer, self._layout, self._copies, self._unpin = memoryview(b""), [], [], None

    def _lay_out(self, tensors: Sequence[Tensor], free_memory: int | None) -> bool:
        *self._starts, size = accumulate((tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors), initial=0)
        self._layout, self._copies = [], []
        if size >= len(self._buffer):
            if free_memory is not None and size - len(self._buffer) > free_memory * _USABLE_SHARE:
                return False
            self.release()
            try:
                # Room to grow, so that a state with a history does not start afresh at each save.
                self._buffer = system.aligned_buffer(size + 2 * BLOCK_SIZE)
            except (MemoryError, OSError):
                return False
            system.keep_from_children(self._buffer)
        whole = torch.frombuffer(self._buffer, dtype=torch.uint8)
        self._copies = [
            whole[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for start, tensor in zip(self._starts, tensors, strict=True)
        ]
        return True

    def _fill(self, tensors: Sequence[Tensor]) -> None:
        synchronize(tensors)
        by_device: dict[torch.device, list[tuple[Tensor, Tensor, int]]] = {}
        for tensor, copy, start in zip(tensors, self._copies, self._starts, strict=True):
            by_device.setdefault(tensor.device, []).append((tensor, copy, start))
        for device, group in by_device.items():
            with ExitStack() as stack:
                if on_gpu := cuda.is_cuda(group[0][0]):
                    stack.enter_context(cuda.side_stream(device))
                for tensor, copy, start in group:
                    if not on_gpu:
                        copy.copy_(tensor.cpu())  # not every backend copies across
                    elif tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
                        copy.copy_(tensor, non_blocking=True)
                    else:  # in blocks, since torch would first rearrange all of it on the GPU
                        target = self._buffer[start : start + tensor.nbytes]
                        for done in range(0, tensor.nbytes, BLOCK_SIZE):
                            TensorBytes(tensor).copy_to(target[done : done + BLOCK_SIZE], done)
