"""The names by which optimizer state is matched to parameters, where torch goes by position."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ckptkit.state import parallelism, torch_private
from ckptkit.state.devices.memory import has_plain_storage
from ckptkit.state.devices.sharded import is_dtensor
from ckptkit.state.walk import leaves
from ckptkit.state.wrappers import Unwrapped, without_wrapper_names
from ckptkit.storage.thread_locks import cached_property


class ParameterNames:
    """What a state calls each parameter: the entry's name, then the unwrapped key."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state

    def of(self, parameter: Tensor) -> list[str]:
        return [_joined(*place) for place in self._places.get(id(parameter), (None, []))[1]]

    def find(self, name: str | None) -> Tensor | None:
        return self._by_name.get(name)

    def is_outside(self, parameter: Tensor) -> bool:
        """Whether the state holds neither the parameter nor its memory, as a module's `state_dict()` would."""
        return id(parameter) not in self._places and _memory_of(parameter) not in self._memories

    def has_holder_of(self, name: str) -> bool:
        """Whether the state has the module or tensor under which a parameter was saved with this name."""
        return any(name == entry or name.startswith(f"{entry}.") for entry in self._holders)

    def unwrap(self, parameter: Tensor, name: str) -> str:
        """An entry of `param_names` as the unwrapped model would give it."""
        keys = (key for _, key in self._places.get(id(parameter), (None, []))[1])
        return next((key for key in keys if without_wrapper_names(key) == without_wrapper_names(name)), name)

    @cached_property
    def _places(self) -> dict[int, tuple[Tensor, list[tuple[str, str]]]]:
        """By id, each parameter, with the entry and the key of every place that it has."""
        places: dict[int, tuple[Tensor, list[tuple[str, str]]]] = {}
        for path, leaf in leaves(self._state):
            if isinstance(leaf, nn.Module) and parallelism.is_possible():
                parallelism.reshard(leaf)
            if isinstance(leaf, nn.Module | Tensor):
                for key, tensor in Unwrapped(leaf).parameters() if isinstance(leaf, nn.Module) else [("", leaf)]:
                    places.setdefault(id(tensor), (tensor, []))[1].append((".".join(map(str, path)), key))
        return places

    @cached_property
    def _memories(self) -> set[int]:
        return {_memory_of(tensor) for tensor, _ in self._places.values()}

    @cached_property
    def _holders(self) -> set[str]:
        return {entry for _, places in self._places.values() for entry, _ in places}

    @cached_property
    def _by_name(self) -> dict[str | None, Tensor]:
        return {_joined(*place): tensor for tensor, places in self._places.values() for place in places}


def _memory_of(tensor: Tensor) -> int:
    local = torch_private.local_tensor(tensor) if is_dtensor(tensor) else tensor
    return torch_private.storage_id(local) if has_plain_storage(local) else id(tensor)


def _joined(entry: str, key: str) -> str:
    return f"{entry}.{key}" if key else entry
