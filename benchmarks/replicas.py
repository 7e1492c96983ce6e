"""The stall of a background save under DDP, which compares every element, beside a commit that compared a sample.

`python -m benchmarks.replicas` runs it alone, and also at a smaller size.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch.distributed as dist

from benchmarks import states
from benchmarks.earlier_release import PROJECT
from benchmarks.harness import Results, scratch

SAMPLING_COMMIT = "f9c7283"

_RANK = """
import json, sys, time, torch, torch.distributed as dist
source, project, run, port, rank, size, layers = *sys.argv[1:4], *map(int, sys.argv[4:])
sys.path[:0] = source, project
import ckptkit
from benchmarks import states
assert ckptkit.__file__.startswith(source)
torch.set_num_threads(1)
torch.manual_seed(0)
dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=size)
state = states.with_adam(torch.nn.parallel.DistributedDataParallel(states.gpt2_model(layers)), trained=True)
stalls = []
with ckptkit.CheckpointManager(run, keep=ckptkit.Last(1)) as manager:
    for step in range(4):
        dist.barrier()
        started, used = time.perf_counter(), time.process_time()
        future = manager.save_async(step, state)
        stalls.append((time.perf_counter() - started, time.process_time() - used))
        future.result()
print(json.dumps(stalls[1:]))
dist.barrier()
dist.destroy_process_group()
"""


def _stalls(source: Path, run: Path, ranks: int, layers: int) -> list[list[float]]:
    """For each save after the first, the slowest rank's seconds: by the clock, and of processor time."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    command = [sys.executable, "-c", _RANK, source, PROJECT, run, str(store.port)]
    processes = [
        subprocess.Popen([*command, str(rank), str(ranks), str(layers)], stdout=subprocess.PIPE)
        for rank in range(ranks)
    ]
    try:
        by_rank = [json.loads(process.communicate(timeout=900)[0]) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [list(map(max, zip(*save, strict=True))) for save in zip(*by_rank, strict=True)]


def stall(results: Results, root: Path, ranks: int = 2, layers: int = states.LAYERS) -> None:
    stalls: dict[str, list[list[float]]] = {"sampled": [], "compared in full": []}
    with scratch(root / "earlier") as earlier:
        archive = subprocess.check_output(["git", "archive", SAMPLING_COMMIT, "ckptkit"], cwd=PROJECT)
        subprocess.run(["tar", "-x"], input=archive, cwd=earlier, check=True)
        for number in range(results.rounds):
            for name, source in list(zip(stalls, (earlier, PROJECT), strict=True))[:: -1 if number % 2 else 1]:
                with scratch(root / "run") as run:
                    stalls[name] += _stalls(source, run, ranks, layers)
    for index, measure in enumerate(("by the clock", "in processor time")):
        samples = {name: [each[index] for each in saves] for name, saves in stalls.items()}
        sampled, in_full = results.report(f"Stall under DDP on {ranks} ranks, {measure}", samples).values()
        results.target(f"DDP's stall, compared in full / sampled, {measure}", in_full / sampled, at_most=1.5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replicas")
    for option, default in (("--rounds", 7), ("--ranks", 2), ("--layers", states.LAYERS)):
        parser.add_argument(option, type=int, default=default)
    options = parser.parse_args()
    os.environ["RES_OPTIONS"] = "attempts:0"  # or each TCPStore connection asks DNS about the loopback address
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=".") as folder:
        stall(Results(options.rounds, "", SAMPLING_COMMIT), Path(folder).resolve(), options.ranks, options.layers)
