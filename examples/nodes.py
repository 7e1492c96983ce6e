"""torchrun --standalone --nproc-per-node=2 examples/nodes.py 'runs/node-{rank}' runs/mirror

FSDP2 on nodes that share no disk. With {rank} in the directory, each rank plays a node, so one machine is enough.
Stop it, remove a node's directory or swap the two, and start it again.
"""

import os
import sys

import torch
import torch.distributed as dist
from fsdp2 import shard
from torch import nn
from train import spirals

import ckptkit

TOTAL_STEPS = 100


def main(directory: str, mirror: str) -> None:
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(2, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 2))
    model = shard(layers.to(device), device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    torch.manual_seed(1 + dist.get_rank())  # each rank draws its own batches

    manager = ckptkit.CheckpointManager(directory.format(rank=dist.get_rank()), mirror=mirror, shared=False)
    for step in manager.steps({"model": model, "optimizer": optimizer}, TOTAL_STEPS, every=25):
        points, labels = spirals(64)
        loss = nn.functional.cross_entropy(model(points.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 25 == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit("usage: nodes.py DIRECTORY MIRROR")
    main(*sys.argv[1:])
