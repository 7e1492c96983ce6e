"""A module's keys as they would be without DataParallel, DDP, compile and activation checkpointing."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from torch import nn

from ckptkit.state import torch_private
from ckptkit.state.libraries import loaded_class
from ckptkit.state.torch_private import child_modules, own_parameters

T = TypeVar("T")

_WRAPPERS = (
    ("torch.nn.parallel", "DataParallel", "module"),
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    torch_private.COMPILED_MODULE,
    torch_private.CHECKPOINTED_MODULE,
)
_WRAPPER_NAMES = {child for _, _, child in _WRAPPERS}


def without_wrapper_names(key: str) -> str:
    """A key without wrappers' names. Going by text is a guess: AveragedModel has a real child named `module`."""
    return ".".join(part for part in key.split(".") if part not in _WRAPPER_NAMES)


def guess_plain_keys(keys: list[str]) -> dict[str, str]:
    """The unwrapped name of each key.

    For a state dict whose module is gone. `module` counts as a wrapper only where every key starts with it.
    """
    plain = [[part for part in key.split(".") if part == "module" or part not in _WRAPPER_NAMES] for key in keys]
    while plain and all(len(parts) > 1 and parts[0] == "module" for parts in plain):
        plain = [parts[1:] for parts in plain]
    guessed = list(map(".".join, plain))
    return dict(zip(keys, guessed if len(set(guessed)) == len(keys) else keys, strict=True))


def without_average(state: Mapping[Any, T], child: str | None = None) -> Mapping[Any, T]:
    """The keys of the model that an averaging wrapper holds as `child`. torch's wrapper is known by its counter."""
    prefix = f"{child or 'module'}."
    inner = {key[len(prefix) :]: value for key, value in state.items() if str(key).startswith(prefix)}
    is_torchs = "n_averaged" in state and len(inner) == len(state) - 1
    return inner if inner and (child or is_torchs) else state


class Unwrapped:
    """Translates one module's keys, by the types along each key's path."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._wrappers = [(kind, child) for *name, child in _WRAPPERS if (kind := loaded_class(*name))]
        self._wrapper_kinds = tuple(kind for kind, _ in self._wrappers)
        self._prefixes: dict[str, tuple[str, nn.Module | None]] = {"": ("", root)}

    @property
    def inner(self) -> nn.Module:
        """The module inside the outermost wrappers."""
        return self.owner("") or self._root

    def prefix(self, prefix: str) -> str:
        """The unwrapped form of a submodule's path, as `_metadata` has them."""
        return self._follow(prefix)[0]

    def key(self, key: str) -> str:
        prefix, _, name = key.rpartition(".")
        plain = self._follow(prefix)[0]
        return f"{plain}.{name}" if plain else name

    def owner(self, key: str) -> nn.Module | None:
        module = self._follow(key.rpartition(".")[0])[1]
        while module is not None and (child := self._wrapped_child(module)):
            module = child_modules(module)[child]
        return module

    def parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """The module's parameters, under every unwrapped name that each has."""
        for prefix, module in self._root.named_modules(remove_duplicate=False):
            for name, parameter in own_parameters(module).items():
                if parameter is not None:
                    yield self.key(f"{prefix}.{name}" if prefix else name), parameter

    def _wrapped_child(self, module: nn.Module) -> str | None:
        if not isinstance(module, self._wrapper_kinds):
            return None
        return next(child for kind, child in self._wrappers if isinstance(module, kind))

    def _follow(self, prefix: str) -> tuple[str, nn.Module | None]:
        if prefix not in self._prefixes:
            parent, _, name = prefix.rpartition(".")
            plain, module = self._follow(parent)
            child = None
            # Some wrappers hide their own name from state_dict(); step through those.
            while module is not None and (child := self._wrapped_child(module)) not in (None, name):
                module = child_modules(module)[child or ""]
            if child != name:
                plain = f"{plain}.{name}" if plain else name
            self._prefixes[prefix] = plain, None if module is None else child_modules(module).get(name)
        return self._prefixes[prefix]
