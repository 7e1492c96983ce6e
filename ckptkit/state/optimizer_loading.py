"""Loading an optimizer so that its live tensors keep their addresses, and its saved ones their dtypes."""

from collections import deque
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ckptkit.state import parallelism, torch_private
from ckptkit.state.devices import accelerator
from ckptkit.state.devices.accelerator import HOST
from ckptkit.state.devices.sharded import is_dtensor
from ckptkit.state.placement import Placer
from ckptkit.state.walk import children


class _Positions(list[int]):
    """A group's consecutive positions. torch searches them once for each tensor, which must not take linear time."""

    def __contains__(self, position: Any) -> bool:
        return bool(self) and type(position) is int and self[0] <= position <= self[-1]


class OptimizerLoad:
    """The state dict that an optimizer is going to get. `indices` are those of the saved parameters."""

    def __init__(
        self,
        placer: Placer,
        optimizer: Optimizer,
        saved: dict[str, Any],
        indices: Collection[Any],
        added_groups: list[list[Tensor]],
    ) -> None:
        self._placer, self._optimizer, self._added_groups = placer, optimizer, added_groups
        self._live_state = parallelism.local_optimizer(optimizer).state
        loader = getattr(optimizer.load_state_dict, "__func__", None)
        self._has_stock_loader = loader is Optimizer.load_state_dict and not torch_private.has_load_pre_hooks(optimizer)
        others = {key: value for key, value in saved["state"].items() if key not in indices}
        self._incoming = placer.on_host({**saved, "state": others, "param_groups": []})
        self._exact: list[tuple[Tensor, Any]] = []

    def add_state(self, position: int, parameter: Tensor, saved: Any, saved_dtype: str | None) -> None:
        """Plan the state of one parameter. `saved_dtype` is that of the parameter when it was saved, if known."""
        keeps_dtypes = saved_dtype in (None, str(parameter.dtype))
        step = saved.get("step") if type(saved) is dict else None

        def place(tensor: Tensor, live: Any) -> Any:
            is_alike = isinstance(live, Tensor) and live.dtype == tensor.dtype
            if self._has_stock_loader and is_alike and self._placer.stream_into(live, tensor):
                return live
            # The host, for a loader that may make copies of its own, or a live tensor that will get one.
            on_host = not self._has_stock_loader or live is not None or tensor is step
            if is_dtensor(parameter) and tensor is not step and _follows_layout(tensor, parameter):
                return self._placer.shard(tensor, parameter, on_host=on_host)
            return self._placer.on_device(tensor, HOST if on_host else accelerator.device_of(parameter))

        state = self._placer.map_tensors(saved, self._live_state.get(parameter), place)
        self._incoming["state"][position] = state
        if keeps_dtypes:
            self._exact.append((parameter, state))

    def add_group(
        self, live: dict[str, Any], saved: dict[str, Any], positions: range, given_names: list[str | None]
    ) -> None:
        settings = {key: value for key, value in saved.items() if key not in ("params", "param_names")}
        group = {**self._placer.place(settings, live), "params": _Positions(positions)}
        if "param_names" not in live and given_names and all(given_names):  # else torch keeps the live ones
            group["param_names"] = given_names
        self._incoming["param_groups"].append(group)

    def run(self) -> None:
        optimizer, local = self._optimizer, parallelism.local_optimizer(self._optimizer)
        for parameters, group in zip(
            self._added_groups, self._incoming["param_groups"][len(optimizer.param_groups) :], strict=True
        ):
            named = "param_names" in optimizer.param_groups[0]
            names = group.get("param_names") or map(str, range(len(parameters)))
            optimizer.add_param_group({"params": list(zip(names, parameters, strict=True)) if named else parameters})
        earlier_state = {key: _shallow_copy(value) for key, value in local.state.items()}
        earlier_groups = list(map(dict, optimizer.param_groups))
        if local is not optimizer:
            local.state.clear()  # ZeRO's own load only adds, which would spoil a roll-back
        optimizer.load_state_dict(self._incoming)
        for parameter, original in self._exact:
            if parameter in optimizer.state:
                optimizer.state[parameter] = _undo_casts(optimizer.state[parameter], original)
        reused: dict[int, Tensor] = {}
        _reuse_memory(earlier_state, local.state, reused)
        for earlier, group in zip(earlier_groups, optimizer.param_groups, strict=False):
            _reuse_memory({key: value for key, value in earlier.items() if key != "params"}, group, reused)


def _follows_layout(tensor: Tensor, parameter: Tensor) -> bool:
    """A tensor of an unrelated shape, such as a codebook, is no part of a sharded parameter's layout."""
    return all(size in (1, whole) for size, whole in zip(tensor.shape, parameter.shape, strict=False))


def _shallow_copy(value: Any) -> Any:
    return dict(value) if isinstance(value, dict) else value


def _reuse_memory(earlier: Any, loaded: Any, reused: dict[int, Tensor]) -> None:
    """Move loaded tensors' values into those that they replaced. A captured CUDA graph reads the old addresses."""
    counterparts = children(earlier) or {}
    for key, new in list((children(loaded) or {}).items()) if isinstance(loaded, dict | list) else ():
        old = counterparts.get(key)
        if not (isinstance(old, Tensor) and isinstance(new, Tensor)):
            _reuse_memory(old, new, reused)
        elif old is new:
            reused[id(old)] = new
        elif (inner := _inner_pairs(old, new)) is not None:
            for old_part, new_part in inner:
                old_part.copy_(new_part)
            reused[id(old)] = loaded[key] = old
        elif id(old) in reused:  # as with one learning rate for all groups
            loaded[key] = old if _is_alike(old, new) and torch.equal(old, new) else new
        elif _is_alike(old, new) and not torch_private.is_view(new):
            with torch.inference_mode():
                old.copy_(new)
            reused[id(old)] = loaded[key] = old


def _inner_pairs(old: Any, new: Any) -> list[tuple[Tensor, Tensor]] | None:
    """For two tensors of one wrapping subclass, such as 8-bit moments: their inner tensors, if those are alike."""
    old, new = (torch_private.local_tensor(each) if is_dtensor(each) else each for each in (old, new))
    if type(old) is not type(new) or not hasattr(old, "__tensor_flatten__"):
        return None
    names, context = old.__tensor_flatten__()
    if (names, context) != new.__tensor_flatten__():
        return None
    pairs = [(getattr(old, name), getattr(new, name)) for name in names]
    return pairs if all(_is_alike(*pair) for pair in pairs) else None


def _is_alike(old: Tensor, new: Tensor) -> bool:
    is_plain = type(old) is Tensor or (is_dtensor(old) and is_dtensor(new) and old.placements == new.placements)  # type: ignore[attr-defined]
    if not is_plain or type(old) is not type(new) or {old.layout, new.layout} != {torch.strided}:
        return False
    is_expanded = 0 in old.stride() and old.numel() > 1
    return (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device) and not is_expanded


def _undo_casts(loaded: Any, saved: Any) -> Any:
    """torch casts all state to the parameter's dtype, and rebuilds every iterable, strings included."""
    if isinstance(saved, Tensor) and isinstance(loaded, Tensor):
        was_cast = loaded.dtype != saved.dtype and loaded.shape == saved.shape
        return saved.to(loaded.device) if was_cast else loaded
    if isinstance(saved, dict) and isinstance(loaded, dict):
        return {key: _undo_casts(value, saved.get(key)) for key, value in loaded.items()}
    if type(saved) is type(loaded) and type(saved) in (list, tuple, deque) and len(saved) == len(loaded):
        items = map(_undo_casts, loaded, saved)
        return deque(items, saved.maxlen) if isinstance(saved, deque) else type(saved)(items)
    return saved if isinstance(saved, str | torch.Size) else loaded
