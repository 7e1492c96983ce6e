"""torch's own ways to split a model or an optimizer over ranks. Looked up, never imported."""

import sys
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ckptkit.errors import UnsupportedStateError
from ckptkit.state import torch_private
from ckptkit.state.devices.sharded import is_dtensor
from ckptkit.state.libraries import is_instance
from ckptkit.state.walk import Path, PerRank, leaves, show

_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"


def rank_and_size() -> tuple[int, int]:
    """This process's rank, and the job's number of ranks."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def is_possible() -> bool:
    """Whether any object in this process can be sharded."""
    return "torch.distributed.tensor" in sys.modules or _ZERO in sys.modules


def is_zero(optimizer: Any) -> bool:
    return is_instance(optimizer, _ZERO, "ZeroRedundancyOptimizer")


def local_optimizer(optimizer: Optimizer) -> Optimizer:
    """The optimizer that keeps this rank's state. ZeRO has one inside."""
    inner: Optimizer = getattr(optimizer, "optim", optimizer) if is_zero(optimizer) else optimizer
    return inner


def is_old_shard(value: Any) -> bool:
    return is_instance(value, *torch_private.SHARDED_TENSOR)


def has_dtensors(value: Any) -> bool:
    return any(True for _ in dtensors_in(value))


def dtensors_in(value: Any) -> Iterator[Any]:
    """The DTensors that an entry of a state holds, directly or as parameters."""
    for _, leaf in leaves(value, tensors=False):
        tensors = leaf.parameters() if isinstance(leaf, nn.Module) else [leaf]
        if isinstance(leaf, Optimizer):
            tensors = [parameter for group in leaf.param_groups for parameter in group["params"]]
        yield from filter(is_dtensor, tensors)


def is_divided(value: Any) -> bool:
    """Whether other ranks hold parts of this entry of a state."""
    found = (leaf for _, leaf in leaves(value, markers=True, tensors=False))
    return any(isinstance(leaf, PerRank) or is_zero(leaf) for leaf in found) or has_dtensors(value)


def refuse_unsupported(value: Any, path: Path) -> None:
    """Raise for a kind of parallelism that can't be saved. Call it before FSDP1's collective `state_dict()`."""
    fsdp1 = ("torch.distributed.fsdp", "FullyShardedDataParallel")
    if isinstance(value, nn.Module):
        is_fsdp1 = fsdp1[0] in sys.modules and any(is_instance(each, *fsdp1) for each in value.modules())
    else:
        groups = value.param_groups if isinstance(value, Optimizer) else []
        parameters = (parameter for group in groups for parameter in group["params"])
        is_fsdp1 = any(map(torch_private.is_flat_parameter, parameters))
    if is_fsdp1:
        raise UnsupportedStateError(
            f"{show(path)} uses FullyShardedDataParallel (FSDP1), whose flat shards cannot be placed. Move to "
            "torch.distributed.fsdp.fully_shard, or let FSDP1 write its own files with ckptkit.Files(save, load)."
        )
    if is_zero(value) and torch_private.overlaps_with_ddp(value):
        raise UnsupportedStateError(f"{show(path)} hides its state in DDP's hooks: pass overlap_with_ddp=False")


def reshard(module: nn.Module) -> None:
    """Make FSDP2 show its shards. After a forward pass in eval mode, it shows parameters that no optimizer knows."""
    if any(is_instance(each, "torch.distributed.fsdp", "FSDPModule") for each in module.modules()):
        module.state_dict()


def held_here(optimizer: Any) -> list[bool]:
    """For each parameter, whether this rank keeps its optimizer state."""
    parameters: list[Tensor] = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if not is_zero(optimizer):
        return [True] * len(parameters)
    own = {id(parameter) for group in optimizer.optim.param_groups for parameter in group["params"]}
    return [id(parameter) in own for parameter in parameters]


def zero_state_dict(optimizer: Any) -> dict[str, Any]:
    """An ordinary optimizer's state dict with this rank's part of the state. ZeRO's own needs a gather."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    live = optimizer.optim.state
    state = {index: live[parameter] for index, parameter in enumerate(parameters) if parameter in live}
    return {**Optimizer.state_dict(optimizer), "state": state}
