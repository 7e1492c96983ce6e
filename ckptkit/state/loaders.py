"""Data loaders as entries of a state."""

from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from ckptkit.errors import UnsupportedStateError
from ckptkit.state import framework_loaders
from ckptkit.state.walk import Path, is_stateful, show


def refuse_bare(value: Any, path: Path) -> None:
    inner = framework_loaders.plain_loader(value)
    if isinstance(inner, DataLoader) and not is_stateful(inner):
        is_iterable = isinstance(inner.dataset, IterableDataset)
        remedy = "use torchdata's StatefulDataLoader" if is_iterable else "wrap it as ckptkit.ResumableLoader(loader)"
        raise UnsupportedStateError(f"{show(path)} is a DataLoader, which does not know its position: {remedy}")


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
