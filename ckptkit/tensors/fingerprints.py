"""Short digests of tensors, to tell whether two ranks, or two moments, have the same one."""

from collections.abc import Mapping

import torch
import xxhash
from torch import Tensor

from ckptkit.storage import BLOCK_SIZE
from ckptkit.storage.parallel import THREADS, for_each
from ckptkit.tensors.memory import bytes_of, gather_bytes, is_flat_on_host
from ckptkit.tensors.transfers import Transfers, sample


def sampled(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Digests of evenly spaced elements: enough to see that two models were initialised or trained apart."""
    by_device: dict[torch.device, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        by_device.setdefault(tensor.device, {})[name] = sample(tensor)
    digests = {}
    for samples in by_device.values():
        data, start = torch.cat(list(samples.values())).cpu().numpy().data, 0  # one transfer for each device
        for name, elements in samples.items():
            end = start + len(elements)
            digests[name] = _with_shape(tensors[name], xxhash.xxh3_64_hexdigest(data[start:end]))
            start = end
    return digests


def complete(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Digests of every byte, and of the shape."""
    return {name: _with_shape(tensors[name], digest) for name, digest in checksums(tensors).items()}


def checksums(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """The XXH3-64 of each tensor's bytes in row-major order."""
    found = dict.fromkeys(tensors, "")

    def digest(name: str, buffer: memoryview) -> None:
        tensor, hasher = tensors[name], xxhash.xxh3_64()
        if tensor.nbytes and is_flat_on_host(tensor):
            found[name] = xxhash.xxh3_64_hexdigest(bytes_of(tensor))
            return
        for start in range(0, tensor.nbytes, BLOCK_SIZE):
            block = buffer[: tensor.nbytes - start]
            transfers.copy(gather_bytes(tensor, start, block))
            hasher.update(block)
        found[name] = hasher.hexdigest()

    largest_first = sorted(tensors, key=lambda name: -tensors[name].nbytes)
    to_gather = max((tensor.nbytes for tensor in tensors.values() if not is_flat_on_host(tensor)), default=0)
    with Transfers(tensors.values(), "from") as transfers:
        for_each(largest_first, digest, min(BLOCK_SIZE, to_gather), transfers.threads(THREADS), transfers.new_buffer)
    return found


def _with_shape(tensor: Tensor, digest: str) -> str:
    return xxhash.xxh3_64_hexdigest(f"{tensor.dtype}{tuple(tensor.shape)}{digest}".encode())
