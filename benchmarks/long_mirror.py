"""What a mirror costs a run of many checkpoints, by processor time."""

import itertools
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from click.testing import CliRunner

from benchmarks.harness import Results, scratch
from ckptkit import CheckpointManager
from ckptkit.cli import main

STATE = {"model": torch.nn.Linear(2, 2)}


def _processor_time(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def _fill(directory: Path, count: int) -> None:
    with CheckpointManager(directory, keep=None) as manager:
        for step in range(count):
            manager.save(step, STATE)


def costs(results: Results, root: Path) -> None:
    with scratch(root / "long") as directory:
        _one_more_save(results, directory, 3000)
    with scratch(root / "long") as directory:
        _adding_a_mirror(results, directory, 400)


def _one_more_save(results: Results, root: Path, count: int) -> None:
    def save(manager: CheckpointManager) -> float:
        return _processor_time(lambda: (manager.save(next(steps), STATE), manager._saver.copies.await_copies()))

    _fill(root / "alone", count)
    for name in ("mirrored", "mirror"):
        shutil.copytree(root / "alone", root / name)
    steps = itertools.count(count)
    with (
        CheckpointManager(root / "alone", keep=None) as alone,
        CheckpointManager(root / "mirrored", keep=None, mirror=root / "mirror") as mirrored,
    ):
        contestants = {"no mirror": partial(save, alone), "a mirror": partial(save, mirrored)}
        for warm_up in contestants.values():
            warm_up()
        without, with_mirror = results.race(f"A small save and its copy among {count:,}", contestants, 3).values()
    results.target(f"a save and its copy among {count:,} / without a mirror", with_mirror / without, at_most=4)


def _adding_a_mirror(results: Results, root: Path, count: int) -> None:
    def add_mirror(copy: Path) -> None:
        with CheckpointManager(root / "run", keep=None, mirror=copy) as manager:
            manager.save(manager.restore(STATE).step + 1, STATE)

    def into_empty(work: Callable[[Path], object]) -> float:
        with scratch(root / "copy") as copy:
            seconds = _processor_time(lambda: work(copy))
            assert len(CheckpointManager(copy).checkpoints()) >= count
            return seconds

    _fill(root / "run", count)
    contestants = {
        "ckptkit copy": partial(into_empty, lambda copy: CliRunner().invoke(main, ["copy", f"{root}/run", str(copy)])),
        "adding a mirror": partial(into_empty, add_mirror),
    }
    copying, adding = results.race(f"Copying {count} checkpoints", contestants).values()
    results.target(f"adding a mirror to {count} checkpoints / ckptkit copy", adding / copying, at_most=2)
