"""save_async: the copy, one save in flight, and failures that always come out."""

import errno
import logging
import multiprocessing
import os
import re
import subprocess
import threading
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

import ckptkit
from ckptkit import CheckpointManager, CheckpointWarning
from ckptkit.engine.tensors import host
from ckptkit.engine.tensors.staging import Staging
from ckptkit.storage import progress
from ckptkit.storage.files import FileWriter
from tests.ranks import on_ranks
from tests.support import assert_same, make_state, marked, plain, run_python, start_python, step_dirs, steps_of, train
from tests.test_sharding import build, gathered
from tests.test_sharding import train as train_on_ranks


def hold_writes(patch):
    """Writes in the background wait until the event that it returns is set."""
    gate, write_block = threading.Event(), FileWriter.write_block

    def held(*arguments):
        if threading.current_thread() is not threading.main_thread():
            gate.wait(60)
        write_block(*arguments)

    patch(FileWriter, "write_block", held)
    return gate


@pytest.fixture
def gate(monkeypatch, manager):
    event = hold_writes(monkeypatch.setattr)
    yield event
    event.set()


def no_space(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_everything_may_change_as_soon_as_it_returns(manager, gate):
    state = make_state(steps=2) | {"log": [1], "array": np.ones(9), "raw": bytearray(999), "turned": torch.ones(3, 2).T}
    expected, metrics = plain(state), {"loss": torch.tensor(0.5)}
    future = manager.save_async(1, state, metrics=metrics)
    train(state, 3)
    state["log"].append(2), state["array"].fill(7), state["turned"].zero_(), metrics["loss"].zero_()
    state["raw"][500] = 1
    assert not future.done() and not future.cancel()
    gate.set()
    assert (future.result().step, future.result().metrics) == (1, {"loss": 0.5})
    assert_same(manager.load(), expected)


def test_the_next_save_waits_and_does_not_overwrite_the_copy(manager, gate):
    first = manager.save_async(1, marked(1))
    threading.Timer(0.2, gate.set).start()
    manager.save_async(2, marked(2))
    assert first.done() and steps_of(manager) == [1, 2]
    for step in (1, 2):
        assert_same(manager.load(step), marked(step))


def test_the_buffer_is_reused_and_grows_with_the_state():
    staging = Staging()
    with torch.inference_mode():
        first = staging.copy([torch.ones(1000)], None)[0].data_ptr()
    assert staging.copy([torch.zeros(1000)], None)[0].data_ptr() == first
    assert staging.copy([torch.ones(7, dtype=torch.int8), torch.ones(2000)], 0)[0].data_ptr() == first
    assert staging.copy([torch.ones(9_000_000)], 1000) is None
    assert staging.copy([torch.ones(9_000_000)], None)[0].sum() == 9_000_000


NEXT_CALLS = {
    "future": lambda manager, future: future.result(),
    "wait": lambda manager, future: manager.wait(),
    "close": lambda manager, future: manager.close(),
    "save": lambda manager, future: manager.save(3, {}),
    "save_async": lambda manager, future: manager.save_async(3, {}),
    "restore": lambda manager, future: manager.restore({}),
    "load": lambda manager, future: manager.load(),
    "checkpoints": lambda manager, future: manager.checkpoints(),
    "steps": lambda manager, future: next(manager.steps({}, 9, every=1)),
}


@pytest.mark.parametrize("call", NEXT_CALLS)
def test_a_failure_is_raised_exactly_once(manager, run, monkeypatch, call):
    manager.save(1, marked(1))
    with monkeypatch.context() as patch:
        patch.setattr(FileWriter, "write_block", no_space)
        future = manager.save_async(2, marked(2))
        with pytest.raises(OSError, match="No space"):
            NEXT_CALLS[call](manager, future)
    manager.wait()
    assert step_dirs(run) == ["step-00000001"]
    if call == "close":
        CheckpointManager(run).save(2, {})


def test_a_bad_state_is_refused_at_once_and_a_callback_may_use_the_manager(manager, gate):
    with pytest.raises(ckptkit.UnsupportedStateError):
        manager.save_async(1, {"lock": threading.Lock()})
    seen = []
    manager.save_async(1, {}).add_done_callback(lambda future: seen.append(steps_of(manager)))
    gate.set()
    manager.wait()
    assert seen == [[1]]


def test_a_script_that_just_ends_finishes_its_saves_and_reports_a_failure(tmp_path):
    code = """
        import multiprocessing, sys, time, torch, ckptkit
        from ckptkit.storage.files import FileWriter
        write_block = FileWriter.write_block
        def slow(self, *arguments):
            time.sleep(0.3)
            if "fails" in self.path:
                raise OSError(28, "No space left on device")
            write_block(self, *arguments)
        FileWriter.write_block = slow
        def save(name):
            ckptkit.CheckpointManager(f"{sys.argv[1]}/{name}").save_async(1, {"model": torch.arange(3_000_000)})
        torch.set_num_threads(1)
        save("works"), save("fails")
        child = multiprocessing.get_context("fork").Process(target=save, args=("child",))
        child.start()
    """
    errors = start_python(code, tmp_path, stderr=subprocess.PIPE).communicate(timeout=100)[1]
    assert errors.count("the background save of step 1") == 1 and "fails failed" in errors and "No space" in errors
    for name in ("works", "child"):
        assert_same(CheckpointManager(tmp_path / name).load()["model"], torch.arange(3_000_000))


def test_without_memory_for_the_copy_it_saves_in_the_foreground_and_says_so_once(manager, monkeypatch):
    monkeypatch.setattr(host, "free_memory", lambda: 1000)
    with pytest.warns(CheckpointWarning, match="in the foreground"):
        assert manager.save_async(1, marked(1)).done()
    assert manager.save_async(2, marked(2)).done()
    monkeypatch.setattr(FileWriter, "write_block", no_space)
    assert manager.save_async(3, marked(3)).exception(0).errno == errno.ENOSPC
    assert_same(manager.load(), marked(2))


def test_a_real_limit_on_memory_does_the_same(run):
    code = """
        import resource, sys, torch, ckptkit, warnings
        manager, state = ckptkit.CheckpointManager(sys.argv[1]), {"model": torch.ones(1).expand(150_000_000)}
        manager.save(0, {"model": torch.ones(20_000_000)})
        used = int(open("/proc/self/statm").read().split()[0]) * 4096
        resource.setrlimit(resource.RLIMIT_AS, (used + (400 << 20), -1))
        with warnings.catch_warnings(record=True) as caught:
            print(manager.save_async(1, state).result(0).size // 10**6, caught[0].message)
    """
    assert run_python(code, run).startswith("600 host memory cannot hold")


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/job/task", {"job/memory.max": 900, "job/memory.current": 800, "job/task/memory.max": "max"}, 130),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": 900, "memory/job/memory.usage_in_bytes": 700}, 230),
        ("0::/", {}, 4096),
    ],
)
def test_free_memory_is_within_the_jobs_limit(tmp_path, membership, files, expected):
    assert host.free_memory(tmp_path) is None
    statistics = "".join(f"{prefix}inactive_file 10\n{prefix}active_file 20\n" for prefix in ("", "total_"))
    files = files | {os.path.dirname(name) + "/memory.stat": statistics for name in files}
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/meminfo": "MemAvailable: 4 kB", "proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text).rstrip() + "\n")
    assert host.free_memory(tmp_path) == expected


def test_one_log_line_for_each_save_and_restore(manager, caplog):
    caplog.set_level(logging.INFO, "ckptkit")
    manager.save(1, marked(1))
    manager.save_async(2, marked(2))
    manager.restore(marked(0))
    assert [re.sub(r"\d+\.\d+|/.*", "_", line) for line in caplog.messages] == [
        "saved step 1: _ kB in _ s, with a stall of _ s",
        "saved step 2: _ kB in _ s, with a stall of _ s",
        "restored step 2: _ kB in _ s, from _",
    ]


def test_a_bar_shows_for_long_work_on_a_terminal_only(run, monkeypatch, capsys):
    def output(is_terminal, quiet_seconds=0, **options):
        monkeypatch.setattr(progress, "QUIET_SECONDS", quiet_seconds)
        monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
        manager = CheckpointManager(run, **options)
        manager.restore(state := marked(0))
        manager.save(1, state)
        return capsys.readouterr().err

    monkeypatch.setenv("TERM", "xterm")
    assert output(False) == output(True, progress=False) == output(True, 60) == ""
    for shown in (output(True), output(False, progress=True)):
        assert "Reading step 1" in shown and "Saving step 1" in shown


def saves_beside_training(rank, run, kind):
    lines = []
    logging.getLogger("ckptkit").info = lambda *arguments, **options: lines.append(arguments)
    state, full, small = build(kind, 0), CheckpointManager(run / "full"), CheckpointManager(run / "small")
    train_on_ranks(state, 1)
    expected, gate = gathered(state), hold_writes(setattr)
    futures = [full.save_async(1, state), small.save_async(7, marked(7))]
    train_on_ranks(state, 2)
    assert not any(future.done() for future in futures)
    gate.set()
    assert [future.result().step for future in futures] == [1, 7]
    full.restore(state)
    assert_same(gathered(state), expected)

    if rank == 1:
        FileWriter.write_block = no_space
    full.save_async(2, state)
    with pytest.raises(ckptkit.RankError, match=r"rank 1: .*No space"):
        full.wait()
    dist.barrier()
    return len(lines)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_two_managers_save_in_the_background_of_ranks_that_train(run, kind):
    assert on_ranks(2, saves_beside_training, run, kind) == [3, 0]
    assert step_dirs(run / "full") == ["step-00000001"]


def test_callbacks_may_use_managers_while_the_next_save_starts(run, monkeypatch):
    first, second, loaded = CheckpointManager(run / "a"), CheckpointManager(run / "b"), []
    gate = hold_writes(monkeypatch.setattr)
    futures = first.save_async(1, marked(1)), second.save_async(7, marked(7))
    futures[0].add_done_callback(lambda future: loaded.extend([first.load()["mark"], second.load()["mark"]]))
    futures[1].add_done_callback(lambda future: loaded.append(first.load(1)["mark"]))
    threading.Timer(0.2, gate.set).start()
    first.save(2, marked(2))
    second.wait()
    assert sorted(loaded) == [1, 1, 7]


def test_a_child_forked_during_a_background_save_can_use_the_manager(run, manager, gate):
    gate.set()
    manager.save(1, marked(1))
    gate.clear()
    future = manager.save_async(2, marked(2))

    def evaluate():
        assert manager.load()["mark"] == manager.restore(marked(0)).step == 1
        with pytest.raises(ckptkit.CheckpointError, match="parent process"):
            future.result()
        manager.close()

    while not os.path.exists(run / "step-00000002/.incomplete"):
        time.sleep(0.01)
    child = multiprocessing.get_context("fork").Process(target=evaluate)
    child.start()
    child.join(30)
    child.kill()
    gate.set()
    assert child.exitcode == 0 and future.result().step == 2


def test_a_loop_gets_its_buffer_ready_before_the_first_background_save(manager):
    model = torch.nn.Linear(2048, 1024)
    state, buffers = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}, []
    for step in manager.steps(state, 5, every=3):
        if step > 1:  # as with gradient accumulation, the moments come later
            model(torch.ones(2048)).sum().backward()
            state["optimizer"].step()
        buffers.append(manager._saver._staging._buffer)
    assert not buffers[0] and buffers[1] is buffers[4] and 3 * model.weight.nbytes < len(buffers[1])
