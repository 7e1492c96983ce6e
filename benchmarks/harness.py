"""Interleaving, new processes, the page cache and peak memory. Linux only."""

import ctypes
import gc
import mmap
import multiprocessing
import os
import re
import shutil
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

BLOCK = 8 << 20
MIB = 1 << 20

T = TypeVar("T")


@dataclass
class Results:
    rounds: int
    minio: str
    earlier: str
    samples: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    targets: list[dict[str, Any]] = field(default_factory=list)

    def race(self, title: str, contestants: Mapping[str, Callable[[], float]], repeat: int = 1) -> dict[str, float]:
        """Medians of the seconds that each returns. Every round starts elsewhere, and every other runs backward."""
        names = list(contestants)
        samples: dict[str, list[float]] = {name: [] for name in names}
        for number in range(self.rounds * repeat):
            shift = number // 2 % len(names)
            for name in (names[shift:] + names[:shift])[:: -1 if number % 2 else 1]:
                samples[name].append(contestants[name]())
        return self.report(title, samples)

    def report(self, title: str, samples: dict[str, list[float]]) -> dict[str, float]:
        """Record and print seconds, and give their medians."""
        self.samples[title] = samples
        medians = {name: statistics.median(times) for name, times in samples.items()}
        print(f"\n{title}")
        for name, times in samples.items():
            print(f"  {name:<34}{medians[name]:9.4g} s   ({min(times):.4g} to {max(times):.4g})", flush=True)
        return medians

    def target(self, what: str, value: float, *, at_most: float | None = None, at_least: float = 0) -> None:
        met = at_least <= value and (at_most is None or value <= at_most)
        bound = f"at least {at_least}" if at_most is None else f"at most {at_most}"
        self.targets.append({"what": what, "value": round(value, 3), "target": bound, "met": met})
        print(f"  {'met   ' if met else 'MISSED'} {what}: {value:.2f} ({bound})", flush=True)


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    result = work()  # held, so that freeing it is not timed
    elapsed = time.perf_counter() - started
    del result
    return elapsed


def fresh_processes() -> Any:
    """They are forked from a server that has only imported the libraries, so their heap has never held a state."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.contestants", "benchmarks.many_ranks", "torch._dynamo", "s3fs"])
    return context


def in_new_process(function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, fresh_processes()) as pool:
        return pool.submit(function, *arguments).result()


@contextmanager
def scratch(directory: Path) -> Iterator[Path]:
    """An empty directory. Its removal is flushed, so that the next contestant does not pay for it."""
    directory.mkdir(parents=True)
    os.sync()
    try:
        yield directory
    finally:
        shutil.rmtree(directory)
        os.sync()


def files_in(directory: Path) -> list[Path]:
    return [path for path in directory.rglob("*") if path.is_file()]


def sync_all(directory: Path) -> None:
    for path in (*files_in(directory), directory):
        fd = os.open(path, os.O_RDONLY)
        os.fsync(fd)
        os.close(fd)


def set_cache(directory: Path, warm: bool) -> None:
    for path in files_in(directory):
        with open(path, "rb", buffering=0) as file:
            if warm:
                buffer = bytearray(BLOCK)
                while file.readinto(buffer):
                    pass
            else:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def touch_free_memory(size: int) -> None:
    """Use and free memory. A virtual machine that hands idle memory back pays its host for the next touch."""
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(size // mmap.PAGESIZE)


def level_memory(size: int) -> None:
    """For contestants in one process: give back what the last one left in the heap, and touch free memory."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    touch_free_memory(size)


def raw_transfer(path: Path, size: int, *, write: bool, direct: bool, threads: int) -> float:
    """The disk's own speed: whole blocks to or from aligned memory, with nothing computed."""
    buffers = [mmap.mmap(-1, BLOCK, flags=mmap.MAP_PRIVATE) for _ in range(1 if write else threads)]
    for buffer in buffers:
        buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.write(os.urandom(BLOCK))
    offsets = iter(range(0, size, BLOCK))
    started = time.perf_counter()
    fd = os.open(path, (os.O_WRONLY | os.O_CREAT if write else os.O_RDONLY) | (os.O_DIRECT if direct else 0))
    if write:
        os.posix_fallocate(fd, 0, size)

    def transfer(thread: int) -> None:
        for offset in offsets:
            (os.pwritev if write else os.preadv)(fd, [buffers[thread % len(buffers)]], offset)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(transfer, range(threads)))
    if write:
        os.fsync(fd)
    os.close(fd)
    return time.perf_counter() - started


RAW_MODES = {
    f"raw, {'direct' if direct else 'buffered'}, {threads} thread{'s' * (threads > 1)}": (direct, threads)
    for direct in (True, False)
    for threads in (1, 4)
}


def resident_memory(key: str = "VmRSS") -> float:
    """In MiB."""
    match = re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) / 1024


def extra_memory(work: Callable[[], object]) -> float:
    """By how many MiB the peak resident size rose above the size at the start."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_memory()
    work()
    return resident_memory("VmHWM") - before
