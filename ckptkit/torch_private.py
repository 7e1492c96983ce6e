"""Every private name of torch's that ckptkit uses. A test fails when one of them disappears."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

COMPILED_MODULE = ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod")
"""A wrapper's module, its class, and the name of the child that it wraps."""
CHECKPOINTED_MODULE = (
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
    "ActivationWrapper",
    "_checkpoint_wrapped_module",
)
SHARDED_TENSOR = ("torch.distributed._shard.sharded_tensor", "ShardedTensor")
STRIDED_SHARD = "_StridedShard"


def storage_id(tensor: Tensor) -> int:
    """The same for all views of one storage, even an empty one."""
    return int(tensor.untyped_storage()._cdata)


def version_of(tensor: Tensor) -> int:
    """A number that grows with each change in place."""
    return tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """A sparse tensor's indices and values, also if it is not coalesced."""
    return tensor._indices(), tensor._values()


def local_tensor(dtensor: Any) -> Tensor:
    """A DTensor's own part: the very object, where `to_local` gives a view."""
    return dtensor._local_tensor  # type: ignore[no-any-return]


def set_local_tensor(dtensor: Any, local: Tensor) -> None:
    dtensor._local_tensor = local


def child_modules(module: nn.Module) -> Mapping[str, nn.Module | None]:
    return module._modules


def own_parameters(module: nn.Module) -> Mapping[str, nn.Parameter | None]:
    """A module's parameters under every name that each has, without those of its children."""
    return module._parameters


def own_buffers(module: nn.Module) -> Mapping[str, Tensor | None]:
    return module._buffers


def non_persistent_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def module_loaders(module: nn.Module) -> Iterator[Callable[..., Any]]:
    """The functions that see a state dict's tensors when this module loads it, apart from nn.Module's own."""
    loader = getattr(module._load_from_state_dict, "__func__", module._load_from_state_dict)
    if loader is not nn.Module._load_from_state_dict:
        yield loader
    for hook in module._load_state_dict_pre_hooks.values():
        yield getattr(hook, "hook", hook)


def has_load_pre_hooks(optimizer: Optimizer) -> bool:
    return bool(getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", None))


def has_step_hooks(optimizer: Optimizer) -> bool:
    return hasattr(optimizer, "_optimizer_step_post_hooks")


def is_flat_parameter(parameter: Tensor) -> bool:
    """Whether FSDP1 manages it."""
    return hasattr(parameter, "_is_flat_param") or hasattr(parameter, "_fsdp_flattened")


def overlaps_with_ddp(zero_optimizer: Any) -> bool:
    return bool(zero_optimizer._overlap_with_ddp)


def defer_as_seed(device_module: Any, action: Callable[[], None]) -> None:
    """Run `action` now, or at the device's first use, in place of any seed that was set before."""
    device_module._lazy_call(action, seed_all=True)


def store_of(group: Any) -> Any:
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    return torch.distributed.distributed_c10d._get_process_group_store(group)
