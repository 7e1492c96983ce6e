"""During a drill: the live objects that are not in the state, and how they change while the script trains."""

import gc
import random
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import DataLoader

from ckptkit.drill import sandbox
from ckptkit.drill.variables import of_the_script, readings
from ckptkit.state import rng, torch_private
from ckptkit.state.devices import fingerprints
from ckptkit.state.devices.memory import has_plain_storage
from ckptkit.state.devices.sharded import is_dtensor
from ckptkit.state.modules import AVERAGING_CLASS
from ckptkit.state.walk import SCALARS, children, is_stateful, leaves

_SCHEDULERS = (LRScheduler, ReduceLROnPlateau)
_KINDS = (nn.Module, Optimizer, *_SCHEDULERS, torch.amp.GradScaler)
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_IGNORED_ATTRIBUTES = ("_step_count",)
"""It starts again in a scheduler that was rightly rebuilt with `last_epoch`."""
_DEEPEST = 6


@dataclass
class _Outsider:
    reference: "weakref.ref[Any]"
    label: str
    digests: dict[str, str] = field(default_factory=dict)
    """By the moment at which each was taken."""


class Outsiders:
    """Modules, optimizers, schedulers, scalers and averages. One that is restored some other way does no harm, which
    the drill sees from its being the same in the resumed run."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state
        self._found: dict[int, _Outsider] = {}
        self._shadows: dict[str, dict[str, str]] = {}
        """By label, the digests of the script's own dicts and lists of tensors like a module's, such as an average."""
        self._readings: dict[str, dict[str, dict[str, str]]] = {}
        """By moment, what the script's variables held."""
        self._halfway_saves = 0

    def look(self, moment: str) -> None:
        """Find the objects, and take a digest of each. The first run's files are kept as they are at halfway."""
        if moment == "halfway" and (drill := sandbox.current()) is not None and drill.orders.halfway is None:
            self._halfway_saves += 1
            drill.keep_files(self._halfway_saves)
        inside = [leaf for _, leaf in leaves(self._state)]
        modules = [each for leaf in inside if isinstance(leaf, nn.Module) for each in leaf.modules()]
        saved = {
            id(each) for each in (*inside, *modules, *(tensor for each in modules for tensor in _own_tensors(each)))
        }
        gc.collect()
        # By type, since isinstance would ask every object of the process for its `__class__`.
        live = [each for each in gc.get_objects() if _is_watched(type(each)) and id(each) not in saved]
        nested = {id(child) for each in live if isinstance(each, nn.Module) for child in _children_of(each)}
        variables = of_the_script()
        self._readings[moment] = readings(variables)
        names = {id(value): name for name, value in variables.items()}
        for value in variables.values():
            if _is_shadow(value, inside, saved):
                self._shadows.setdefault(_label(value, names), {})[moment] = _digest_of_parts(value) or ""
        for each in live:
            if id(each) not in nested and (digest := _digest(each, saved)):
                known = self._found.get(id(each))
                if known is None or known.reference() is not each:
                    known = self._found[id(each)] = _Outsider(weakref.ref(each), _label(each, names))
                known.digests[moment] = digest
                if moment == "end" and isinstance(each, nn.Module) and _is_copy(each, modules):
                    del self._found[id(each)]  # as one for evaluation is

    def report(self) -> dict[str, Any]:
        """The objects that are still alive, and what the script's own variables hold, as hints."""
        variables, held = of_the_script(), _held_by(self._state)
        outside = {name: value for name, value in variables.items() if id(value) not in held}
        alive = {key: each for key, each in self._found.items() if each.reference() is not None}
        return {
            "objects": [[each.label, each.digests, key in held] for key, each in alive.items()],
            # These may be made anew in each step, so they count as missing only if the resume has other values.
            "shadows": [[label, digests, True] for label, digests in self._shadows.items()],
            "idle_schedulers": [
                each.label
                for key, each in alive.items()
                if isinstance(each.reference(), _SCHEDULERS) and key not in held and len({*each.digests.values()}) == 1
            ],
            "readings": self._readings,
            "generators": {
                name: _digest_of_generator(value) for name, value in outside.items() if type(value) in _GENERATORS
            },
            "loaders": [name for name, value in outside.items() if issubclass(type(value), DataLoader)],
            "saves_a_loader": any(issubclass(type(each), DataLoader) for each in held.values()),
        }


def _held_by(state: Mapping[str, Any]) -> dict[int, Any]:
    """By id, the state's objects, and those that they refer to and may well save."""
    held: dict[int, Any] = {}
    level = [leaf for _, leaf in leaves(state)]
    for _ in range(_DEEPEST):
        level = list({id(each): each for each in level if id(each) not in held}.values())
        held.update((id(each), each) for each in level)
        level = [leaf for each in level if is_stateful(each) for _, leaf in leaves(getattr(each, "__dict__", {}))]
    return held


def _is_watched(kind: type) -> bool:
    return issubclass(kind, _KINDS) or bool(AVERAGING_CLASS.search(kind.__name__) and kind.__weakrefoffset__)


def _is_shadow(value: Any, inside: list[Any], saved: set[int]) -> bool:
    """Whether a value is like weights outside the state: a tensor that is trained, or a dict or list with a tensor for
    each trained parameter of a module in the state."""
    if issubclass(type(value), Tensor):
        return bool(value.requires_grad and value.is_leaf and id(value) not in saved)
    if not issubclass(type(value), dict | list) or not value:
        return False
    items = value.values() if isinstance(value, dict) else value
    shapes = Counter(each.shape for each in takewhile(torch.is_tensor, items) if id(each) not in saved)
    trained = (
        Counter(each.shape for each in module.parameters() if each.requires_grad and not is_lazy(each))
        for module in inside
        if shapes and isinstance(module, nn.Module)
    )
    return any(each.total() > 1 and each <= shapes for each in trained)


def _children_of(module: nn.Module) -> list[nn.Module]:
    with suppress(AttributeError):  # one whose constructor failed
        return list(module.children())
    return []


def _own_tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def _digest(value: Any, saved: set[int]) -> str | None:
    """A digest of an object's contents.

    None if the state has all of it. No `state_dict()` is called, since that may involve every rank.
    """
    try:
        if isinstance(value, nn.Module):
            tensors = (each for module in value.modules() for each in _persistent_tensors(module))
            contents: Any = [each for each in tensors if id(each) not in saved]
        elif isinstance(value, Optimizer):
            groups = [{key: each for key, each in group.items() if key != "params"} for group in value.param_groups]
            contents = [groups, [value.state.get(each) for group in value.param_groups for each in group["params"]]]
        else:
            contents = {name: each for name, each in vars(value).items() if name not in _IGNORED_ATTRIBUTES}
            if not isinstance(value, _KINDS) and not _has_weights(contents):
                return None  # it only smooths a number, as tqdm's EMA does
    except (AttributeError, TypeError):  # half built
        return None
    return _digest_of_parts(contents)


def _has_weights(contents: Any) -> bool:
    return any(isinstance(each, Tensor) and each.dim() for each in _parts(contents, 0))


def _digest_of_parts(contents: Any) -> str | None:
    parts = list(_parts(contents, 0))
    tensors_by_index = {str(index): each for index, each in enumerate(parts) if isinstance(each, Tensor)}
    texts = [*fingerprints.checksums(tensors_by_index).values(), *(each for each in parts if isinstance(each, str))]
    return xxhash.xxh3_64_hexdigest(" ".join(texts).encode(errors="replace")) if texts else None


def _is_copy(module: nn.Module, originals: list[nn.Module]) -> bool:
    """Whether each of a module's tensors equals one of those of other modules."""

    def tensors_of(modules: Iterable[nn.Module]) -> dict[str, Tensor]:
        found = _parts([tensor for each in modules for tensor in _persistent_tensors(each)], 0)
        return {str(index): each for index, each in enumerate(found) if isinstance(each, Tensor)}

    copies, candidates = tensors_of(module.modules()), tensors_of(originals)
    shapes = {each.shape for each in copies.values()}
    known = fingerprints.complete({name: each for name, each in candidates.items() if each.shape in shapes})
    return set(fingerprints.complete(copies).values()) <= set(known.values())


def _persistent_tensors(module: nn.Module) -> Iterator[Tensor]:
    yield from module.parameters(recurse=False)
    transient = torch_private.non_persistent_buffers(module)
    yield from (each for name, each in module.named_buffers(recurse=False) if name not in transient)


def _parts(value: Any, depth: int) -> Iterator[Tensor | str]:
    if isinstance(value, Tensor):
        local = torch_private.local_tensor(value) if is_dtensor(value) else value
        if not is_lazy(local) and has_plain_storage(local):
            yield local.detach()
    elif type(value) in SCALARS:
        yield repr(value)
    elif depth < _DEEPEST and not is_stateful(value):
        for child in (children(value) or {}).values():
            yield from _parts(child, depth + 1)


def _digest_of_generator(generator: Any) -> str:
    state = rng.state_of(generator)
    parts = (each.numpy() if isinstance(each, Tensor) else each for _, each in leaves(state))
    arrays = [each.tobytes() for each in parts if isinstance(each, np.ndarray)]
    return xxhash.xxh3_64_hexdigest(b"".join([repr(state).encode(), *arrays]))


def _label(value: Any, names: Mapping[int, str]) -> str:
    kind = type(value).__name__
    return f"`{names[id(value)]}` ({kind})" if id(value) in names else f"an object of class {kind}"
