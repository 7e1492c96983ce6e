"""What is peculiar to FUSE mounts. The suite for backends runs on the real ones too."""

import copy
import errno
import os
import signal
import subprocess
import time

import pytest
import torch

import ckptkit
from ckptkit import CheckpointWarning, DirectoryInUseError, Last
from ckptkit.storage import BLOCK_SIZE
from ckptkit.storage.base import read_bytes
from ckptkit.storage.versions import FileVersion
from tests import mounts
from tests.places import Place
from tests.ranks import on_ranks
from tests.support import assert_same, marked, start_python, steps_of
from tests.test_backends import LARGE
from tests.test_file_systems import check_a_run_where_nothing_is_removed, train_and_resume
from tests.test_s3 import on_a_bucket

pytestmark = mounts.MARKS

on_real_mounts = pytest.mark.parametrize("place", mounts.REAL, indirect=True)
on_every_mount = pytest.mark.parametrize("place", [*mounts.REAL, "like-mountpoint"], indirect=True)

WRITE_AND_WAIT = """
    import os, sys, time
    from ckptkit.run.commit import Claim
    from ckptkit.storage import locate
    storage, run = locate(sys.argv[1])
    lock, claim = storage.lock(run + "/.lock"), Claim(storage, run + "/step-00000002")
    claim.take()
    if (worker := os.fork()) == 0:
        time.sleep(600)
    with storage.create(claim.path + "/model.safetensors", 100) as writer:
        writer.write_block(0, memoryview(b"unfinished"))
        print(worker, flush=True)
        sys.stdin.read()
"""


@on_every_mount
def test_a_second_writer_is_refused_until_the_first_is_killed_though_its_worker_lives(place):
    with place.manager() as manager:
        manager.save(1, marked(1))
    with start_python(WRITE_AND_WAIT, place / "run") as process, place.manager() as manager:
        worker = int(process.stdout.readline())
        try:
            assert manager.restore(marked(0)).step == 1
            with pytest.raises(DirectoryInUseError, match="another process is saving"):
                manager.save(2, marked(2))
            process.kill()
            process.wait()
            manager.save(2, marked(2))
        finally:
            process.kill()
            os.kill(worker, signal.SIGKILL)
    # Where a lock holds on one machine only, the killed save might have been another machine's, so it is not reused.
    second = "step-00000002" if place.kind == "exfat" else "step-00000002-r1"
    assert place.steps() == ["step-00000001", second] and place.verify().ok
    assert len(place.names()) == 8


@on_every_mount
def test_several_files_are_open_for_writing_at_once_beside_a_sweep(place):
    storage, block = place.storage, memoryview(b"x" * BLOCK_SIZE)
    with storage.create(place / "a", BLOCK_SIZE + 1) as first, storage.create(place / "b", BLOCK_SIZE + 1) as second:
        for offset, data in ((0, block), (BLOCK_SIZE, block[:1])):
            first.write_block(offset, data)
            storage.remove_abandoned(place.root)
            second.write_block(offset, data)
    assert place.files("") == dict.fromkeys("ab", b"x" * (BLOCK_SIZE + 1))


@pytest.mark.parametrize("place", ["rclone", "s3fs", "like-mountpoint"], indirect=True)
def test_two_ranks(place):
    weights = on_ranks(2, on_a_bucket, place / "run", None, place.kind == "s3fs")[0]
    assert place.steps() == ["step-00000003"]
    assert_same(list(ckptkit.load_weights(place / "run").values()), weights)


@pytest.mark.parametrize("place", ["rclone-cache"], indirect=True)
def test_a_file_that_was_just_saved_does_not_seem_to_change(place):
    ckptkit.save(LARGE, place / "large.pt")
    assert_same(ckptkit.load_weights(place / "large.pt"), LARGE["model"])
    ckptkit.save(marked(1), place / "model.pt")
    assert_same(ckptkit.load(place / "model.pt", mmap=True), marked(1))


@pytest.mark.parametrize("place", ["rclone-cache"], indirect=True)
def test_another_reader_is_not_taken_for_a_writer(place):
    torch.save(torch.ones(9), place / "model.pt")
    with place.storage.open(place / "model.pt") as reader:
        version = FileVersion(reader)
        torch.load(place / "model.pt")
        read_bytes(reader, 0, 1)
        assert version.is_current(reader)
        torch.save(torch.zeros(9), place / "model.pt")
        read_bytes(reader, 0, 1)
        assert os.path.getsize(place / "model.pt") == reader.size and not version.is_current(reader)


@on_real_mounts
def test_the_drop_in_replaces_a_file_that_torch_saved(place):
    torch.save(marked(1), place / "model.pt")
    ckptkit.save(LARGE, place / "model.pt", backups=1)
    assert_same(torch.load(place / "model.pt"), LARGE)
    assert_same(torch.load(place / ".model.pt.backup-1"), marked(1))


@on_real_mounts
def test_a_mount_says_whether_a_write_survives_a_child_process(place):
    def write_beside_a_child():
        with place.storage.create(place / "file") as writer:
            writer.write_block(0, memoryview(bytes(BLOCK_SIZE)))
            subprocess.run(["true"], check=True)
            writer.write_block(BLOCK_SIZE, memoryview(b"end"))

    place.write("file", b"old")
    if place.kind == "rclone":
        assert not place.storage.can_write_in_background(place.root)
        with pytest.raises(OSError, match=r"child process.*--vfs-cache-mode writes"):
            write_beside_a_child()
        assert place.files("") == {"file": b"old"}
    else:
        assert place.storage.can_write_in_background(place.root)
        write_beside_a_child()
        assert place.files("") == {"file": bytes(BLOCK_SIZE) + b"end"}


@pytest.mark.parametrize("place", ["rclone", "rclone-cache"], indirect=True)
def test_what_rclone_stores_is_a_whole_run(place):
    with place.manager(keep=Last(1)) as manager:
        manager.save(1, marked(1))
        manager.save(2, LARGE)
    stored, deadline = place.root.replace("/mount/", "/files/") + "/run", time.monotonic() + 60
    expected = place.files("run/step-00000002")
    while place.kind == "rclone-cache" and Place(stored).files("step-00000002") != expected:
        assert time.monotonic() < deadline, "the cache never uploaded the checkpoint"
        time.sleep(0.1)
    assert_same(ckptkit.CheckpointManager(stored).load(), LARGE)


@pytest.mark.parametrize("place", ["like-mountpoint"], indirect=True)
def test_without_renames_the_manager_works_and_the_drop_in_names_the_url(place):
    train_and_resume(place)
    with pytest.raises(OSError, match=r"cannot rename.*s3://") as caught:
        place.save(1, "model.pt")
    assert caught.value.errno == errno.ENOTSUP and os.listdir(place.root) == ["run"]


@pytest.mark.parametrize("place", ["like-mountpoint"], indirect=True)
def test_a_manifest_that_a_killed_writer_left_empty_costs_no_checkpoint(place):
    with place.manager() as manager:
        manager.save(1, marked(1))
    place.fill("run/step-00000002", {".incomplete": b"token", "state.json": b"{}", "manifest.json": b""})
    with place.manager() as manager:
        assert manager.restore(marked(0)).step == 1
        manager.save(2, marked(2))
        assert steps_of(manager) == [1, 2]


@pytest.mark.parametrize("place", ["like-mountpoint-without-delete"], indirect=True)
def test_a_mount_that_removes_nothing(place):
    check_a_run_where_nothing_is_removed(place)


@pytest.mark.parametrize("place", ["rclone"], indirect=True)
def test_where_a_child_would_cut_a_write_short_saves_run_in_the_foreground(place):
    with place.manager() as manager, pytest.warns(CheckpointWarning, match="run in the foreground") as caught:
        assert all(manager.save_async(step, LARGE).done() for step in (1, 2))
    assert len(caught) == 1 and place.verify().ok


@on_every_mount
def test_a_mount_as_the_mirror(place, tmp_path, uploads_take_no_time):
    for step, keep in ((1, Last(2)), (2, Last(1))):  # the second rewrites the run's rules
        mirror = ckptkit.Mirror(place / "run", keep=keep)
        with ckptkit.CheckpointManager(tmp_path / f"machine {step}", mirror=mirror) as manager:
            assert getattr(manager.restore(copy.deepcopy(LARGE)), "step", 0) == step - 1
            manager.save(step, LARGE)
    assert place.steps() == ["step-00000002"]
    assert_same(place.manager().load(), LARGE)
