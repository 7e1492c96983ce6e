"""For torchrun: each rank is a node. One is killed while it writes step 3, and after that they swap disks."""

import os
import signal
import sys

import torch.distributed as dist

from ckptkit import CheckpointManager
from ckptkit.storage.files import FileWriter
from tests.nodes import new_state, train_step, values

if __name__ == "__main__":
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    store, rank, size = next(dist.rendezvous("env://"))
    # gloo's own keys outlive a restart, and it would dial the dead workers.
    dist.init_process_group("gloo", store=dist.PrefixStore(str(attempt), store), rank=rank, world_size=size)
    uninterrupted = new_state("fsdp2")
    for _ in range(5):
        train_step(uninterrupted)
    expected, state = values(uninterrupted), new_state("fsdp2", attempt)

    directory, mirror = f"{sys.argv[1]}/node-{(rank + attempt) % size}", f"{sys.argv[1]}/mirror"
    manager = CheckpointManager(directory, mirror=mirror, shared=False)
    if restored := manager.restore(state):
        print(f"attempt {attempt} resumes after step {restored.step}")
    for step in range(restored.step + 1 if restored else 1, 6):
        train_step(state)
        if (attempt, rank, step) == (0, 1, 3):
            FileWriter.write_block = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
        manager.save(step, state)
    assert values(state) == expected
    print("same as uninterrupted")
    dist.destroy_process_group()  # the manager is never closed
