"""torchrun --standalone --nproc-per-node=2 examples/fsdp2.py runs/distributed

Stop it and start it on another number of ranks, or go on from a run that ddp.py began.
"""

import torch
import torch.distributed as dist
from distributed_loop import run
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def shard(model: nn.Sequential, device: torch.device) -> nn.Module:
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (model[2], model):
        fully_shard(module, mesh=mesh)
    return model


if __name__ == "__main__":
    run(shard)
