"""Copies between a GPU and the host: through pinned memory, on a side stream.

Everything here takes its device from a tensor that is already on it, so CUDA is never initialised and
no other GPU gets a context.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ckptkit.storage import BLOCK_SIZE, system
from ckptkit.tensors.sharded import is_dtensor

_PINNED_FOR_ALL_DEVICES = 1
_SMALLEST_UPLOAD = 1 << 20


def is_cuda(tensor: Tensor) -> bool:
    return tensor.is_cuda


def first_device(tensors: Iterable[Tensor]) -> torch.device | None:
    return next((tensor.device for tensor in tensors if is_cuda(tensor)), None)


@contextmanager
def side_stream(device: torch.device) -> Iterator[Callable[[], None]]:
    """Its copies follow the work that is already queued, and are over at the end. Gives a way to wait earlier."""
    # The device first: leaving a stream's block selects the device that was current, in a new thread GPU 0.
    with torch.cuda.device(device):
        stream = torch.cuda.Stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        try:
            with torch.cuda.stream(stream):
                yield stream.synchronize
        finally:
            stream.synchronize()


def pinned_bytes(size: int, device: torch.device) -> Tensor:
    """From torch's cache of pinned memory, which rounds up to a power of two: for blocks only."""
    with torch.cuda.device(device):
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def block_buffers(tensors: Iterable[Tensor]) -> Callable[[int], memoryview]:
    """What makes the buffers that these tensors' bytes pass through."""
    device = first_device(tensors)
    return system.aligned_buffer if device is None else lambda size: pinned_bytes(size, device).numpy().data


def pin(buffer: memoryview, device: torch.device) -> Callable[[], None]:
    """Pin memory where it lies, and return what undoes it. If the driver refuses, copies are only slower."""
    address, runtime = system.address_of(buffer), torch.cuda.cudart()
    with torch.cuda.device(device):
        if int(runtime.cudaHostRegister(address, len(buffer), _PINNED_FOR_ALL_DEVICES)):
            with suppress(RuntimeError):  # the next kernel reports the refusal, and must not be the user's
                torch.ones(1, device=device)
            return lambda: None

    def unpin() -> None:
        with torch.cuda.device(device):
            runtime.cudaHostUnregister(system.address_of(buffer))

    return unpin


def pinned_uploads() -> AbstractContextManager[Any]:
    """In this block, large copies to a GPU take the fast way, also inside objects' own `load_state_dict`."""
    return _Uploads() if torch.cuda.is_initialized() else nullcontext()


class _Uploads(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is Tensor.copy_ and len(args) == 2 and not kwargs and _upload(*args):
            return args[0]
        if function is Tensor.to and len(args) == 1 and _only_moves_to_gpu(args[0], kwargs):
            moved = torch.empty_like(args[0], device=kwargs["device"])
            return moved if _upload(moved, args[0]) else moved.copy_(args[0])
        return function(*args, **kwargs)


def _only_moves_to_gpu(source: Tensor, options: dict[str, Any]) -> bool:
    device = options.get("device")
    is_move = options.keys() <= {"device", "dtype"} and options.get("dtype") in (None, source.dtype)
    return is_move and isinstance(device, torch.device) and device.type == "cuda" and _is_large_on_host(source)


def _is_large_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu and _is_flat(local := _local(tensor)) and local.nbytes >= _SMALLEST_UPLOAD


def _local(tensor: Any) -> Any:
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def _is_flat(tensor: Any) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    is_special = tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return tensor.is_contiguous() and not is_special and not (tensor.requires_grad and torch.is_grad_enabled())


def _upload(target: Any, source: Any) -> bool:
    """False, with nothing done, unless this is a plain copy of many bytes from the host to a GPU."""
    if not isinstance(source, Tensor) or getattr(target, "placements", None) != getattr(source, "placements", None):
        return False
    target, source = _local(target), _local(source)
    if not (is_cuda(target) and _is_flat(target) and _is_large_on_host(source)):
        return False
    if (target.shape, target.dtype) != (source.shape, source.dtype):
        return False
    there, here = (tensor.detach().view(-1).view(torch.uint8) for tensor in (target, source))
    buffers = [pinned_bytes(BLOCK_SIZE, target.device) for _ in range(2)]
    with side_stream(target.device) as wait:
        for index, (to, block) in enumerate(zip(there.split(BLOCK_SIZE), here.split(BLOCK_SIZE), strict=True)):
            pinned = buffers[index % 2][: len(block)].copy_(block)  # while the other buffer is on its way
            wait()
            to.copy_(pinned, non_blocking=True)
    return True
