"""Saves that fail or are killed, and platforms without the fast paths."""

import errno
import itertools
import os
import random
import signal
import stat
import threading
import time
from contextlib import suppress

import pytest
import torch

import ckptkit
from ckptkit import CheckpointManager, Last
from ckptkit.storage import system
from ckptkit.storage.files import FileWriter
from ckptkit.storage.local import LocalStorage
from tests.support import assert_same, marked, run_python, start_python, step_dirs, steps_of, tree_of

CHANGING_CALLS = [
    *((LocalStorage, name) for name in ("create", "create_exclusive", "rename", "remove", "make_dir", "remove_dir")),
    (LocalStorage, "sync_dir"),
    (FileWriter, "write_block"),
    (system, "fsync"),
]


def fail_from(patch, first, last, error):
    """Make calls number `first` to `last` raise. Returns the list of those that did."""
    counter, failed = itertools.count(), []

    def wrap(function):
        def call(*arguments):
            if first <= next(counter) <= last:
                failed.append(function.__name__)
                raise error
            return function(*arguments)

        return call

    for owner, name in CHANGING_CALLS:
        patch.setattr(owner, name, wrap(getattr(owner, name)))
    return failed


@pytest.mark.filterwarnings("ignore:could not:ckptkit.CheckpointWarning")
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
def test_a_fault_at_any_call_of_a_save_that_deletes_and_thins(tmp_path, monkeypatch, error, persistent):
    keep = [Last(1), Last(2, weights_only=True)]
    for number in itertools.count():
        run = tmp_path / str(number)
        manager = CheckpointManager(run, keep=keep)
        for step in (1, 2):
            manager.save(step, marked(step))
        before, acknowledged = tree_of(run), 2
        with monkeypatch.context() as patch, suppress(type(error)):
            failed = fail_from(patch, number, 1000 if persistent else number, error)
            acknowledged = manager.save(3, marked(3)).step
        if not failed:
            break
        assert ckptkit.verify(run).ok
        state = marked(0)
        restored = CheckpointManager(run).restore(state).step
        assert restored >= acknowledged
        assert_same(state, marked(restored))
        if restored == 2 and not persistent:
            assert tree_of(run) == before
        manager = manager if number % 2 else CheckpointManager(run, keep=keep)
        for step in (4, 5):
            manager.save(step, marked(step))
        assert step_dirs(run) == ["step-00000004", "step-00000005"]
    assert number > 30


def test_a_step_whose_save_raised_can_be_saved_again(tmp_path, monkeypatch):
    for number in itertools.count():
        manager = CheckpointManager(tmp_path / str(number))
        with monkeypatch.context() as patch, suppress(OSError):
            failed = fail_from(patch, number, number, OSError(errno.EIO, "bad"))
            manager.save(1, marked(1))
            assert not failed, f"a failed {failed} was swallowed"
            break
        manager.save(1, marked(1))
        assert steps_of(manager) == [1]
    assert number > 20


def test_the_order_of_writes_and_syncs(run, monkeypatch):
    manager = CheckpointManager(run, keep=Last(1))
    manager.save(1, marked(1), weights_only=True)
    events, fsync, replace, remove = [], os.fsync, os.replace, os.remove

    def syncing(fd):
        status = os.fstat(fd)
        paths = [path for path in (run, *run.iterdir()) if os.path.samestat(path.stat(), status)]
        events.append("sync file" if stat.S_ISREG(status.st_mode) else f"sync {paths[0].name}")
        fsync(fd)

    monkeypatch.setattr(os, "fsync", syncing)
    monkeypatch.setattr(os, "replace", lambda a, b: (events.append(f"name {os.path.basename(b)}"), replace(a, b)))
    monkeypatch.setattr(os, "remove", lambda path: (events.append(f"remove {os.path.basename(path)}"), remove(path)))
    manager.save(2, marked(2), weights_only=True)
    new, old = "sync step-00000002", "sync step-00000001"
    assert events == [
        *(new, "sync file", "name model.safetensors", new),
        *("sync file", "name manifest.json", new, "sync run", "remove .incomplete"),
        *("name .incomplete", old, "remove model.safetensors", old, "remove .incomplete"),
    ]
    events.clear()
    ckptkit.save(1, run / "model.pt")
    assert events == ["sync file", "name model.pt", "sync run"]


def test_a_first_save_syncs_the_directories_that_it_made(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(LocalStorage, "sync_dir", lambda self, path: synced.append(path))
    CheckpointManager(tmp_path / "a" / "b").save(1, {})
    assert {str(tmp_path), str(tmp_path / "a"), str(tmp_path / "a" / "b")} <= set(synced)


def test_a_full_disk_is_seen_before_writing_and_after_sweeping(small_disk, monkeypatch):
    def state(megabytes):
        return {"model": {"w": torch.ones(megabytes << 20, dtype=torch.uint8)}}

    leftover = small_disk / "step-00000009"
    leftover.mkdir()
    (leftover / ".incomplete").touch()
    (leftover / "model.safetensors").write_bytes(bytes(20 << 20))
    manager = CheckpointManager(small_disk, keep=Last(1))
    manager.save(1, state(13))
    before = tree_of(small_disk)
    with pytest.raises(OSError, match=r"needs 13,\d+,\d+ bytes") as caught:
        manager.save(2, state(13))
    assert caught.value.errno == errno.ENOSPC
    monkeypatch.setattr(LocalStorage, "free_space", lambda self, directory: None)
    with pytest.raises(OSError, match=r"No space left.*model.safetensors"):
        manager.save(2, state(13))
    assert tree_of(small_disk) == before
    manager.save(2, state(1))
    manager.close()


SAVE_FOR_EVER = """
    import itertools, sys, torch, ckptkit
    manager = ckptkit.CheckpointManager(sys.argv[1], keep=ckptkit.Last(1))
    state = {"model": {"w": torch.zeros(3_000_000)}, "step": 0}
    manager.restore(state)
    for state["step"] in itertools.count(state["step"] + 1):
        state["model"]["w"].fill_(state["step"])
        print(manager.save(state["step"], state).step, flush=True)
"""


@pytest.mark.parametrize("seed", range(3))
def test_sigkill_loses_no_acknowledged_save(run, seed):
    chance = random.Random(seed)
    for _ in range(2):
        with start_python(SAVE_FOR_EVER, run) as process:
            first = process.stdout.readline()
            time.sleep(chance.uniform(0, 0.1))
            process.send_signal(signal.SIGKILL)
            acknowledged = int((first + process.stdout.read()).split()[-1])
        assert ckptkit.verify(run).ok
        loaded = CheckpointManager(run).load()
        assert loaded["step"] in (acknowledged, acknowledged + 1)
        assert loaded["model"]["w"].unique().tolist() == [loaded["step"]]
    CheckpointManager(run, keep=Last(1)).save(10_000, {})
    assert step_dirs(run) == ["step-00010000"]


def test_a_real_ctrl_c_at_any_moment_leaves_no_litter_and_no_thread(run):
    run_python(
        """
        import os, signal, sys, threading, time, torch, ckptkit
        manager, interrupted = ckptkit.CheckpointManager(sys.argv[1], keep=None), 0
        state = {"model": {"w": torch.ones(10_000_000)}}
        manager.save(0, state)
        started = time.monotonic()
        manager.save(1, state)
        duration = time.monotonic() - started
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for step in range(2, 32):
            try:
                signal.setitimer(signal.ITIMER_REAL, duration * step / 50)
                manager.save(step, state)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupted += 1
            assert len(os.listdir(sys.argv[1])) == len(manager.checkpoints()) + 1
        assert interrupted and ckptkit.verify(sys.argv[1]).ok
        for thread in threading.enumerate()[1:]:
            thread.join(10)
        assert threading.active_count() == 1
        """,
        run,
    )


def refuse_direct_transfers(patch):
    def guard(function):
        def call(fd, *arguments):
            if system.fcntl.fcntl(fd, system.fcntl.F_GETFL) & getattr(os, "O_DIRECT", 0):
                raise OSError(errno.EINVAL, "no direct I/O here")
            return function(fd, *arguments)

        return call

    for name in ("pwrite", "preadv"):
        patch.setattr(os, name, guard(getattr(os, name)))
    patch.setattr(system, "is_cached", lambda *arguments: False)


def without_linux_calls(patch):
    for name in ("_fallocate", "_sync_file_range", "_madvise", "_mincore"):
        patch.setattr(system, name, None)
    for name in ("O_DIRECT", "pwrite", "preadv"):
        patch.delattr(os, name, raising=False)
    patch.setattr(system, "path_of_open_file", lambda fd: None)


def short_transfers(patch):
    pwrite, preadv, most = os.pwrite, os.preadv, 1 << 20
    patch.setattr(os, "pwrite", lambda fd, data, offset: pwrite(fd, data[:most], offset))
    patch.setattr(os, "preadv", lambda fd, buffers, offset: preadv(fd, [buffers[0][:most]], offset))


def raising(error):
    def call(*arguments):
        raise error

    return call


PLATFORMS = {
    "all fast paths": lambda patch: None,
    "direct I/O refused": refuse_direct_transfers,
    "no Linux calls": without_linux_calls,
    "short transfers": short_transfers,
    "no fsync": lambda patch: patch.setattr(os, "fsync", raising(OSError(errno.EINVAL, "unsupported"))),
    "no threads": lambda patch: patch.setattr(threading.Thread, "start", raising(RuntimeError("shutting down"))),
}


@pytest.mark.parametrize("platform", PLATFORMS)
def test_fast_paths_fall_back_quietly(manager, run, tmp_path, monkeypatch, platform):
    state = {"model": {"w": torch.arange(5_000_001, dtype=torch.int32)}, "other": torch.arange(2_000_003)}
    PLATFORMS[platform](monkeypatch)
    manager.save(1, state)
    ckptkit.save(state, tmp_path / "state.pt")
    assert ckptkit.verify(run).ok
    assert_same(manager.load(), state)
    assert_same(ckptkit.load(tmp_path / "state.pt", mmap=True), state)


def test_a_read_error_is_raised_and_is_not_damage(manager, run, tmp_path, monkeypatch):
    manager.save(1, marked(1))
    ckptkit.save(1, tmp_path / "model.pt")
    before = tree_of(run)
    for first in itertools.count():
        counter, read_at = itertools.count(), system.read_at

        def failing(*arguments, counter=counter, read_at=read_at, first=first):
            if next(counter) >= first:
                raise OSError(errno.EIO, "Input/output error")
            return read_at(*arguments)

        with monkeypatch.context() as patch, suppress(OSError):
            patch.setattr(system, "read_at", failing)
            manager.restore(marked(0))
            ckptkit.load(tmp_path / "model.pt")
            break
    assert first > 10 and tree_of(run) == before
