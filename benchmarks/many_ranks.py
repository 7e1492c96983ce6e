"""Two real FSDP2 ranks beside DCP, and the coordination of up to 16,384 simulated ones."""

import gc
import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks import states
from benchmarks.contestants import DCP, MANAGER
from benchmarks.harness import (
    BLOCK,
    MIB,
    Results,
    extra_memory,
    in_new_process,
    scratch,
    set_cache,
    sync_all,
    timed,
    touch_free_memory,
)
from ckptkit import CheckpointManager
from ckptkit.engine.collector import collector_paused
from ckptkit.engine.saving.assignment import Outline
from ckptkit.engine.saving.files import Written, build_manifest
from ckptkit.engine.saving.planning import Planning, report_of
from ckptkit.ranks import open_collective
from ckptkit.ranks.mailbox import Mailbox
from ckptkit.run import names
from ckptkit.run.formats import manifest
from ckptkit.state.capture import Captured
from ckptkit.storage import system

RANKS = 2
SIMULATED, MOST_SIMULATED = (64, 256, 1024), 16_384
MOST_MAILBOXES = 1024
"""Beyond so many ranks, they take turns on the connections, since one process may not open more."""


def sharded_state(*, trained: bool) -> dict[str, Any]:
    torch.manual_seed(0)
    model, mesh = states.gpt2_model(), init_device_mesh("cpu", (RANKS,))
    for module in (*model[2:-1], model):
        fully_shard(module, mesh=mesh)
    return states.with_adam(model, trained=trained)


def _save(name: str, state: dict[str, Any], directory: Path) -> None:
    if name == MANAGER:
        with CheckpointManager(directory) as manager:
            manager.save(1, state)
    else:
        dcp.save(states.as_plain(state), storage_writer=dcp.FileSystemWriter(directory, thread_count=2))
        sync_all(directory)


def _restore(name: str, state: dict[str, Any], directory: Path) -> None:
    if name == MANAGER:
        CheckpointManager(directory).restore(state)
    else:
        plain = states.with_empty_moments(state)
        dcp.load(plain, checkpoint_id=directory)
        state["optimizer"].load_state_dict(plain["optimizer"])
    assert state["optimizer"].state and all(each["step"] == 1 for each in state["optimizer"].state.values())


def _one_rank(rank: int, port: int, name: str, directory: Path, warm: bool | None, touched: int) -> tuple[float, float]:
    """Seconds and extra MiB: of a save if `warm` is None, else of a restore."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=RANKS)
    state, seconds = sharded_state(trained=warm is None), []
    if warm is not None:
        set_cache(directory, warm)
    if touched:
        touch_free_memory(touched)
    dist.barrier()
    work = partial(_save if warm is None else _restore, name, state, directory)
    memory = extra_memory(lambda: seconds.append(timed(work)))
    dist.barrier()
    dist.destroy_process_group()
    return seconds[0], memory


def fsdp2(results: Results, root: Path) -> None:
    memory: dict[tuple[str, bool], float] = {}

    def on_ranks(name: str, directory: Path, warm: bool | None, touched: int = 0) -> float:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        arguments = store.port, name, directory, warm, touched
        with ThreadPoolExecutor(RANKS) as pool:
            outcomes = list(pool.map(lambda rank: in_new_process(_one_rank, rank, *arguments), range(RANKS)))
        key = (name, warm is None)
        memory[key] = max(memory.get(key, 0), *(extra for _, extra in outcomes))
        return max(seconds for seconds, _ in outcomes)

    def save(name: str) -> float:
        with scratch(root / "fsdp2") as directory:
            return on_ranks(name, directory, None)

    times = results.race("FSDP2 on 2 ranks, save", {name: partial(save, name) for name in (DCP, MANAGER)})
    results.target("FSDP2: manager.save / DCP", times[MANAGER] / times[DCP], at_most=0.8)
    with scratch(root / "fsdp2") as directory:
        for name in (DCP, MANAGER):
            on_ranks(name, directory / name, None)
        for cache, warm in (("cold", False), ("warm", True)):
            contestants = {name: partial(on_ranks, name, directory / name, warm) for name in (DCP, MANAGER)}
            times = results.race(f"FSDP2 on 2 ranks, restore, {cache} cache", contestants)
            results.target(f"FSDP2: manager.restore / DCP, {cache}", times[MANAGER] / times[DCP], at_most=0.8)
        contestants = {name: partial(on_ranks, name, directory / name, True, 2 << 30) for name in (DCP, MANAGER)}
        results.race("FSDP2 on 2 ranks, restore, warm cache, after touching free memory", contestants)
    moments = sum(2 * 4 * size.numel() for size in _shapes()) / RANKS / MIB
    results.target("FSDP2: a rank's MiB to save", memory[MANAGER, True], at_most=256)
    what = f"FSDP2: a rank's MiB to restore, beyond its {moments:.0f} of new moments"
    results.target(what, memory[MANAGER, False] - moments, at_most=256)


def _shapes() -> list[torch.Size]:
    with torch.device("meta"):
        return [parameter.shape for parameter in states.gpt2_model().parameters()]


def _outline(rank: int, size: int, shapes: list[torch.Size]) -> Outline:
    """What an FSDP2 rank reports, for a model with 16 times GPT-2's rows, so that every rank has a part."""
    layouts: dict[Any, list[str]] = {}
    for index, shape in enumerate(shapes):
        rows, rest = 16 * shape[0], shape[1:]
        chunk = -(-rows // size)
        box = ((rank * chunk, *[0] * len(rest)), (min(chunk, rows - rank * chunk), *rest))
        for role, prefix in (("weights", ""), ("state", "exp_avg/"), ("state", "exp_avg_sq/")):
            layouts.setdefault((role, "F32", (rows, *rest), box if box[1][0] > 0 else None), []).append(
                f"{prefix}{index}"
            )
    return Outline(
        shards=[[*layout, members] for layout, members in layouts.items()],
        per_rank={"$rng/torch": 5056},
        partitions={},
        entries={"model": "0" * 32, "optimizer": "0" * 32},
        fingerprints={f"step/{index}": "2:4:" + "0" * 16 for index in range(len(shapes))},
    )


def _written(rank: int) -> Written:
    """1.5 GB for each rank, as if each held a GPT-2."""
    files = [
        [names.rank_file(role, rank), role, blocks * BLOCK, [f"{index:016x}:{0:08x}" for index in range(blocks)], rank]
        for role, blocks in (("weights", 60), ("state", 120))
    ]
    return Written([*map(tuple, files), (names.state_tree(rank), "state", 9000, ["0" * 16], rank)])


def _simulate(size: int) -> tuple[float, float, int]:
    """A save's three rounds, with the real planner and manifest. Each rank has its own connections and writes no file.

    It gives the seconds in all, the processor seconds of rank 0, and the bytes of the manifest.
    One thread plays all ranks but the first, in turn: a thousand threads would mostly fight over the GIL.
    """
    system.allow_many_open_files()
    server, shapes = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False), _shapes()
    server.set("ckptkit/ready", "")
    members = list(range(size))
    mailboxes = [Mailbox(server, 600) for _ in range(min(size, MOST_MAILBOXES))]
    for mailbox in mailboxes:  # connect, as a manager's earlier calls have
        assert mailbox.has("ready") and mailbox.wait(["ready"], 60)
    mailboxes += itertools.islice(itertools.cycle(mailboxes[1:]), size - len(mailboxes))
    outlines, written = [_outline(rank, size, shapes) for rank in members], list(map(_written, members))
    calls = [open_collective(mailboxes[rank], "save", rank, members, 600) for rank in members]

    def first_report(rank: int) -> list[Any]:
        return ["step 1 with weights 'model'", [], report_of(outlines[rank])]

    def lead() -> tuple[float, int]:
        started = time.thread_time()
        with collector_paused(), calls[0] as call:
            planning, reports = Planning(call, Captured(weights_entry="model")), call.gather(first_report(0))
            call.require_same("what to save", [request for request, _, _ in reports])
            call.scatter(planning.replies_to([report for _, _, report in reports]))
            plan = planning.plan
            assert plan is not None
            call.agree()
            data = manifest.dump(build_manifest(1, {}, "model", plan.shards, call.gather(written[0])))
            assert manifest.parse(data).world_size == size
            call.broadcast("committed")
        return time.thread_time() - started, len(data)

    def follow() -> None:
        for call in calls[1:]:
            call.gather(first_report(call.rank))
        for call in calls[1:]:
            assert call.scatter([]).own
            call.gather(None)
        for call in calls[1:]:
            call.broadcast(None)
            call.gather(written[call.rank])
        for call in calls[1:]:
            with call:
                assert call.broadcast(None) == "committed"

    gc.freeze()  # in a real job, one rank's collector does not walk the other ranks' objects
    with ThreadPoolExecutor(2) as pool:
        started = time.perf_counter()
        leader, followers = pool.submit(lead), pool.submit(follow)
        followers.result()
        own_seconds, manifest_size = leader.result()
        return time.perf_counter() - started, own_seconds, manifest_size


def coordination(results: Results, root: Path) -> None:
    manifest_sizes, of_rank_0 = {}, dict[str, list[float]]()

    def simulate(size: int) -> float:
        seconds, own_seconds, manifest_sizes[size] = in_new_process(_simulate, size)
        of_rank_0.setdefault(f"{size} ranks", []).append(own_seconds)
        return seconds

    contestants: dict[str, Callable[[], float]] = {f"{size} ranks": partial(simulate, size) for size in SIMULATED}
    times = results.race("Coordination of a save", contestants)
    results.target("seconds at 1024 ranks, summed", times["1024 ranks"], at_most=3)
    simulate(MOST_SIMULATED)
    own_times = results.report("Rank 0's processor time in that", of_rank_0)
    results.target("rank 0's seconds at 1024 ranks", own_times["1024 ranks"], at_most=0.5)
    print("  manifest bytes:", manifest_sizes)
    for fewer, more in itertools.pairwise(SIMULATED):
        growth = more / fewer
        results.target(
            f"time, {more} ranks / {fewer}", times[f"{more} ranks"] / times[f"{fewer} ranks"], at_most=growth
        )
        results.target(
            f"manifest, {more} ranks / {fewer}", manifest_sizes[more] / manifest_sizes[fewer], at_most=growth
        )
