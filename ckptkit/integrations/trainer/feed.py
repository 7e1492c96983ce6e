"""Trainer's training loader under `attach`: it knows its position, and a resume goes straight there."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from accelerate import skip_first_batches
from accelerate.data_loader import DataLoaderDispatcher
from accelerate.utils import concatenate, find_batch_size

from ckptkit.data.loader import ResumableLoader, is_stream, later_state, lenient_loader, move_to, position_of
from ckptkit.errors import warn
from ckptkit.integrations.trainer import private
from ckptkit.state import loaders, rng


def feed_for(loader: Any) -> "Feed":
    try:
        with rng.left_alone():  # a loader draws its seed, and dropout is to be that of a plain Trainer
            if isinstance(loader, ResumableLoader):
                return _ResumableFeed(loader, loader)
            if isinstance(loader, DataLoaderDispatcher):
                return _DispatchedFeed(loader)
            return _ResumableFeed(loader, lenient_loader(loader))
    except TypeError as refusal:
        return _SkippingFeed(loader, str(refusal))


class Feed:
    """Stands for the loader that Trainer made. A subclass says how to reach a position."""

    def __init__(self, loader: Any) -> None:
        self.is_dry = False
        """Whether the run has finished. Trainer would train one more step."""
        self.on_resuming_epoch: Callable[[], None] = lambda: None
        """Called once, at the first batch, if that lies in the middle of an epoch."""
        self._loader = loader
        self._epoch = self._to_skip = self._handed_out = 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def skip(self, batches: int) -> None:
        self._to_skip = batches

    @property
    def has_ended_epoch(self) -> bool:
        """Whether the batch that was handed out last was its epoch's last."""
        try:
            return self._handed_out >= len(self._loader)
        except (TypeError, NotImplementedError):
            return False

    def end_epoch(self) -> None:
        """Trainer is done with the epoch, even if it has batches left."""
        self._handed_out = 0

    def progress(self) -> dict[str, Any]:
        return {}

    def restore(self, progress: Mapping[str, Any]) -> None:
        """Take over what `progress` gave. Without it, the position is the one that Trainer works out."""

    def __iter__(self) -> Iterator[Any]:
        if self.is_dry:
            return
        to_skip, self._to_skip = self._to_skip, 0
        on_resuming, self.on_resuming_epoch = self.on_resuming_epoch, lambda: None
        for number, batch in enumerate(self._rest_of_epoch(to_skip)):
            if number == 0 and self._handed_out:
                on_resuming()
            self._handed_out += 1
            yield batch

    def _rest_of_epoch(self, to_skip: int) -> Iterator[Any]:
        """It sets the number of batches that were handed out before."""
        raise NotImplementedError


class _SkippingFeed(Feed):
    """A loader that ResumableLoader can't follow. It resumes as under a plain Trainer."""

    def __init__(self, loader: Any, reason: str) -> None:
        super().__init__(loader)
        self._reason = reason

    def _rest_of_epoch(self, to_skip: int) -> Iterator[Any]:
        loader, self._handed_out = self._loader, to_skip
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(self._epoch)
        if to_skip:
            warn(f"Trainer skips {to_skip:,} batches by itself, so random augmentation may differ: {self._reason}")
            is_prepared = hasattr(loader, "base_dataloader")
            loader = skip_first_batches(loader, to_skip) if is_prepared else islice(loader, to_skip, None)
        yield from loader


class _ResumableFeed(Feed):
    """A map-style dataset stands where Trainer says, and a stream where its saved state says."""

    def __init__(self, loader: Any, source: ResumableLoader) -> None:
        super().__init__(loader)
        self._source = source
        self._knows_position = self._is_at_end = self._has_begun = False

    @property
    def has_ended_epoch(self) -> bool:
        return self._is_at_end or super().has_ended_epoch

    def end_epoch(self) -> None:
        super().end_epoch()
        if (position := position_of(self._source)).batch:
            move_to(self._source, position.epoch + 1)
        self._is_at_end = False

    def progress(self) -> dict[str, Any]:
        return {"handed_out": self._handed_out, "loader": self._source.state_dict()}

    def restore(self, progress: Mapping[str, Any]) -> None:
        if not progress:
            return
        self._has_begun, self._knows_position = True, is_stream(self._source)
        self._handed_out = progress["handed_out"]
        if self._knows_position or "stream" not in progress["loader"]:
            self._load(progress["loader"] | ({} if self._knows_position else {"batches": None}))

    def _load(self, state: Mapping[str, Any]) -> None:
        self._source.load_state_dict(state)
        # A stream that has lost its position stands at the start of the epoch, and Trainer would skip so many.
        is_lost = position_of(self._source)[1:] == (state["epoch"], 0)
        for _ in islice(self._source, state["batch"] if is_lost else 0):
            loaders.report_progress()

    def _rest_of_epoch(self, to_skip: int) -> Iterator[Any]:
        if not self._knows_position:
            self._seek(to_skip)
        if self._handed_out == 0:
            self._draw_as_a_plain_loader()
        self._is_at_end, self._has_begun = False, True
        return self._batches()

    def _batches(self) -> Iterator[Any]:
        for batch in self._source:
            self._is_at_end = position_of(self._source).batch == 0
            yield batch

    def _seek(self, to_skip: int) -> None:
        self._handed_out, self._knows_position = to_skip, is_stream(self._source)
        if not self._knows_position:
            move_to(self._source, self._epoch, to_skip * self._batches_at_once())
            return
        move_to(self._source, self._epoch)
        self._handed_out = 0
        while to_skip:  # Trainer counts a stream's batches from the start of the run
            before = to_skip
            for _ in islice(self._batches(), to_skip):
                to_skip, self._handed_out = to_skip - 1, self._handed_out + 1
            if self._is_at_end:
                self.end_epoch()
            if to_skip == before:
                break

    def _batches_at_once(self) -> int:
        return 1

    def _draw_as_a_plain_loader(self) -> None:
        """A DataLoader draws a number when it starts. With that, dropout goes on alike with and without `attach`."""
        is_running = self._has_begun and getattr(self._loader, "persistent_workers", False)
        if getattr(self._loader, "generator", True) is None and not is_running:
            torch.empty((), dtype=torch.int64).random_()


class _DispatchedFeed(_ResumableFeed):
    """Accelerate's default for a stream: rank 0 reads for all ranks, a batch ahead of what they are given."""

    def __init__(self, dispatcher: Any) -> None:
        super().__init__(dispatcher, lenient_loader(dispatcher.base_dataloader))
        self._inner = dispatcher.base_dataloader = _Inner(dispatcher.base_dataloader, self._read)
        self._ranks, self._is_reader = dispatcher.state.num_processes, dispatcher.state.process_index == 0
        self._ahead: deque[Callable[[], dict[str, Any]]] = deque()
        """The source's state after each batch that has been read and not yet handed out."""
        self._state = later_state(self._source)
        self._running: Iterator[Any] | None = None
        self._filling: Any = None
        """The epoch's first examples, with which Accelerate fills up its last batch."""

    def end_epoch(self) -> None:
        super().end_epoch()
        self._ahead.clear()
        self._state, self._running, self._filling = later_state(self._source), None, None

    def progress(self) -> dict[str, Any]:
        return {"handed_out": self._handed_out, "loader": self._state(), "filling": self._filling}

    def restore(self, progress: Mapping[str, Any]) -> None:
        super().restore(progress)
        self._state, self._filling = later_state(self._source), progress.get("filling")

    def _load(self, state: Mapping[str, Any]) -> None:
        if self._is_reader:
            super()._load(state)

    def _batches_at_once(self) -> int:
        return 1 if self._loader.split_batches or getattr(self._loader, "submesh_tp", None) else self._ranks

    def _batches(self) -> Iterator[Any]:
        if self._running is None:
            self._loader.iteration = position_of(self._source).epoch
            self._running = iter(self._loader)
        while (batch := next(self._running, None)) is not None:
            self._is_at_end = self._loader.end_of_dataloader
            for _ in range(min(self._batches_at_once(), len(self._ahead))):
                self._state = self._ahead.popleft()
            yield batch

    def _read(self) -> Iterator[Any]:
        examples, dispatcher = 0, self._loader
        fills = self._ranks > 1 and not private.drops_last(dispatcher)
        for batch in self._source:
            self._ahead.append(later_state(self._source))
            if fills:
                size = find_batch_size(batch)
                examples += size
                if (known := 0 if self._filling is None else find_batch_size(self._filling)) < self._ranks:
                    first = self._cut(batch, self._ranks - known)
                    self._filling = concatenate([self._filling, first]) if known else first
                # Accelerate would take them from the first batch since the resume.
                if position_of(self._source).batch == 0 and (lacking := -examples % self._ranks):
                    batch = concatenate([batch, self._cut(self._filling, lacking)])
            yield batch

    def _cut(self, batch: Any, count: int) -> Any:
        return self._loader.slice_fn(batch, slice(0, count), process_index=0, num_processes=self._ranks)


class _Inner:
    """The DataLoader inside a dispatcher, with other batches."""

    def __init__(self, loader: Any, batches: Callable[[], Iterator[Any]]) -> None:
        self._loader, self._batches = loader, batches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return self._batches()
