"""Planning a module's restore: checking that the saved keys fit, and giving each tensor its way in."""

from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ckptkit.state import hooks, quantized, torch_private
from ckptkit.state.devices import accelerator
from ckptkit.state.devices.memory import has_plain_storage
from ckptkit.state.devices.sharded import is_dtensor
from ckptkit.state.modules import address_of
from ckptkit.state.placement import Placer
from ckptkit.state.plan import Plan, Stage
from ckptkit.state.torch_private import EXTRA_STATE, METADATA
from ckptkit.state.walk import Path
from ckptkit.state.wrappers import Unwrapped, without_wrapper_names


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
    names, label = Unwrapped(module), ".".join(map(str, path))
    code, saved_keys = hooks.LoadingCode(module, names), {key: names.key(key) for key in live}
    if from_plain_data:
        saved_keys = _guess_wrapped_keys(saved_keys, saved) or saved_keys
    saved_keys = _with_ties(saved_keys, live, saved)
    saved_keys = {key: name for key, name in saved_keys.items() if not plan.is_skipped(name)}
    claimed, layers = set(saved_keys.values()), quantized.layers_of(module, names)
    if code.may_convert_keys and not layers:
        misfits = (claimed ^ saved.keys()) | {
            name
            for key, name in saved_keys.items()
            if name in saved and _differ_in_shape(live[key], saved[name]) and not code.resizes_itself(key)
        }
        if misfits and _plan_by_hooks(plan, placer, names, saved, misfits, path):
            return

    for key in saved:
        if key not in claimed:
            plan.unexpected(f"{label}.{key}")
    scales = _plan_scales(plan, placer, layers, {name: live[key] for key, name in saved_keys.items()}, saved, path)
    incoming: Any = OrderedDict()
    tied: dict[Any, str] = {}
    for key, saved_key in saved_keys.items():
        if saved_key not in saved:
            plan.missing(f"{label}.{saved_key}")
            continue
        here, value = live[key], saved[saved_key]
        plan.claimed.add(f"{label}.{saved_key}")
        if isinstance(value, Tensor | tuple):
            plan.loaded_entries.add(path[0])
        if saved_key in scales:
            continue
        if key.endswith(EXTRA_STATE):
            incoming[key] = placer.place(value, here, default=_device_of(names.owner(key)))
            continue
        _compare(plan, f"{label}.{saved_key}", here, value, code.resizes_itself(key))
        twin = (
            tied.setdefault((address, here.shape, here.stride()), saved_key) if (address := address_of(here)) else None
        )
        if twin is not None and saved[twin] is not value and _are_tensors(saved[twin], value):
            message = f"{label}.{twin} and {label}.{saved_key} are tied here, and differ in the checkpoint"
            plan.require_equal(placer.on_host(saved[twin]), placer.on_host(value), message)
        if code.is_unobserved(key, here) and placer.stream_into(here, value):
            incoming[key] = here  # already filled by then, and torch skips a copy of a tensor onto itself
        elif is_dtensor(here) and isinstance(value, Tensor):
            incoming[key] = placer.shard(value, here, on_host=True)
        else:
            incoming[key] = placer.on_host(value)
    if not code.must_run and all(isinstance(value, Tensor) and value is live[key] for key, value in incoming.items()):
        return  # torch's load would do nothing, in a time that grows with the square of a module's children
    metadata = getattr(saved, METADATA, None)
    if metadata is None or not claimed <= set(map(names.key, live)):
        metadata = getattr(live, METADATA, None)  # the keys fit, so no old layout needs converting
    else:
        prefixes = getattr(live, METADATA, metadata)
        metadata = {prefix: metadata.get(names.prefix(prefix), prefixes[prefix]) for prefix in prefixes}
    setattr(incoming, METADATA, metadata)
    leniency: dict[str, Any] = {} if len(incoming) == len(live) else {"strict": False}
    plan.add(Stage.MODULES, path, lambda: module.load_state_dict(incoming, **leniency))


def _plan_by_hooks(
    plan: Plan, placer: Placer, names: Unwrapped, saved: Mapping[str, Any], misfits: set[str], path: Path
) -> bool:
    """Leave the load to the module's own hooks, if a trial shows that those convert some of the `misfits`."""
    label, module = ".".join(map(str, path)), names.inner
    inner_names = Unwrapped(module)
    if any(inner_names.key(key) != key for key in module.state_dict()):
        return False
    try:
        trial = hooks.try_loading(module, saved)
    except hooks.NeedsValuesError:
        plan.needing_values.add(path[0])
        return False
    if trial is None or not trial.has_loaded or misfits <= {*trial.missing, *trial.unexpected}:
        return False
    for key in trial.missing:
        if not plan.is_skipped(key):
            plan.missing(f"{label}.{key}")
    for key in trial.unexpected:
        plan.unexpected(f"{label}.{key}")
    plan.claimed.update(f"{label}.{key}" for key in saved.keys() - set(trial.unexpected))
    plan.renamed |= {f"{label}.{old}": f"{label}.{new}" for old, new in trial.moved.items()}
    plan.loaded_entries.add(path[0])
    plan.add(
        Stage.MODULES, path, partial(module.load_state_dict, placer.on_host(hooks.as_state_dict(saved)), strict=False)
    )
    return True


def _plan_scales(
    plan: Plan,
    placer: Placer,
    layers: list[quantized.QuantizedLayer],
    live: Mapping[str, Any],
    saved: Mapping[str, Any],
    path: Path,
) -> set[str]:
    """Plan the scales of quantized layers, and return their keys. A layer takes its weight and scales, or neither."""
    here, there = quantized.scales_by_layer(layers, live), quantized.scales_by_layer(layers, saved)
    for layer in layers:
        ours, theirs = here[layer.weight_key], there[layer.weight_key]
        is_loaded = layer.weight_key in saved and layer.weight_key in live
        if set(theirs) != (set(ours) if is_loaded else set()):
            plan.conflict(
                f"{'.'.join(map(str, path))}.{layer.weight_key} is not quantized here as it is in the checkpoint"
            )
        elif is_loaded and ours:
            values = {key: placer.on_host(saved[key]) for key in ours}
            plan.add(Stage.OPTIMIZERS, path, partial(layer.load_scales, {key: live[key] for key in ours}, values))
    return {key for keys in here.values() for key in keys}


def _with_ties(saved_keys: dict[str, str], live: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, str]:
    """Let a key that was not saved go by its twin's, as `save_pretrained` stores tied weights only once."""
    if all(name in saved for name in saved_keys.values()):
        return saved_keys

    def memory_of(value: Any) -> Any:
        local = torch_private.local_tensor(value) if is_dtensor(value) else value
        return has_plain_storage(local) and (torch_private.storage_id(local), local.storage_offset(), value.shape)

    present = {memory: name for key, name in saved_keys.items() if name in saved and (memory := memory_of(live[key]))}
    return {key: name if name in saved else present.get(memory_of(live[key]), name) for key, name in saved_keys.items()}


def _guess_wrapped_keys(plain_keys: dict[str, str], saved: Mapping[str, Any]) -> dict[str, str] | None:
    """A bare state_dict() of a wrapped model lost the types. Go by text if every key then fits, or none does now."""
    by_text = {without_wrapper_names(key): key for key in saved}
    guessed = {key: by_text.get(without_wrapper_names(plain), plain) for key, plain in plain_keys.items()}
    fits = len(guessed) == len(saved) and set(guessed.values()) == set(saved)
    is_unambiguous = len(by_text) == len(saved) and len(set(guessed.values())) == len(guessed)
    return guessed if fits or (is_unambiguous and saved.keys().isdisjoint(plain_keys.values())) else None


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


def _differ_in_shape(live: Any, saved: Any) -> bool:
    return not (is_lazy(live) or is_lazy(saved)) and getattr(live, "shape", None) != getattr(saved, "shape", None)


def _are_tensors(*values: Any) -> bool:
    return all(type(each) in (Tensor, nn.Parameter) and each.layout is torch.strided for each in values)


def _device_of(module: nn.Module | None) -> torch.device | None:
    first = None if module is None else next(module.parameters(), None)
    device = accelerator.HOST if first is None else accelerator.device_of(first)
    return None if device is accelerator.HOST else device
