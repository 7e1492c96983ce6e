"""Saving on file systems that refuse what a local disk allows."""

import errno
import fcntl
import os

import pytest
import torch

from ckptkit import Best, CheckpointWarning, Last
from ckptkit.run import commit
from ckptkit.storage import BLOCK_SIZE, abilities
from tests import file_systems
from tests.places import Place
from tests.support import assert_same, marked, steps_of

THREE_BLOCKS = torch.arange(BLOCK_SIZE // 2 + 1, dtype=torch.int32)


pytestmark = pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="the rules look at Linux's /proc")


@pytest.fixture
def place(tmp_path):
    return Place(str(tmp_path))


def train_and_resume(place):
    """Two jobs that save, thin and prune, the first of them with a file of several blocks."""
    keep = [Last(1), Best("loss", "min", weights_only=True)]
    state = marked(0) | {"large": THREE_BLOCKS}
    with place.manager(keep=keep) as manager:
        for step in manager.steps(state, 2, every=2):
            state["mark"] = step
            step == 2 and manager.request_save({"loss": 0.0})
        assert_same(manager.load(), state)
    state = marked(0) | {"large": None}
    with place.manager(keep=keep) as manager:
        for step in manager.steps(state, 4, every=1):
            assert state["mark"] == step - 1
            state |= {"mark": step, "large": None}
    assert place.steps() == ["step-00000002", "step-00000004"] and place.verify().ok
    assert place.names("run/step-00000002") == [".thinned", "manifest.json", "model.safetensors"]


def check_a_run_where_nothing_is_removed(place):
    """No warning may come before the manager is asked to prune."""
    state = marked(0)
    for total in (2, 4):
        with place.manager(keep=None) as manager:
            for step in manager.steps(state, total, every=1):
                assert state["mark"] == step - 1
                state["mark"] = step
    with place.manager(keep=Last(4)) as manager:
        manager.restore(state)
        with pytest.warns(CheckpointWarning, match="could not delete.*keep=None"):
            manager.save(5, marked(5))
        assert steps_of(manager) == [1, 2, 3, 4, 5]
    assert place.verify().ok and place.manager().load()["mark"] == 5


RULES = [
    file_systems.without_locks,
    file_systems.with_mandatory_locks,
    file_systems.renaming_only_closed_files,
    file_systems.writing_only_in_order,
    file_systems.without_offsets,
    file_systems.failing_direct_transfers,
    file_systems.without_links_modes_and_free_space,
    file_systems.without_syncing_directories,
]


@pytest.mark.parametrize("rule", RULES)
def test_the_manager_and_the_drop_in_do_without_what_is_refused(place, monkeypatch, rule):
    torch.save(1, place / "model.pt")
    os.chmod(place / "model.pt", 0o600)
    rule(monkeypatch)
    train_and_resume(place)
    place.save(THREE_BLOCKS, "model.pt", backups=1)
    assert_same(place.load("model.pt"), THREE_BLOCKS)
    assert place.load(".model.pt.backup-1") == 1
    assert sorted(os.listdir(place.root)) == [".model.pt.backup-1", "model.pt", "run"]


def test_a_local_disk_keeps_every_fast_path_and_is_tried_once(place):
    misses = abilities.find_abilities.cache_info().misses
    with place.manager() as manager:
        for step in (1, 2):
            manager.save(step, {})
            place.save(step, "model.pt")
    assert abilities.find_abilities.cache_info().misses == misses + 2
    assert all(vars(abilities.find_abilities(place.root, os.stat(place.root).st_dev)).values())


def test_one_real_error_in_a_direct_write_fails_the_save(place, monkeypatch):
    if not abilities.can_write_directly(place / "model.pt"):
        pytest.skip("this disk has no direct I/O")
    faults = [OSError(errno.EIO, "injected")]

    def fail_once(fd, data, offset):
        if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT and faults:
            raise faults.pop()

    file_systems.guard(monkeypatch, "pwrite", fail_once)
    with pytest.raises(OSError, match="injected"):
        place.save(THREE_BLOCKS, "model.pt")
    assert os.listdir(place.root) == []


def test_a_sequential_writer_refuses_a_block_out_of_order(place, monkeypatch):
    file_systems.writing_only_in_order(monkeypatch)
    with pytest.raises(ValueError, match="in order"), place.storage.create(place / "file") as writer:
        assert writer.threads == 1
        writer.write_block(BLOCK_SIZE, memoryview(b"x"))
    assert os.listdir(place.root) == []


def test_without_renames_the_manager_works_and_no_file_is_replaced(place, monkeypatch):
    torch.save(1, place / "old.pt")
    file_systems.without_renames(monkeypatch)
    train_and_resume(place)
    for name in ("old.pt", "new.pt"):
        with pytest.raises(OSError, match=rf"cannot rename.*s3://.*{name}"):
            place.save(2, name)
    with pytest.raises(OSError, match="cannot rename"):
        place.storage.write_bytes(place / "old.pt", b"new")
    assert sorted(os.listdir(place.root)) == ["old.pt", "run"] and place.load("old.pt") == 1


def test_a_sweep_removes_a_manifest_that_was_created_in_place_and_never_written(place):
    place.fill("run/step-00000001", {".incomplete": b"token", "state.json": b"{}", "manifest.json": b""})
    commit.sweep(place.storage, place / "run/step-00000001")
    assert os.listdir(place / "run") == []


def test_a_file_system_that_removes_nothing(place, monkeypatch):
    file_systems.without_removals(monkeypatch)
    check_a_run_where_nothing_is_removed(place)


@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE, errno.ENOSPC])
@pytest.mark.parametrize("call", ["pwrite", "replace", "remove"])
def test_a_fault_in_a_trial_raises_before_training_and_is_not_remembered(place, monkeypatch, call, number):
    with place.manager() as manager:
        with monkeypatch.context() as patch, pytest.raises(OSError) as caught:
            patch.setattr(os, call, file_systems.refusing(number))
            next(manager.steps(marked(0), 1, every=1))
        assert caught.value.errno == number and "step-00000001" in str(caught.value)
        assert ("s3://" in str(caught.value)) == (call != "pwrite" and number != errno.ENOSPC)
        assert manager.save(1, marked(1)).path == place / "run/step-00000001"
    assert place.storage.can_rename(place / "run/step-00000001")


@pytest.mark.parametrize("call", ["pwrite", "fsync", "close"])
@pytest.mark.parametrize("rule", [file_systems.without_locks, file_systems.writing_only_in_order])
def test_one_real_error_still_fails_a_save_that_falls_back(place, monkeypatch, rule, call):
    rule(monkeypatch)
    file_systems.renaming_only_closed_files(monkeypatch)
    place.save(1, "model.pt")
    real, calls = getattr(os, call), []

    def failing_once(fd, *arguments):
        is_new_file = os.readlink(f"/proc/self/fd/{fd}").endswith(".tmp") and len(calls) == 0
        is_last_descriptor = len(list(file_systems.descriptors_of(os.fstat(fd)))) == 1
        result = real(fd, *arguments)
        if is_new_file and (call != "close" or is_last_descriptor):
            calls.append(call)
            raise OSError(errno.EIO, "injected")
        return result

    monkeypatch.setattr(os, call, failing_once)
    with pytest.raises(OSError, match=r"injected.*model\.pt"):
        place.save(2, "model.pt")
    assert os.listdir(place.root) == ["model.pt"] and place.load("model.pt") == 1


def test_an_error_from_the_lock_is_no_lack_of_locks(place, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", file_systems.refusing(errno.EIO))
    with pytest.raises(OSError, match="Input/output error"):
        place.manager().save(1, {})
