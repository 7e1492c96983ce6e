"""The batches of an iterable dataset: its lanes in turn, and the position that they have together."""

import gc
import pickle
from collections.abc import Callable, Iterator, Mapping
from enum import Enum, auto
from itertools import cycle
from typing import Any

import torch

from ckptkit.data import parts
from ckptkit.data.lane import CATCH_UP, MAKE, PASS, Bookmark, Ended, Lane, Made, Start
from ckptkit.data.tickets import Position, draw_seed, ticket_loader
from ckptkit.errors import StateMismatchError, logger, warn
from ckptkit.state import loaders, rng
from ckptkit.state.framework_loaders import Framework
from ckptkit.state.parallelism import rank_and_size
from ckptkit.storage.progress import Meter

_PICKLED = ("mark", "carried")


class IfLost(Enum):
    """What a restore does when a stream's position means nothing."""

    RAISE = auto()
    NEXT_EPOCH = auto()
    SAME_EPOCH = auto()
    """For a framework that counts the epochs itself: the stream starts again within the epoch."""


class _PositionLostError(StateMismatchError):
    """A stream can't be brought to its position, for the reason given."""


class _Tickets:
    """The inner loader's sampler. It goes round the lanes as the loader goes round its workers."""

    def __init__(self) -> None:
        self.starts: list[Start] = []
        self.first_turn = 0
        self.is_catching_up = False

    def __iter__(self) -> Iterator[Any]:
        yield from self.starts
        while self.is_catching_up:
            yield from [CATCH_UP] * len(self.starts)
        yield from [PASS] * self.first_turn
        while True:
            yield MAKE


class _Pass:
    """One epoch's answers from the lanes. It reads a batch ahead, to know the last one for what it is."""

    def __init__(self, answers: Iterator[Any], lanes: int) -> None:
        self.answers = zip(cycle(range(lanes)), answers)
        self.carried: dict[int, bytes | None] = {}
        """By lane, for those that have ended."""
        self._lanes = lanes
        self._ahead: tuple[int, Made] | None = None

    def take(self) -> tuple[int, Made, bool] | None:
        """A batch with its lane, and whether it is the last. None if the epoch has no more."""
        if (present := self._ahead or self._read()) is None:
            return None
        self._ahead = self._read()
        return *present, self._ahead is None

    def _read(self) -> tuple[int, Made] | None:
        while len(self.carried) < self._lanes:
            lane, answer = next(self.answers)
            if isinstance(answer, Made):
                return lane, answer
            if isinstance(answer, Ended):
                self.carried[lane] = answer.carried
        return None


class Stream:
    """A ResumableLoader's source of batches for an iterable dataset."""

    def __init__(self, framework: Framework, seed: int | None, shuffle_buffer: int | None, if_lost: IfLost) -> None:
        self._loader = loader = framework.loader
        self._shuffle_buffer, self.if_lost = shuffle_buffer, if_lost
        self._is_common = parts.is_cut_by_accelerate(loader.dataset)
        found = parts.parts_of(loader.dataset)
        self._rank = None if self._is_common else parts.declared_rank(found)
        self.is_split = self._is_common or self._rank is not None
        if seed is None:
            seed = draw_seed(loader.generator)
            seed = framework.common_seed(seed) if self._is_common else seed
        self.position = Position(seed, 0, 0)
        self._webdataset_seeds = parts.webdataset_seeds(found)
        self._bookmarks = [Bookmark()] * max(1, loader.num_workers)
        self._turn = 0
        """The lane that gives the next batch, unless it has ended."""
        self._lane, self._tickets = Lane(loader, shuffle_buffer), _Tickets()
        self._inner: Any = None
        """None whenever the lanes are not where the bookmarks say."""
        self._pass: _Pass | None = None

    def rest_of_epoch(self) -> Iterator[tuple[Any, bool]]:
        """Each batch, and whether it is the last. `position` moves past a batch as it is given."""
        while True:
            seed, epoch, number = self.position
            try:
                self._pass = self._pass or self._open()
                taken = self._pass.take()
            except BaseException:
                self._drop_workers()
                raise
            if taken is None:
                self._end_epoch(self._pass.carried)
                return
            lane, made, is_last = taken
            if is_last:
                self._end_epoch(self._pass.carried)
            else:
                old = self._bookmarks[lane]
                first = old.first_checksum if old.batches else made.checksum
                self._bookmarks[lane] = Bookmark(
                    old.batches + 1, made.checksum, first, made.mark or old.mark, old.carried
                )
                self._turn = (lane + 1) % len(self._bookmarks)
                self.position = Position(seed, epoch, number + 1)
            yield made.batch, is_last

    def later_state(self) -> Callable[[], dict[str, Any]]:
        def state() -> dict[str, Any]:
            lanes = {number: _converted(each._asdict(), pickle.loads) for number, each in enumerate(bookmarks)}
            stream = {"cut": self._cut(), "turn": turn, "lanes": lanes, "webdataset_seeds": self._webdataset_seeds}
            return {**position._asdict(), "batches": None, "stream": stream}

        position, turn, bookmarks = self.position, self._turn, tuple(self._bookmarks)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to the saved position now, so that it is the restore which raises if that can't be done."""
        position, saved = Position.saved_in(state), state.get("stream")
        try:
            if saved is None:
                raise _PositionLostError("it was saved with a map-style dataset")
            self._go_to(position, saved)
        except Exception as error:
            self._drop_workers()
            # A replay buffer may be empty at a restore, and raise anything.
            if not isinstance(error, _PositionLostError) and self.if_lost is not IfLost.SAME_EPOCH:
                raise
            self._give_up(position, error)

    def _cut(self) -> dict[str, Any]:
        """What decides which items make a batch."""
        return {
            "the number of ranks": rank_and_size()[1],
            "num_workers": self._loader.num_workers,
            "batch_size": self._loader.batch_size,
            "shuffle_buffer": self._shuffle_buffer,
        }

    def _go_to(self, position: Position, saved: Mapping[str, Any]) -> None:
        changes = [
            f"{name} was {saved['cut'][name]} and is {now}"
            for name, now in self._cut().items()
            if saved["cut"][name] != now
        ]
        if changes and position[1:] != (0, 0):
            raise _PositionLostError(f"{', '.join(changes)}, so the stream is cut differently")
        self.begin(position)
        self._webdataset_seeds = dict(saved["webdataset_seeds"])
        if not changes:
            self._turn = saved["turn"]
            self._bookmarks = [Bookmark(**_converted(each, pickle.dumps)) for each in saved["lanes"].values()]
        if position.batch:
            self._pass = self._open()

    def _give_up(self, position: Position, reason: Exception) -> None:
        problem = f"the stream can't go on after batch {position.batch:,} of epoch {position.epoch}: {reason}"
        if self.if_lost is IfLost.RAISE:
            raise StateMismatchError(
                f"{problem}. Undo that change, or begin the next epoch with ResumableLoader(..., exact=False)"
            ) from None
        if self.if_lost is IfLost.NEXT_EPOCH:
            seed, epoch = self.position.seed, position.epoch + bool(position.batch)
        else:  # with another seed, or a stream that draws its items would repeat its draws
            seed, epoch = rng.seed_from(position, "again") >> 11, position.epoch
        self.begin(Position(seed, epoch, 0))
        is_own = self.if_lost is IfLost.NEXT_EPOCH
        outcome = f"starts epoch {epoch} from its beginning" if is_own else "goes on as it would without ckptkit"
        warn(f"{problem}. It {outcome}, so some data may be repeated or left out")

    def begin(self, position: Position) -> None:
        self._drop_workers()
        self.position, self._turn, self._bookmarks = position, 0, [Bookmark()] * len(self._bookmarks)

    def may_remember(self) -> bool:
        return self._lane.may_remember()

    def _drop_workers(self) -> None:
        self._pass = self._inner = None
        self._lane.close()

    def __del__(self) -> None:
        if hasattr(self, "_lane"):
            self._lane.close()

    def _end_epoch(self, carried: Mapping[int, bytes | None]) -> None:
        self.position = Position(self.position.seed, self.position.epoch + 1, 0)
        self._bookmarks = [Bookmark(carried=carried[lane]) for lane in range(len(self._bookmarks))]
        self._pass, self._turn = None, 0

    def _open(self) -> _Pass:
        """Start the epoch in every lane, and wait until each is at its bookmark."""
        seed, epoch, number = self.position
        follows_on = self._inner is not None
        own_rank = 0 if self._is_common else rank_and_size()[0]
        lane_seed, own_seed = rng.seed_from([seed, self._rank], "rank"), rng.seed_from([seed, own_rank], "rank")
        tickets = self._tickets
        tickets.starts = [
            Start(lane_seed, own_seed, epoch, self._webdataset_seeds, each, follows_on) for each in self._bookmarks
        ]
        tickets.first_turn, tickets.is_catching_up = self._turn, number > 0
        if self._inner is None:
            self._inner = ticket_loader(self._loader, self._lane, tickets)
        # It seeds what worker_init_fn sees. Persistent workers run that once, in whichever epoch they start.
        for_workers = rng.seed_from([lane_seed, 0 if self._loader.persistent_workers else epoch], "workers")
        self._inner.generator = torch.Generator(torch.get_default_device()).manual_seed(for_workers)
        if self._loader.num_workers and hasattr(self._loader.dataset, "set_epoch"):
            self._loader.dataset.set_epoch(epoch)
        opened = _Pass(iter(self._inner), len(self._bookmarks))
        if number:
            self._await_lanes(opened)
            tickets.is_catching_up = False
        return opened

    def _await_lanes(self, opened: _Pass) -> None:
        _, epoch, number = self.position
        done, has_told = [0] * len(self._bookmarks), False
        arrived: set[int] = set()
        is_leader = rank_and_size()[0] == 0
        shown = None if is_leader else False
        with Meter("Reading the stream again", shown, loaders.report_progress, counts_bytes=False) as meter:
            meter.expect(number)
            while len(arrived) < len(done):
                lane, progress = next(opened.answers)
                if progress.is_lost:
                    raise _PositionLostError(
                        "read again, it gives other batches. Its data has changed, or it depends on something other "
                        "than the global generators and set_epoch, such as a shuffle without a seed or the timing of "
                        "threads"
                    )
                if progress.is_read_again and not has_told:
                    has_told = True
                    logger.warning(
                        "reading %s batches of epoch %d again to find the stream's position. It resumes at once if "
                        "the dataset has a state_dict and load_state_dict that cover all it holds, and any shuffling "
                        "is left to ResumableLoader(..., shuffle_buffer=N)",
                        f"{number:,}",
                        epoch,
                    )
                if has_told and not gc.isenabled():  # a restore pauses the collector, and this may take hours
                    gc.collect(1)
                meter.advance(progress.batches - done[lane])
                done[lane] = progress.batches
                if progress.has_arrived:
                    arrived.add(lane)


def _converted(bookmark: Mapping[str, Any], convert: Any) -> dict[str, Any]:
    """A bookmark's fields, with those that travel as pickles put through `convert`."""
    return {name: convert(each) if name in _PICKLED and each is not None else each for name, each in bookmark.items()}
