"""Finding one's way in a state: key paths, containers and the objects in them."""

from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from ckptkit.errors import UnsupportedStateError
from ckptkit.run.formats.tree import MAX_DEPTH, MAX_SIZE
from ckptkit.state import instances
from ckptkit.state.instances import SavedInstance
from ckptkit.state.libraries import loaded_class

Path = tuple[Any, ...]

SCALARS = frozenset({type(None), bool, int, float, str})
NAMESPACES = (Namespace, SimpleNamespace)
SEQUENCES = (list, tuple, deque)

_SCALARS_AND_TENSOR = SCALARS | {Tensor}
_SPARE_CONTAINERS, _MOST_REPEATS = 1_000_000, 64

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
    gradients: Any = None
    """Of an optimizer: those that it had not used yet."""


def show(path: Path) -> str:
    return "state" + "".join([f"[{key!r}]" for key in path])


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


class _ByPosition(Mapping[int, Any]):
    """A sequence seen as a mapping. It copies nothing, since a history may have millions of items."""

    def __init__(self, sequence: Sequence[Any]) -> None:
        self.sequence = sequence

    def __getitem__(self, index: int) -> Any:
        if type(index) is not int or not 0 <= index < len(self.sequence):
            raise KeyError(index)
        return self.sequence[index]

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self.sequence)))

    def __len__(self) -> int:
        return len(self.sequence)


def holds_only_scalars(items: Iterable[Any]) -> bool:
    return SCALARS.issuperset(map(type, items))


def branches(contents: Mapping[Any, Any], *, tensors: bool = True) -> Iterator[tuple[Any, Any]]:
    """The keys and values among a container's `children` that are not plain scalars. For `tensors`, see `leaves`."""
    skipped = SCALARS if tensors else _SCALARS_AND_TENSOR
    if type(contents) is _ByPosition:
        items: Iterable[Any] = () if skipped.issuperset(map(type, contents.sequence)) else enumerate(contents.sequence)
    else:
        items = contents.items()
    return (item for item in items if type(item[1]) not in skipped)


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
    return _ByPosition(value) if isinstance(value, SEQUENCES) else None


def leaves(
    value: Any, path: Path = (), *, markers: bool = False, containers: bool = False, tensors: bool = True
) -> Iterator[tuple[Path, Any]]:
    """Everything in `value` but plain scalars and containers, unless those are asked for. No object is entered.

    tensors: whether plain tensors in containers are wanted. Parameters and other subclasses always are. A state may
    have tens of thousands, so a search for anything else is many times faster without them.
    """
    root, seen, repeats = (value, path), set[int](), 0

    def visit(value: Any, path: Path, ancestors: tuple[int, ...]) -> Iterator[tuple[Path, Any]]:
        nonlocal repeats
        while isinstance(value, Marker):
            if markers:
                yield path, value
            value = value.obj
        contents = _contents(value := without_proxy(value))
        if contents is None or containers:
            yield path, value
        if contents and len(path) <= MAX_DEPTH and id(value) not in ancestors:
            if id(value) in seen and (repeats := repeats + 1) == _MOST_REPEATS:
                check_sharing(*root)
            seen.add(id(value))
            ancestors = (*ancestors, id(value))
            for key, child in branches(contents, tensors=tensors):
                if type(child) is Tensor:
                    yield (*path, key), child
                else:
                    yield from visit(child, (*path, key), ancestors)

    return visit(value, path, ())


def check_sharing(value: Any, path: Path) -> None:
    """Refuse containers that are shared so often that a walk would not end. This count visits each only once."""
    sizes: dict[int, tuple[Any, int, int]] = {}
    stored = 0

    def measure(value: Any, path: Path) -> tuple[int, int]:
        """How many containers, and how many items in them, `value` has once each repeat is written out."""
        nonlocal stored
        if id(value := unmarked(value)) in sizes:
            return sizes[id(value)][1:]
        if (contents := _contents(value)) is None or len(path) > MAX_DEPTH:
            return 0, 0
        sizes[id(value)] = value, 1, 0  # for a cycle; and held, so that its id stays its own
        stored += len(contents)
        containers, items = 1, len(contents)
        for key, child in branches(contents, tensors=False):
            if not isinstance(child, Tensor):
                inner = measure(child, (*path, key))
                containers, items = containers + inner[0], items + inner[1]
        if containers > _SPARE_CONTAINERS + _MOST_REPEATS * stored or items - stored > MAX_SIZE // 2:
            raise UnsupportedStateError(
                f"{show(path[:6])} holds the same lists or dicts in so many places that they repeat to more than "
                f"{items:,} values, since each place is saved by itself. Keep one of each, and refer to it by a key."
            )
        sizes[id(value)] = value, containers, items
        return containers, items

    measure(value, path)


def _contents(value: Any) -> Mapping[Any, Any] | None:
    return None if isinstance(value, Tensor) or is_stateful(value) else children(value)
