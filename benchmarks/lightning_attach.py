"""What `attach` costs under Lightning, beside its own unsynced save, AsyncCheckpointIO and its unchecked resume."""

import logging
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

import ckptkit
from benchmarks.harness import MIB, Results, extra_memory, in_new_process, level_memory, scratch, set_cache
from tests.support import wait_for_saves

OWN, ASYNC, ATTACH = "Lightning", "AsyncCheckpointIO", "attach"
_EXAMPLES = [torch.arange(4)] * 4000
_QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class _Stopped(Exception):
    pass


def _gpt2(**config: int) -> Any:
    import transformers

    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**config))


def _fit(
    network: Any, directory: Path, way: str, steps: int, every: int, resume: Path | None = None, **hooks: Any
) -> None:
    """hooks: a callback's, which get the trainer; and `before`, which is called just before `fit`."""
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def training_step(self, tokens: torch.Tensor) -> Any:
            is_trivial = isinstance(network, torch.nn.Linear)
            return network.weight.sum() * 0 if is_trivial else network(tokens, labels=tokens).loss

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters())

    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    module, before = Module(), hooks.pop("before", lambda: None)
    module.network = network
    callbacks = [pl.callbacks.LambdaCallback(**{name: partial(_with_trainer, each) for name, each in hooks.items()})]
    if way != ATTACH:
        callbacks.append(pl.callbacks.ModelCheckpoint(directory, every_n_train_steps=every))
    plugins = [pl.plugins.AsyncCheckpointIO()] if way == ASYNC else []
    trainer = pl.Trainer(
        max_steps=steps, callbacks=callbacks, plugins=plugins, enable_checkpointing=way != ATTACH, **_QUIET
    )
    if way == ATTACH:
        ckptkit.attach(trainer, directory, every=every, keep=ckptkit.Last(1))
    before()
    try:
        trainer.fit(module, DataLoader(_EXAMPLES), ckpt_path=resume)
    except _Stopped:
        return


def _with_trainer(hook: Callable[[Any], None], trainer: Any, *arguments: Any) -> None:
    hook(trainer)


def _await_save(trainer: Any) -> None:
    wait_for_saves()
    if (executor := getattr(trainer.strategy._checkpoint_io, "_executor", None)) is not None:
        executor.submit(int).result()


def _stall(network: Any, root: Path, way: str) -> float:
    """From the end of step 4, which is the second to be saved, to the beginning of step 5."""
    times: dict[int, float] = {}

    def end(trainer: Any) -> None:
        _await_save(trainer)
        times[trainer.global_step] = time.perf_counter()

    def begin(trainer: Any) -> None:
        if trainer.global_step == 4:
            times[4] = time.perf_counter() - times[4]
            raise _Stopped

    with scratch(root / "run") as directory:
        _fit(network, directory, way, 9, 2, on_train_batch_end=end, on_train_batch_start=begin)
    return times[4]


def _resume(network: Any, directory: Path, way: str) -> float:
    """From the call of `fit` to the beginning of its first step."""
    times = []

    def note(trainer: Any = None) -> None:
        times.append(time.perf_counter())
        if trainer is not None:
            assert trainer.global_step == 1
            raise _Stopped

    level_memory(4 << 30)
    set_cache(directory, warm=True)
    path = None if way == ATTACH else next(directory.glob("*.ckpt"))
    _fit(network, directory, way, 9, 100, path, before=note, on_train_batch_start=note)
    return times[1] - times[0]


def _step(root: Path, way: str) -> float:
    times = []
    with scratch(root / "run") as directory:
        hooks = {"on_train_batch_start": lambda trainer: times.append(time.perf_counter())}
        _fit(torch.nn.Linear(1, 1), directory, way, 2000, 5000, **hooks)
    return (times[-1] - times[100]) / (len(times) - 101)


def _memory(root: Path, way: str, config: dict[str, int]) -> float:
    network = _gpt2(**config)
    with scratch(root / "run") as directory:
        return extra_memory(partial(_fit, network, directory, way, 5, 2))


def costs(results: Results, root: Path, **config: int) -> None:
    """config: what differs from GPT-2 (124M)."""
    network = _gpt2(**config)
    racers = {way: partial(_stall, network, root, way) for way in (OWN, ASYNC, ATTACH)}
    times = results.race("The stall of a save under Lightning, GPT-2 with AdamW", racers)
    results.target("attach's stall over Lightning's", times[ATTACH] / times[OWN], at_most=0.25)
    print(f"  attach's stall over AsyncCheckpointIO's: {times[ATTACH] / times[ASYNC]:.2f}")

    racers = {way: partial(_step, root, way) for way in (OWN, ATTACH)}
    times = results.race("A step of a trivial model under Lightning", racers)
    share = (times[ATTACH] - times[OWN]) / 0.05 * 100
    results.target("attach's share of a 50 ms step under Lightning, in %", share, at_most=1, at_least=-100)

    peaks = {way: in_new_process(_memory, root, way, config) for way in (OWN, ASYNC, ATTACH)}
    state = 3 * sum(each.nbytes for each in network.parameters()) / MIB
    print("\nPeak memory of a run with saves:", ", ".join(f"{way} {peak:.0f} MiB" for way, peak in peaks.items()))
    beyond = peaks[ATTACH] - peaks[OWN] - state
    results.target(f"MiB beyond Lightning's and a copy of {state:.0f}", beyond, at_most=256, at_least=-2 * state)


def resumes(results: Results, root: Path) -> None:
    network = _gpt2()
    with scratch(root / "resumes") as directory:
        for way in (OWN, ATTACH):
            _fit(network, directory / way, way, 1, 1)
        racers = {way: partial(_resume, network, directory / way, way) for way in (OWN, ATTACH)}
        times = results.race("A resume under Lightning, from the page cache", racers)
    results.target("attach's checked resume over Lightning's", times[ATTACH] / times[OWN], at_most=1.2)
