"""What `ckptkit status` costs over a folder of runs, by the processor time of the whole command."""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch

from benchmarks.harness import Results, scratch
from ckptkit import CheckpointManager

RUNS, CHECKPOINTS = 50, 100


def _processor_time(*arguments: object) -> float:
    before = os.times()
    subprocess.run([sys.executable, "-m", "ckptkit", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def over_many_runs(results: Results, root: Path) -> None:
    with scratch(root / "runs") as runs:
        with CheckpointManager(runs / "0", keep=None) as manager:
            for _ in manager.steps({"model": torch.nn.Linear(2, 2)}, CHECKPOINTS, every=1):
                pass
        for number in range(1, RUNS):
            shutil.copytree(runs / "0", runs / str(number))
        contestants = {
            "ckptkit --version": partial(_processor_time, "--version"),
            "ckptkit status": partial(_processor_time, "status", runs),
        }
        start, status = results.race(f"The status of {RUNS} runs of {CHECKPOINTS} checkpoints", contestants).values()
    results.target(f"the status of {RUNS} runs / starting the command", status / start, at_most=2)
