"""Every private name of torch's that ckptkit uses. A test fails when one of them disappears."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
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
DTENSOR_RANDOM = "torch.distributed.tensor._random"
METADATA = "_metadata"
"""The attribute of a module's state dict that has the version of each submodule."""
EXTRA_STATE = "_extra_state"
"""How the key of a module's `get_extra_state()` ends."""
NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
"""As a subclass's `__torch_function__`, it sends every operation straight to `__torch_dispatch__`."""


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


def dtensor_around(local: Tensor, layout: Any) -> Tensor:
    """A DTensor like `layout` whose part is `local` itself, on whatever device. `from_local` may copy it."""
    return type(layout)(local, layout._spec, requires_grad=False)  # type: ignore[no-any-return]


def tensor_without_storage(cls: Any, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Any:
    """An instance of a tensor subclass that says it is on the CPU, and has no memory."""
    return Tensor._make_wrapper_subclass(cls, shape, strides=strides, dtype=dtype, device=torch.device("cpu"))


@contextmanager
def gradient_hooks_muted(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Keep the user's hooks on these parameters from running inside this `with`."""
    tables = (table for each in parameters for table in (each._backward_hooks, each._post_accumulate_grad_hooks))
    muted = [(table, dict(table)) for table in tables if table]
    try:
        for table, _ in muted:
            table.clear()
        yield
    finally:
        for table, hooks in muted:
            table.update(hooks)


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


def has_load_post_hooks(module: nn.Module) -> bool:
    return bool(module._load_state_dict_post_hooks)


def has_load_pre_hooks(optimizer: Optimizer) -> bool:
    return bool(getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", None))


def has_step_hooks(optimizer: Optimizer) -> bool:
    return hasattr(optimizer, "_optimizer_step_post_hooks")


def is_flat_parameter(parameter: Tensor) -> bool:
    """Whether FSDP1 manages it."""
    return hasattr(parameter, "_is_flat_param") or hasattr(parameter, "_fsdp_flattened")


def overlaps_with_ddp(zero_optimizer: Any) -> bool:
    return bool(zero_optimizer._overlap_with_ddp)


def unsynced_gradients(fsdp_module: Any) -> Iterator[tuple[Any, str]]:
    """Each object and attribute in which an FSDP2 module keeps gradients that it has not reduced yet."""
    state = fsdp_module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    for group in filter(None, groups):
        places = [(group, "_partial_reduce_output")]
        for each in group.fsdp_params:
            places.append((each, "unsharded_accumulated_grad"))
            if hasattr(each, "_unsharded_param"):
                places.append((each._unsharded_param, "grad"))
        yield from (place for place in places if getattr(*place) is not None)


def reduced_parameters(ddp: Any) -> list[tuple[Tensor, bool]]:
    """DDP's parameters as its reducer numbers them, and whether each has sparse gradients."""
    return list(zip(*ddp._build_params_for_reducer(), strict=True))


def gradient_order(ddp: Any) -> list[int]:
    """The order of arrival from which DDP has made its buckets, or is about to. Empty before it has seen one."""
    if not ddp._get_ddp_logging_data().get("has_rebuilt_buckets"):
        ddp.logger.set_runtime_stats_and_log()  # the log lags by one forward pass
    log = ddp._get_ddp_logging_data()
    # A static graph counts how often each gradient arrives, and its order never changes.
    has_buckets = log.get("has_rebuilt_buckets") and not ddp.static_graph
    text = log.get("rebuilt_per_bucket_param_indices" if has_buckets else "prev_iteration_grad_ready_order_indices", "")
    return list(map(int, text.replace(",", " ").split()))


def settle_buckets(ddp: Any) -> bool:
    """Have DDP make its lasting buckets, if it has seen a backward pass. Whether it has them now. It is collective."""
    if ddp.reducer._rebuild_buckets():
        ddp._has_rebuilt_buckets = True
    return bool(ddp._has_rebuilt_buckets)


@contextmanager
def reducing(ddp: Any, outputs: list[Tensor]) -> Iterator[None]:
    """Have DDP take the gradients that arrive inside this `with` for one iteration's. It is collective."""
    ddp.reducer.prepare_for_forward()
    ddp.reducer.prepare_for_backward(outputs if ddp.find_unused_parameters and not ddp.static_graph else [])
    yield
    if awaits_static_graph(ddp):
        ddp._static_graph_delay_allreduce_enqueued = True
        ddp.reducer._delay_all_reduce()


def awaits_static_graph(ddp: Any) -> bool:
    """Whether DDP's next iteration is the one in which it learns a static graph."""
    return bool(ddp.static_graph and not ddp._static_graph_delay_allreduce_enqueued)


def has_own_reducer(ddp: Any) -> bool:
    """Whether DDP's gradients go through its buckets, and not through compiled code or a delayed hook alone."""
    return hasattr(ddp, "reducer") and not getattr(ddp, "_use_python_reducer", False)


def dtensor_random_states() -> dict[str, Tensor] | None:
    """The live states of DTensor's own generator: none after torch 2.8. None before the first random operation."""
    tracker = getattr(sys.modules.get(DTENSOR_RANDOM), "_rng_tracker", None)
    return None if tracker is None else getattr(tracker, "rng_states", {})


def start_dtensor_random(mesh: Any) -> None:
    """Start DTensor's generator without the broadcast of a first random operation. It may seed the global ones."""
    sys.modules[DTENSOR_RANDOM].manual_seed(0, mesh)


def loader_workers(iterator: Any) -> Iterable[Any]:
    """The processes behind a DataLoader's iterator."""
    return iterator._workers  # type: ignore[no-any-return]


def defer_as_seed(device_module: Any, action: Callable[[], None]) -> None:
    """Run `action` now, or at the device's first use, in place of any seed that was set before."""
    device_module._lazy_call(action, seed_all=True)


def store_of(group: Any) -> Any:
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    return torch.distributed.distributed_c10d._get_process_group_store(group)
