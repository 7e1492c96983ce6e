"""Telling whether ranks hold the same tensor, without sending it."""

from collections.abc import Mapping

import torch
import xxhash
from torch import Tensor

from ckptkit.storage import BLOCK_SIZE
from ckptkit.storage.parallel import for_each
from ckptkit.tensors.memory import INTEGERS_BY_SIZE, TensorBytes, synchronize

_SAMPLES = 1024


def of_shape(tensor: Tensor) -> str:
    return f"{tensor.dtype}{tuple(tensor.shape)}"


def sampled(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """From evenly spaced elements: enough to see that two models were initialised or trained apart."""
    by_device: dict[torch.device, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        by_device.setdefault(tensor.device, {})[name] = _sample(tensor)
    fingerprints = {}
    for samples in by_device.values():
        data, start = torch.cat(list(samples.values())).cpu().numpy().data, 0  # one transfer for each device
        for name, sample in samples.items():
            end = start + len(sample)
            fingerprints[name] = xxhash.xxh3_64_hexdigest(of_shape(tensors[name]).encode() + data[start:end])
            start = end
    return fingerprints


def complete(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """From every byte."""
    fingerprints = {}

    def digest(name: str, buffer: memoryview) -> None:
        tensor = tensors[name]
        hasher, source = xxhash.xxh3_128(of_shape(tensor).encode()), TensorBytes(tensor)
        for start in range(0, tensor.nbytes, BLOCK_SIZE):
            block = buffer[: tensor.nbytes - start]
            source.copy_to(block, start)
            hasher.update(block)
        fingerprints[name] = hasher.hexdigest()

    synchronize(tensors.values())
    for_each(list(tensors), digest, min(BLOCK_SIZE, max((tensor.nbytes for tensor in tensors.values()), default=0)))
    return fingerprints


def _sample(tensor: Tensor) -> Tensor:
    bits = tensor.detach().resolve_conj().resolve_neg().view(INTEGERS_BY_SIZE[tensor.itemsize])
    step = bits.numel() // _SAMPLES | 1  # odd, so that it does not stay in one column
    if bits.is_contiguous():
        sample = bits.view(-1)[::step]
    else:
        sample = bits.take(torch.arange(0, bits.numel(), step, device=bits.device))
    return sample.new_empty(len(sample)).copy_(sample).view(torch.uint8)
