"""What `attach` costs under Hugging Face's Trainer, beside Trainer's own unsynced save and unchecked resume."""

import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import IterableDataset

import ckptkit
from benchmarks.harness import MIB, Results, extra_memory, in_new_process, level_memory, scratch, set_cache
from tests.support import wait_for_saves

CONTESTANTS = {"Trainer": False, "attach": True}
_TOKENS = torch.arange(4)
_EXAMPLES = [{"input_ids": _TOKENS, "labels": _TOKENS}] * 4000


class _Stopped(Exception):
    pass


class _Lines(IterableDataset):
    """An endless stream that can seek. It parses a line of 128 numbers for each example."""

    def __init__(self) -> None:
        self.line, self.done = " ".join(["7"] * 128), 0

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        while True:
            self.done += 1
            yield {"input_ids": torch.tensor([self.done, *map(int, self.line.split())], dtype=torch.float32)}

    def state_dict(self) -> dict[str, int]:
        return {"done": self.done}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.done = state["done"]


class _Trivial(torch.nn.Linear):
    def forward(self, input_ids: torch.Tensor, labels: Any = None) -> dict[str, torch.Tensor]:
        return {"loss": self.weight.sum() * 0}


def _gpt2() -> Any:
    import transformers

    return transformers.GPT2LMHeadModel(transformers.GPT2Config())


def _train(
    model: Any, directory: Path, is_attached: bool, hooks: dict[str, Callable[..., None]], data: Any = None, **more: Any
) -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    resume, quiet = more.pop("resume", None), {"use_cpu": True, "disable_tqdm": True, "logging_strategy": "no"}
    arguments = transformers.TrainingArguments(str(directory), per_device_train_batch_size=1, **quiet, **more)
    methods = {name: lambda self, args, state, *_, hook=hook, **__: hook(state) for name, hook in hooks.items()}
    callback = type("Hooks", (transformers.TrainerCallback,), methods)
    trainer = transformers.Trainer(model, arguments, train_dataset=data or _EXAMPLES, callbacks=[callback()])
    trainer.remove_callback(transformers.PrinterCallback)
    if is_attached:
        ckptkit.attach(trainer)
    hooks.get("before", lambda state: None)(trainer.state)
    try:
        trainer.train(resume_from_checkpoint=resume)
    except _Stopped:
        return


def _stall(model: Any, root: Path, is_attached: bool) -> float:
    """From the end of step 4, which is the second to be saved, to the beginning of step 5."""
    times: dict[int, float] = {}

    def end(state: Any) -> None:
        wait_for_saves()
        times[state.global_step] = time.perf_counter()

    def begin(state: Any) -> None:
        if state.global_step == 4:
            times[4] = time.perf_counter() - times[4]
            raise _Stopped

    with scratch(root / "run") as directory:
        hooks = {"on_step_end": end, "on_step_begin": begin}
        _train(model, directory, is_attached, hooks, max_steps=9, save_steps=2, save_total_limit=1)
    return times[4]


def _resume(
    model: Any, directory: Path, is_attached: bool, data: Callable[[], Any] = list, steps: int = 9, **more: Any
) -> float:
    """From the call of `train` to the beginning of its first step."""
    times = []

    def begin(state: Any) -> None:
        times.append(time.perf_counter())
        raise _Stopped

    set_cache(directory, warm=True)
    hooks = {"before": lambda state: times.append(time.perf_counter()), "on_step_begin": begin}
    _train(model, directory, is_attached, hooks, data(), max_steps=steps, resume=True, **more)
    return times[1] - times[0]


def _step(root: Path, is_attached: bool) -> float:
    times = []
    with scratch(root / "run") as directory:
        hooks = {"on_step_begin": lambda state: times.append(time.perf_counter())}
        _train(_Trivial(1, 1), directory, is_attached, hooks, max_steps=2000, save_steps=5000)
    return (times[-1] - times[100]) / (len(times) - 101)


def _memory(root: Path, is_attached: bool) -> float:
    model = _gpt2()
    with scratch(root / "run") as directory:
        return extra_memory(partial(_train, model, directory, is_attached, {}, max_steps=5, save_steps=2))


def costs(results: Results, root: Path) -> None:
    model = _gpt2()
    racers = {name: partial(_stall, model, root, each) for name, each in CONTESTANTS.items()}
    times = results.race("The stall of a save under Trainer, GPT-2 with AdamW", racers)
    results.target("attach's stall over Trainer's", times["attach"] / times["Trainer"], at_most=0.25)

    racers = {name: partial(_step, root, each) for name, each in CONTESTANTS.items()}
    times = results.race("A step of a trivial model under Trainer", racers)
    results.target(
        "attach's share of a 50 ms step, in %",
        (times["attach"] - times["Trainer"]) / 0.05 * 100,
        at_most=1,
        at_least=-100,
    )

    plain, attached = (in_new_process(_memory, root, each) for each in CONTESTANTS.values())
    state = 3 * sum(each.nbytes for each in model.parameters()) / MIB
    print(f"\nPeak memory of a run with saves: {plain:.0f} MiB under Trainer, {attached:.0f} with attach")
    results.target(
        f"MiB beyond Trainer's and a copy of {state:.0f}", attached - plain - state, at_most=256, at_least=-state
    )


def stream_resume(results: Results, root: Path) -> None:
    """The steps have 100 batches each, so that a far position is soon reached."""
    ratios = {}
    for steps in (1, 100, 1000):
        with scratch(root / "resumes") as directory:
            _train(
                _Trivial(1, 1),
                directory / "attach",
                True,
                {},
                _Lines(),
                max_steps=steps,
                gradient_accumulation_steps=100,
            )
            shutil.copytree(directory / "attach", directory / "Trainer")
            racers = {name: partial(_resume_stream, directory / name, each) for name, each in CONTESTANTS.items()}
            times = results.race(f"A resume of a stream under Trainer, at batch {steps * 100:,}", racers)
        ratios[steps] = times["Trainer"] / times["attach"]
    results.target("Trainer's resume over attach's, at batch 100,000", ratios[1000], at_least=round(ratios[100], 1))


def _resume_stream(directory: Path, is_attached: bool) -> float:
    return _resume(_Trivial(1, 1), directory, is_attached, _Lines, 5000, gradient_accumulation_steps=100)


def resumes(results: Results, root: Path) -> None:
    def resume(name: str) -> float:
        level_memory(4 << 30)
        return _resume(model, directory / name, CONTESTANTS[name])

    model = _gpt2()
    with scratch(root / "resumes") as directory:
        for name, is_attached in CONTESTANTS.items():
            _train(model, directory / name, is_attached, {}, max_steps=1)
        racers = {name: partial(resume, name) for name in CONTESTANTS}
        times = results.race("A resume under Trainer, from the page cache", racers)
    results.target("attach's checked resume over Trainer's", times["attach"] / times["Trainer"], at_most=1.2)
