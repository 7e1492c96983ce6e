"""How processor time and memory grow with the number of parameters, and with the length of a list."""

import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks.harness import Results, extra_memory, in_new_process, scratch
from ckptkit import CheckpointManager

PARAMETERS = (3_000, 30_000)
NUMBERS = 10_000_000
BEYOND_THE_TREE = 20_000_000
"""As JSON, so many floats would not fit in state.json."""

_MAKE_NUMBER: dict[str, Callable[[], Any]] = {"floats": random.random, "ints": partial(random.getrandbits, 40)}


def _processor_time(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def _with_adam(parameters: int) -> dict[str, Any]:
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(parameters // 2)))
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def _save_with_adam(parameters: int, directory: Path) -> None:
    state = _with_adam(parameters)
    with CheckpointManager(directory) as manager:
        for parameter in state["model"].parameters():
            parameter.grad = torch.ones_like(parameter)
        state["optimizer"].step()
        manager.save(1, state)


def _restore_with_adam(parameters: int, directory: Path) -> float:
    return _processor_time(partial(CheckpointManager(directory).restore, _with_adam(parameters)))


def many_parameters(results: Results, root: Path) -> None:
    with scratch(root / "adam") as directory:
        contestants = {}
        for count in PARAMETERS:
            in_new_process(_save_with_adam, count, directory / str(count))
            contestants[f"{count:,} parameters"] = partial(
                in_new_process, _restore_with_adam, count, directory / str(count)
            )
        few, many = results.race("A restore with Adam, in processor time", contestants).values()
    results.target("a restore with Adam, ten times the parameters", many / few, at_most=15)


def _save_list(how: str, kind: str, length: int, directory: Path, measure: Callable[[Any], float]) -> float:
    state = {"history": [_MAKE_NUMBER[kind]() for _ in range(length)]}
    with scratch(directory), CheckpointManager(directory / "run") as manager:
        if how == "torch.save":
            return measure(partial(torch.save, state, directory / "state.pt"))
        return measure(lambda: manager.save_async(1, state).result() if how == "save_async" else manager.save(1, state))


def _write_list(length: int, directory: Path) -> None:
    with CheckpointManager(directory) as manager:
        manager.save(1, {"history": [random.random() for _ in range(length)]})


def _memory_to_restore(length: int, directory: Path) -> float:
    """In MiB beyond the list itself, which takes a pointer and 32 bytes for each float."""
    state: dict[str, Any] = {"history": []}
    peak = extra_memory(partial(CheckpointManager(directory).restore, state))
    assert len(state["history"]) == length
    return peak - 40 * length / 2**20


def long_lists(results: Results, root: Path) -> None:
    for kind in _MAKE_NUMBER:
        contestants = {
            how: partial(in_new_process, _save_list, how, kind, NUMBERS, root / "list", _processor_time)
            for how in ("torch.save", "save", "save_async")
        }
        times = results.race(f"A list of {NUMBERS:,} {kind}, in processor time", contestants)
        for how in ("save", "save_async"):
            results.target(f"a list of {kind}: {how} / torch.save", times[how] / times["torch.save"], at_most=1)
    for length in (NUMBERS, BEYOND_THE_TREE):
        extra = in_new_process(_save_list, "save", "floats", length, root / "list", extra_memory)
        results.target(f"extra MiB to save {length:,} floats", extra, at_most=50)
        with scratch(root / "list") as directory:
            in_new_process(_write_list, length, directory)
            extra = in_new_process(_memory_to_restore, length, directory)
        results.target(f"extra MiB to restore {length:,} floats", extra, at_most=50)
