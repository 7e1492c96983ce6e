"""Where the cost is per item and not per byte: many small tensors, and many checkpoints."""

import itertools
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import states
from benchmarks.contestants import LOAD, MANAGER, RESTORE, SAVE, TORCH
from benchmarks.harness import Results, in_new_process, scratch, set_cache, timed
from ckptkit import Best, CheckpointManager, Every, Last

CHECKPOINTS = 1000
POLICIES: dict[str, Any] = {
    "keep=None": None,
    "Last, Every and Best": [Last(3), Every(1), Best("loss", "min")],
    "Last(1000), which prunes": Last(CHECKPOINTS),
}


def _restore_small(name: str, directory: Path) -> float:
    state = states.small_tensors()
    set_cache(directory, warm=True)
    return timed(lambda: LOAD[name](directory) if name == TORCH else RESTORE[name](state, directory))


def small_tensors(results: Results, root: Path) -> None:
    state, names = states.small_tensors(), (TORCH, MANAGER)

    def save(name: str) -> float:
        with scratch(root / "small") as directory:
            return timed(lambda: SAVE[name](state, directory))

    times = results.race("20,000 small tensors, save", {name: partial(save, name) for name in names})
    results.target("20,000 tensors: manager.save / torch.save + fsync", times[MANAGER] / times[TORCH], at_most=1)
    with scratch(root / "small") as directory:
        for name in names:
            SAVE[name](state, directory)
        contestants = {name: partial(in_new_process, _restore_small, name, directory) for name in names}
        times = results.race("20,000 small tensors, restore", contestants)
    results.target("20,000 tensors: manager.restore / torch.load", times[MANAGER] / times[TORCH], at_most=1)


def _small_state() -> dict[str, Any]:
    return {"model": torch.nn.Linear(16, 16)}


def _resume(directory: Path, keep: Any) -> float:
    state = _small_state()

    def resume() -> None:
        with CheckpointManager(directory, keep=keep) as manager:
            restored = manager.restore(state)
            assert restored
            manager.save(restored.step + 1, state, metrics={"loss": 1.0})

    return timed(resume)


def many_checkpoints(results: Results, root: Path) -> None:
    for policy, keep in POLICIES.items():
        with scratch(root / "many") as directory:
            _race_long_run(results, directory, policy, keep)


def _race_long_run(results: Results, directory: Path, policy: str, keep: Any) -> None:
    state, steps = _small_state(), itertools.count()

    def save(manager: CheckpointManager) -> float:
        return timed(lambda: manager.save(next(steps), state, metrics={"loss": 1.0}))

    def save_in_empty() -> float:
        """The second save: a manager's first also takes the lock and syncs the directory's ancestors."""
        with CheckpointManager(directory / f"empty-{next(steps)}", keep=keep) as manager:
            save(manager)
            return save(manager)

    with CheckpointManager(directory / "full", keep=keep) as full:
        for _ in range(CHECKPOINTS):
            save(full)
        assert len(full.checkpoints()) == CHECKPOINTS
        contestants = {"empty directory": save_in_empty, "1,000 checkpoints": partial(save, full)}
        times = results.race(f"A small save, {policy}", contestants, repeat=10)
    ratio = times["1,000 checkpoints"] / times["empty directory"]
    results.target(f"a save among 1,000 / in an empty directory, {policy}", ratio, at_most=2)
    resume = {"restore and first save": partial(in_new_process, _resume, directory / "full", keep)}
    (seconds,) = results.race(f"A new manager among 1,000, {policy}", resume).values()
    results.target(f"seconds to restore and save among 1,000, {policy}", seconds, at_most=1)
