"""ResumableLoader: a DataLoader whose every batch follows from a seed, an epoch and a number."""

import multiprocessing
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from ckptkit.errors import warn
from ckptkit.job import workers
from ckptkit.state import framework_loaders, rng
from ckptkit.state.libraries import is_instance

_BATCHES_PER_DRAW = 256  # the order of a sampler that draws as it goes depends on this


class _Position(NamedTuple):
    seed: int
    epoch: int
    batch: int


class _Ticket(NamedTuple):
    seed: int
    epoch: int
    indices: Any


class ResumableLoader:
    """Wraps a map-style DataLoader, so that as an entry of the state it resumes at the next batch.

    seed: decides the order and the random augmentation. By default it is drawn from torch's generator.
    """

    def __init__(self, loader: DataLoader[Any], *, seed: int | None = None) -> None:
        self._framework = framework_loaders.framework_of(loader)
        _check_loader(loader := self._framework.loader)
        if seed is not None and (isinstance(seed, bool) or not hasattr(seed, "__index__")):
            raise TypeError(f"seed must be an integer, not {seed!r}")
        self._loader = loader
        self._order = _Order(loader)
        self._position = _Position(
            self._framework.common_seed(self._order.draw_seed()) if seed is None else int(seed), 0, 0
        )
        self._epoch = 0
        self._batches = _batch_loader(loader, self._order)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Accelerate's `prepare` passes over a ResumableLoader in silence. Its `isinstance` checks end up here."""
        if "_order" in vars(self):
            framework_loaders.refuse_unsplit_in_prepare(sys._getframe(1), self._order.rank is not None)
        return type(self)

    @property
    def epoch(self) -> int:
        """The epoch in progress, counted from 0; between two, the next."""
        return self._epoch

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        """The rest of the epoch. After a `break`, the next loop goes on where this one stopped."""
        with self._framework.epoch():
            yield from self._rest_of_epoch()

    def _rest_of_epoch(self) -> Iterator[Any]:
        expected = None
        while True:
            if self._position != expected:  # the first batch, or a restore has moved it
                batches = self._start()
                expected = self._position
            seed, epoch, number = expected
            try:
                batch = next(batches)
            except StopIteration:  # the epoch is empty, or has become shorter
                self._position, self._epoch = _Position(seed, epoch + 1, 0), epoch + 1
                return
            is_last = number + 1 == self._order.length
            following = _Position(seed, epoch + 1, 0) if is_last else _Position(seed, epoch, number + 1)
            self._position = expected = following
            self._epoch = epoch
            yield self._framework.deliver(batch, is_last)
            if is_last and self._position == following:
                self._epoch = epoch + 1
                return

    def cycle(self) -> Iterator[Any]:
        """Batches without end. Nothing is loaded before the first is asked for."""
        while True:
            is_empty = self._position.batch == 0
            for batch in self:
                is_empty = False
                yield batch
            if is_empty:
                raise ValueError("the loader gives no batch: is the dataset smaller than a batch, with drop_last?")

    def state_dict(self) -> dict[str, Any]:
        """The loader's seed and position.

        The position counts the batches that were handed out, not those that workers have prepared.
        """
        return {**self._position._asdict(), "batches": self._length()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        position, before, now = _Position(*map(state.__getitem__, _Position._fields)), state["batches"], self._length()
        if before and now and before != now and position.batch:
            position = position._replace(batch=position.batch * now // before)
            warn(
                f"an epoch had {before:,} batches when it was saved and has {now:,} now, so the resume is not exact: "
                f"epoch {position.epoch} goes on from the same share, after batch {position.batch:,}"
            )
        self._position, self._epoch = position, position.epoch

    def _length(self) -> int | None:
        with suppress(TypeError, NotImplementedError):
            return len(self)
        return None

    def _start(self) -> Iterator[Any]:
        self._order.start = self._position
        # Without one, each epoch draws from the global generator. torch draws with it on the default device.
        self._batches.generator = torch.Generator(torch.get_default_device())
        if hasattr(self._loader.dataset, "set_epoch"):
            self._loader.dataset.set_epoch(self._position.epoch)
        return iter(self._batches)


class _Order:
    """The inner loader's sampler: a ticket for each batch of an epoch, from `start` on."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.start = _Position(0, 0, 0)
        self.length: int | None = None
        """Known before the last ticket is given out. A sampler's own len() may be a guess."""
        self._source = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._samplers: list[Any] = []
        sampler: Any = self._source
        while sampler is not None and not any(sampler is known for known in self._samplers):
            self._samplers.append(sampler)
            sampler = getattr(sampler, "sampler", getattr(sampler, "batch_sampler", None))
        ranks = (getattr(each, name, None) for each in self._samplers for name in ("rank", "process_index"))
        self.rank = next((rank for rank in ranks if type(rank) is int), None)
        """Whose part of the data this is. None if no sampler splits it."""
        # Accelerate's seedable sampler goes by a seed that it took from its process, which a resume would not have.
        self._seedable = [
            each for each in self._samplers if is_instance(each, "accelerate.data_loader", "SeedableRandomSampler")
        ]
        # One with set_epoch seeds itself, perhaps alike on all ranks.
        unseeded = (getattr(each, "__dict__", {}) for each in self._samplers if not hasattr(each, "set_epoch"))
        self._generators = [value for each in unseeded for value in each.values() if type(value) in rng.GENERATOR_KINDS]
        self._seed_source = next((each for each in self._generators if type(each) is torch.Generator), loader.generator)

    def draw_seed(self) -> int:
        if self._seedable:
            return int(self._seedable[0].initial_seed)
        device = self._seed_source.device if self._seed_source else "cpu"
        return int(torch.randint(2**53, (), generator=self._seed_source, device=device))

    def __iter__(self) -> Iterator[_Ticket]:
        seed, epoch, first = self.start
        self.length = None
        rank = self.rank or 0
        for sampler in self._seedable:
            sampler.initial_seed = seed
        batches = enumerate(self._indices(seed, epoch))
        following = next(islice(batches, first, None), None)
        while following is not None:
            (number, indices), following = following, next(batches, None)
            if following is None:
                self.length = number + 1
            yield _Ticket(rng.seed_from([seed, epoch, number, rank], "batch"), epoch, indices)

    def _indices(self, seed: int, epoch: int) -> Iterator[Any]:
        """An epoch's indices, drawn a few at a time, so an endless sampler works and the generators are put back."""
        for draw in count():
            with rng.seeded(rng.seed_from([seed, epoch, draw], "order"), self._generators):
                if draw == 0:
                    for sampler in self._samplers:
                        if hasattr(sampler, "set_epoch"):
                            sampler.set_epoch(epoch)
                    source = iter(self._source)
                # A batch sampler may reuse its list.
                drawn = [each.copy() if type(each) is list else each for each in islice(source, _BATCHES_PER_DRAW)]
            yield from drawn
            if len(drawn) < _BATCHES_PER_DRAW:
                return


class _Batches(Dataset[Any]):
    """The inner loader's dataset: it turns a ticket into a whole batch."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset: Any = loader.dataset
        self._collate, self._is_batched = loader.collate_fn, loader.batch_sampler is not None
        self._epoch: int | None = None

    def __getitem__(self, ticket: _Ticket) -> Any:
        if ticket.epoch != self._epoch and get_worker_info() and hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(ticket.epoch)  # a persistent worker has a copy of its own
        self._epoch = ticket.epoch
        with rng.seeded(ticket.seed):
            if not self._is_batched:
                return self._collate(self.dataset[ticket.indices])
            if getattr(self.dataset, "__getitems__", None):
                return self._collate(self.dataset.__getitems__(ticket.indices))
            return self._collate([self.dataset[index] for index in ticket.indices])


def _check_loader(loader: Any) -> None:
    if not isinstance(loader, DataLoader):
        raise TypeError(f"ResumableLoader wraps a DataLoader, not a {type(loader).__name__}")
    if hasattr(loader, "state_dict"):
        raise TypeError(f"a {type(loader).__name__} keeps its own position: put it in the state as it is")
    if isinstance(loader.dataset, IterableDataset):
        raise TypeError(
            "an iterable dataset has no index to resume at: use torchdata's StatefulDataLoader, and put that in "
            "the state"
        )
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise TypeError(f"{type(loader).__name__} has its own __iter__, which ResumableLoader would bypass")


def _batch_loader(loader: DataLoader[Any], order: _Order) -> DataLoader[Any]:
    context = None
    if loader.num_workers:
        method = loader.multiprocessing_context and loader.multiprocessing_context.get_start_method()
        method = method or multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0]
        # A fork server dies of a signal to the process group, and its workers with it.
        context = multiprocessing.get_context("spawn" if method == "forkserver" else method)
    return DataLoader(
        _Batches(loader),
        batch_size=None,
        sampler=order,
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
