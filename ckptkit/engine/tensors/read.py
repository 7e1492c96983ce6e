"""Filling tensors from a file: each thread reads a block, and deals it out to the tensors that want it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from ckptkit.state.devices import accelerator
from ckptkit.state.devices.memory import Request, Window, allocate
from ckptkit.state.devices.transfers import Pair, Transfers

T = TypeVar("T")

_BATCH_SIZE = 128 << 20


class Placement(NamedTuple):
    """A window on the piece that starts `base` bytes into a file."""

    base: int
    window: Window


def by_block(placements: Iterable[Placement], block_size: int) -> dict[int, list[Placement]]:
    """For each block of one file that is needed, the windows that want some of it."""
    blocks: dict[int, list[Placement]] = {}
    for each in placements:
        first, last = each.base + each.window.start, each.base + each.window.end - 1
        for index in range(first // block_size, last // block_size + 1):
            blocks.setdefault(index, []).append(each)
    return blocks


def deal_out(block: memoryview, offset: int, placements: Iterable[Placement], transfers: Transfers) -> None:
    """Copy a block, which starts `offset` bytes into its file, to the windows that want it."""
    remaining: list[Pair] = []
    for base, window in placements:
        remaining += window.take(block, offset - base)
    if remaining:
        transfers.copy(remaining)


def through_the_host(requests: Sequence[Request], read: Callable[[list[Request]], None]) -> None:
    """Fill tensors on a device without streams, which may not take writes to a part: a few whole ones at a time."""
    for batch in in_batches(requests, lambda request: request.target.nbytes, _BATCH_SIZE):
        on_host = [each._replace(target=allocate(each.target.shape, each.target.dtype)) for each in batch]
        read(on_host)
        with Transfers([each.target for each in batch], "to") as transfers:
            transfers.copy((there.target, here.target) for there, here in zip(batch, on_host, strict=True))


def takes_blocks(request: Request) -> bool:
    device = accelerator.device_of(request.target)
    return device is accelerator.HOST or accelerator.has_streams(device)


def in_batches(items: Iterable[T], size_of: Callable[[T], int], limit: float) -> Iterator[list[T]]:
    """The items in order, in batches whose sizes stay within the limit. A larger one gets a batch of its own."""
    batch, total = list[T](), 0
    for item in items:
        if batch and total + size_of(item) > limit:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size_of(item)
    if batch:
        yield batch
