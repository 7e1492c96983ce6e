"""The one interface to an accelerator: a side stream, events and pinned memory, on torch's public API.

Everything here takes its device from a tensor that is already on it, so no device is ever initialised, and no other
GPU gets a context.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ckptkit.storage import system

HOST = torch.device("cpu")

_KINDS_WITH_STREAMS = ("cuda", "xpu")
_PINNED_FOR_ALL_DEVICES = 1


class SideStream:
    """Copies between one device and the host, beside the training's own stream. Threads may share it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module: Any = torch.get_device_module(device)
        with self._module.device(device):
            self._stream = self._module.Stream(device)

    def finish_queued_work(self) -> None:
        """Wait for all that the program has queued on the device, on any stream."""
        self._module.synchronize(self._device)

    def queue_copy(self, target: Tensor, source: Tensor) -> None:
        """Start a copy. Neither tensor may be touched before `wait_for_copies` has returned."""
        # The device first: leaving a stream's block selects the device that was current, in a new thread GPU 0.
        with self._module.device(self._device), self._module.stream(self._stream):
            target.copy_(source, non_blocking=True)

    def wait_for_copies(self) -> None:
        """Wait for the copies that were queued so far, and not for those that other threads queue meanwhile."""
        with self._module.device(self._device):
            self._stream.record_event().synchronize()

    def pinned_buffer(self, size: int) -> memoryview:
        """A buffer for one block, from torch's cache of pinned memory, which rounds sizes up to a power of two."""
        with self._module.device(self._device):
            return torch.empty(size, dtype=torch.uint8, device=HOST, pin_memory=True).numpy().data

    def pin(self, buffer: memoryview) -> Callable[[], None]:
        """Pin memory where it lies, and return what undoes it. If that is refused, copies are only slower."""
        if self._device.type != "cuda":
            return lambda: None
        runtime = torch.cuda.cudart()
        with torch.cuda.device(self._device):
            if int(runtime.cudaHostRegister(system.address_of(buffer), len(buffer), _PINNED_FOR_ALL_DEVICES)):
                with suppress(RuntimeError):  # the next kernel reports the refusal, and must not be the user's
                    torch.ones(1, device=self._device)
                return lambda: None

        def unpin() -> None:
            with torch.cuda.device(self._device):
                runtime.cudaHostUnregister(system.address_of(buffer))

        return unpin


def device_of(tensor: Tensor) -> torch.device:
    return HOST if tensor.is_cpu else tensor.device


def empty(shape: Sequence[int], stride: Sequence[int] | None, dtype: torch.dtype, device: torch.device) -> Tensor:
    if stride is None:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.empty_strided(shape, stride, dtype=dtype, device=device)


def has_streams(device: torch.device) -> bool:
    return device.type in _KINDS_WITH_STREAMS


@cache
def side_stream(device: torch.device) -> SideStream:
    """One for each device: the allocator caches memory for each stream, so more would leave more of it reserved."""
    return SideStream(device)


def first_device(tensors: Iterable[Tensor]) -> torch.device | None:
    """The first device with streams that any of the tensors is on."""
    return next(filter(has_streams, map(device_of, tensors)), None)
