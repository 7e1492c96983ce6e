"""A mount on which removals reach the remote at once, and files only later."""

import errno
import os
import time

import pytest

import ckptkit
from ckptkit import CheckpointManager, Last
from ckptkit.storage import system
from ckptkit.storage.local import LocalStorage
from tests import mounts
from tests.support import marked, steps_of


@pytest.fixture
def fuse_program(monkeypatch):
    names = ["drive"]
    monkeypatch.setattr(system, "fuse_program", lambda device: names[0])
    return names


def let_pass(minutes, *directories):
    for path in (path for directory in directories for path in directory.glob("step-*/manifest.json")):
        os.utime(path, (time.time(), path.stat().st_mtime - 60 * minutes))


def save(run, step, **options):
    with CheckpointManager(run, keep=Last(1), **options) as manager:
        manager.save(step, marked(step))


def test_one_that_has_had_half_an_hour_stays_in_each_place_at_the_cost_of_two(run, tmp_path, fuse_program):
    far, kept = tmp_path / "far", []
    for step in range(1, 9):
        save(run, step, mirror=far), let_pass(11, run, far)
        kept.append(steps_of(CheckpointManager(run)))
        assert steps_of(CheckpointManager(far)) == kept[-1]
    assert kept == [[1], [1, 2], [1, 3], [1, 3, 4], [1, 3, 5], [3, 5, 6], [3, 5, 7], [5, 7, 8]]


@pytest.mark.parametrize("program", ["s3fs", "gcsfuse", "mountpoint-s3", None])
def test_a_mount_that_uploads_at_the_close_and_a_disk_need_none(run, fuse_program, program):
    fuse_program[0] = program
    for step in (1, 2, 3):
        save(run, step)
    assert steps_of(CheckpointManager(run)) == [3]


@pytest.mark.parametrize("sign", ["its figure", "a failed save"])
def test_they_go_first_when_room_is_short(run, fuse_program, monkeypatch, sign):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    save(run, 1), save(run, 2)
    if sign == "its figure":
        monkeypatch.setattr(LocalStorage, "free_space", lambda self, path, or_guess=False: 0 if or_guess else None)
        save(run, 3)
    else:
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(LocalStorage, "create", full)
            save(run, 3)
    assert steps_of(CheckpointManager(run)) == [2, 3][: 1 + (sign == "its figure")]


@pytest.mark.mount
def test_a_machine_that_dies_before_rclone_has_uploaded_anything_leaves_a_way_back(tmp_path, mounted):
    def job(machine, mirror, total):
        with CheckpointManager(tmp_path / machine, mirror=mirror) as manager:
            return list(manager.steps(marked(0), total, every=10, background=False))

    (root := tmp_path / "rclone").mkdir()
    mounting = mounts.rclone(root, "--vfs-cache-mode=writes", "--vfs-write-back=1h")
    job("a", root / "files/run", 30)
    with mounting as point:
        for total in range(40, 101, 10):
            job("a", point / "run", total)
    resumed_from = ckptkit.verify(root / "files/run").resume_from.step
    assert resumed_from <= 30 and job("b", root / "files/run", 50)[0] == resumed_from + 1
