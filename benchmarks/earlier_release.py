"""Saves, beside those of an earlier commit of ckptkit."""

import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.harness import Results, scratch

PROJECT = Path(__file__).parents[1]

_SAVE = """
import sys, time, torch
sys.path[:0] = sys.argv[1:3]
import ckptkit
from benchmarks import states
assert ckptkit.__file__.startswith(sys.argv[1])
state = {"large": lambda: states.gpt2(trained=True), "small": states.small_tensors}[sys.argv[3]]()
manager, seconds = ckptkit.CheckpointManager(sys.argv[4], keep=None), []
for step in (1, 2):
    started = time.perf_counter()
    manager.save(step, state)
    seconds.append(time.perf_counter() - started)
print(sum(seconds) / 2)
"""


def saving(results: Results, root: Path) -> None:
    def save(source: Path, state: str) -> float:
        with scratch(root / "run") as run:
            return float(subprocess.check_output([sys.executable, "-c", _SAVE, source, PROJECT, state, run]))

    with scratch(root / "earlier") as earlier:
        archive = subprocess.check_output(["git", "archive", results.earlier, "ckptkit"], cwd=PROJECT)
        subprocess.run(["tar", "-x"], input=archive, cwd=earlier, check=True)
        for state, title in (("large", "1.5 GB"), ("small", "20,000 tensors")):
            contestants = {results.earlier: partial(save, earlier, state), "now": partial(save, PROJECT, state)}
            before, now = results.race(f"A manager's first two saves, {title}", contestants).values()
            results.target(f"a save of {title} / at {results.earlier}", now / before, at_most=1)
