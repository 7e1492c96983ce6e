"""torch's own ways to split a model or an optimizer over ranks. Looked up, never imported."""

import sys
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ckptkit.errors import UnsupportedStateError
from ckptkit.state.walk import Path, show

_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"


def _is_instance(value: Any, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def is_possible() -> bool:
    """Whether any object in this process can be sharded."""
    return "torch.distributed.tensor" in sys.modules or _ZERO in sys.modules


def is_zero(optimizer: Any) -> bool:
    return _is_instance(optimizer, _ZERO, "ZeroRedundancyOptimizer")


def is_old_shard(value: Any) -> bool:
    return _is_instance(value, "torch.distributed._shard.sharded_tensor", "ShardedTensor")


def refuse_unsupported(value: Any, path: Path) -> None:
    """Before `state_dict()` is called, which for FSDP1 is a collective."""
    fsdp1 = ("torch.distributed.fsdp", "FullyShardedDataParallel")
    if isinstance(value, nn.Module):
        is_fsdp1 = fsdp1[0] in sys.modules and any(_is_instance(each, *fsdp1) for each in value.modules())
    else:
        groups = value.param_groups if isinstance(value, Optimizer) else []
        parameters = (parameter for group in groups for parameter in group["params"])
        is_fsdp1 = any(hasattr(each, "_is_flat_param") or hasattr(each, "_fsdp_flattened") for each in parameters)
    if is_fsdp1:
        raise UnsupportedStateError(
            f"{show(path)} uses FullyShardedDataParallel (FSDP1), whose flat shards cannot be placed. Move to "
            "torch.distributed.fsdp.fully_shard, or gather a full state dict and save that."
        )
    if is_zero(value) and value._overlap_with_ddp:
        raise UnsupportedStateError(f"{show(path)} hides its state in DDP's hooks: pass overlap_with_ddp=False")


def settle(module: nn.Module) -> None:
    """After a forward pass in eval mode, FSDP2 shows gathered parameters that no optimizer knows."""
    if any(_is_instance(each, "torch.distributed.fsdp", "FSDPModule") for each in module.modules()):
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
