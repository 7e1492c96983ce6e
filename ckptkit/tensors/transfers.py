"""Copies between tensors and host buffers, by the fastest way that has proved right on their device.

The first save and the first restore on a device compare a sample of every fast copy with a plain one. After a
difference or an error, that device takes plain copies for good, so no wrong bytes get right checksums.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

import torch
from torch import Tensor

from ckptkit.errors import warn
from ckptkit.storage import system
from ckptkit.tensors import accelerator
from ckptkit.tensors.accelerator import HOST

Direction = Literal["from", "to"]
Pair = tuple[Tensor, Tensor]
"""A target, and the source that it gets."""

INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_SAMPLES = 1024

_has_worked: dict[tuple[torch.device, Direction], bool] = {}


class Transfers:
    """One save's or one restore's copies. Enter it on the thread that trains; other threads may then `copy`."""

    def __init__(self, tensors: Iterable[Tensor], direction: Direction) -> None:
        self._direction = direction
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
            _has_worked.setdefault((device, self._direction), True)
        for device, cause in self._failures.items():
            _has_worked[device, self._direction] = False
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
        by_device: dict[torch.device, list[Pair]] = {}
        for pair in pairs:
            by_device.setdefault(accelerator.device_of(pair[self._direction == "from"]), []).append(pair)
        with torch.inference_mode():  # no graph, and tensors that were made in this mode can be filled
            for device, group in by_device.items():
                if not (accelerator.has_streams(device) and self._copy_fast(device, group)):
                    for target, source in group:
                        # Not every backend copies across devices.
                        target.copy_(source if accelerator.has_streams(device) else source.to(target.device))

    def _copy_fast(self, device: torch.device, pairs: list[Pair]) -> bool:
        has_worked = _has_worked.get((device, self._direction))
        if has_worked is False or device in self._failures:
            return False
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


def sample(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The bytes of about 1,024 evenly spaced elements, on the tensor's device, after conversion to `dtype`."""
    plain = tensor.detach().resolve_conj().resolve_neg()
    bits = plain.view(INTEGERS_BY_SIZE[tensor.itemsize])
    step = bits.numel() // _SAMPLES | 1  # odd, so that it does not stay in one column
    if bits.is_contiguous():
        picked = bits.view(-1)[::step]
    else:
        picked = bits.take(torch.arange(0, bits.numel(), step, device=bits.device))
    elements = picked.new_empty(len(picked)).copy_(picked).view(tensor.dtype)
    return elements.to(dtype or tensor.dtype).view(torch.uint8)
