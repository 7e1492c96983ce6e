"""Giving each saved tensor a place: the live tensor's own memory, or a new tensor on the right device.

A saved tensor is a stand-in on the meta device, unless it had to be read early. What the placer hands out for a
stand-in has no values yet: it notes a request in the plan, and a restore fills all of those before it applies anything.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ckptkit.errors import CheckpointError
from ckptkit.run.formats.shards import Box
from ckptkit.state import instances, torch_private
from ckptkit.state.decode import Decoder, not_allowed
from ckptkit.state.devices import accelerator
from ckptkit.state.devices.accelerator import HOST
from ckptkit.state.devices.memory import DTYPE_NAMES, Request, allocate, has_plain_storage
from ckptkit.state.devices.sharded import from_local, is_dtensor, local_box
from ckptkit.state.instances import SavedInstance
from ckptkit.state.packing import PackedList
from ckptkit.state.plan import Plan
from ckptkit.state.rng import accelerator_in_use
from ckptkit.state.walk import NAMESPACES, branches, children, leaves, show


class Placer:
    def __init__(self, plan: Plan, decoder: Decoder, state: Mapping[str, Any]) -> None:
        self.entry: Any = None
        """The live entry that is being matched."""
        self._plan, self._decoder, self._origins, self._state = plan, decoder, decoder.origins, state
        self._made: dict[Any, tuple[Any, Any]] = {}
        self._streamed: dict[Any, str] = {}
        self._homes: dict[tuple[int, str], torch.device | None] = {}

    @property
    def classes(self) -> Mapping[str, type]:
        return self._decoder.classes

    def place(self, saved: Any, like: Any = None, default: torch.device | None = None) -> Any:
        """`saved`, with each tensor where its counterpart in `like` is. Containers are changed in place.

        A tensor with no counterpart that was saved from an accelerator goes back to one: to `default`, or where the
        live state is, or to the current device if that kind is already in use. Never to a device that isn't.
        """

        def place_tensor(tensor: Tensor, counterpart: Any) -> Any:
            if is_dtensor(counterpart):
                return self.shard(tensor, counterpart)
            return self.on_device(tensor, self._device_for(tensor, counterpart, default))

        return self.map_tensors(saved, like, place_tensor)

    def on_host(self, saved: Any) -> Any:
        """`saved` with its tensors on the CPU, for a receiver that copies them by itself."""
        return self.map_tensors(saved, None, lambda tensor, _: self.on_device(tensor, HOST))

    def map_tensors(self, saved: Any, like: Any, place_tensor: Callable[[Tensor, Any], Any]) -> Any:
        """Replace each tensor in `saved` by `place_tensor(tensor, its counterpart in like)`."""
        if isinstance(saved, Tensor):
            return saved if is_lazy(saved) or is_dtensor(saved) else place_tensor(saved, like)
        if isinstance(saved, np.ndarray):
            return self._new_array(saved)
        if isinstance(saved, PackedList):
            return self._made.setdefault(id(saved), (saved, saved.unpack_into([])))[1]
        if isinstance(saved, SavedInstance):
            return self._new_instance(saved, like, place_tensor)
        is_instance = instances.kind_of(kind := type(saved)) not in (None, "namedtuple")
        if (contents := children(saved)) is None:
            return saved
        counterparts, changed = children(like) or {}, {}
        for key, child in branches(contents):
            if (placed := self.map_tensors(child, counterparts.get(key), place_tensor)) is not child:
                changed[key] = placed
        if changed and isinstance(saved, tuple):
            items = [changed.get(index, item) for index, item in enumerate(saved)]
            return saved._make(items) if hasattr(saved, "_make") else type(saved)(items)
        if is_instance and changed:
            return instances.build(kind, SavedInstance(instances.name_of(kind), changed), saved)
        for key, placed in changed.items():
            (vars(saved) if isinstance(saved, NAMESPACES) else saved)[key] = placed
        return saved

    def on_device(self, saved: Tensor, device: torch.device) -> Tensor:
        """A tensor of its own with the saved values. Tied tensors stay tied."""
        name = self._unread_name(saved)
        self._own_shard(saved, None)
        if self._plan.has_findings or (name is None and accelerator.device_of(saved) == device):
            return saved
        if (key := (id(saved), device)) not in self._made:
            if name is None:
                made = saved.detach().to(device=device)
            else:
                stride = None if saved.is_contiguous() else saved.stride()
                made = self._request(name, allocate(saved.shape, saved.dtype, stride, device))
            if type(saved) is nn.Parameter:
                made = _wrapped(made, lambda buffer: nn.Parameter(buffer, saved.requires_grad))
            elif saved.requires_grad:
                made = _wrapped(made, lambda buffer: buffer.detach().requires_grad_())
            self._made[key] = saved, made
        return self._made[key][1]  # type: ignore[no-any-return]

    def shard(self, saved: Tensor, like: Any, *, on_host: bool = False) -> Any:
        """This rank's part of `saved`, as a DTensor laid out like `like`. What can't be one stays a plain tensor."""
        if self._plan.has_findings or saved.dim() != like.dim() or like.is_meta:
            return self.on_device(saved, HOST)
        device = HOST if on_host and saved.shape == like.shape else accelerator.device_of(like)
        if (key := (id(saved), id(like.device_mesh), like.placements, device)) not in self._made:
            box, name = local_box(like, saved.shape), self._unread_name(saved)
            if (own := self._own_shard(saved, box)) is not None:
                return _as_dtensor(own.to(like.device), like, saved.shape)
            local = allocate(box.size if box else (0,), saved.dtype, None, device)
            if box and name is not None:
                self._request(name, local, box)
            elif box and not self._plan.has_findings:
                local.copy_(saved.detach()[box.within(Box.whole(saved.shape))])
            self._made[key] = saved, _wrapped(local, lambda buffer: _as_dtensor(buffer, like, saved.shape))
        return self._made[key][1]

    def stream_into(self, live: Any, saved: Any) -> bool:
        """Have the second pass fill a live tensor or array where it lies. False if it can't take bytes like that."""
        if (name := self._unread_name(saved)) is None or (
            type(live) is not np.ndarray and not isinstance(live, Tensor)
        ):
            return False
        if isinstance(live, np.ndarray):
            if not (live.flags.c_contiguous and live.flags.aligned):
                return False
            live = torch.from_numpy(live)
        target, box = live, None
        if is_dtensor(live):
            target, box = torch_private.local_tensor(live), local_box(live)
        if live.shape != saved.shape or not _takes_bytes(target):
            return False
        if is_dtensor(live) and (box is None or box.size != target.shape):
            return not target.numel()  # outside the mesh, or with an empty shard
        memory = (torch_private.storage_id(target), target.storage_offset(), target.shape, target.stride())
        if memory not in self._streamed:
            self._streamed[memory] = name
            self._plan.in_place.append(Request(name, target, box))
        return self._streamed[memory] == name

    def _new_instance(self, saved: SavedInstance, like: Any, place_tensor: Callable[[Tensor, Any], Any]) -> Any:
        cls = self.classes.get(saved.class_name, type(like))
        if instances.kind_of(cls) is None:
            self._plan.conflict(not_allowed("a value", saved.class_name).removesuffix("."))
            return saved
        guide = instances.take_apart(like).state if type(like) is cls else None
        saved.state = self.map_tensors(saved.state, guide, place_tensor)
        return instances.build(cls, saved)

    def _own_shard(self, saved: Tensor, box: Box | None) -> Tensor | None:
        """This rank's part of a sharded tensor subclass, if `saved` is one. It fits only the box that it came from."""
        _, node = self._origins.get(id(saved), (None, {}))
        if "own_shard" not in node:
            return None
        if box is None or node["box"] != list(map(list, box)):
            self._plan.conflict(
                f"{show(node['path'])} is a sharded tensor subclass, and needs the layout that it was saved on"
            )
        return None if self._plan.has_findings else node["own_shard"]

    def _request(self, name: str, target: Tensor, box: Box | None = None) -> Tensor:
        self._plan.fresh.append(Request(name, target, box))
        return target

    def _unread_name(self, saved: Any) -> str | None:
        """The stored tensor that a stand-in stands for. None for a value that has its contents already."""
        _, node = self._origins.get(id(saved), (None, None))
        return node.get("name") if node and ("stand_in" in node or saved.is_meta) else None

    def _new_array(self, saved: Any) -> Any:
        if self._unread_name(saved) is None or self._plan.has_findings:
            return saved
        stand_in, name = self._origins[id(saved)][1]["stand_in"], self._origins[id(saved)][1]["name"]
        if (key := (id(stand_in), np.ndarray)) not in self._made:
            self._made[key] = saved, self._request(name, allocate(stand_in.shape, stand_in.dtype, stand_in.stride()))
        return _wrapped(self._made[key][1], Tensor.numpy)

    def _device_for(self, tensor: Tensor, like: Any, default: torch.device | None) -> torch.device:
        if isinstance(like, Tensor) and not like.is_meta:
            return accelerator.device_of(like)
        _, node = self._origins.get(id(tensor), (None, {}))
        kind = str(node.get("device", "cpu")).partition(":")[0]
        if kind == "cpu":
            return HOST
        home = default or self._home_of(self.entry, kind) or self._home_of(self._state, kind)
        module = accelerator_in_use(kind)
        return home or (HOST if module is None else torch.device(kind, getattr(module, "current_device", int)()))

    def _home_of(self, live: Any, kind: str) -> torch.device | None:
        """The first device of this kind that any of the live tensors or parameters is on."""
        if (id(live), kind) not in self._homes:
            found = (leaf for _, leaf in leaves(live) if isinstance(leaf, Tensor | nn.Module))
            tensors = (
                each for leaf in found for each in (leaf.parameters() if isinstance(leaf, nn.Module) else [leaf])
            )
            devices = (device for device in map(accelerator.device_of, tensors) if device.type == kind)
            self._homes[id(live), kind] = next(devices, None)
        return self._homes[id(live), kind]


def _wrapped(buffer: Tensor, wrap: Callable[[Tensor], Any]) -> Any:
    """Put a wrapper around a buffer that is still to be filled. One that copied it would never get the values."""
    wrapper = wrap(buffer)
    inner = torch_private.local_tensor(wrapper) if is_dtensor(wrapper) else wrapper
    address = inner.ctypes.data if isinstance(inner, np.ndarray) else inner.data_ptr()
    if buffer.numel() and address != buffer.data_ptr():
        raise CheckpointError(f"a {type(wrapper).__name__} copied a tensor before it was filled. Nothing was changed")
    return wrapper


def _as_dtensor(local: Tensor, like: Any, shape: torch.Size) -> Tensor:
    """A DTensor around `local`, which stays on its device even if the mesh has another, as with CPU offload."""
    layout = from_local(torch.empty(local.shape, dtype=local.dtype, device="meta"), like, shape)
    return torch_private.dtensor_around(local, layout)


def _takes_bytes(tensor: Tensor) -> bool:
    """Whether each element has memory of its own, which is there: FSDP and the like free a storage in place."""
    if not has_plain_storage(tensor) or tensor.dtype not in DTYPE_NAMES:
        return False
    if tensor.is_contiguous():
        extent = tensor.numel()
    elif 0 in tensor.stride():
        return False
    else:
        extent = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return not extent or (int(tensor.storage_offset()) + extent) * tensor.itemsize <= tensor.untyped_storage().nbytes()
