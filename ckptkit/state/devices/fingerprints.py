"""Short digests of tensors, to tell whether two ranks, or two moments, have the same one."""

from collections.abc import Mapping
from functools import cache

import numpy as np
import torch
import xxhash
from torch import Tensor

from ckptkit.state.devices import accelerator
from ckptkit.state.devices.memory import bytes_of, gather_bytes, in_sections, is_flat_on_host
from ckptkit.state.devices.transfers import Transfers, sample
from ckptkit.storage import BLOCK_SIZE
from ckptkit.storage.parallel import THREADS, for_each

_COLUMNS = 2048
_MOST_CACHED = 100_000

_checksum_by_digest: dict[str, str] = {}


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
            digests[name] = with_shape(tensors[name], xxhash.xxh3_64_hexdigest(data[start:end]))
            start = end
    return digests


def complete(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Digests of every byte, and of the shape."""
    return {name: with_shape(tensors[name], digest) for name, digest in checksums(tensors).items()}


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
    with Transfers(tensors.values(), "from", "checksums") as transfers:
        for_each(largest_first, digest, min(BLOCK_SIZE, to_gather), transfers.threads(THREADS), transfers.new_buffer)
    return found


def cached_checksums(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Each tensor's checksum. One on an accelerator is fetched only if a digest that runs there has changed."""
    off_host = {name: each for name, each in tensors.items() if accelerator.device_of(each) is not accelerator.HOST}
    keys = on_device(off_host)
    found = checksums({name: each for name, each in tensors.items() if keys.get(name) not in _checksum_by_digest})
    found |= {name: _checksum_by_digest[key] for name, key in keys.items() if name not in found}
    if len(_checksum_by_digest) > _MOST_CACHED:
        _checksum_by_digest.clear()
    _checksum_by_digest.update((key, found[name]) for name, key in keys.items())
    return found


def on_device(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Digests of every byte, and of the shape, made where each tensor is. Only a few numbers of each leave its device.

    They can be compared with each other, whatever the strides, but not with `checksums`.
    """
    sums: dict[torch.device, dict[str, list[Tensor]]] = {}
    with Transfers(tensors.values(), "from"):  # only to wait for work on other streams
        for name, tensor in tensors.items():
            sections = in_sections(tensor.detach(), _COLUMNS * _COLUMNS * 4 // tensor.itemsize)
            sums.setdefault(tensor.device, {})[name] = list(map(_weighted_sum, sections))
    digests: dict[str, str] = {}
    for by_name in sums.values():
        fetched = iter(torch.stack([each for listed in by_name.values() for each in listed]).tolist())
        digests |= {name: with_shape(tensors[name], str([next(fetched) for _ in by_name[name]])) for name in by_name}
    return digests


def with_shape(tensor: Tensor, digest: str = "") -> str:
    """A digest of the tensor's dtype and shape, and of another digest."""
    return xxhash.xxh3_64_hexdigest(f"{tensor.dtype}{tuple(tensor.shape)}{digest}".encode())


def _weighted_sum(section: Tensor) -> Tensor:
    """One int64: the section's words, weighted by fixed random numbers for their columns and rows, and summed."""
    if not section.numel():
        return section.new_zeros((), dtype=torch.int64)
    flat = section.resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1 or flat.storage_offset() * flat.itemsize % 4:
        flat = flat.new_empty(len(flat)).copy_(flat)
    words = flat.view(torch.uint8)
    if len(words) % (4 * _COLUMNS):
        words = torch.nn.functional.pad(words, (0, -len(words) % (4 * _COLUMNS)))
    # The words must be narrower than the sum, or two flipped top bits would cancel.
    rows = words.view(torch.int32).view(-1, _COLUMNS)
    by_column, by_row = _weights(section.device)
    total: Tensor = ((rows * by_column).sum(1) * by_row[: len(rows)]).sum()
    return total


@cache
def _weights(device: torch.device) -> Tensor:
    numbers = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, (2, _COLUMNS)) | 1
    return torch.from_numpy(numbers).to(device)
