"""For torchrun: on the first attempt, rank 1 is killed while it writes step 3."""

import os
import signal
import sys

import torch.distributed as dist

from ckptkit import CheckpointManager
from ckptkit.storage.files import FileWriter
from tests.support import assert_same
from tests.test_sharding import build, gathered, train

if __name__ == "__main__":
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    store, rank, size = next(dist.rendezvous("env://"))
    # gloo's own keys outlive a restart, and it would dial the dead workers.
    dist.init_process_group("gloo", store=dist.PrefixStore(str(attempt), store), rank=rank, world_size=size)
    state = build("fsdp", attempt)
    with CheckpointManager(sys.argv[1]) as manager:
        restored = manager.restore(state)
        if restored:
            print(f"attempt {attempt} resumes after step {restored.step}")
        for step in range(restored.step + 1 if restored else 1, 6):
            train(state, 1)
            if (attempt, rank, step) == (0, 1, 3):
                FileWriter.write_block = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
            manager.save(step, state)
    uninterrupted = build("fsdp", 0)
    train(uninterrupted, 5)
    assert_same(gathered(state), gathered(uninterrupted))
    print("same as uninterrupted")
    dist.barrier()
    dist.destroy_process_group()
