"""Short digests of tensors, to tell whether two ranks, or two moments, have the same one."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from ckptkit.storage import BLOCK_SIZE
from ckptkit.storage.parallel import THREADS, for_each
from ckptkit.tensors import accelerator
from ckptkit.tensors.memory import bytes_of, gather_bytes, is_flat_on_host
from ckptkit.tensors.transfers import Transfers, sample

_COLUMNS = 1024
_MOST_CACHED = 100_000

_checksum_by_digest: dict[Any, str] = {}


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


def cached_checksums(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Each tensor's checksum. One on an accelerator is fetched only if a digest that runs there has changed."""
    on_device = {name: each for name, each in tensors.items() if accelerator.device_of(each) is not accelerator.HOST}
    with Transfers(on_device.values(), "from"):  # only to wait for work on other streams
        queued = {name: _digest_on_device(tensor) for name, tensor in on_device.items()}
    keys = {name: (tensors[name].nbytes, *digest.tolist()) for name, digest in queued.items()}
    found = checksums({name: each for name, each in tensors.items() if keys.get(name) not in _checksum_by_digest})
    found |= {name: _checksum_by_digest[key] for name, key in keys.items() if name not in found}
    if len(_checksum_by_digest) > _MOST_CACHED:
        _checksum_by_digest.clear()
    _checksum_by_digest.update((key, found[name]) for name, key in keys.items())
    return found


def _digest_on_device(tensor: Tensor) -> Tensor:
    """One int64 for each chunk: its words, weighted by fixed random numbers for their columns and rows, and summed."""
    data = tensor.detach().resolve_conj().resolve_neg().reshape(-1).contiguous().view(torch.uint8)
    # The words must be narrower than the sum, or two flipped top bits would cancel.
    words = data.view(torch.int32) if len(data) % 4 == 0 and data.storage_offset() % 4 == 0 else data
    by_column, by_row = _weights(tensor.device)
    sums = []
    for chunk in words.split(_COLUMNS * _COLUMNS):
        rows = torch.nn.functional.pad(chunk.to(torch.int64), (0, -len(chunk) % _COLUMNS)).view(-1, _COLUMNS)
        sums.append(((rows * by_column).sum(1) * by_row[: len(rows)]).sum())
    return torch.stack(sums)


@cache
def _weights(device: torch.device) -> Tensor:
    numbers = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, (2, _COLUMNS)) | 1
    return torch.from_numpy(numbers).to(device)


def _with_shape(tensor: Tensor, digest: str) -> str:
    return xxhash.xxh3_64_hexdigest(f"{tensor.dtype}{tuple(tensor.shape)}{digest}".encode())
