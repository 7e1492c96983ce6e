"""What it costs to read a stream through a ResumableLoader, and to resume one."""

import itertools
import random
import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader, IterableDataset

from benchmarks.harness import Results, files_in, scratch
from ckptkit import CheckpointManager, ResumableLoader

NEAR, FAR = 100, 100_000


class Records(IterableDataset):
    """An endless stream that can seek. Each record is a line of `length` numbers, parsed as a tokenizer would."""

    def __init__(self, length: int) -> None:
        self.line, self.done = " ".join(map(str, random.Random(0).choices(range(50_000), k=length))), 0

    def __iter__(self) -> Iterator[torch.Tensor]:
        while True:
            self.done += 1
            yield torch.tensor([self.done, *map(int, self.line.split())])

    def state_dict(self) -> dict[str, int]:
        return {"done": self.done}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.done = state["done"]


def costs(results: Results, root: Path) -> None:
    for buffer in (None, 200):
        with scratch(root / "streams") as directory:
            _resuming(results, directory, buffer)
    for workers in (0, 2):
        _reading(results, workers)
    with scratch(root / "streams") as directory:
        _size(results, directory)


def _take(batches: Any, count: int) -> None:
    deque(itertools.islice(batches, count), maxlen=0)


def _resuming(results: Results, root: Path, buffer: int | None) -> None:
    def build() -> ResumableLoader:
        return ResumableLoader(DataLoader(Records(8), 4), shuffle_buffer=buffer)

    def resume(position: int) -> float:
        started = time.process_time()
        manager.restore({"data": (resumed := build())}, step=position)
        _take(resumed, 1)
        return time.process_time() - started

    with CheckpointManager(root, keep=None) as manager:
        loader = build()
        for done, position in ((0, NEAR), (NEAR, FAR)):
            _take(loader, position - done)
            manager.save(position, {"data": loader})
        title = f"A resume and its first batch, with shuffle_buffer={buffer}"
        times = results.race(title, {f"at batch {each:,}": partial(resume, each) for each in (NEAR, FAR)}, repeat=3)
    near, far = times.values()
    results.target(f"resume at batch {FAR:,} over {NEAR}, shuffle_buffer={buffer}", far / near, at_most=2)


def _processor_time() -> float:
    """Of this process and its live workers."""
    return time.process_time() + sum(sum(each.cpu_times()[:2]) for each in psutil.Process().children())


def _reading(results: Results, workers: int) -> None:
    def read(is_wrapped: bool) -> float:
        loader = DataLoader(Records(1024), 16, num_workers=workers)
        _take(batches := iter(ResumableLoader(loader) if is_wrapped else loader), 10)
        started = _processor_time()
        _take(batches, 200)
        return _processor_time() - started

    title = f"Processor time for 200 batches of 16 x 1,024 tokens, with {workers} workers"
    times = results.race(title, {"DataLoader": partial(read, False), "ResumableLoader": partial(read, True)})
    ratio = times["DataLoader"] / times["ResumableLoader"]
    results.target(f"batches a second over the plain loader, {workers} workers", ratio, at_least=0.9)


def _size(results: Results, root: Path) -> None:
    loader = ResumableLoader(DataLoader(Records(8), 64, num_workers=2), shuffle_buffer=50_000)
    _take(loader, 2000)
    with CheckpointManager(root) as manager:
        manager.save(1, {"data": loader})
    size = sum(path.stat().st_size for path in files_in(root))
    results.target("MB in a checkpoint of a loader with two workers and a buffer of 50,000", size / 1e6, at_most=1)
