"""Matching saved data to a live state: what is filled in place, and what is written back."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ckptkit.errors import StateMismatchError
from ckptkit.state import instances, loaders, rng, torch_private, values
from ckptkit.state.decode import Decoder
from ckptkit.state.devices.memory import has_plain_storage
from ckptkit.state.devices.sharded import is_dtensor
from ckptkit.state.files import Files, SavedFiles
from ckptkit.state.instances import SavedInstance
from ckptkit.state.objects import describe, plan_object
from ckptkit.state.optimizers import is_optimizer_state
from ckptkit.state.packing import PackedList
from ckptkit.state.parameter_names import ParameterNames
from ckptkit.state.placement import Placer
from ckptkit.state.plan import Plan, Stage
from ckptkit.state.walk import (
    NAMESPACES,
    SCALARS,
    SEQUENCES,
    Marker,
    Path,
    PerRank,
    SavedObject,
    holds_only_scalars,
    is_stateful,
    leaves,
    show,
    without_proxy,
)


def match(
    plan: Plan, state: MutableMapping[str, Any], saved: Mapping[str, Any], decoder: Decoder, weights_entry: str | None
) -> Plan:
    """Fill `plan` with how `state` becomes `saved`, which came from `decoder`. Nothing is changed."""
    matcher = _Matcher(plan, Placer(plan, decoder, state), ParameterNames(state), weights_entry)
    try:
        matcher.entries(state, saved, (), is_model=False)
        matcher.optimizers()
    except (AttributeError, LookupError, TypeError, ValueError) as error:  # saved data may have any form at all
        raise StateMismatchError(f"the checkpoint cannot be matched, and nothing was changed: {error!r}") from error
    return plan


def _is_anchor(value: Any) -> bool:
    """Whether other code holds on to a value, so that putting a new object in its place would restore nothing."""
    if isinstance(value, Tensor):
        is_parameter = type(value) is not Tensor and isinstance(value, nn.Parameter)  # the second is slow
        return is_parameter or (value.requires_grad and value.is_leaf)
    return isinstance(value, SavedObject) or type(value) in rng.GENERATOR_KINDS or is_stateful(value)


def _holds_anchor(value: Any) -> bool:
    return any(_is_anchor(leaf) for _, leaf in leaves(value))


def _holds_object(saved: Any) -> bool:
    return any(isinstance(leaf, SavedObject) for _, leaf in leaves(saved))


class _Matcher:
    """Each method returns what the container should hold afterwards: the live value, or a saved one.

    A container with objects or parameters in it is structure, and its keys must agree. Any other is
    data, and becomes equal to what was saved.
    """

    def __init__(self, plan: Plan, placer: Placer, names: ParameterNames, weights_entry: str | None) -> None:
        self.plan = plan
        self._placer = placer
        self._names = names
        self._weights_entry = weights_entry
        self._filled_from: dict[Any, Any] = {}
        self._optimizers: list[tuple[Any, Callable[[], None]]] = []
        self._allowed = set(instances.allowed_classes().values())
        self._is_in_allowed_object = False

    def optimizers(self) -> None:
        """Match the optimizers that `entries` has met. They come last, since a module's hooks may rename parameters."""
        for entry, plan_one in self._optimizers:
            self._placer.entry = entry
            plan_one()

    def entries(self, live: Any, saved: Mapping[Any, Any], path: Path, *, is_model: bool) -> None:
        for key in saved:
            if key not in live:
                (self.plan.unexpected if is_model else self.plan.unclaimed)(show((*path, key)))
        changed = {}
        for key, value in live.items():
            if key not in saved:
                self.plan.missing(show((*path, key)))
                continue
            self.plan.claimed.add(show((*path, key)))
            self._placer.entry = self._placer.entry if path else value
            if (new := self._value(value, saved[key], (*path, key), fixed=is_model)) is not value:
                changed[key] = new
        if changed and not isinstance(live, MutableMapping):
            self.plan.conflict(f"{show(path)} is read-only, so its values cannot be written back")
        elif changed:
            self.plan.add(Stage.OTHERS, path, lambda: _assign(live, changed.items()))

    def _value(self, live: Any, saved: Any, path: Path, *, fixed: bool = False, any_shape: bool = False) -> Any:
        """Match one live value to its saved one.

        `fixed` says that the value belongs to a model; `any_shape` that it is part of a history.
        """
        if type(live) in SCALARS and type(saved) in SCALARS:
            return saved
        if isinstance(live, Files) or isinstance(saved, SavedFiles):
            if isinstance(live, Files) and isinstance(saved, SavedFiles):
                self.plan.loaded_entries.add(path[0])
            else:
                self.plan.conflict(f"{show(path)} is {describe(live)} here, and {describe(saved)} in the checkpoint")
            return live
        if isinstance(live, Marker):
            new = self._value(live.obj, saved, path, fixed=fixed)
            return live if new is live.obj else PerRank(new)
        if isinstance(live, Tensor) and isinstance(saved, Tensor):
            self.plan.loaded_entries.add(path[0])
            return self._tensor(live, saved, path, fixed or _is_anchor(live), any_shape or self._is_in_allowed_object)
        loaders.refuse_bare(live, path)
        if is_stateful(live):
            plan_one = partial(plan_object, self.plan, self._placer, self._names, without_proxy(live), saved, path)
            if isinstance(without_proxy(live), Optimizer):
                self._optimizers.append((self._placer.entry, plan_one))
            else:
                plan_one()
            return live
        if instances.kind_of(kind := type(live)) and kind is type(saved):  # as torch's restricted loader gives it
            saved = instances.take_apart(saved)
        if isinstance(saved, SavedInstance) and instances.kind_of(kind):
            return self._instance(live, saved, path)
        if isinstance(saved, SavedInstance) and kind is dict:
            saved = instances.as_plain(saved)
        elif instances.kind_of(kind) not in (None, "enum", "namedtuple") and isinstance(saved, dict):
            return self._instance(live, SavedInstance("dict", saved, instances.is_opaque(kind)), path)
        if is_optimizer_state(live):
            self.plan.conflict(
                f"{show(path)} is an optimizer's state_dict(), a copy: filling it would restore nothing. "
                "Pass the optimizer itself"
            )
            return live
        if isinstance(saved, SavedObject) and isinstance(live, Mapping):
            saved = saved.state
        if type(live) in rng.GENERATOR_KINDS and type(live) is type(saved):
            return self._generator(live, saved, path)
        if self._is_in_allowed_object and saved is not None and self._filled_from.get(id(live)) is saved:
            return live
        if isinstance(live, Mapping) and isinstance(saved, Mapping):
            return self._mapping(live, saved, path, fixed)
        if isinstance(live, NAMESPACES) and type(live) is type(saved):
            return live if self._mapping(vars(live), vars(saved), path, fixed) is vars(live) else saved
        if (
            isinstance(saved, PackedList)
            and type(live) is list
            and not _holds_anchor(live)
            and self._may_fill(id(live), saved)
        ):
            self.plan.add(Stage.OTHERS, path, partial(saved.unpack_into, live))
            return live
        if isinstance(live, SEQUENCES) and isinstance(saved, SEQUENCES):
            return self._sequence(live, saved, path)
        if type(live) is type(saved) and self._fill_flat(live, saved, path):
            return live
        if kind is type(saved) and kind in self._allowed and instances.is_ordinary(kind) and not values.encode(live):
            return self._allowed_object(live, saved, path)
        return self._replace(live, saved, path)

    def _allowed_object(self, live: Any, saved: Any, path: Path) -> Any:
        """Fill an object in place from the one that torch's restricted loader has built. Its tensors may have grown."""
        if self._filled_from.get(id(live)) is saved:  # met again, perhaps inside itself
            return live
        if not self._may_fill(id(live), saved):
            return saved
        kind, outer = type(live), self._is_in_allowed_object
        if instances.is_opaque(kind) and hasattr(kind, "__setstate__"):
            parts = instances.take_apart(saved)
            parts.state = self._placer.place(parts.state, instances.take_apart(live).state)
        else:
            parts = SavedInstance(instances.name_of(kind), instances.attributes_of(saved))
            self._is_in_allowed_object = True
            self._attributes(live, parts, path)
            self._is_in_allowed_object = outer
        self.plan.add(Stage.OTHERS, path, lambda: instances.fill(live, parts))
        return live

    def _attributes(self, live: Any, saved: SavedInstance, path: Path) -> bool:
        """Put in `saved` what each attribute should be afterwards. Whether any is to become another object."""
        present = instances.attributes_of(live)
        for name in () if instances.is_opaque(type(live)) else present.keys() - saved.state.keys():
            self.plan.keeps_its_value(show((*path, name)), is_object=_holds_anchor(present[name]))
        saved.state = {
            name: self._value(present[name], value, (*path, name)) if name in present else self._placer.place(value)
            for name, value in saved.state.items()
        }
        return not all(name in present and value is present[name] for name, value in saved.state.items())

    def _replace(self, live: Any, saved: Any, path: Path) -> Any:
        if saved is None and _holds_anchor(live):
            self.plan.missing(f"{show(path)} (saved as None)")
        elif live is None and _holds_object(saved):
            self.plan.unexpected(f"{show(path)} (None here)")
        elif _holds_anchor(live) or _holds_object(saved):
            self.plan.conflict(f"{show(path)} is {describe(live)} here, and {describe(saved)} in the checkpoint")
        else:
            self.plan.loaded_entries.add(path[0])
            return self._placer.place(saved, live)
        return live

    def _instance(self, live: Any, saved: SavedInstance, path: Path) -> Any:
        """Match an instance of a class. A frozen instance is replaced, and any other filled in place."""
        kind = type(live)
        if saved.class_name != instances.name_of(kind) and saved.class_name in self._placer.classes:
            return self._replace(live, saved, path)  # another class, and not this one under an earlier name
        if saved.is_opaque != instances.is_opaque(kind):
            self.plan.conflict(f"{show(path)} is {describe(live)} here, and {describe(saved)} in the checkpoint")
            return live
        if saved.is_opaque:
            saved.state = self._placer.place(saved.state, instances.take_apart(live).state)
        elif not self._attributes(live, saved, path):
            return live
        if instances.is_frozen(live) or not self._may_fill(id(live), saved):
            return instances.build(kind, saved, live)
        self.plan.add(Stage.OTHERS, path, lambda: instances.fill(live, saved))
        return live

    def _may_fill(self, identity: Any, saved: Any) -> bool:
        """One placeholder may stand in two places, and it can't take two values."""
        return self._filled_from.setdefault(identity, saved) is saved

    def _tensor(self, live: Tensor, saved: Tensor, path: Path, fixed: bool, any_shape: bool) -> Any:
        are_plain = type(live) is type(saved) is Tensor
        if not are_plain and (is_lazy(live) or is_lazy(saved)):
            if not is_lazy(live):
                self.plan.conflict(f"{show(path)} was not yet initialised when it was saved")
            elif not is_lazy(saved):
                self.plan.add(Stage.MODULES, path, partial(_materialize, live, self._placer.on_host(saved)))
            return live
        if live.is_nested or saved.is_nested:
            return self._replace(live, saved, path)
        if live.shape != saved.shape and (fixed or not (any_shape or live.numel() == 0)):
            self.plan.misshapen(show(path), saved.shape, live.shape)
            return live
        alike = live.shape == saved.shape and live.layout == saved.layout and not live.is_meta
        if not fixed and not (alike and live.dtype == saved.dtype and _is_fillable(live)):
            return self._placer.place(saved, live)
        if not alike:
            self.plan.conflict(f"{show(path)} is on the meta device, or has another layout than in the checkpoint")
        elif not self._may_fill(_memory_of(live), saved):
            if not fixed:
                return self._placer.place(saved, live)
            first, second = self._placer.on_host([self._filled_from[_memory_of(live)], saved])
            message = f"{show(path)} is tied to another tensor here, and differs from it in the checkpoint"
            self.plan.require_equal(first, second, message)
        else:
            if live.dtype != saved.dtype:
                self.plan.converted(show(path), saved.dtype, live.dtype)
            if not self._placer.stream_into(live, saved):
                values = (
                    self._placer.shard(saved, live, on_host=True) if is_dtensor(live) else self._placer.on_host(saved)
                )
                self.plan.add(Stage.MODULES, path, lambda: _copy(live, values))
        return live

    def _generator(self, live: Any, saved: Any, path: Path) -> Any:
        here, there = rng.algorithm_of(live), rng.algorithm_of(saved)
        if here != there:
            self.plan.conflict(f"{show(path)} is a {here} generator here, and a {there} one in the checkpoint")
        self.plan.add(Stage.GENERATORS, path, lambda: rng.set_state(live, rng.state_of(saved)))
        return live

    def _mapping(self, live: Any, saved: Any, path: Path, fixed: bool) -> Any:
        # A module's state_dict() shares the module's memory, so filling it does restore the module.
        is_model = bool(live) and (
            fixed
            or path == (self._weights_entry,)
            or (isinstance(live, OrderedDict) and torch_private.METADATA in vars(live))
        )
        if is_model or _holds_anchor(live) or _holds_object(saved):
            self.entries(live, saved, path, is_model=is_model)
            return live
        if not isinstance(live, MutableMapping) or not self._may_fill(id(live), saved):
            return self._placer.place(saved, live)
        items = [
            (key, self._value(live[key], value, (*path, key)) if key in live else self._placer.place(value))
            for key, value in saved.items()
        ]

        def refill() -> None:
            live.clear()
            _assign(live, items)
            if isinstance(live, OrderedDict) and isinstance(saved, OrderedDict):
                vars(live).update(vars(saved))

        self.plan.add(Stage.OTHERS, path, refill)
        return live

    def _sequence(self, live: Any, saved: Any, path: Path) -> Any:
        is_structure = _holds_anchor(live) or _holds_object(saved)
        if is_structure:
            for index in range(len(saved), len(live)):
                self.plan.missing(show((*path, index)))
            for index in range(len(live), len(saved)):
                self.plan.unexpected(show((*path, index)))
        elif (
            type(live) is not type(saved)
            or getattr(live, "maxlen", None) != getattr(saved, "maxlen", None)
            or not (isinstance(live, tuple) or self._may_fill(id(live), saved))
        ):
            return self._placer.place(saved, live)
        elif not isinstance(live, tuple) and holds_only_scalars(saved):
            self.plan.add(Stage.OTHERS, path, partial(_refill, live, saved))
            return live
        items = [
            self._value(old, new, (*path, index), any_shape=not is_structure)
            for index, (old, new) in enumerate(zip(live, saved, strict=False))
        ]
        items += list(live)[len(items) :] if is_structure else self._placer.place(list(saved)[len(items) :])
        if not isinstance(live, tuple):
            self.plan.add(Stage.OTHERS, path, lambda: _refill(live, items))
            return live
        if len(items) == len(live) and all(old is new for old, new in zip(live, items, strict=True)):
            return live
        return live._make(items) if hasattr(live, "_make") else type(live)(items)

    def _fill_flat(self, live: Any, saved: Any, path: Path) -> bool:
        """Sets, bytearrays and NumPy arrays. False if `live` is none of those, or can't take the value."""
        if isinstance(live, np.ndarray):
            fits = live.shape == saved.shape and live.dtype == saved.dtype and live.flags.writeable
            if (fits := fits and self._may_fill(id(live), saved)) and not self._placer.stream_into(live, saved):
                self.plan.add(Stage.OTHERS, path, partial(np.copyto, live, self._placer.on_host(saved)))
            return bool(fits)
        if isinstance(live, set | bytearray) and self._may_fill(id(live), saved):
            self.plan.add(Stage.OTHERS, path, lambda: _refill(live, saved))
            return True
        return False


def _assign(target: Any, items: Iterable[tuple[Any, Any]]) -> None:
    for key, value in items:  # not update(): a Counter's adds
        target[key] = value


def _refill(target: list[Any] | deque[Any] | set[Any] | bytearray, items: Any) -> None:
    if isinstance(target, set):
        target.clear()
        target.update(items)
    elif isinstance(target, deque):
        target.clear()
        target.extend(items)
    else:
        target[:] = items


def _is_fillable(tensor: Tensor) -> bool:
    """Whether a tensor can be filled in place.

    Not the result of a computation with a graph, nor an expanded view whose elements share memory.
    """
    if tensor.requires_grad or tensor.layout is not torch.strided or tensor.is_quantized:
        return False
    return tensor.is_contiguous() or 0 not in tensor.stride()


def _memory_of(tensor: Tensor) -> Any:
    if has_plain_storage(tensor):
        return torch_private.storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()
    return id(tensor)


def _copy(live: Tensor, saved: Tensor) -> None:
    if live.is_inference():
        with torch.inference_mode():
            live.copy_(saved)
    elif live.requires_grad or saved.requires_grad:
        with torch.no_grad():
            live.copy_(saved)
    else:
        live.copy_(saved)


def _materialize(live: Any, saved: Tensor) -> None:
    live.materialize(saved.shape)
    _copy(live, saved)
