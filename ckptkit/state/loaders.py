"""Data loaders as entries of a state."""

from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from ckptkit.errors import UnsupportedStateError
from ckptkit.state.walk import Path, is_stateful, show


def refuse_bare(value: Any, path: Path) -> None:
    if isinstance(value, DataLoader) and not is_stateful(value):
        is_iterable = isinstance(value.dataset, IterableDataset)
        remedy = "use torchdata's StatefulDataLoader" if is_iterable else "wrap it as ckptkit.ResumableLoader(loader)"
        raise UnsupportedStateError(f"{show(path)} is a DataLoader, which does not know its position: {remedy}")


def state_dict_of(value: Any) -> Any:
    """A StatefulDataLoader that is not yet iterating starts to when asked, and draws a number for it."""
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
