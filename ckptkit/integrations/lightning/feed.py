"""One of Lightning's training loaders under `attach`: it knows its position, and a resume goes there."""

import copy
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import torch

from ckptkit.data.loader import ResumableLoader, is_stream, lenient_loader, may_remember, move_to, position_of
from ckptkit.state import loaders, rng
from ckptkit.state.walk import is_stateful

Batches = Iterator[tuple[Any, bool]]
"""Each batch, and whether it is the last of its pass."""

_END = object()


def feed_for(loader: Any, seed: int | None, *, is_remade: bool) -> "Feed":
    """The feed for one of Lightning's loaders. It may draw from the global generators.

    is_remade: whether Lightning asks the user for new loaders between epochs.
    """
    if isinstance(loader, ResumableLoader):
        return _UsersResumableFeed(loader)
    if is_stateful(loader):
        return _StatefulFeed(loader)
    try:
        source = lenient_loader(loader, seed=seed, may_be_redrawn=is_remade)
    except TypeError:
        return _RereadFeed(loader)
    return _StreamFeed(loader, source) if is_stream(source) else _IndexedFeed(loader, source, is_remade)


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def set_generators(states: Mapping[str, Any]) -> None:
    rng.plan_globals(dict(states), lambda note: None)()


class Feed:
    """Stands for a loader. An epoch has one pass over it, or several if it is the shorter of two."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.seed: int | None = None
        self.epoch: int | None = None
        """None while Lightning only looks at the loader, which then gives nothing."""
        self.handed_out = self._passes = 0
        self._is_at_end = False
        self._resumed: Batches | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if self.epoch is None:
            return iter(())
        batches, self._resumed = self._resumed, None
        return self._counted(self._next_pass() if batches is None else batches)

    @property
    def has_ended(self) -> bool:
        """Whether this epoch has had all of its batches."""
        return self._is_at_end or self._passes > 1

    def end_epoch(self) -> None:
        """Lightning is done with the epoch, even if it has batches left."""
        self.handed_out, self._passes, self._is_at_end, self._resumed = 0, 0, False, None

    def progress(self) -> dict[str, Any]:
        counts = {"passes": self._passes, "handed_out": self.handed_out, "is_at_end": self._is_at_end}
        return {"kind": self.kind, "seed": self.seed, **counts, **self._progress()}

    def restore(self, progress: Mapping[str, Any]) -> None:
        """Take over what `progress` gave. It may change the global generators."""
        self._passes, self.handed_out, self._is_at_end = (progress[n] for n in ("passes", "handed_out", "is_at_end"))
        self.seed = progress["seed"]
        rest = self._restore(progress)
        self._resumed = None if not self._passes else iter(()) if self._is_at_end else rest

    def skip(self, count: int, *, cycles: bool) -> None:
        """Go to where Lightning says that it stands. It may change the global generators."""
        if cycles and (length := length_of(self.loader)):
            self._passes, count = divmod(count, length)
        self._resumed = self._skip(count)

    @property
    def kind(self) -> str:
        return type(self).__name__.strip("_")

    def _skip(self, count: int) -> Batches:
        batches = self._next_pass()
        for _ in islice(self._counted(batches), count):
            loaders.report_progress()
        return batches

    def _next_pass(self) -> Batches:
        self.handed_out, self._passes, self._is_at_end = 0, self._passes + 1, False
        return self._begin_pass()

    def _counted(self, batches: Batches) -> Iterator[Any]:
        for batch, self._is_at_end in batches:
            self.handed_out += 1
            yield batch

    def _begin_pass(self) -> Batches:
        raise NotImplementedError

    def _progress(self) -> dict[str, Any]:
        raise NotImplementedError

    def _restore(self, progress: Mapping[str, Any]) -> Batches:
        """Returns the rest of the pass, which is used only if there is one."""
        raise NotImplementedError


def _batches_of(source: ResumableLoader) -> Batches:
    return ((batch, position_of(source).batch == 0) for batch in source)


class _WrappedFeed(Feed):
    """A DataLoader that is read through a ResumableLoader."""

    def __init__(self, loader: Any, source: ResumableLoader) -> None:
        super().__init__(loader)
        self._source, self.seed = source, position_of(source).seed

    def _next_pass(self) -> Batches:
        # A DataLoader draws a number when it starts. With that, dropout goes on alike with and without `attach`.
        if self.loader.generator is None and not (self.loader.persistent_workers and (self.epoch or self._passes)):
            torch.empty((), dtype=torch.int64).random_()
        return super()._next_pass()


class _IndexedFeed(_WrappedFeed):
    """A map-style dataset. Its batches follow from the seed, the epoch and the number of the pass."""

    def __init__(self, loader: Any, source: ResumableLoader, is_remade: bool) -> None:
        super().__init__(loader, source)
        self._is_remade = is_remade

    def _begin_pass(self) -> Batches:
        return self._from(0, None)

    def _skip(self, count: int) -> Batches:
        self._passes += 1
        return self._from(count, None)

    def _progress(self) -> dict[str, Any]:
        is_done_with = self._is_remade and not self._passes
        subset = None if is_done_with else self._source.state_dict().get("subset")
        return {"batches": length_of(self.loader), "subset": subset}

    def _restore(self, progress: Mapping[str, Any]) -> Batches:
        return self._from(self.handed_out, progress["batches"], progress["subset"])

    def _from(self, batch: int, out_of: int | None, subset: Any = None) -> Batches:
        seed = self.seed if self._passes <= 1 else rng.seed_from([self.seed, self._passes], "pass")
        position = {"seed": seed, "epoch": self.epoch, "batch": batch}
        self._source.load_state_dict({**position, "batches": out_of, "subset": subset})
        self.handed_out = position_of(self._source).batch
        return _batches_of(self._source)


class _StreamFeed(_WrappedFeed):
    """An iterable dataset. After an epoch that left it unfinished it starts again, unless it keeps its own place."""

    def __init__(self, loader: Any, source: ResumableLoader) -> None:
        super().__init__(loader, source)
        self._is_left_over = False
        """Whether the stream is in a pass that an earlier epoch began. Its end is not this epoch's end."""

    def end_epoch(self) -> None:
        super().end_epoch()
        if (position := position_of(self._source)).batch and not may_remember(self._source):
            move_to(self._source, position.epoch + 1)
        self._is_left_over = position_of(self._source).batch > 0

    def _begin_pass(self) -> Batches:
        if not position_of(self._source).batch:
            move_to(self._source, max(self.epoch or 0, position_of(self._source).epoch))
        return self._batches()

    def _batches(self) -> Batches:
        if self._is_left_over:
            for batch, is_last in _batches_of(self._source):
                self._is_left_over = not is_last
                yield batch, False
        yield from _batches_of(self._source)

    def _progress(self) -> dict[str, Any]:
        return {"state": self._source.state_dict(), "is_left_over": self._is_left_over}

    def _restore(self, progress: Mapping[str, Any]) -> Batches:
        self._source.load_state_dict(progress["state"])
        self._is_left_over = progress["is_left_over"]
        return self._batches()


class _KeepsState(Feed):
    """A loader with a state of its own, which Lightning's own checkpoints go on holding."""

    def state_dict(self) -> Any:
        return self.loader.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.loader.load_state_dict(state)


class _UsersResumableFeed(_KeepsState):
    def _begin_pass(self) -> Batches:
        return _batches_of(self.loader)

    def _progress(self) -> dict[str, Any]:
        return {"state": self.loader.state_dict()}

    def _restore(self, progress: Mapping[str, Any]) -> Batches:
        self.loader.load_state_dict(progress["state"])
        return _batches_of(self.loader)


class _RereadFeed(Feed):
    """Any other iterable. A resume begins its pass as it was begun, and reads up to the position.

    One without a length is read a batch ahead, to know the last one, and a resume makes that batch again.
    """

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._at_start: dict[str, Any] | None = None
        self._before_next: dict[str, Any] | None = None
        """What `_bookmark` gave before the batch that has been read ahead."""
        self._is_exhausted = False

    def _begin_pass(self) -> Batches:
        self._at_start = rng.capture_globals()
        return self._rest(iter(self.loader))

    def _rest(self, batches: Iterator[Any]) -> Batches:
        if (length := length_of(self.loader)) is not None:
            return ((batch, number == length) for number, batch in enumerate(batches, self.handed_out + 1))
        return self._one_ahead(batches, next(batches, _END))

    def _one_ahead(self, batches: Iterator[Any], following: Any) -> Batches:
        while following is not _END:
            self._before_next = self._bookmark()
            batch, following = following, next(batches, _END)
            if following is _END:
                self._before_next, self._is_exhausted = None, True
            yield batch, following is _END

    def _bookmark(self) -> dict[str, Any]:
        return {"generators": rng.capture_globals()}

    def _progress(self) -> dict[str, Any]:
        return {"at_start": self._at_start, **(self._before_next or {})} if self._passes else {}

    def _restore(self, progress: Mapping[str, Any]) -> Batches:
        self._at_start = progress.get("at_start")
        if self._at_start is None or self._is_at_end:
            return iter(())
        set_generators(self._at_start)
        for _ in islice(batches := iter(self.loader), self.handed_out):
            loaders.report_progress()
        return self._go_on(batches, progress)

    def _go_on(self, batches: Iterator[Any], progress: Mapping[str, Any]) -> Batches:
        if "generators" in progress:
            set_generators(progress["generators"])
        return self._rest(batches)


class _StatefulFeed(_KeepsState, _RereadFeed):
    """A loader with `state_dict`, such as torchdata's. Each rank keeps its own state, and nothing is read again."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._has_begun = False

    def end_epoch(self) -> None:
        self._before_next = None
        super().end_epoch()

    def _begin_pass(self) -> Batches:
        self._has_begun, self._is_exhausted = True, False
        return self._rest(iter(self.loader))

    def _bookmark(self) -> dict[str, Any]:
        return {**super()._bookmark(), "state": copy.deepcopy(self.loader.state_dict())}

    def _progress(self) -> dict[str, Any]:
        if not self._has_begun:  # asking would start it
            return {}
        return {"is_exhausted": self._is_exhausted, **(self._before_next or {"state": self.loader.state_dict()})}

    def _restore(self, progress: Mapping[str, Any]) -> Batches:
        if "state" not in progress:
            return iter(())
        self._has_begun, self._is_exhausted = True, progress["is_exhausted"]
        loaders.load_into(self.loader, progress["state"])
        if self._is_exhausted:
            return iter(())
        batches = iter(self.loader)  # also between epochs, or the next epoch would be the empty rest of this one
        return self._go_on(batches, progress) if self._passes else iter(())
