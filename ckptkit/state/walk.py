"""Finding one's way in a state: key paths, containers and the objects in them."""

from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from ckptkit.formats.tree import MAX_DEPTH
from ckptkit.libraries import loaded_class
from ckptkit.state import instances
from ckptkit.state.instances import SavedInstance

Path = tuple[Any, ...]

SCALARS = frozenset({type(None), bool, int, float, str})
NAMESPACES = (Namespace, SimpleNamespace)
SEQUENCES = (list, tuple, deque)


# What Accelerate's `prepare` and Fabric's `setup` return, and the attribute that holds the object itself.
_PROXIES = (
    ("accelerate.optimizer", "AcceleratedOptimizer", "optimizer"),
    ("accelerate.scheduler", "AcceleratedScheduler", "scheduler"),
    ("lightning.fabric.wrappers", "_FabricModule", "_original_module"),
    ("lightning.fabric.wrappers", "_FabricOptimizer", "optimizer"),
    ("lightning_fabric.wrappers", "_FabricModule", "_original_module"),
    ("lightning_fabric.wrappers", "_FabricOptimizer", "optimizer"),
)


@dataclass
class Marker:
    """In a state, says how its one attribute is to be saved."""

    obj: Any


@dataclass
class PerRank(Marker):
    """In a state, marks a module or optimizer whose plain tensors really differ between ranks."""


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


def without_proxy(value: Any) -> Any:
    """The object that a training framework's stand-in forwards to. Any other value is itself."""
    kind: Any = type(value)
    attribute = _proxied_attribute(kind)
    return value if attribute is None else without_proxy(getattr(value, attribute))


def unmarked(value: Any) -> Any:
    """The object itself, without markers and proxies."""
    return unmarked(value.obj) if isinstance(value, Marker) else without_proxy(value)


@lru_cache(maxsize=1024)
def _proxied_attribute(kind: type) -> str | None:
    return next((attribute for *name, attribute in _PROXIES if issubclass(kind, loaded_class(*name) or ())), None)


def children(value: Any) -> Mapping[Any, Any] | None:
    """A container's contents by key or position, or an instance's attributes. None for anything else."""
    kind: type = type(value)
    if instances.kind_of(kind) not in (None, "namedtuple") and kind is not SavedObject:
        return None if instances.is_opaque(kind) else instances.attributes_of(value)
    if isinstance(value, SavedInstance):
        return children(value.state)
    if isinstance(value, Mapping):
        return value
    if isinstance(value, NAMESPACES):
        return vars(value)
    return dict(enumerate(value)) if isinstance(value, SEQUENCES) else None


def leaves(
    value: Any, path: Path = (), ancestors: tuple[int, ...] = (), *, markers: bool = False, containers: bool = False
) -> Iterator[tuple[Path, Any]]:
    """Everything in `value` but plain scalars and containers, unless those are asked for. No object is entered."""
    while isinstance(value, Marker):
        if markers:
            yield path, value
        value = value.obj
    value = without_proxy(value)
    contents = None if isinstance(value, Tensor) or is_stateful(value) else children(value)
    if contents is None or containers:
        yield path, value
    if contents is not None and len(path) <= MAX_DEPTH and id(value) not in ancestors:
        ancestors = (*ancestors, id(value))
        for key, child in contents.items():
            if type(child) not in SCALARS:
                yield from leaves(child, (*path, key), ancestors, markers=markers, containers=containers)
