"""Saves that fail or are interrupted, and platforms without the fast paths."""

import errno
import itertools
import os
import stat
import threading
from contextlib import suppress
from functools import partial

import pytest
import torch

import ckptkit
from ckptkit import CheckpointManager, Last
from ckptkit.run.formats import checksums
from ckptkit.storage import system
from ckptkit.storage.local import LocalStorage
from ckptkit.storage.parallel import ThreadGroup
from tests import file_systems
from tests.support import assert_same, marked, run_python, tree_of


def test_the_order_of_writes_and_syncs(run, monkeypatch):
    manager = CheckpointManager(run, keep=Last(1))
    manager.save(1, marked(1), weights_only=True)
    ckptkit.save(0, run / "model.pt")  # the first save in a directory also runs the file system's trials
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
    monkeypatch.setattr(LocalStorage, "free_space", lambda *arguments, **options: None)
    with pytest.raises(OSError, match=r"No space left.*model.safetensors"):
        manager.save(2, state(13))
    assert tree_of(small_disk) == before
    manager.save(2, state(1))
    manager.close()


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
            assert len(os.listdir(sys.argv[1])) == len(manager.checkpoints()) + 2
        assert interrupted and ckptkit.verify(sys.argv[1]).ok
        for thread in threading.enumerate()[1:]:
            thread.join(10)
        assert threading.active_count() == 1
        """,
        run,
    )


@pytest.mark.parametrize("held_in", ["describe", "write_at"])
def test_ctrl_c_at_the_start_of_the_wait_for_threads_lets_none_write_to_a_closed_file(manager, monkeypatch, held_in):
    is_held, may_go, late = threading.Event(), threading.Event(), []

    def hold(real, *arguments):
        if threading.current_thread().name == "ckptkit-io":
            is_held.set(), may_go.wait(0.5)
        elif any(len(each) > 1 << 20 for each in arguments if isinstance(each, memoryview)):
            is_held.wait(10)
        return real(*arguments)

    def write_at(fd, data, offset, real=system.write_at):
        late.extend([offset] * may_go.is_set())
        return real(fd, data, offset)

    def interrupted(*arguments, real=ThreadGroup.__exit__):
        if is_held.is_set():
            raise KeyboardInterrupt
        real(*arguments)

    manager.save(1, marked(1))
    monkeypatch.setattr(system, "write_at", write_at)
    owner = checksums if held_in == "describe" else system
    monkeypatch.setattr(owner, held_in, partial(hold, getattr(owner, held_in)))
    monkeypatch.setattr(ThreadGroup, "__exit__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        manager.save(2, {"model": {"w": torch.ones(10_000_000)}})
    may_go.set()
    for thread in threading.enumerate():
        if thread.name == "ckptkit-io":
            thread.join()
    assert is_held.is_set() and late == []


def refuse_direct_transfers(patch):
    file_systems.failing_direct_transfers(patch, errno.EINVAL)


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
    torch.save(marked(1), tmp_path / "legacy.pt", _use_new_zipfile_serialization=False)
    assert_same(ckptkit.load(tmp_path / "legacy.pt"), marked(1))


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
