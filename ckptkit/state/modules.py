"""Saving an nn.Module under unwrapped names, and checking that a saved one fits before loading it."""

from collections import OrderedDict
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ckptkit import torch_private
from ckptkit.errors import UnsupportedStateError
from ckptkit.formats.tree import Node
from ckptkit.state.encode import Encoder
from ckptkit.state.placement import Placer
from ckptkit.state.plan import Plan, Stage
from ckptkit.state.table import Spread
from ckptkit.state.walk import Path, show
from ckptkit.state.wrappers import Unwrapped, without_wrapper_names
from ckptkit.tensors import accelerator
from ckptkit.tensors.memory import has_plain_storage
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
    streaming = _Streaming(module, names)
    for key, saved_key in saved_keys.items():
        if saved_key not in saved:
            plan.missing(f"{label}.{saved_key}")
            continue
        here, value = live[key], saved[saved_key]
        plan.claimed.add(f"{label}.{saved_key}")
        if key.endswith("_extra_state"):
            incoming[key] = placer.place(value, here, default=_device_of(names.owner(key)))
            continue
        _compare(plan, f"{label}.{saved_key}", here, value, _resizes_itself(names, key))
        twin = tied.setdefault((address, here.shape, here.stride()), saved_key) if (address := _address(here)) else None
        if twin is not None and saved[twin] is not value and _are_tensors(saved[twin], value):
            message = f"{label}.{twin} and {label}.{saved_key} are tied here, and differ in the checkpoint"
            plan.require_equal(placer.on_host(saved[twin]), placer.on_host(value), message)
        if streaming.is_unobserved(key, here) and placer.stream_into(here, value):
            incoming[key] = here  # already filled by then, and torch skips a copy of a tensor onto itself
        elif is_dtensor(here) and isinstance(value, Tensor):
            incoming[key] = placer.shard(value, here, on_host=True)
        else:
            incoming[key] = placer.on_host(value)
    metadata = getattr(saved, "_metadata", None)
    if metadata is None or not claimed <= set(map(names.key, live)):
        incoming._metadata = getattr(live, "_metadata", None)  # the keys fit, so no old layout needs converting
    else:
        prefixes = getattr(live, "_metadata", metadata)
        incoming._metadata = {prefix: metadata.get(names.prefix(prefix), prefixes[prefix]) for prefix in prefixes}
    leniency: dict[str, Any] = {} if len(incoming) == len(live) else {"strict": False}
    plan.add(Stage.MODULES, path, lambda: module.load_state_dict(incoming, **leniency))


class _Streaming:
    """Which of a module's tensors no loading code sees but torch's own plain copy. Those can be filled in place."""

    def __init__(self, module: nn.Module, names: Unwrapped) -> None:
        self._names = names
        has_own_loader = getattr(module.load_state_dict, "__func__", None) is not nn.Module.load_state_dict
        self._observed = {""} if has_own_loader or torch.__future__.get_swap_module_params_on_conversion() else set()
        for prefix, child in module.named_modules(remove_duplicate=False):
            # FSDP's and activation checkpointing's hooks only reshard, or rename keys.
            modules = (getattr(each, "__module__", None) or "" for each in torch_private.module_loaders(child))
            if not all(name.startswith("torch.distributed.") for name in modules):
                self._observed.add(names.prefix(prefix))

    def is_unobserved(self, key: str, value: Any) -> bool:
        """Also false if `value`, from state_dict(), is a copy and not the module's own memory."""
        owner, name = self._names.owner(key), key.rpartition(".")[2]
        prefixes = accumulate(self._names.key(key).split(".")[:-1], "{}.{}".format)
        if owner is None or (self._observed and not self._observed.isdisjoint(["", *prefixes])):
            return False
        own = torch_private.own_parameters(owner).get(name, torch_private.own_buffers(owner).get(name))
        if is_dtensor(own) and is_dtensor(value):
            own, value = torch_private.local_tensor(own), torch_private.local_tensor(value)
        return has_plain_storage(own) and has_plain_storage(value) and _view_of(own) == _view_of(value)


def _view_of(tensor: Tensor) -> Any:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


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
    if owner is None or key.rpartition(".")[2] in torch_private.own_parameters(owner):
        return False
    modules = (getattr(each, "__module__", None) or "" for each in torch_private.module_loaders(owner))
    return not all(name.startswith("torch.nn.modules.") and name != "torch.nn.modules.lazy" for name in modules)


def _are_tensors(*values: Any) -> bool:
    return all(type(each) in (Tensor, nn.Parameter) and each.layout is torch.strided for each in values)


def _address(value: Any) -> int:
    return int(value.data_ptr()) if has_plain_storage(value) and value.numel() else 0


def _device_of(module: nn.Module | None) -> torch.device | None:
    first = None if module is None else next(module.parameters(), None)
    device = accelerator.HOST if first is None else accelerator.device_of(first)
    return None if device is accelerator.HOST else device
