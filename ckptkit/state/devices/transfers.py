"""Copies between tensors and host buffers, by the fastest way that has proved right on their device.

The first copies on each route compare a sample of every fast copy with a plain one. After a difference or an error,
that device takes plain copies for good, so no wrong bytes get right checksums.
"""

from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ckptkit.errors import warn
from ckptkit.state.devices import accelerator
from ckptkit.state.devices.accelerator import HOST
from ckptkit.storage import system

Direction = Literal["from", "to"]
Pair = tuple[Tensor, Tensor]
"""A target, and the source that it gets."""

INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_SAMPLES = 1024

_has_worked: set[tuple[torch.device, Direction, Hashable]] = set()
_has_failed: set[tuple[torch.device, Direction]] = set()


class Transfers:
    """One save's or one restore's copies. Enter it on the thread that trains; other threads may then `copy`.

    route: stands for the host memory that the copies use. That one route works proves nothing of another.
    """

    def __init__(self, tensors: Iterable[Tensor], direction: Direction, route: Hashable = "files") -> None:
        self._direction, self._route = direction, route
        self._devices = set(map(accelerator.device_of, tensors)) - {HOST}
        self._with_streams = sorted(filter(accelerator.has_streams, self._devices), key=str)
        self._checked: set[torch.device] = set()
        self._failures: dict[torch.device, str] = {}

    def __enter__(self) -> "Transfers":
        for device in self._with_streams:
            accelerator.side_stream(device).finish_queued_work()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            return
        for device in self._checked:
            _has_worked.add((device, self._direction, self._route))
        for device, cause in self._failures.items():
            _has_failed.add((device, self._direction))
            warn(f"a fast copy {self._direction} {device} {cause}. Plain copies are used instead: slower, and right")

    def threads(self, wanted: int) -> int:
        """How many threads may copy. Several at once can crash a device without streams, such as MPS."""
        return wanted if len(self._with_streams) == len(self._devices) else 1

    def new_buffer(self, size: int) -> memoryview:
        """A host buffer for the copies to pass through."""
        for device in self._with_streams[:1]:
            with suppress(RuntimeError):  # pageable memory is only slower
                return accelerator.side_stream(device).pinned_buffer(size)
        return system.aligned_buffer(size)

    def copy(self, pairs: Iterable[Pair]) -> None:
        """Make the copies, and return when they are over."""
        fast: dict[torch.device, list[Pair]] = {}
        with torch.inference_mode():  # no graph, and tensors that were made in this mode can be filled
            for target, source in pairs:
                device = accelerator.device_of(source if self._direction == "from" else target)
                if not accelerator.has_streams(device):
                    target.copy_(source.to(target.device))  # not every backend copies across devices
                elif has_lazy_sign(source) or has_lazy_sign(target):
                    target.copy_(source)  # torch would apply the sign before a fast copy has landed
                else:
                    fast.setdefault(device, []).append((target, source))
            for device, group in fast.items():
                if not self._copy_fast(device, group):
                    for target, source in group:
                        target.copy_(source)

    def _copy_fast(self, device: torch.device, pairs: list[Pair]) -> bool:
        if (device, self._direction) in _has_failed or device in self._failures:
            return False
        has_worked = (device, self._direction, self._route) in _has_worked
        stream = accelerator.side_stream(device)
        try:
            try:
                for target, source in pairs:
                    stream.queue_copy(target, source)
            finally:
                stream.wait_for_copies()
            if not has_worked and not all(torch.equal(sample(a).cpu(), sample(b, a.dtype).cpu()) for a, b in pairs):
                self._failures[device] = "gave other bytes than a plain copy"
        except Exception as error:
            self._failures[device] = f"failed ({type(error).__name__}: {error})"
        self._checked.add(device)
        return device not in self._failures


def has_lazy_sign(tensor: Tensor) -> bool:
    """Whether the tensor's conj or neg bit is set, so that its memory holds other values than it does."""
    return tensor.is_conj() or tensor.is_neg()


def sample(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The bytes of about 1,024 evenly spaced elements, on the tensor's device, after conversion to `dtype`."""
    plain = tensor.detach().resolve_conj().resolve_neg()
    bits = plain.view(INTEGERS_BY_SIZE.get(tensor.itemsize, tensor.dtype))
    step = bits.numel() // _SAMPLES | 1  # odd, so that it does not stay in one column
    if bits.is_contiguous():
        picked = bits.view(-1)[::step]
    else:  # not `take`, which MPS lacks
        indices = np.unravel_index(np.arange(0, bits.numel(), step), bits.shape)
        picked = bits[tuple(torch.from_numpy(np.stack(indices)).to(bits.device))]
    elements = picked.new_empty(len(picked)).copy_(picked).view(tensor.dtype)
    return elements.to(dtype or tensor.dtype).view(torch.uint8)
