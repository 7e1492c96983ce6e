"""What `load_weights` was asked for: which keys, under which names, and into which model."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import Tensor, nn

from ckptkit.errors import StateMismatchError, abbreviate
from ckptkit.state.decode import Decoder
from ckptkit.state.devices.sharded import is_dtensor
from ckptkit.state.match import match
from ckptkit.state.modules import about_module
from ckptkit.state.plan import Plan
from ckptkit.state.walk import Marker, is_stateful, without_proxy
from ckptkit.state.wrappers import Unwrapped, without_average, without_wrapper_names
from ckptkit.storage.thread_locks import cached_property
from ckptkit.weights.peft_keys import has_adapter, live_keys_of_adapter

T = TypeVar("T")

_ADVICE = "Pass rename= for keys that have moved, and skip= or strict=False for those that should be left alone."
_ADVICE_ON_SHAPES = 'To leave a layer as it is, such as a new head, pass a pattern: skip=["head.*"].'


@dataclass
class Loaded:
    """Weights that have been read and checked. `apply` loads them into the model, if there is one."""

    weights: dict[str, Tensor] | None
    """The whole weights, or None if only a sharded model's slices were read."""
    warnings: list[str] = field(default_factory=list)
    apply: Callable[[], None] = lambda: None


class WarmStart:
    """The checked arguments of one call of `load_weights`."""

    def __init__(
        self, model: Any, strict: bool, entry: str | None, rename: Mapping[str, str] | None, skip: Iterable[str]
    ) -> None:
        model = without_proxy(model.obj if isinstance(model, Marker) else model)
        if model is not None and not is_stateful(model):
            raise TypeError(f"model must have load_state_dict(), and a {type(model).__name__} does not")
        if not isinstance(entry, str | None):
            raise TypeError(f"entry must be the name of an entry of the state, not a {type(entry).__name__}")
        if not isinstance(rename, Mapping | None):
            raise TypeError(f'rename must map prefixes, as {{"encoder.": "backbone."}} does, not be {rename!r}')
        self.entry, self._strict, self._model = entry, strict, model
        self._rename, self._skip = dict(rename or {}), [skip] if isinstance(skip, str) else list(skip or ())
        if odd := [each for each in (*self._rename, *self._rename.values(), *self._skip) if not isinstance(each, str)]:
            raise TypeError(f"the prefixes of rename and the patterns of skip must be text, not {odd[0]!r}")
        self.loads = model is not None
        self._base_keys: set[str] = set()
        """The base model's keys, which an adapter's file rightly lacks."""
        is_module = isinstance(model, nn.Module)
        self._keeps_average = is_module and "averages" in about_module(model)
        parameters = Unwrapped(model).parameters() if is_module else ()
        self.sharded_keys = {without_wrapper_names(key) for key, each in parameters if is_dtensor(each)}

    def without_loading(self) -> "WarmStart":
        """A request for the same keys, whole, that leaves the model alone."""
        other = copy.copy(self)
        other.loads, other.sharded_keys = False, set()
        return other

    @cached_property
    def model_keys(self) -> set[str]:
        """The model's unwrapped keys.

        They are found late, since a sharded module's state_dict() may involve every rank.
        """
        keys = () if self._model is None else self._model.state_dict()
        names = Unwrapped(self._model) if isinstance(self._model, nn.Module) else None
        return {names.key(key) if names else str(key) for key in keys}

    def select(self, saved: Mapping[Any, T], path: str, averaged_child: str | None = None) -> Mapping[Any, T]:
        """The wanted keys of a state dict, under their new names. It is `saved` itself if that changes nothing."""
        renames_the_wrapper = any(prefix.startswith(f"{averaged_child or 'module'}.") for prefix in self._rename)
        if not (self._keeps_average or renames_the_wrapper):
            saved = without_average(saved, averaged_child)
        if has_adapter(self._model) and (live := live_keys_of_adapter(self._model, self.model_keys, saved)):
            saved = {live.get(key, key): value for key, value in saved.items()}
            self._base_keys = self.model_keys.difference(live.values(), saved)
        if not (self._rename or self._skip):
            return saved
        keys = list(map(str, saved))
        for prefix in self._rename:
            if not any(key.startswith(prefix) for key in keys):
                inner = prefix.removeprefix(f"{self.entry or 'model'}.")
                names_the_entry = bool(inner) and any(key.startswith(inner) for key in keys)
                hint = f"without the entry's name it is {inner!r}" if names_the_entry else f"it has: {abbreviate(keys)}"
                raise StateMismatchError(f"rename: no key of {path} starts with {prefix!r} ({hint})")
        renamed: dict[str, T] = {}
        for key, value in zip(keys, saved.values(), strict=True):
            old = max(filter(key.startswith, self._rename), key=len, default=None)
            if (new := key if old is None else self._rename[old] + key[len(old) :]) in renamed:
                raise StateMismatchError(f"rename would give two keys of {path} the name {new!r}")
            renamed[new] = value
        for pattern in self._skip:
            if not _matches_any(pattern, renamed) and not _matches_any(pattern, self.model_keys):
                is_prefix = _matches_any(wider := f"{pattern.rstrip('.')}.*", {*renamed, *self.model_keys})
                hint = f"for a whole layer, write {wider!r}" if is_prefix else f"it has: {abbreviate(list(renamed))}"
                raise StateMismatchError(f"skip: {pattern!r} matches no key of {path} or of the model ({hint})")
        return {key: value for key, value in renamed.items() if not self._is_skipped(key)}

    def plan(self, saved: Any, decoder: Decoder, path: str) -> Plan:
        """The plan by which the model takes `saved`. It raises StateMismatchError unless that fits."""
        name, plan = self.entry or "model", Plan(self._strict, is_skipped=self._is_skipped)
        match(plan, {name: self._model}, {name: saved}, decoder, name)
        plan.check(path, _ADVICE, _ADVICE_ON_SHAPES)
        if isinstance(self._model, nn.Module) and not plan.loads_any_tensor and (plan.left_over or self.model_keys):
            raise StateMismatchError(
                f"no tensor of {path} has a name that the model has, so nothing would be loaded. It has "
                f"{abbreviate([each.removeprefix(f'{name}.') for each in plan.left_over], 3) or 'none'}, and the model "
                f"{abbreviate(sorted(self.model_keys), 3)}. Pass rename= if the prefixes differ."
            )
        return plan

    def finish(self, plan: Plan, path: str) -> list[str]:
        """Make the checks of a plan that need the tensors' values, and return its warnings."""
        plan.compare_values()
        plan.check(path, _ADVICE)
        return plan.warnings(path, conversions=False)

    def load_whole(self, weights: Any, saved: Any, decoder: Decoder, path: str) -> Loaded:
        """Plan the load of weights that are in memory.

        `saved` is the same in the form that `decoder` gave for matching.
        """
        if not self.loads:
            return Loaded(weights)
        plan = self.plan(saved, decoder, path)
        return Loaded(weights, self.finish(plan, path), plan.apply)

    def _is_skipped(self, key: str) -> bool:
        return key in self._base_keys or any(fnmatchcase(key, pattern) for pattern in self._skip)


def _matches_any(pattern: str, keys: Iterable[str]) -> bool:
    return any(fnmatchcase(key, pattern) for key in keys)
