"""Where Windows differs: open files, directories, long paths and processes. Collected only on Windows."""

import os
import threading
from pathlib import Path

import pytest

import ckptkit
from ckptkit import CheckpointManager, CheckpointWarning, DirectoryInUseError, Last
from ckptkit.run.records import dangling_link
from ckptkit.storage import temporary, windows
from ckptkit.storage.local import LocalStorage
from tests.support import marked, start_python, step_dirs, steps_of


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(windows, "SECONDS_TO_WAIT_FOR_A_READER", 0)


def test_no_directory_is_opened(run, monkeypatch):
    """Windows answers FileNotFoundError for a drive's root, which Wine does not show."""
    real = os.open

    def open_like_windows(path, *arguments):
        if os.path.isdir(path):
            raise FileNotFoundError(path)
        return real(path, *arguments)

    monkeypatch.setattr(os, "open", open_like_windows)
    assert CheckpointManager(run).save(1, marked(1)).step == 1


def test_a_directory_that_is_pruned_during_a_lookup_is_not_taken_for_a_link(tmp_path, monkeypatch):
    (pruned := tmp_path / "step-00000001").mkdir()
    look_up = os.path._getfinalpathname

    def look_up_and_prune(path):
        found = look_up(path)
        if path == str(pruned):
            pruned.rmdir()
        return found

    monkeypatch.setattr(os.path, "_getfinalpathname", look_up_and_prune)
    assert dangling_link(LocalStorage(), str(pruned)) is None and not pruned.exists()


def test_a_save_waits_for_a_reader_to_close_the_file(tmp_path, monkeypatch):
    path, replace, denied = tmp_path / "model.pt", windows.replace, threading.Event()
    ckptkit.save(1, path)

    def noting_denials(source, target):
        try:
            replace(source, target)
        except PermissionError:
            denied.set()
            reader.close()
            raise

    monkeypatch.setattr(windows, "replace", noting_denials)
    with open(path, "rb") as reader:
        ckptkit.save(2, path)
    assert denied.is_set() and ckptkit.load(path) == 2


def test_a_file_that_stays_open_fails_the_save_and_is_kept(tmp_path, impatient):
    ckptkit.save(1, path := tmp_path / "model.pt")
    with open(path, "rb"), pytest.raises(PermissionError, match="open or mapped"):
        ckptkit.save(2, path)
    assert os.listdir(tmp_path) == ["model.pt"] and ckptkit.load(path) == 1


@pytest.mark.parametrize("name", ["manifest.json", "model.safetensors"])
def test_a_checkpoint_with_an_open_file_is_pruned_later(run, impatient, name):
    with CheckpointManager(run, keep=Last(1)) as manager:
        first = manager.save(1, marked(1))
        with open(Path(first.path, name), "rb"), pytest.warns(CheckpointWarning, match="could not delete"):
            manager.save(2, marked(2))
        assert ckptkit.verify(run).ok
        manager.save(3, marked(3))
    assert step_dirs(run) == ["step-00000003"]


def test_our_own_names_do_not_pass_the_limit_on_a_path(tmp_path, monkeypatch):
    """Wine has no such limit, so the test applies it."""
    real = os.open

    def open_like_windows(path, *arguments):
        if len(path) >= 260 and not path.startswith("\\\\?\\"):
            raise FileNotFoundError(path)
        return real(path, *arguments)

    monkeypatch.setattr(os, "open", open_like_windows)
    directory = tmp_path / ("d" * (240 - len(str(tmp_path))))
    with CheckpointManager(directory, keep=Last(1)) as manager:
        for step in (1, 2):
            checkpoint = manager.save(step, marked(step))
            ckptkit.save(step, directory / "model.pt", backups=1)
        assert steps_of(manager) == [2] and manager.restore(marked(0), checkpoint).step == 2
    assert ckptkit.load(directory / "model.pt") == 2
    assert windows.without_length_limit("\\\\host\\share\\" + "n" * 250) == "\\\\?\\UNC\\host\\share\\" + "n" * 250


def test_a_file_url_with_a_drive(tmp_path):
    ckptkit.save(1, f"file:///{tmp_path.as_posix()}/model.pt")
    assert ckptkit.load(tmp_path / "model.pt") == 1


WRITE_AND_WAIT = """
    import os, sys
    from ckptkit.storage import system
    from ckptkit.storage.local import LocalStorage
    storage = LocalStorage()
    lock = storage.lock(os.path.join(sys.argv[1], ".lock"))
    storage.can_rename(sys.argv[1])
    system.replace = lambda source, target: (print("closed", flush=True), sys.stdin.read())
    storage.write_bytes(os.path.join(sys.argv[1], "file"), b"unfinished")
"""


def test_a_writer_keeps_its_lock_and_its_closed_file_until_it_is_killed(tmp_path):
    def sweep():
        temporary._next_sweep.clear()
        LocalStorage().remove_abandoned(str(tmp_path))
        return list(tmp_path.glob("*.tmp"))

    with start_python(WRITE_AND_WAIT, tmp_path) as process:
        try:
            assert process.stdout.readline() == "closed\n" and len(sweep()) == 1
            with pytest.raises(DirectoryInUseError):
                CheckpointManager(tmp_path).save(1, {})
        finally:
            process.kill()
    assert sweep() == [] and CheckpointManager(tmp_path).save(1, {}).step == 1
