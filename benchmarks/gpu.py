"""`make test-gpu`: the GPU tests and a benchmark, as one table to paste into a report."""

import argparse
import itertools
import platform
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import torch

from benchmarks import states
from benchmarks.contestants import DCP, MANAGER, RESTORE, SAVE, TORCH
from benchmarks.harness import Results, scratch, set_cache, timed
from ckptkit import CheckpointManager, Last

PROJECT = Path(__file__).parents[1]
Rows = list[tuple[str, str]]


def run_tests(directory: Path) -> tuple[Rows, bool]:
    report = directory / "tests.xml"
    command = [sys.executable, "-m", "pytest", "tests/test_gpu.py", "--noconftest", "-k", "not cpu", "-q"]
    status = subprocess.run([*command, f"--junitxml={report}"], cwd=PROJECT, stdout=sys.stderr).returncode
    outcomes: dict[str, Counter[str]] = defaultdict(Counter)
    for case in ElementTree.parse(report).iter("testcase"):
        outcome = next((each.tag for each in case if each.tag in ("failure", "error", "skipped")), "passed")
        outcomes[case.attrib["name"].partition("[")[0].removeprefix("test_").replace("_", " ")][outcome] += 1
    rows = [(name, ", ".join(f"{n} {outcome}" for outcome, n in found.items())) for name, found in outcomes.items()]
    return rows, status == 0


def run_benchmark(results: Results, root: Path, device: str, layers: int) -> Rows:
    def synchronized(work: Callable[[], object]) -> float:
        synchronize = torch.get_device_module(device).synchronize
        synchronize()
        return timed(lambda: (work(), synchronize()))

    def build(*, trained: bool) -> dict:
        return states.with_adam(states.gpt2_model(layers).to(device), trained=trained)

    def stall() -> float:
        seconds = synchronized(lambda: manager.save_async(next(steps), state))
        manager.wait()
        return seconds

    def save(name: str) -> float:
        with scratch(root / "save") as directory:
            return synchronized(lambda: SAVE[name](state, directory))

    def restore(name: str) -> float:
        set_cache(root / name, warm=True)
        return synchronized(partial(RESTORE[name], build(trained=False), root / name))

    state, steps, tools = build(trained=True), itertools.count(), (TORCH, DCP, MANAGER)
    tensors = [
        *state["model"].state_dict().values(),
        *(t for each in state["optimizer"].state.values() for t in each.values()),
    ]
    pairs = [(torch.empty(each.shape, pin_memory=device != "cpu"), each) for each in tensors]
    with CheckpointManager(root / "stall", keep=Last(1)) as manager:
        stall()
        pinned = partial(synchronized, lambda: [copy.copy_(each, non_blocking=True) for copy, each in pairs])
        copy, ours = results.race("Stall", {"a pinned copy": pinned, "save_async": stall}).values()
    rows = [("stall of save_async", f"{ours:.3f} s, {ours / copy:.2f} of a pinned copy's {copy:.3f} s (target 1.2)")]
    for name in tools:
        (root / name).mkdir()
        SAVE[name](state, root / name)
    for title, work in (("durable save", save), ("restore, warm cache", restore)):
        times = results.race(title, {name: partial(work, name) for name in tools})
        rows.append((title, ", ".join(f"{name} {seconds:.2f} s" for name, seconds in times.items())))
    return [("state", f"{states.size_of(state) / 1e9:.2f} GB, medians of {results.rounds}"), *rows]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu only tries this program out")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layers", type=int, default=states.LAYERS)
    parser.add_argument("--directory", default=".", help="on the disk to measure; needs 9 GB")
    options = parser.parse_args()
    if options.device != "cpu" and not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} in {sys.executable} sees no GPU. Set PYTHON to one that does.")
    gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}" if torch.cuda.is_available() else "none"
    rows = [("GPUs", gpus), ("torch", f"{torch.__version__}, Python {platform.python_version()}")]
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=options.directory) as name:
        tests, have_passed = run_tests(root := Path(name).resolve())
        rows += tests
        try:
            with redirect_stdout(sys.stderr):
                rows += run_benchmark(Results(options.rounds, "", ""), root, options.device, options.layers)
        finally:
            print("| What | Result |\n|---|---|", *(f"| {what} | {result} |" for what, result in rows), sep="\n")
    sys.exit(not have_passed)


if __name__ == "__main__":
    main()
