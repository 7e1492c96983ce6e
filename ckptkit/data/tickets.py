"""What map-style datasets and streams share: a position, and an inner loader whose workers are sent tickets."""

import multiprocessing
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from ckptkit.job import workers


class Position(NamedTuple):
    seed: int
    epoch: int
    batch: int
    """How many of the epoch's batches have been handed out."""

    @classmethod
    def saved_in(cls, state: Mapping[str, Any]) -> "Position":
        return cls(*(state[name] for name in cls._fields))


def draw_seed(generator: torch.Generator | None) -> int:
    return int(torch.randint(2**53, (), generator=generator, device=generator.device if generator else "cpu"))


def ticket_loader(loader: DataLoader[Any], maker: Dataset[Any], tickets: Iterable[Any]) -> DataLoader[Any]:
    """A loader with the settings of `loader`, which gives `maker[ticket]` for each ticket, in order.

    The tickets go to the workers in turn. `maker.dataset` must be the user's dataset.
    """
    context = None
    if loader.num_workers:
        method = loader.multiprocessing_context and loader.multiprocessing_context.get_start_method()
        method = method or multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0]
        # A fork server dies of a signal to the process group, and its workers with it.
        context = multiprocessing.get_context("spawn" if method == "forkserver" else method)
    return DataLoader(
        maker,
        batch_size=None,
        sampler=tickets,
        collate_fn=_as_it_is,
        worker_init_fn=partial(_start_worker, loader.worker_init_fn),
        multiprocessing_context=context,
        num_workers=loader.num_workers,
        prefetch_factor=loader.prefetch_factor,
        persistent_workers=loader.persistent_workers,
        pin_memory=loader.pin_memory,
        pin_memory_device=loader.pin_memory_device,
        timeout=loader.timeout,
    )


def _as_it_is(batch: Any) -> Any:
    return batch


def _start_worker(initialize: Callable[[int], None] | None, number: int) -> None:
    workers.shield_this_worker()
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)  # user code expects its own there
    if initialize is not None:
        initialize(number)
