"""Two FSDP2 ranks as two nodes with a directory each, beside a shared directory and beside saving straight to MinIO."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.harness import Results, in_new_process, scratch, timed
from benchmarks.many_ranks import RANKS, sharded_state
from benchmarks.object_store import BUCKET, minio
from ckptkit import CheckpointManager
from tests import s3_server
from tests.proxy import FaultyProxy

TARGET = f"{BUCKET}/nodes"
SHARED, NODES, DIRECT = "a shared local directory", "a directory for each node", "straight to the bucket"


def _manager(name: str, directory: Path, options: dict[str, Any]) -> CheckpointManager:
    if name == NODES:
        own = directory / f"node-{dist.get_rank()}"
        return CheckpointManager(own, mirror=TARGET, storage_options=options, shared=False)
    return CheckpointManager(directory) if name == SHARED else CheckpointManager(TARGET, storage_options=options)


def _one_rank(rank: int, port: int, name: str, directory: Path, options: dict[str, Any], *, saves: bool) -> Any:
    """The seconds until a save returns, and the checkpoint's bytes. As in a job, a restore comes first."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=RANKS)
    state, seconds = sharded_state(trained=saves), 0.0
    with _manager(name, directory, options) as manager:
        assert (manager.restore(state) is None) == saves
        dist.barrier()
        if saves:
            seconds = timed(partial(manager.save, 1, state))
    dist.barrier()
    size = manager.checkpoints()[-1].size
    dist.destroy_process_group()
    return seconds, size


def _on_ranks(name: str, directory: Path, port: int, *, saves: bool = True) -> tuple[float, int]:
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    job, arguments = partial(_one_rank, saves=saves), (store.port, name, directory, s3_server.options(port))
    with ThreadPoolExecutor(RANKS) as pool:
        return max(pool.map(lambda rank: in_new_process(job, rank, *arguments), range(RANKS)))


def costs(results: Results, root: Path) -> None:
    traffic = Counter[str]()

    def save(name: str) -> float:
        store.clear(TARGET)
        with scratch(root / "nodes") as directory:
            return _on_ranks(name, directory, store.slow_port)[0]

    def count(request: Any) -> None:
        with proxy.counting:
            traffic["up"] += int(request.headers.get("Content-Length", 0))
            if request.command == "GET" and request.path.partition("?")[0].endswith(".safetensors"):
                first, last = re.findall(r"\d+", request.headers["Range"])
                traffic["down"] += int(last) - int(first) + 1

    with minio(results, root) as store:
        contestants = {name: partial(save, name) for name in (SHARED, NODES, DIRECT)}
        times = results.race("FSDP2 on 2 nodes, until a save returns, 80 MB/s a connection", contestants)
        results.target("on nodes / to a shared directory", times[NODES] / times[SHARED], at_most=1.2)
        results.target("on nodes / straight to the bucket", times[NODES] / times[DIRECT], at_most=0.2)
        store.clear(TARGET)
        with scratch(root / "nodes") as directory, FaultyProxy(store.port) as proxy:
            proxy.fault = count
            _, size = _on_ranks(NODES, directory, proxy.port)
            results.target("bytes uploaded / the checkpoint's", traffic["up"] / size, at_least=1, at_most=1.001)
            _on_ranks(NODES, directory, proxy.port, saves=False)
            results.target("tensor bytes downloaded when the same nodes restart", traffic["down"], at_most=0)
