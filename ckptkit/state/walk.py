"""Finding one's way in a state: key paths, containers and the objects in them."""

from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from ckptkit.formats.tree import MAX_DEPTH

Path = tuple[Any, ...]

SCALARS = frozenset({type(None), bool, int, float, str})
NAMESPACES = (Namespace, SimpleNamespace)
SEQUENCES = (list, tuple, deque)


@dataclass
class PerRank:
    """In a state, marks a module or optimizer whose plain tensors really differ between ranks."""

    obj: Any


@dataclass
class SavedObject:
    """What an object's `state_dict()` gave, and what was noted about the object."""

    state: Any
    about: dict[str, Any]


def show(path: Path) -> str:
    return "state" + "".join(f"[{key!r}]" for key in path)


def is_stateful(value: Any) -> bool:
    # Asked of the type first, since attribute dicts answer any name and some raise KeyError.
    kind = type(value)
    if hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict"):
        return True
    if isinstance(value, Mapping | type) or not hasattr(value, "__dict__"):
        return False
    try:
        return callable(value.state_dict) and callable(value.load_state_dict)
    except (AttributeError, KeyError):
        return False


def children(value: Any) -> Mapping[Any, Any] | None:
    """A container's contents by key or position; None for anything else."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, NAMESPACES):
        return vars(value)
    return dict(enumerate(value)) if isinstance(value, SEQUENCES) else None


def leaves(
    value: Any, path: Path = (), ancestors: tuple[int, ...] = (), *, enter_markers: bool = True
) -> Iterator[tuple[Path, Any]]:
    """Everything in `value` but containers and plain scalars. A stateful object is not entered."""
    value = value.obj if enter_markers and isinstance(value, PerRank) else value
    contents = None if isinstance(value, Tensor) or is_stateful(value) else children(value)
    if contents is None:
        yield path, value
    elif len(path) <= MAX_DEPTH and id(value) not in ancestors:
        ancestors = (*ancestors, id(value))
        for key, child in contents.items():
            if type(child) not in SCALARS:
                yield from leaves(child, (*path, key), ancestors, enter_markers=enter_markers)
