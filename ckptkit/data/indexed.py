"""The batches of a map-style dataset, each of which follows from a seed, an epoch and a number."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import count, islice
from typing import Any, NamedTuple

import torch
import xxhash
from torch.utils.data import DataLoader, Dataset, Subset, get_worker_info

from ckptkit.data.tickets import Position, draw_seed, ticket_loader
from ckptkit.errors import StateMismatchError, warn
from ckptkit.state import rng
from ckptkit.state.framework_loaders import Framework
from ckptkit.state.libraries import is_instance
from ckptkit.state.parallelism import rank_and_size

_BATCHES_PER_DRAW = 256  # the order of a sampler that draws as it goes depends on this


class _Ticket(NamedTuple):
    seed: int
    epoch: int
    indices: Any


class Indexed:
    """A ResumableLoader's source of batches for a map-style dataset.

    exact: whether a restore raises, or only warns, if the dataset is a Subset that has been drawn anew.
    """

    def __init__(self, framework: Framework, seed: int | None, exact: bool) -> None:
        self._exact = exact
        self._loader = loader = framework.loader
        self._order = _Order(loader)
        self.is_split = self._order.rank is not None
        self.position = Position(framework.common_seed(self._order.draw_seed()) if seed is None else seed, 0, 0)
        self._subset = _subset_of(loader.dataset)
        self._batches = ticket_loader(loader, _Batches(loader), self._order)

    def rest_of_epoch(self) -> Iterator[tuple[Any, bool]]:
        """Each batch, and whether it is the last. `position` moves past a batch as it is given."""
        seed, epoch, first = self._order.start = self.position
        # Without one, each epoch draws from the global generator. torch draws with it on the default device.
        self._batches.generator = torch.Generator(torch.get_default_device())
        if hasattr(self._loader.dataset, "set_epoch"):
            self._loader.dataset.set_epoch(epoch)
        for number, batch in enumerate(self._batches, first + 1):
            is_last = number == self._order.length
            self.position = Position(seed, epoch + 1, 0) if is_last else Position(seed, epoch, number)
            yield batch, is_last
        self.position = Position(seed, epoch + 1, 0)  # the epoch is empty, or has become shorter

    def later_state(self) -> Callable[[], dict[str, Any]]:
        position = self.position
        return lambda: {**position._asdict(), "batches": self._length(), **self._subset}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "stream" in state:
            raise StateMismatchError("the saved position is that of a stream, and this dataset is map-style")
        self._compare_subset(state.get("subset"))
        position, before, now = Position.saved_in(state), state["batches"], self._length()
        if before and now and before != now and position.batch:
            position = position._replace(batch=position.batch * now // before)
            warn(
                f"an epoch had {before:,} batches when it was saved and has {now:,} now, so the resume is not exact: "
                f"epoch {position.epoch} goes on from the same share, after batch {position.batch:,}"
            )
        self.position = position

    def _compare_subset(self, saved: Mapping[str, Any] | None) -> None:
        """One of another size is meant to differ, and so may be a rank's share of a job of another size."""
        present = self._subset.get("subset")
        if not saved or not present or saved == present or any(saved[key] != present[key] for key in ("size", "ranks")):
            return
        problem = (
            "the dataset is a Subset with other examples than when it was saved, so held-out ones may now be "
            "trained on. Give random_split a generator with a seed of its own"
        )
        if self._exact:
            raise StateMismatchError(f"{problem}, or go on with these examples by ResumableLoader(..., exact=False)")
        warn(problem)

    def _length(self) -> int | None:
        with suppress(TypeError, NotImplementedError):
            return len(self._loader)
        return None


def _subset_of(dataset: Any) -> dict[str, Any]:
    """For a loader's state: a checksum of which examples a Subset has. Nothing for any other dataset."""
    with suppress(TypeError, ValueError):
        if isinstance(dataset, Subset):
            indices = torch.as_tensor(dataset.indices, dtype=torch.int64, device="cpu")
            checksum = xxhash.xxh3_64_hexdigest(indices.sort().values.numpy().tobytes())
            return {"subset": {"size": len(indices), "ranks": rank_and_size()[1], "checksum": checksum}}
    return {}


class _Order:
    """The inner loader's sampler: a ticket for each batch of an epoch, from `start` on."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.start = Position(0, 0, 0)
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
        return draw_seed(self._seed_source)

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
