"""A copy of the tensors in host memory, so that training can go on while they are written."""

import ctypes
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ckptkit.state.devices import accelerator
from ckptkit.state.devices.memory import gather_bytes
from ckptkit.state.devices.transfers import Pair, Transfers, has_lazy_sign
from ckptkit.storage import BLOCK_SIZE, system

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
        self._route = object()
        self._preparing: threading.Thread | None = None

    def prepare(self, size: int, free_memory: int | None) -> None:
        """Have a thread touch a buffer of `size` bytes, if there is none yet and memory is plentiful.

        The first save pins it: from another thread, that could break the program's capture of a CUDA graph.
        """
        # Twice its size, since the training may not yet have all the memory that it needs.
        if self._buffer or size < BLOCK_SIZE or not self._reserve(size, free_memory and free_memory // 2):
            return

        def touch(buffer: memoryview) -> None:
            ctypes.memset(system.address_of(buffer), 0, len(buffer))

        thread = threading.Thread(target=touch, args=(self._buffer,), name="ckptkit-buffer")
        with suppress(RuntimeError):  # without a thread, the first save touches it
            thread.start()
            self._preparing = thread

    def copy(self, tensors: Sequence[Tensor], free_memory: int | None) -> list[Tensor] | None:
        """Contiguous CPU copies that last until the next call. None if the memory can't be had."""
        self._await_preparation()
        layout = [(tensor.shape, tensor.dtype) for tensor in tensors]
        if layout != self._layout and not self._lay_out(tensors, free_memory):
            return None
        self._layout = layout
        self._pin(accelerator.first_device(tensors))
        with Transfers(tensors, "from", self._route) as transfers:
            transfers.copy(self._pairs(tensors))
        return self._copies

    def release(self) -> None:
        self._await_preparation()
        if self._unpin is not None:
            self._unpin()
        self._buffer, self._layout, self._copies, self._unpin = memoryview(b""), [], [], None

    def _await_preparation(self) -> None:
        if self._preparing is not None:
            self._preparing.join()
            self._preparing = None

    def _reserve(self, size: int, free_memory: int | None) -> bool:
        if free_memory is not None and size - len(self._buffer) > free_memory * _USABLE_SHARE:
            return False
        self.release()
        try:
            # Room to grow, so that a state with a history does not start afresh at each save.
            self._buffer = system.aligned_buffer(size + 2 * BLOCK_SIZE)
        except (MemoryError, OSError):
            return False
        system.keep_from_children(self._buffer)
        self._route = object()  # so that the first copy into this buffer is checked
        return True

    def _pin(self, device: torch.device | None) -> None:
        if self._unpin is None and device is not None:
            self._unpin = weakref.finalize(self, accelerator.side_stream(device).pin(self._buffer))
            self._unpin.atexit = False  # the driver may be gone by then

    def _lay_out(self, tensors: Sequence[Tensor], free_memory: int | None) -> bool:
        *self._starts, size = accumulate((tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors), initial=0)
        self._layout, self._copies = [], []
        if size >= len(self._buffer) and not self._reserve(size, free_memory):
            return False
        whole = torch.frombuffer(self._buffer, dtype=torch.uint8)
        self._copies = [
            whole[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for start, tensor in zip(self._starts, tensors, strict=True)
        ]
        return True

    def _pairs(self, tensors: Sequence[Tensor]) -> Iterator[Pair]:
        for tensor, copy, start in zip(tensors, self._copies, self._starts, strict=True):
            is_flat = tensor.is_contiguous() and not has_lazy_sign(tensor)
            if is_flat or not accelerator.has_streams(accelerator.device_of(tensor)):
                yield copy, tensor
                continue
            target = self._buffer[start : start + tensor.nbytes]
            for done in range(0, tensor.nbytes, BLOCK_SIZE):  # or torch would first rearrange all of it on the device
                yield from gather_bytes(tensor, done, target[done : done + BLOCK_SIZE])
