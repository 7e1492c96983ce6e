"""Saving an nn.Module under unwrapped names, and checking that a saved one fits before loading it."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ckptkit.errors import UnsupportedStateError
from ckptkit.formats.tree import Node
from ckptkit.state.devices import Placer
from ckptkit.state.encode import Encoder
from ckptkit.state.plan import Plan, Stage
from ckptkit.state.table import Spread
from ckptkit.state.walk import Path, show
from ckptkit.state.wrappers import Unwrapped, without_wrapper_names
from ckptkit.tensors.sharded import is_dtensor


def has_named_keys(state: Any) -> bool:
    """A subclass may return anything from state_dict(); then it is just another stateful object."""
    return isinstance(state, Mapping) and all(isinstance(key, str) for key in state)


def encode_module(encoder: Encoder, module: nn.Module, state: Mapping[str, Any], path: Path) -> Node:
    names = Unwrapped(module)
    plain: Any = OrderedDict() if isinstance(state, OrderedDict) else {}
    plain.update((names.key(key), value) for key, value in state.items())
    if len(plain) != len(state):
        raise UnsupportedStateError(f"{show(path)} has a wrapper with keys of its own that its module has too")
    if isinstance(state, OrderedDict) and hasattr(state, "_metadata"):
        # A wrapper comes before its module, so the module's entry wins.
        plain._metadata = OrderedDict((names.prefix(prefix), about) for prefix, about in state._metadata.items())
    parameters = dict(names.parameters())
    # A hook may have renamed a parameter; it is still the same memory.
    addresses = set(map(_address, parameters.values())) - {0} if parameters.keys() - plain.keys() else set()
    table, outer = encoder.table, encoder.table.spread

    def encode_value(key: str, value: Any) -> Node:
        table.scan_for_nan = key in parameters or (bool(addresses) and _address(value) in addresses)
        other = Spread.UNKNOWN if key.endswith("_extra_state") else Spread.BUFFER
        table.treat_as(Spread.REPLICATED if table.scan_for_nan else other, outer)
        return encoder.encode(value, (*path, key))

    return encoder.mapping(plain, path, encode_value)


def plan_module(
    plan: Plan,
    placer: Placer,
    module: nn.Module,
    live: Mapping[str, Any],
    saved: Mapping[str, Any],
    path: Path,
    *,
    from_plain_data: bool,
) -> None:
    names = Unwrapped(module)
    saved_keys = {key: names.key(key) for key in live}
    if from_plain_data:
        saved_keys = _guess_wrapped_keys(saved_keys, saved) or saved_keys
    label = ".".join(map(str, path))
    claimed = set(saved_keys.values())
    for key in saved:
        if key not in claimed:
            plan.unexpected(f"{label}.{key}")
    incoming: Any = OrderedDict()
    tied: dict[Any, str] = {}
    for key, saved_key in saved_keys.items():
        if saved_key not in saved:
            plan.missing(f"{label}.{saved_key}")
        elif key.endswith("_extra_state"):
            incoming[key] = placer.place(saved[saved_key], live[key], default=_device_of(names.owner(key)))
        else:
            incoming[key] = saved[saved_key]
            _compare(plan, f"{label}.{saved_key}", live[key], incoming[key], _resizes_itself(names, key))
            if is_dtensor(live[key]):
                incoming[key] = placer.shard(incoming[key], live[key], on_host=True)
            elif address := _address(live[key]):
                twin = tied.setdefault((address, live[key].shape, live[key].stride()), saved_key)
                if not _same_values(saved[twin], saved[saved_key]):
                    plan.conflict(f"{label}.{twin} and {label}.{saved_key} are tied here, and differ in the checkpoint")
    metadata = getattr(saved, "_metadata", None)
    if metadata is None or not claimed <= set(map(names.key, live)):
        incoming._metadata = getattr(live, "_metadata", None)  # the keys fit, so no old layout needs converting
    else:
        prefixes = getattr(live, "_metadata", metadata)
        incoming._metadata = {prefix: metadata.get(names.prefix(prefix), prefixes[prefix]) for prefix in prefixes}
    leniency: dict[str, Any] = {} if len(incoming) == len(live) else {"strict": False}
    plan.add(Stage.MODULES, path, lambda: module.load_state_dict(incoming, **leniency))


def _guess_wrapped_keys(plain_keys: dict[str, str], saved: Mapping[str, Any]) -> dict[str, str] | None:
    """A bare state_dict() of a wrapped model lost the types. Go by text only if every key then fits."""
    by_text = {without_wrapper_names(key): key for key in saved}
    guessed = {key: by_text.get(without_wrapper_names(plain), "") for key, plain in plain_keys.items()}
    return guessed if len(guessed) == len(saved) and set(guessed.values()) == set(saved) else None


def _compare(plan: Plan, label: str, live: Any, saved: Any, any_shape: bool) -> None:
    if isinstance(live, tuple) and isinstance(saved, tuple):  # a quantized layer's packed parameters
        for live_part, saved_part in zip(live, saved, strict=False):
            _compare(plan, label, live_part, saved_part, any_shape=False)
    elif not isinstance(live, Tensor) or (is_lazy(live) and isinstance(saved, Tensor)):
        pass
    elif not isinstance(saved, Tensor) or is_lazy(saved):
        plan.conflict(f"{label} is a tensor here, and {type(saved).__name__} in the checkpoint")
    elif live.is_meta:
        plan.conflict(f"{label} is on the meta device and can hold no values: call to_empty() first")
    elif live.shape != saved.shape and not any_shape:
        plan.misshapen(label, saved.shape, live.shape)
    elif live.layout != saved.layout:
        plan.conflict(f"{label} is {live.layout} here, and {saved.layout} in the checkpoint")
    elif live.dtype != saved.dtype:
        plan.converted(label, saved.dtype, live.dtype)


def _resizes_itself(names: Unwrapped, key: str) -> bool:
    """Observers and the like fit their buffers to what they are given, in loading code of their own."""
    owner = names.owner(key)
    if owner is None or key.rpartition(".")[2] in owner._parameters:
        return False
    has_own_loader = not type(owner)._load_from_state_dict.__module__.startswith("torch.nn.")
    return has_own_loader or bool(owner._load_state_dict_pre_hooks)


def _same_values(first: Any, second: Any) -> bool:
    if first is second or not (_address(first) and _address(second)):
        return True
    return first.dtype == second.dtype and torch.equal(first, second)


def _address(value: Any) -> int:
    is_plain = type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided and not value.is_nested
    return int(value.data_ptr()) if is_plain and value.numel() else 0


def _device_of(module: nn.Module | None) -> torch.device | None:
    first = None if module is None else next(module.parameters(), None)
    return None if first is None or first.is_cpu else first.device
