"""A mirror on MinIO: what it costs training, how soon a copy is safe, and `ckptkit copy` beside rclone."""

import logging
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import states
from benchmarks.harness import Results, extra_memory, in_new_process, scratch, set_cache, timed
from benchmarks.object_store import BUCKET, Store, minio
from benchmarks.training import language_model
from ckptkit import CheckpointManager, Last
from tests import s3_server

TARGET = f"{BUCKET}/mirror"
RUN_SECONDS = 600


def _manager(directory: Path, options: dict[str, Any] | None) -> CheckpointManager:
    return CheckpointManager(directory, keep=Last(1), mirror=options and TARGET, storage_options=options)


@contextmanager
def _paused(process_ids: list[int]) -> Iterator[None]:
    """Keep the store's own work off the cores, which a real store does not share."""
    try:
        for each in process_ids:
            os.kill(each, signal.SIGSTOP)
        yield
    finally:
        for each in process_ids:
            os.kill(each, signal.SIGCONT)


def _stall(directory: Path, options: dict[str, Any] | None, store: list[int]) -> float:
    """The median stall from the second save on. Each starts while the copy of the one before is under way."""
    state, stalls = states.gpt2(trained=True), []
    with _manager(directory, options) as manager:
        for step in range(4):
            with _paused(store if step else []):
                stalls.append(timed(partial(manager.save_async, step, state)))
            manager.wait()
            time.sleep(1)
    return statistics.median(stalls[1:])


def _direct_save(options: dict[str, Any]) -> float:
    state = states.gpt2(trained=True)
    return timed(lambda: CheckpointManager(TARGET, storage_options=options).save(1, state))


def _copy(directory: Path, options: dict[str, Any], layers: int = states.LAYERS) -> tuple[float, float]:
    """The seconds from the local commit to the mirror's, and the extra MiB of the save and its copy."""
    state, seconds = states.gpt2(trained=True, layers=layers), []

    def work() -> None:
        manager = _manager(directory, options)
        manager.save(1, state)
        seconds.append(timed(manager.close))

    memory = extra_memory(work)
    return seconds[0], memory


def _afresh(store: Store, root: Path, work: Any, *arguments: Any) -> Any:
    store.clear(TARGET)
    with scratch(root / "local") as directory:
        return in_new_process(work, directory, *arguments)


def stall(results: Results, root: Path) -> None:
    with minio(results, root) as store:
        slow, afresh = s3_server.options(store.slow_port), partial(_afresh, store, root)
        contestants = {
            "no mirror": partial(afresh, _stall, None, []),
            "a mirror": partial(afresh, _stall, slow, store.process_ids),
        }
        without, with_mirror = results.race("Stall of a background save, 80 MB/s a connection", contestants).values()
        results.target("the stall with a mirror / without", with_mirror / without, at_most=1.5)


def copy_time(results: Results, root: Path) -> None:
    def direct_save() -> float:
        store.clear(TARGET)
        return in_new_process(_direct_save, slow)

    with minio(results, root) as store:
        slow, afresh = s3_server.options(store.slow_port), partial(_afresh, store, root)
        contestants = {"a direct save": direct_save, "the mirror's copy": lambda: afresh(_copy, slow)[0]}
        direct, copy = results.race("Until the store has it, 80 MB/s a connection", contestants).values()
        results.target("the mirror's copy / a direct save", copy / direct, at_most=1.2)
        for layers in (states.LAYERS, 4 * states.LAYERS):
            results.target(f"MiB to save and mirror {layers} layers", afresh(_copy, slow, layers)[1], at_most=512)


def _write(directory: Path) -> None:
    with CheckpointManager(directory) as manager:
        manager.save(1, states.gpt2(trained=True))


def beside_rclone(results: Results, root: Path) -> None:
    def copy(*command: object) -> float:
        store.clear(TARGET)
        set_cache(run, warm=True)
        return timed(lambda: subprocess.run(list(map(str, command)), env=environment, check=True, capture_output=True))

    if shutil.which("rclone") is None:
        raise SystemExit("the copy suite needs rclone on the PATH")
    with minio(results, root) as store, scratch(root / "local") as run:
        in_new_process(_write, run)
        environment = {**os.environ, **s3_server.environment(store.port), "RCLONE_S3_PROVIDER": "Minio"}
        environment |= {"RCLONE_S3_ENV_AUTH": "true", "RCLONE_S3_ENDPOINT": f"http://127.0.0.1:{store.port}"}
        environment.pop("AWS_CA_BUNDLE", None)  # rclone refuses to start with one
        contestants = {
            "rclone copy": partial(copy, "rclone", "copy", run, TARGET.replace("s3://", ":s3:")),
            "ckptkit copy": partial(copy, sys.executable, "-m", "ckptkit", "copy", run, TARGET),
        }
        rclone, ours = results.race("Copying a run to MinIO, as commands", contestants).values()
    results.target("ckptkit copy / rclone copy", ours / rclone, at_most=1)


@contextmanager
def _log_of_copies() -> Iterator[list[tuple[float, int]]]:
    """When each step reached the mirror."""

    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if match := re.match(r"mirrored step (\d+)", record.getMessage()):
                copies.append((time.perf_counter(), int(match[1])))

    copies: list[tuple[float, int]] = []
    logging.getLogger("ckptkit").setLevel(logging.INFO)
    logging.getLogger("ckptkit").addHandler(Listener())
    yield copies


def _train(directory: Path, options: dict[str, Any]) -> dict[str, float]:
    state, train_one_step = language_model()
    pace = statistics.median(timed(train_one_step) for _ in range(30))
    manager = CheckpointManager(directory, mirror=TARGET, storage_options=options)
    with _log_of_copies() as copies:
        ended_at, durations = [time.perf_counter()], []
        for _ in manager.steps(state, int(RUN_SECONDS / pace)):
            durations.append(timed(train_one_step))
            ended_at.append(time.perf_counter())
        total = time.perf_counter() - ended_at[0]
    # A step counts as slowed if a save or a copy was under way. Those in between give the undisturbed pace.
    busy = {step for arrival, first in copies for step in range(first, len(durations)) if ended_at[step] < arrival}
    quiet = statistics.mean(seconds for step, seconds in enumerate(durations) if step not in busy)
    safe_steps = [0, *(step for _, step in copies)]
    return {
        "seconds in all": total,
        "saves mirrored": len(copies),
        "seconds lost": total - quiet * len(durations),
        "most seconds of work at risk": max(
            min(arrival, ended_at[-1]) - ended_at[safe] for (arrival, _), safe in zip(copies, safe_steps, strict=False)
        ),
    }


def auto_run(results: Results, root: Path) -> None:
    """No targets: one run with every="auto" and a mirror at 80 MB/s a connection."""
    with minio(results, root) as store, scratch(root / "local") as directory:
        figures = in_new_process(_train, directory, s3_server.options(store.slow_port))
    results.samples['A run with every="auto" and a mirror'] = {name: [value] for name, value in figures.items()}
    print(
        '\nA run with every="auto" and a mirror:', ", ".join(f"{value:.1f} {name}" for name, value in figures.items())
    )
