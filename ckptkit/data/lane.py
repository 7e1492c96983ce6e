"""A lane: the share of a stream that one worker reads, or all of it if there are no workers.

A lane seeds the global generators once an epoch, and keeps a running checksum of its batches. Every few batches it
takes a *mark*: the dataset's state with the generators. To resume, it goes back to a mark, or else to the epoch's
start, makes the batches since then again, and compares the checksum.
"""

import pickle
import random
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset, get_worker_info

from ckptkit.data import parts
from ckptkit.data.attributes import Attributes
from ckptkit.data.checksum import checksum
from ckptkit.state import host_generators, rng
from ckptkit.state.loaders import is_of_datasets_library, unsaved_shuffle_buffer
from ckptkit.state.walk import is_stateful

# A state that lacks something could give one short batch by chance, so a resume makes at least this much again.
_CHECKED_BATCHES, _CHECKED_ITEMS = 4, 16
_SECONDS_BETWEEN_REPORTS = 0.2


class Bookmark(NamedTuple):
    """Where a lane stands. Its bytes are pickles on their way between our processes, and are never stored as such."""

    batches: int = 0
    checksum: int = 0
    first_checksum: int = 0
    """After the epoch's first batch, so that a stream that can't be repeated is found out at once."""
    mark: bytes | None = None
    carried: bytes | None = None
    """What the epoch before left in a dataset that lives on from epoch to epoch."""


class Start(NamedTuple):
    """The ticket that opens an epoch in a lane."""

    seed: int
    own_seed: int
    """It differs between any two ranks that read streams of their own."""
    epoch: int
    webdataset_seeds: dict[int, Any]
    bookmark: Bookmark
    follows_on: bool
    """Whether the dataset is as the epoch before left it."""


class Progress(NamedTuple):
    """The answer to `Start` and CATCH_UP."""

    batches: int
    is_read_again: bool
    has_arrived: bool
    is_lost: bool


class Made(NamedTuple):
    """The answer to MAKE."""

    batch: Any
    checksum: int
    mark: bytes | None
    """Given when a resume should use a newer one."""


class Ended(NamedTuple):
    """The answer to MAKE once the lane has no more."""

    carried: bytes | None


CATCH_UP, MAKE, PASS = "catch up", "make", "pass"


class Lane(Dataset[Any]):
    """The inner loader's dataset: it answers tickets."""

    def __init__(self, loader: DataLoader[Any], shuffle_buffer: int | None) -> None:
        self.dataset: Any = loader.dataset
        self._collate, self._batch_size, self._drop_last = loader.collate_fn, loader.batch_size, loader.drop_last
        self._is_in_worker = loader.num_workers > 0
        self._lives_on = not loader.num_workers or loader.persistent_workers
        of_datasets = list(filter(is_of_datasets_library, parts.parts_of(self.dataset)))
        self._has_state = is_stateful(self.dataset) and not any(map(unsaved_shuffle_buffer, of_datasets))
        # The `datasets` library's streams carry nothing from one pass to the next.
        self._carries_state = self._lives_on and self._has_state and not of_datasets
        self._shuffle_buffer, size = shuffle_buffer, loader.batch_size or 1
        # A block is what is read at once. It holds whole batches, so that no item is in hand when a mark is taken.
        batches_in_block = max(1, (shuffle_buffer or 0) // size)
        self._block_size = batches_in_block * size
        checked = 1 if shuffle_buffer else max(_CHECKED_BATCHES, -(-_CHECKED_ITEMS // size))
        self._batches_between_marks = checked * batches_in_block
        self._parts: list[Any] = []
        self._generators: host_generators.States | None = None
        self._put_back: Callable[[], None] | None = None
        self._has_loaded = False

    def __getitem__(self, ticket: Any) -> Any:
        if ticket == PASS:
            return None
        if self._is_in_worker:
            return self._answer(ticket)
        outer = host_generators.get()
        try:
            if self._generators is not None:
                host_generators.put(self._generators)
            return self._answer(ticket)
        finally:
            self._generators = host_generators.get()
            host_generators.put(outer)

    def close(self) -> None:
        """End the pass over the dataset now.

        The collector would do it at any moment, even in a forked process, and a pass that waits for its threads as it
        ends, as those of the `datasets` library do, would hang there.
        """
        self._answers: Iterator[Made] = iter(())

    def may_remember(self) -> bool:
        """Whether the dataset's next pass may depend on how far this one has come."""
        if not self._lives_on or is_of_datasets_library(self.dataset):
            return False
        return self._is_in_worker or self._put_back is None or self._carries_state or self._carried() is not None

    def _answer(self, ticket: Any) -> Progress | Made | Ended:
        if self._put_back is None:
            self._parts = parts.parts_of(self.dataset)
            self._attributes = Attributes(self._parts)
            if self._is_in_worker:
                parts.unshare_epochs(self._parts)
            self._put_back = self._remember_dataset()
        elif isinstance(ticket, Start) and not ticket.follows_on:
            self._rewind()
        with self._attributes.watched():
            answer = next(self._answers, None) if ticket == MAKE else self._report(ticket)
        return answer or Ended(self._carried())

    def _report(self, ticket: Any) -> Progress:
        if isinstance(ticket, Start):
            self._start, self._catching_up = ticket, self._catch_up(ticket.bookmark)
        deadline = time.monotonic() + _SECONDS_BETWEEN_REPORTS
        for progress in self._catching_up:
            self._progress = progress
            # The first report of a long read goes out at once, for the log.
            if time.monotonic() > deadline or progress.batches == 0:
                break
        return self._progress

    def _catch_up(self, goal: Bookmark) -> Iterator[Progress]:
        carried = None if goal.carried is None or self._start.follows_on else pickle.loads(goal.carried)
        if goal.mark is not None and self._has_state:
            self._attributes.assign(carried["attributes"] if carried else {})
            if self._arrives_from_mark(goal, goal.mark):
                yield Progress(goal.batches, is_read_again=False, has_arrived=True, is_lost=False)
                return
            self._rewind()
        if carried:
            self._take_over(carried)
        self._open_epoch()
        self._read_from(0, 0)
        is_long = not self._has_state or goal.mark is not None or goal.batches > 2 * self._batches_between_marks
        done, running = 0, 0
        while done < goal.batches and (done != 1 or running == goal.first_checksum):
            yield Progress(done, is_long, has_arrived=False, is_lost=False)
            if (made := next(self._answers, None)) is None:
                break
            done, running = done + 1, made.checksum
        has_arrived = (done, running) == goal[:2]
        yield Progress(done, is_long and done > 0, has_arrived, is_lost=not has_arrived)

    def _arrives_from_mark(self, goal: Bookmark, pickled: bytes) -> bool:
        mark = pickle.loads(pickled)
        # The state is not trusted, and a bad one may raise anything. A fault of the data comes again in the long read.
        with suppress(Exception):
            self._open_epoch()
            self._load(mark["dataset"])
            self._attributes.set_generator_states(mark["own_generators"])
            host_generators.put(host_generators.unpack(mark["generators"]))
            self._read_from(mark["batches"], mark["checksum"], pickled)
            checksums = [made.checksum for made in islice(self._answers, goal.batches - mark["batches"])]
            return checksums[-1] == goal.checksum
        return False

    def _remember_dataset(self) -> Callable[[], None]:
        """What puts the dataset back as it is now, before its first pass."""
        generators = self._attributes.generator_states()
        # A dataset without state is never loaded, and may hold what training puts there, as a replay buffer does.
        put_back_attributes = self._attributes.remember() if self._has_state else self._attributes.undo_changes
        state = None
        with suppress(Exception):  # some have no state to give before their first pass
            state = pickle.dumps(self.dataset.state_dict()) if self._has_state else None

        def put_back() -> None:
            if state is not None:
                self._load(pickle.loads(state))
            put_back_attributes()
            self._attributes.set_generator_states(generators)

        return put_back

    def _rewind(self) -> None:
        self.close()  # first, since a pass may change its dataset as it is closed
        assert self._put_back is not None
        self._put_back()

    def _load(self, state: Any) -> None:
        self._has_loaded = True
        self.dataset.load_state_dict(state)

    def _carried(self) -> bytes | None:
        """At an epoch's end, what a new process would need to begin the next one as this lane will."""
        if not self._lives_on:
            return None
        carried = {"attributes": self._attributes.changed(), "own_generators": self._attributes.generator_states()}
        if self._carries_state and self._late_mark is not None:
            carried["dataset"] = pickle.loads(self._late_mark)["dataset"]
        return pickle.dumps(carried) if any(carried.values()) else None

    def _take_over(self, carried: dict[str, Any]) -> None:
        """Leave the dataset as the epoch before did, by reading that epoch's end again.

        The state from after its end would not do: some datasets take it for a new pass, and others for an empty one.
        """
        if "dataset" in carried and self._has_state:
            self._set_epoch(self._start.epoch - 1)
            self._load(carried["dataset"])
            for _ in self.dataset:
                pass
        self._attributes.assign(carried["attributes"])
        self._attributes.set_generator_states(carried["own_generators"])

    def _set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def _open_epoch(self) -> None:
        start, worker = self._start, get_worker_info() if self._is_in_worker else None
        number = worker.id if worker else 0
        # As in a DataLoader, the workers' seeds are one base plus their numbers. Datasets rely on that.
        self._seed = (rng.seed_from([start.seed, start.epoch], "lanes") >> 2) + number
        if worker:
            object.__setattr__(worker, "seed", self._seed)
        host_generators.seed(self._seed)
        if self._has_loaded:
            parts.forget_loaded_states(self._parts)
        self._set_epoch(start.epoch)
        fresh_seed = rng.seed_from([start.own_seed, start.epoch, number], "webdataset") >> 2
        parts.seed_webdataset(self._parts, start.webdataset_seeds, start.epoch, fresh_seed)

    def _read_from(self, number: int, running: int, mark: bytes | None = None) -> None:
        self._late_mark = mark
        self._answers = self._make(number, running, mark)

    def _make(self, number: int, running: int, newest_mark: bytes | None) -> Iterator[Made]:
        """The lane's batches after the first `number`, whose checksum is `running`."""
        first, size, items = number, self._batch_size or 1, iter(self.dataset)
        new_mark, is_exhausted = None, False
        while not is_exhausted:
            if self._has_state and number > first and number % self._batches_between_marks == 0:
                earlier, newest_mark = newest_mark, self._mark(number, running)
                self._late_mark = newest_mark
                # Without a shuffle a resume uses the mark before, so that it has several batches to check.
                new_mark = newest_mark if self._shuffle_buffer else earlier
            block = list(islice(items, 1))
            if block and self._carries_state and self._late_mark is None:
                self._late_mark = self._mark(number, running)
            block += islice(items, self._block_size - 1 if block else 0)
            is_exhausted = len(block) < self._block_size
            if self._shuffle_buffer:
                running = checksum(block[-_CHECKED_ITEMS:], running)
                block = self._shuffled(block, number, self._shuffle_buffer)
            for offset in range(0, len(block) - (size - 1 if self._drop_last else 0), size):
                batch = self._collate(block[offset : offset + size] if self._batch_size else block[offset])
                number, running = number + 1, checksum(batch, running)
                yield Made(batch, running, new_mark)
                new_mark = None

    def _shuffled(self, block: list[Any], number: int, reach: int) -> list[Any]:
        generator = random.Random(f"{self._seed} {number}")
        pieces = (block[offset : offset + reach] for offset in range(0, len(block), reach))
        return [item for piece in pieces for item in generator.sample(piece, len(piece))]

    def _mark(self, number: int, running: int) -> bytes:
        mark = {
            "batches": number,
            "checksum": running,
            "dataset": self.dataset.state_dict(),
            "generators": host_generators.pack(host_generators.get()),
            "own_generators": self._attributes.generator_states(),
        }
        return pickle.dumps(mark)
