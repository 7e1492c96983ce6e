"""Data loaders as entries of a state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils.data import DataLoader

from ckptkit.errors import UnsupportedStateError
from ckptkit.state import framework_loaders
from ckptkit.state.libraries import is_instance
from ckptkit.state.walk import Path, is_stateful, show

_on_progress: ContextVar[Callable[[], None]] = ContextVar("on_progress", default=lambda: None)


@contextmanager
def reporting_to(on_progress: Callable[[], None]) -> Iterator[None]:
    """Within this block, a loader that reads its stream again keeps calling `on_progress`, so that other ranks wait."""
    token = _on_progress.set(on_progress)
    try:
        yield
    finally:
        _on_progress.reset(token)


def report_progress() -> None:
    _on_progress.get()()


def refuse_bare(value: Any, path: Path) -> None:
    """Raise for a DataLoader that needs a ResumableLoader in its place: it keeps no position, or a wrong one."""
    inner = framework_loaders.plain_loader(value)
    if not isinstance(inner, DataLoader):
        return
    if not is_stateful(inner):
        raise UnsupportedStateError(
            f"{show(path)} is a DataLoader, which does not know its position: "
            "wrap it as ckptkit.ResumableLoader(loader)"
        )
    if size := unsaved_shuffle_buffer(inner.dataset):
        raise UnsupportedStateError(
            f"{show(path)} would lose examples at a resume, since the `datasets` library leaves the buffer of "
            "shuffle() out of its state. Put ckptkit.ResumableLoader(DataLoader(dataset, ...)) in its place. For a "
            f"fast resume, give that shuffle_buffer={size} too, and shuffle only the shards, with buffer_size=1 "
            "and max_buffer_input_shards=1"
        )


def is_of_datasets_library(dataset: Any) -> bool:
    return is_instance(dataset, "datasets.iterable_dataset", "IterableDataset")


def unsaved_shuffle_buffer(dataset: Any) -> int | None:
    """The size of a shuffle buffer that a stream of the `datasets` library has, and leaves out of its state."""
    stages: list[Any] = [getattr(dataset, "_ex_iterable", None)] if is_of_datasets_library(dataset) else []
    while stages:
        stage = stages.pop()
        if is_instance(stage, "datasets.iterable_dataset", "BufferShuffledExamplesIterable") and stage.buffer_size > 1:
            return int(stage.buffer_size)
        stages += [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", [])
    return None


def present_state(live: Any) -> Any:
    """An object's state as a guide, or None: some objects have none to give before their first use."""
    with suppress(Exception):
        return state_dict_of(live)
    return None


def state_dict_of(value: Any) -> Any:
    """An object's state, taken without using up a random number.

    A StatefulDataLoader that is not yet iterating starts to when asked, and draws a number for it.
    """
    if not isinstance(value, DataLoader):
        return value.state_dict()
    before = torch.get_rng_state()
    try:
        return value.state_dict()  # type: ignore[attr-defined]
    finally:
        torch.set_rng_state(before)


def load_into(value: Any, state: Any) -> None:
    value.load_state_dict(state)
    if isinstance(value, DataLoader):
        # Start it now: it would only later notice that the state does not fit, and draw from restored generators.
        state_dict_of(value)
