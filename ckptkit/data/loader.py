"""ResumableLoader: a DataLoader that, as an entry of the state, resumes at the next batch."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from ckptkit.data.indexed import Indexed
from ckptkit.data.stream import IfLost, Stream
from ckptkit.data.tickets import Position
from ckptkit.state import framework_loaders


class ResumableLoader:
    """Wraps a DataLoader, so that as an entry of the state it resumes at the next batch.

    seed: decides the order and the random augmentation. By default it is drawn from torch's generator.
    shuffle_buffer: for an iterable dataset, shuffle within this many items in each worker. None of them is saved.
    exact: if False, a restore warns where it would raise. An iterable dataset whose position can't be restored then
        begins its next epoch, and a Subset that has been drawn anew goes on with its new examples.
    """

    def __init__(
        self, loader: DataLoader[Any], *, seed: int | None = None, shuffle_buffer: int | None = None, exact: bool = True
    ) -> None:
        self._framework = framework_loaders.framework_of(loader)
        _check_loader(loader := self._framework.loader)
        seed, shuffle_buffer = _integer("seed", seed), _integer("shuffle_buffer", shuffle_buffer)
        if shuffle_buffer is not None and shuffle_buffer < 1:
            raise ValueError(f"shuffle_buffer must be at least 1, not {shuffle_buffer}")
        if not isinstance(exact, bool):
            raise TypeError(f"exact must be True or False, not {exact!r}")
        self._source: Indexed | Stream
        if isinstance(loader.dataset, IterableDataset):
            self._source = Stream(self._framework, seed, shuffle_buffer, IfLost.RAISE if exact else IfLost.NEXT_EPOCH)
        elif shuffle_buffer is None:
            self._source = Indexed(self._framework, seed, exact)
        else:
            raise ValueError("shuffle_buffer is for an iterable dataset: give this one's DataLoader shuffle=True")
        self._epoch = 0
        if not self._source.is_split:
            framework_loaders.refuse_in_prepare(self)

    @property
    def epoch(self) -> int:
        """The epoch in progress, counted from 0; between two, the next."""
        return self._epoch

    def __len__(self) -> int:
        return len(self._framework.loader)

    def __iter__(self) -> Iterator[Any]:
        """The rest of the epoch. After a `break`, the next loop goes on where this one stopped."""
        with self._framework.epoch():
            yield from self._rest_of_epoch()

    def _rest_of_epoch(self) -> Iterator[Any]:
        source, expected = self._source, None
        while True:
            if source.position != expected:  # the first batch, or a restore has moved it
                batches = source.rest_of_epoch()
            self._epoch = source.position.epoch
            if (following := next(batches, None)) is None:
                break
            (batch, is_last), expected = following, source.position
            yield self._framework.deliver(batch, is_last)
            if is_last and source.position == expected:
                break
        self._epoch = source.position.epoch

    def cycle(self) -> Iterator[Any]:
        """Batches without end. Nothing is loaded before the first is asked for."""
        while True:
            is_empty = self._source.position.batch == 0
            for batch in self:
                is_empty = False
                yield batch
            if is_empty:
                raise ValueError("the loader gives no batch: is the dataset smaller than a batch, with drop_last?")

    def state_dict(self) -> dict[str, Any]:
        """The loader's seed and position.

        The position counts the batches that were handed out, not those that workers have prepared.
        """
        return self._source.later_state()()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._source.load_state_dict(state)
        self._epoch = self._source.position.epoch


def lenient_loader(
    loader: DataLoader[Any], *, seed: int | None = None, may_be_redrawn: bool = False
) -> ResumableLoader:
    """A ResumableLoader that the user did not ask for, and which therefore refuses no stream.

    A stream that can't be brought to its position starts again within the same epoch, with a warning.
    may_be_redrawn: whether a Subset is meant to get other examples from time to time.
    """
    resumable = ResumableLoader(loader, seed=seed, exact=not may_be_redrawn)
    if isinstance(resumable._source, Stream):
        resumable._source.if_lost = IfLost.SAME_EPOCH
    return resumable


def is_stream(loader: ResumableLoader) -> bool:
    return isinstance(loader._source, Stream)


def may_remember(loader: ResumableLoader) -> bool:
    """Whether a stream that a plain DataLoader started again might go on from where its last pass was left."""
    return isinstance(loader._source, Stream) and loader._source.may_remember()


def position_of(loader: ResumableLoader) -> Position:
    return loader._source.position


def move_to(loader: ResumableLoader, epoch: int, batch: int = 0) -> None:
    """For a framework that counts epochs itself. A stream can only be moved to the start of one."""
    source, loader._epoch = loader._source, epoch
    position = Position(source.position.seed, epoch, batch)
    if isinstance(source, Indexed):
        source.position = position
    elif source.position != position:
        assert batch == 0
        source.begin(position)


def later_state(loader: ResumableLoader) -> Callable[[], dict[str, Any]]:
    """What gives the loader's present `state_dict()` at any later time. It is cheap enough for every batch."""
    return loader._source.later_state()


def _integer(name: str, value: Any) -> int | None:
    if value is not None and (isinstance(value, bool) or not hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    return None if value is None else int(value)


def _check_loader(loader: Any) -> None:
    if not isinstance(loader, DataLoader):
        raise TypeError(f"ResumableLoader wraps a DataLoader, not a {type(loader).__name__}")
    if hasattr(loader, "state_dict"):
        raise TypeError(
            f"a {type(loader).__name__} keeps its own position: put it in the state as it is, or wrap a DataLoader"
        )
    if isinstance(loader.dataset, IterDataPipe):
        raise TypeError("a DataPipe is split and seeded by its DataLoader, which ResumableLoader would bypass")
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise TypeError(f"{type(loader).__name__} has its own __iter__, which ResumableLoader would bypass")
