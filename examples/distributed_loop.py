"""What ddp.py and fsdp2.py share. The checkpointing is the same as in one process."""

import os
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from train import spirals

import ckptkit

TOTAL_STEPS = 100


def in_a_shared_directory() -> ckptkit.CheckpointManager:
    return ckptkit.CheckpointManager(sys.argv[1] if len(sys.argv) > 1 else "runs/distributed")


def run(
    parallelize: Callable[[nn.Sequential, torch.device], nn.Module],
    new_manager: Callable[[], ckptkit.CheckpointManager] = in_a_shared_directory,
) -> None:
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(2, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 2))
    model = parallelize(layers.to(device), device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    torch.manual_seed(1 + dist.get_rank())  # each rank draws its own batches

    state = {"model": model, "optimizer": optimizer}
    manager = new_manager()
    for step in manager.steps(state, TOTAL_STEPS, every=25):  # on every rank
        points, labels = spirals(64)
        loss = nn.functional.cross_entropy(model(points.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 25 == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    dist.destroy_process_group()
