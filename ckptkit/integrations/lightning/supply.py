"""All of a trainer's training loaders under `attach`, behind Lightning's CombinedLoader and its fetcher."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ckptkit.errors import warn
from ckptkit.integrations.lightning import private
from ckptkit.integrations.lightning.feed import Feed, feed_for
from ckptkit.state import rng
from ckptkit.state.walk import is_stateful


class Supply:
    """The feeds give batches only from `begin_batches` on, so Lightning's early looks at them use up none."""

    def __init__(self, internals: private.Internals, *, remakes_loaders: bool) -> None:
        self._internals, self._remakes_loaders = internals, remakes_loaders
        self._combined: Any = None
        self._feeds: list[Feed] = []
        self._fetcher: Any = None
        self._fetched = 0
        """The batches that a resumed epoch has had."""

    def take_over(self) -> None:
        """Put feeds in the place of the loaders, whenever Lightning has made some. New ones keep the seeds."""
        if (combined := self._internals["combined_loader"]) is None:
            return
        seeds = dict(enumerate(feed.seed for feed in self._feeds))
        for feed in self._feeds:
            feed.epoch = None
        with rng.left_alone():
            self._feeds = [
                each if isinstance(each, Feed) else feed_for(each, seeds.get(number), is_remade=self._remakes_loaders)
                for number, each in enumerate(combined.flattened)
            ]
        self._combined = combined
        private.read_from(combined, list(self._feeds))

    def hand_back(self) -> None:
        if self._combined is not None:
            private.read_from(self._combined, [feed.loader for feed in self._feeds])
        self._combined, self._feeds, self._fetcher = None, [], None

    def begin_batches(self, own: Callable[[Any], None], fetcher: Any, epoch: int) -> None:
        self._set_epoch(None)
        own(fetcher)
        self._set_epoch(epoch)
        with private.without_prefetch(fetcher):  # a feed knows its last batch
            iter(fetcher)
        fetcher.fetched, self._fetched, self._fetcher = self._fetched, 0, fetcher
        if fetcher.length is None:
            fetcher.iterator = self._noting_end(fetcher.iterator, fetcher)
        else:
            fetcher.done = fetcher.fetched >= fetcher.length

    def end_epoch(self) -> None:
        for feed in self._feeds:
            feed.end_epoch()

    def progress(self) -> dict[str, Any]:
        fetched = 0 if self._fetcher is None else self._fetcher.fetched
        return {"fetched": fetched, "feeds": [feed.progress() for feed in self._feeds]}

    def restore(self, progress: Mapping[str, Any], epoch: int, batches: int) -> int:
        """Go to the position after so many batches of an epoch. Returns their number, in the loaders' present size.

        progress: empty for a checkpoint that Lightning wrote by itself.
        """
        self._set_epoch(epoch)
        saved, feeds = progress.get("feeds", []), self._feeds
        self._fetched = progress.get("fetched", batches) if batches else 0
        if [each["kind"] for each in saved] != [feed.kind for feed in feeds]:
            if saved:
                warn("the training loaders are not those of the checkpoint, so the resume is not exact")
            self._skip(batches, [] if saved else self._internals["loader_states"])
            return batches
        for feed, each in zip(feeds, saved, strict=True):
            feed.restore(each)
        if len(feeds) == 1 and saved[0]["handed_out"] == batches == self._fetched:
            self._fetched = batches = feeds[0].handed_out
        return batches

    def _skip(self, batches: int, states: list[Any]) -> None:
        stateful = [feed for feed in self._feeds if is_stateful(feed.loader)]
        loaded = stateful if batches and len(stateful) == len(states) else []
        for feed, state in zip(loaded, states, strict=False):
            feed.loader.load_state_dict(state)
        cycles = len(self._feeds) > 1 and private.mode_of(self._combined) == "max_size_cycle"
        for feed in self._feeds:
            if batches and feed not in loaded:
                feed.skip(batches, cycles=cycles)

    def _set_epoch(self, epoch: int | None) -> None:
        for feed in self._feeds:
            feed.epoch = epoch

    def _noting_end(self, batches: Iterator[Any], fetcher: Any) -> Iterator[Any]:
        enough = any if private.mode_of(self._combined) == "min_size" else all
        while (batch := next(batches, None)) is not None:  # a for loop would start the CombinedLoader again
            fetcher.done = enough(feed.has_ended for feed in self._feeds)
            yield batch
