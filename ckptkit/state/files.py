"""Files: an entry of the state that another tool writes and reads."""

from collections.abc import Callable, Mapping
from typing import Any


class Files:
    """An entry of the state that another tool writes and reads, such as DeepSpeed or Accelerate's `save_state`.

    save: is called on every rank with the path of an empty local folder. What it leaves there joins the checkpoint.
    load: is called on every rank with the path of a checked copy of that folder, which lasts until it returns.
    """

    def __init__(self, save: Callable[[str], object], load: Callable[[str], object]) -> None:
        for name, function in {"save": save, "load": load}.items():
            if not callable(function):
                raise TypeError(f"{name} must be a function that takes a folder, not a {type(function).__name__}")
        self._save, self._load = save, load

    def __repr__(self) -> str:
        names = (getattr(each, "__qualname__", type(each).__name__) for each in (self._save, self._load))
        return f"Files({', '.join(names)})"


class LentFolder(str):
    """What a framework's `load` gets: the path of checked files that stay until every rank has called `release`."""

    release: Callable[[], None] = staticmethod(lambda: None)


class SavedFiles:
    """Stands for a checkpoint's files of one entry, while the checkpoint is matched to a state."""


def savers_in(state: Mapping[str, Any]) -> dict[str, Callable[[str], object]]:
    return {name: value._save for name, value in state.items() if isinstance(value, Files)}


def loaders_in(state: Mapping[str, Any]) -> dict[str, Callable[[str], object]]:
    return {name: value._load for name, value in state.items() if isinstance(value, Files)}
