"""The large state on MinIO, beside torch through `fsspec.open`: directly, and with each connection's speed limited."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import psutil
import torch

from benchmarks import states
from benchmarks.contestants import MANAGER, TORCH
from benchmarks.harness import Results, extra_memory, fresh_processes, in_new_process, scratch, timed
from ckptkit import CheckpointManager
from tests import s3_server
from tests.proxy import FaultyProxy

BUCKET = "s3://benchmark"
BYTES_PER_SECOND = 80e6


def _save(name: str, options: dict[str, Any]) -> tuple[float, float]:
    def work() -> None:
        if name == MANAGER:
            CheckpointManager(f"{BUCKET}/{name}", storage_options=options).save(1, state)
        else:
            with fsspec.open(f"{BUCKET}/{name}/state.pt", "wb", **options) as file:
                torch.save(states.as_plain(state), file)

    state, seconds = states.gpt2(trained=True), []
    memory = extra_memory(lambda: seconds.append(timed(work)))
    return seconds[0], memory


def _restore(name: str, options: dict[str, Any]) -> float:
    def work() -> object:
        if name == MANAGER:
            return CheckpointManager(f"{BUCKET}/{name}", storage_options=options).restore(state)
        with fsspec.open(f"{BUCKET}/{name}/state.pt", "rb", **options) as file:
            loaded = torch.load(file)
        return [state[entry].load_state_dict(value) for entry, value in loaded.items()], loaded

    state = states.gpt2(trained=False)
    elapsed = timed(work)
    assert state["optimizer"].state
    return elapsed


def _serve(port: int, pipe: Any) -> None:
    with FaultyProxy(port, BYTES_PER_SECOND) as proxy:
        pipe.send(proxy.port)
        pipe.recv()


@contextmanager
def _limited(port: int) -> Iterator[tuple[int, int]]:
    """A proxy's port and process id."""
    ours, theirs = fresh_processes().Pipe()
    process = fresh_processes().Process(target=_serve, args=(port, theirs))
    process.start()
    try:
        yield ours.recv(), process.pid
    finally:
        ours.send(None)
        process.join()


@dataclass
class Store:
    port: int
    slow_port: int
    """Of a proxy that limits the speed of each connection."""
    files: Any
    process_ids: list[int]
    """Of the server and the proxy."""

    def clear(self, prefix: str) -> None:
        for key in self.files.find(prefix):
            self.files.rm_file(key)
        os.sync()


@contextmanager
def minio(results: Results, root: Path) -> Iterator[Store]:
    with scratch(root / "s3") as data, s3_server.running(results.minio, data) as port, _limited(port) as proxy:
        files = fsspec.filesystem("s3", use_listings_cache=False, **s3_server.options(port))
        files.mkdir(BUCKET)
        servers = [child.pid for child in psutil.Process().children() if f"127.0.0.1:{port}" in child.cmdline()]
        yield Store(port, proxy[0], files, [*servers, proxy[1]])


def on_minio(results: Results, root: Path) -> None:
    memory: dict[str, float] = {}

    def save(name: str, options: dict[str, Any]) -> float:
        store.clear(f"{BUCKET}/{name}")
        seconds, extra = in_new_process(_save, name, options)
        memory[name] = max(memory.get(name, 0), extra)
        return seconds

    with minio(results, root) as store:
        routes = (("direct", store.port, 0.8), ("80 MB/s for each connection", store.slow_port, 0.5))
        for route, address, bound in routes:
            for what, work in (("save", save), ("restore", partial(in_new_process, _restore))):
                contestants = {name: partial(work, name, s3_server.options(address)) for name in (TORCH, MANAGER)}
                times = results.race(f"MinIO, {route}, {what}", contestants)
                results.target(f"S3 {what} / torch, {route}", times[MANAGER] / times[TORCH], at_most=bound)
    results.target(f"MiB to save to S3 (torch: {memory[TORCH]:.0f})", memory[MANAGER], at_most=512)
