"""What checkpoints cost a training loop: the stall, the memory, a step without a save, and a whole run."""

import itertools
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from benchmarks import states
from benchmarks.contestants import SAVE, TORCH, State
from benchmarks.harness import MIB, Results, extra_memory, in_new_process, resident_memory, scratch, timed
from ckptkit import CheckpointManager, Last

COPY, ASYNC, DCP_ASYNC, DCP_CACHED = "plain copy", "save_async", "DCP async_save", "DCP async_save, cached stager"
STEP_SECONDS = 0.05
STEPS_BETWEEN_SAVES = 8
RUN_STEPS, SAVE_EVERY, KEPT = 40, 5, 2


def _cached_stager() -> DefaultStager:
    """It keeps its buffers between saves. Its other options need a GPU."""
    options = {"use_pinned_memory": False, "use_async_staging": False, "use_non_blocking_copy": False}
    return DefaultStager(StagingOptions(**options))


def _dcp_async(state: State, directory: Path, stager: DefaultStager | None) -> Any:
    writer = dcp.FileSystemWriter(directory, thread_count=2)
    return dcp.async_save(states.as_plain(state), storage_writer=writer, async_stager=stager)


def stall(results: Results, root: Path) -> None:
    state, steps, stager = states.gpt2(trained=True), itertools.count(), _cached_stager()
    moments = (tensor for each in state["optimizer"].state.values() for tensor in each.values())
    pairs = [(tensor.clone(), tensor) for tensor in (*state["model"].state_dict().values(), *moments)]

    def until_it_returns(start: Callable[[], Any]) -> float:
        started = time.perf_counter()
        future = start()
        elapsed = time.perf_counter() - started
        future.result()
        return elapsed

    def with_dcp(stager: DefaultStager | None) -> float:
        with scratch(root / "dcp") as directory:
            return until_it_returns(lambda: _dcp_async(state, directory, stager))

    with scratch(root / "stall") as run, CheckpointManager(run, keep=Last(1)) as manager:
        contestants = {
            COPY: lambda: timed(lambda: [copy.copy_(tensor) for copy, tensor in pairs]),
            ASYNC: lambda: until_it_returns(lambda: manager.save_async(next(steps), state)),
            DCP_ASYNC: partial(with_dcp, None),
            DCP_CACHED: partial(with_dcp, stager),
        }
        print("\nThe first stall:", ", ".join(f"{name} {first():.2f} s" for name, first in contestants.items()))
        times = results.race("Stall, from the second save on", contestants)
    results.target("save_async's stall / a plain copy", times[ASYNC] / times[COPY], at_most=1.5)


def _stalls_in_steps(directory: Path) -> list[float]:
    """The gaps after the steps that are saved. The optimizer is fresh, so the first step triples the state."""
    state, gaps, ended = states.gpt2(trained=False), [], 0.0
    manager = CheckpointManager(directory, keep=Last(1))
    for parameter in state["model"].parameters():
        parameter.grad = torch.ones_like(parameter)
    for step in manager.steps(state, 4 * STEPS_BETWEEN_SAVES + 1, every=STEPS_BETWEEN_SAVES):
        if step > 1 and step % STEPS_BETWEEN_SAVES == 1:
            gaps.append(time.perf_counter() - ended)
        state["optimizer"].step()
        manager.wait()
        ended = time.perf_counter()
    return gaps


def first_stall(results: Results, root: Path) -> None:
    first, later = [], []
    for _ in range(results.rounds):
        with scratch(root / "stall") as directory:
            stalls = in_new_process(_stalls_in_steps, directory)
        first.append(stalls[0])
        later += stalls[1:]
    times = results.report("Stall of a background save in steps", {"the first": first, "later ones": later})
    results.target("the first stall / later ones", times["the first"] / times["later ones"], at_most=3)


def _hundred_saves(directory: Path) -> tuple[float, float]:
    state, resident = states.gpt2(trained=True), []

    def save() -> None:
        with CheckpointManager(directory, keep=Last(1)) as manager:
            for step in range(100):
                manager.save_async(step, state).result()
                resident.append(resident_memory())

    return extra_memory(save) - states.size_of(state) / MIB, resident[-1] - resident[9]


def background_memory(results: Results, root: Path) -> None:
    print("\nExtra memory over 100 background saves")
    with scratch(root / "memory") as directory:
        peak, growth = in_new_process(_hundred_saves, directory)
    results.target("MiB beyond one copy of the state", peak, at_most=256)
    results.target("MiB gained from the 10th save to the 100th", max(growth, 0), at_most=8)


def _cost(steps: Iterator[int], count: int, body: Callable[[], object]) -> float:
    """Mean seconds from the end of one body to the start of the next, plus the processor time of other threads."""
    next(steps)
    gaps, beside = 0.0, time.thread_time() - time.process_time()
    for _ in range(count):
        body()
        ended = time.perf_counter()
        next(steps)
        gaps += time.perf_counter() - ended
    return (gaps + beside + time.process_time() - time.thread_time()) / count


def _cost_on_rank(rank: int, port: int, directory: Path) -> float:
    def body() -> None:
        end = time.perf_counter() + STEP_SECONDS
        while time.perf_counter() < end:
            torch.mm(matrix, matrix)
        dist.all_reduce(matrix[0])

    torch.set_num_threads(1)
    matrix = torch.zeros(64, 64)
    dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=2)
    with_steps = _cost(CheckpointManager(directory).steps({}, 10**9, every=10**9), 100, body)
    cost = with_steps - _cost(itertools.count(), 100, body)
    dist.barrier()
    dist.destroy_process_group()
    return cost


def step_cost(results: Results, root: Path) -> None:
    def alone() -> float:
        with scratch(root / "steps") as directory:
            return _cost(CheckpointManager(directory).steps({}, 10**9, every=10**9), 100_000, lambda: None)

    def on_two_ranks() -> float:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        with scratch(root / "steps") as directory, ThreadPoolExecutor(2) as pool:
            return max(pool.map(lambda rank: in_new_process(_cost_on_rank, rank, store.port, directory), range(2)))

    times = results.race("A step without a save", {"one process": alone, "two ranks": on_two_ranks})
    results.target("microseconds in one process", times["one process"] * 1e6, at_most=20)
    results.target("% of a 50 ms step on two ranks", times["two ranks"] / STEP_SECONDS * 100, at_most=1)


def language_model() -> tuple[State, Callable[[], None]]:
    """A transformer of 13 million parameters that learns to predict this file's next byte."""
    torch.manual_seed(0)
    layers = (nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True) for _ in range(4))
    model = nn.ModuleList([nn.Embedding(256, 512), *layers, nn.Linear(512, 256)])
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    windows = torch.tensor(list(Path(__file__).read_bytes())).unfold(0, 65, 1)
    causal = nn.Transformer.generate_square_subsequent_mask(64)

    def train_one_step() -> None:
        batch = windows[torch.randint(len(windows), (2,))]
        hidden = model[0](batch[:, :-1])
        for layer in model[1:-1]:
            hidden = layer(hidden, causal, is_causal=True)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model[-1](hidden).transpose(1, 2), batch[:, 1:]).backward()
        optimizer.step()

    return {"model": model, "optimizer": optimizer}, train_one_step


def _peer_steps(name: str, state: State, directory: Path) -> Iterator[int]:
    """The loop that a user of that tool writes: durable saves, of which the newest few stay."""
    future, saved, stager = None, [], _cached_stager() if name == DCP_CACHED else None

    def finish_and_rotate() -> None:
        if future is not None:
            future.result()
        while len(saved) > KEPT:
            shutil.rmtree(saved.pop(0))

    for step in range(1, RUN_STEPS + 1):
        yield step
        if step % SAVE_EVERY == 0:
            finish_and_rotate()
            saved.append(directory / str(step))
            saved[-1].mkdir()
            future = SAVE[TORCH](state, saved[-1]) if name == TORCH else _dcp_async(state, saved[-1], stager)
    finish_and_rotate()


def _whole_run(name: str, directory: Path) -> float:
    state, train_one_step = language_model()
    for _ in range(3):
        train_one_step()
    steps = {
        "no saves": range(RUN_STEPS),
        "steps": CheckpointManager(directory, keep=Last(KEPT)).steps(state, RUN_STEPS, every=SAVE_EVERY),
    }.get(name) or _peer_steps(name, state, directory)
    return timed(lambda: [train_one_step() for _ in steps])


def whole_run(results: Results, root: Path) -> None:
    def run(name: str) -> float:
        with scratch(root / "run") as directory:
            return in_new_process(_whole_run, name, directory)

    peers = (TORCH, DCP_ASYNC, DCP_CACHED)
    contestants = {name: partial(run, name) for name in ("no saves", *peers, "steps")}
    times = results.race(f"{RUN_STEPS} steps of a small transformer, saved every {SAVE_EVERY}", contestants)
    lost = {name: seconds - times["no saves"] for name, seconds in times.items()}
    results.target("time lost / the least that a peer loses", lost["steps"] / min(map(lost.get, peers)), at_most=1)
