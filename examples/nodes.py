"""torchrun --standalone --nproc-per-node=2 examples/nodes.py 'runs/node-{rank}' runs/mirror

FSDP2 on nodes that share no disk. With {rank} in the directory, each rank plays a node, so one machine is enough.
Stop it, remove a node's directory or swap the two, and start it again.
"""

import sys

import torch.distributed as dist
from distributed_loop import run
from fsdp2 import shard

import ckptkit


def on_each_nodes_disk() -> ckptkit.CheckpointManager:
    directory, mirror = sys.argv[1:]
    return ckptkit.CheckpointManager(directory.format(rank=dist.get_rank()), mirror=mirror, shared=False)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit("usage: nodes.py DIRECTORY MIRROR")
    run(shard, on_each_nodes_disk)
