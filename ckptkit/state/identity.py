"""Recognising a live entry later, whatever wraps it by then, without keeping it alive."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

from torch import Tensor, nn

from ckptkit.state.devices.memory import has_plain_storage
from ckptkit.state.files import Files
from ckptkit.state.walk import SCALARS, is_stateful, leaves
from ckptkit.state.wrappers import Unwrapped

_MOST_ANCHORS = 8


def weights_names(state: Mapping[str, Any], weights_entry: str | None) -> list[str]:
    """The entries that hold a state's weights: the weights entry, else modules and Files, else tensors."""
    if weights_entry in state:
        return [str(weights_entry)]

    def holding(*kinds: type) -> list[str]:
        return [name for name, value in state.items() if any(isinstance(leaf, kinds) for _, leaf in leaves(value))]

    return holding(nn.Module, Files) or holding(Tensor)


class Identity:
    """One entry as it is now: its modules, objects and tensors' memory, or else the plain value itself."""

    def __init__(self, value: Any) -> None:
        self.anchors = [reference_to(anchor) for anchor in islice(anchors(value, deep=False), _MOST_ANCHORS)]
        self._plain = None if self.anchors else value

    @property
    def is_plain(self) -> bool:
        return not self.anchors

    @property
    def is_alive(self) -> bool:
        return all(reference() is not None for reference in self.anchors)

    def is_found_in(self, value: Any) -> bool:
        """Whether `value` is this entry, or a wrapper or container around it."""
        if not self.anchors:
            is_scalar = type(value) in SCALARS and type(value) is type(self._plain)
            return value is self._plain or (is_scalar and value == self._plain)
        alive = [reference() for reference in self.anchors]
        lacking = set(map(id, alive))
        for anchor in anchors(value, deep=True) if self.is_alive else ():
            lacking.discard(id(anchor))
            if not lacking:
                return True
        return False


def anchors(value: Any, *, deep: bool) -> Iterator[Any]:
    for _, leaf in leaves(value):
        if isinstance(leaf, nn.Module):
            yield from leaf.modules() if deep else [Unwrapped(leaf).inner]
            yield from map(_memory_of, (*leaf.parameters(), *leaf.buffers()) if deep else ())
        elif isinstance(leaf, Tensor):
            yield _memory_of(leaf)
        elif is_stateful(leaf) or isinstance(leaf, Files):
            yield leaf


def _memory_of(tensor: Tensor) -> Any:
    """Each call of `state_dict()` gives new tensors on the same storages."""
    return tensor.untyped_storage() if has_plain_storage(tensor) else tensor


def reference_to(anchor: Any) -> Callable[[], Any]:
    # torch.utils.swap_tensors refuses a tensor that has a weak reference.
    if isinstance(anchor, Tensor) or not hasattr(type(anchor), "__weakref__"):
        return lambda: anchor
    return weakref.ref(anchor)
