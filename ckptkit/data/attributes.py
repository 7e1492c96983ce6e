"""What an iterable dataset keeps in its attributes, whether or not a `state_dict()` covers it."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

from ckptkit.state import host_generators, rng
from ckptkit.state.walk import SCALARS, SEQUENCES, holds_only_scalars

_CONTAINERS = (list, deque, dict, set)
_LONGEST_KEPT = 8192  # room for a packer's leftover tokens, and not for a dataset's contents
_LIBRARIES = ("datasets.", "webdataset.")


def attributes_of(part: Any) -> dict[str, Any]:
    return part.__dict__ if type(getattr(part, "__dict__", None)) is dict else {}


class Attributes:
    """The attributes of a dataset's parts. Each goes by its part's number and its name, as in "0.epoch"."""

    def __init__(self, parts: list[Any]) -> None:
        self._parts = parts
        self._watched = {
            number: attributes_of(part)
            for number, part in enumerate(parts)
            if not type(part).__module__.startswith(_LIBRARIES)
        }
        self._at_first = {key: copy(value) for key, value in self._all().items() if _is_small(value)}
        self._changed: set[str] = set()

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Note what the dataset changes in this block. What training changes in between is not the loader's."""
        before = self._outline()
        yield
        for (number, name), (value, length) in self._outline().items():
            earlier = before.get((number, name))
            if earlier is None or earlier[0] is not value or earlier[1] != length:
                self._changed.add(f"{number}.{name}")

    def changed(self) -> dict[str, Any]:
        """The small plain values that the dataset has changed by itself, such as a count of its passes."""
        return {key: value for key, value in sorted(self._all().items()) if key in self._changed and _is_small(value)}

    def assign(self, values: dict[str, Any]) -> None:
        for key, value in values.items():
            number, _, name = key.partition(".")
            self._watched.get(int(number), {})[name] = copy(value)
        self._changed.update(values)

    def undo_changes(self) -> None:
        self.assign({key: self._at_first[key] for key in self._changed if key in self._at_first})

    def generator_states(self) -> dict[str, Any]:
        return {key: host_generators.pack(rng.state_of(each)) for key, each in self._generators().items()}

    def set_generator_states(self, states: dict[str, Any]) -> None:
        for key, generator in self._generators().items():
            if key in states:
                rng.set_state(generator, host_generators.unpack(states[key]))

    def remember(self) -> Callable[[], None]:
        """What puts all attributes back as they are now, with the contents of those that are plain containers."""
        containers = [attributes_of(part) for part in self._parts]
        containers += [value for each in containers for value in each.values() if type(value) in _CONTAINERS]
        copies = [copy(each) for each in containers]

        def put_back() -> None:
            container: Any
            for container, contents in zip(containers, copies, strict=True):
                container.clear()
                (container.update if type(container) in (dict, set) else container.extend)(contents)

        return put_back

    def _all(self) -> dict[str, Any]:
        return {f"{number}.{name}": value for number, each in self._watched.items() for name, value in each.items()}

    def _generators(self) -> dict[str, Any]:
        return {key: value for key, value in self._all().items() if type(value) in rng.GENERATOR_KINDS}

    def _outline(self) -> dict[tuple[int, str], tuple[Any, int]]:
        return {
            (number, name): (value, len(value) if type(value) in SEQUENCES else 0)
            for number, each in self._watched.items()
            for name, value in each.items()
        }


def _is_small(value: Any) -> bool:
    is_short = type(value) in (list, tuple) and len(value) <= _LONGEST_KEPT
    return type(value) in SCALARS or (is_short and holds_only_scalars(value))
