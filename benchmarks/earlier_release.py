"""Saves, resumes and stalls, beside those of an earlier commit of ckptkit."""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import Results, scratch

PROJECT = Path(__file__).parents[1]

_TIMES = """
import json, sys, torch
sys.path[:0] = sys.argv[1:3]
import ckptkit
from benchmarks import states
from benchmarks.harness import timed, touch_free_memory
assert ckptkit.__file__.startswith(sys.argv[1])
build = {"large": states.gpt2, "small": lambda trained: states.small_tensors()}[sys.argv[3]]
state, manager = build(trained=True), ckptkit.CheckpointManager(sys.argv[4], keep=ckptkit.Last(1))
times = {"save": sum(timed(lambda: manager.save(step, state)) for step in (1, 2)) / 2}
for step in (3, 4):  # the first makes the buffer
    times["stall"] = timed(lambda: manager.save_async(step, state))
    manager.wait()
manager.close()
state = build(trained=False)
touch_free_memory(2 << 30)
times["resume"] = timed(lambda: ckptkit.CheckpointManager(sys.argv[4]).restore(state))
print(json.dumps(times))
"""


def costs(results: Results, root: Path) -> None:
    def measure(source: Path, state: str) -> dict[str, float]:
        with scratch(root / "run") as run:
            return json.loads(subprocess.check_output([sys.executable, "-c", _TIMES, source, PROJECT, state, run]))

    with scratch(root / "earlier") as earlier:
        archive = subprocess.check_output(["git", "archive", results.earlier, "ckptkit"], cwd=PROJECT)
        subprocess.run(["tar", "-x"], input=archive, cwd=earlier, check=True)
        sources = [(results.earlier, earlier), ("now", PROJECT)]
        for state, title in (("large", "1.5 GB"), ("small", "20,000 tensors")):
            runs: dict[str, list[dict[str, float]]] = {name: [] for name, _ in sources}
            for number in range(results.rounds):
                for name, source in sources[:: -1 if number % 2 else 1]:
                    runs[name].append(measure(source, state))
            for what in ("save", "stall", "resume"):
                samples = {name: [each[what] for each in times] for name, times in runs.items()}
                before, now = results.report(f"A {what}, {title}", samples).values()
                results.target(f"a {what} of {title} / at {results.earlier}", now / before, at_most=1)
