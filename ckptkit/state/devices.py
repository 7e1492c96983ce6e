"""Putting restored tensors on the device of whatever receives them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ckptkit.state.rng import accelerator_in_use
from ckptkit.state.walk import NAMESPACES, SCALARS, children


class Placer:
    def __init__(self, saved_devices: Mapping[int, str]) -> None:
        self._saved_devices = saved_devices
        self._moved: dict[tuple[int, torch.device], tuple[Tensor, Tensor]] = {}

    def place(self, saved: Any, like: Any = None, default: torch.device | None = None) -> Any:
        """`saved`, with each tensor where its counterpart in `like` is. Containers are changed in place.

        A tensor with no counterpart that was saved from an accelerator goes back to one: to `default`,
        or to the current device if that kind is already in use. Never to a device that isn't.
        """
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
            moved = tensor.detach().to(device).requires_grad_(tensor.requires_grad)
            is_parameter = type(tensor) is nn.Parameter
            self._moved[key] = tensor, nn.Parameter(moved, tensor.requires_grad) if is_parameter else moved
        return self._moved[key][1]
