"""Putting restored tensors on the device of whatever receives them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ckptkit.state.rng import accelerator_in_use
from ckptkit.state.walk import NAMESPACES, SCALARS, children
from ckptkit.tensors.read import Parts
from ckptkit.tensors.sharded import from_local, host_twin, is_dtensor, local_box


class Placer:
    def __init__(self, saved_devices: Mapping[int, str], parts: Parts) -> None:
        self._parts = parts
        self._shards: dict[Any, tuple[Tensor, Tensor]] = {}
        self._saved_devices = saved_devices
        self._moved: dict[tuple[int, torch.device], tuple[Tensor, Tensor]] = {}

    def place(self, saved: Any, like: Any = None, default: torch.device | None = None) -> Any:
        """`saved`, with each tensor where its counterpart in `like` is. Containers are changed in place.

        A tensor with no counterpart that was saved from an accelerator goes back to one: to `default`,
        or to the current device if that kind is already in use. Never to a device that isn't.
        """
        if isinstance(saved, Tensor) and is_dtensor(like) and not is_dtensor(saved):
            return self.shard(saved, like)
        if isinstance(saved, Tensor):
            return saved if is_lazy(saved) else self._move(saved, self._device_for(saved, like, default))
        contents = children(saved)
        if contents is None:
            return saved
        counterparts = children(like) or {}
        moved = {}
        for key, child in contents.items():
            if type(child) not in SCALARS:
                placed = self.place(child, counterparts.get(key), default)
                if placed is not child:
                    moved[key] = placed
        if moved and isinstance(saved, tuple):
            items = [moved.get(index, item) for index, item in enumerate(saved)]
            return saved._make(items) if hasattr(saved, "_make") else type(saved)(items)
        for key, placed in moved.items():
            (vars(saved) if isinstance(saved, NAMESPACES) else saved)[key] = placed
        return saved

    def shard(self, saved: Any, like: Any, *, on_host: bool = False) -> Any:
        """This rank's part of `saved`, as a DTensor laid out like `like`. What can't be one comes back as it is.

        `on_host` is for a receiver that copies it to the device by itself.
        """
        is_whole = isinstance(saved, Tensor) and not is_lazy(saved) and not is_dtensor(saved)
        if not is_whole or saved.dim() != like.dim() or like.is_meta:
            return saved
        if saved.is_meta and saved.shape != like.shape:
            return saved  # read for a target of another shape, which matching reports
        on_host = on_host and saved.shape == like.shape
        key = (id(saved), id(like.device_mesh), like.placements, on_host)
        if key not in self._shards:  # tied tensors stay tied
            local = self._parts.box_of(saved, local_box(like, saved.shape))
            made = host_twin(local, like) if on_host else from_local(local.to(device=like.device), like, saved.shape)
            self._shards[key] = saved, made
        return self._shards[key][1]

    def _device_for(self, tensor: Tensor, like: Any, default: torch.device | None) -> torch.device:
        if isinstance(like, Tensor) and not like.is_meta:
            return like.device
        kind = self._saved_devices.get(id(tensor), "cpu").partition(":")[0]
        if kind == "cpu":
            return tensor.device
        return default or (torch.device(kind) if accelerator_in_use(kind) else tensor.device)

    def _move(self, tensor: Tensor, device: torch.device) -> Tensor:
        if tensor.device == device:
            return tensor
        key = (id(tensor), device)
        if key not in self._moved:  # tied tensors stay tied
            moved = tensor.detach().to(device=device).requires_grad_(tensor.requires_grad)
            is_parameter = type(tensor) is nn.Parameter
            self._moved[key] = tensor, nn.Parameter(moved, tensor.requires_grad) if is_parameter else moved
        return self._moved[key][1]
