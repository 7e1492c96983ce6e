"""A sweep removes the temporary files of dead writers, and never a live writer's."""

import errno
import fcntl
import os
import subprocess
import sys

import pytest

from ckptkit.storage import temporary
from ckptkit.storage.local import LocalStorage
from tests.support import ROOT, start_python

SWEEP = "import sys; from ckptkit.storage.local import LocalStorage; LocalStorage().remove_abandoned(sys.argv[1])"


def sweep_here(directory):
    temporary._next_sweep.clear()
    LocalStorage().remove_abandoned(str(directory))


def sweep_from_a_container(directory):
    """The sweeping process has this machine's name, and sees none of its processes."""
    if subprocess.run(["unshare", "--pid", "--fork", "true"], capture_output=True).returncode:
        pytest.skip("making a pid namespace is not allowed here")
    subprocess.run(["unshare", "--pid", "--fork", sys.executable, "-c", SWEEP, directory], cwd=ROOT, check=True)


@pytest.mark.parametrize("sweep", [sweep_here, sweep_from_a_container])
@pytest.mark.parametrize("refusal", [None, errno.EAGAIN, errno.ENOLCK, 524])
def test_a_live_file_stays_whatever_became_of_its_lock(tmp_path, monkeypatch, refusal, sweep):
    def refuse(fd, operation):
        raise OSError(refusal, "no lock this time")

    storage = LocalStorage()
    storage.write_bytes(str(tmp_path / "file"), b"old")
    if refusal:
        monkeypatch.setattr(fcntl, "flock", refuse)
    with storage.create(str(tmp_path / "file")) as writer:
        monkeypatch.undo()
        writer.write_block(0, memoryview(b"new"))
        sweep(tmp_path)
    assert os.listdir(tmp_path) == ["file"] and (tmp_path / "file").read_bytes() == b"new"


def test_a_writer_starts_again_if_a_sweep_comes_before_its_lock(tmp_path, monkeypatch):
    storage, flock, seen = LocalStorage(), fcntl.flock, []

    def late_flock(fd, operation):
        sweep_from_a_container(tmp_path)
        seen.append(os.listdir(tmp_path))
        flock(fd, operation)

    storage.write_bytes(str(tmp_path / "file"), b"old")
    monkeypatch.setattr(fcntl, "flock", late_flock)
    storage.write_bytes(str(tmp_path / "file"), b"new")
    assert seen == [["file"]] and (tmp_path / "file").read_bytes() == b"new"


WRITE_AND_WAIT = """
    import fcntl, sys
    from ckptkit.storage.local import LocalStorage
    def refuse(fd, operation):
        raise OSError(524, "no locks here")
    if sys.argv[2] == "False":
        fcntl.flock = refuse
    with LocalStorage().create(sys.argv[1]) as writer:
        writer.write_block(0, memoryview(b"unfinished"))
        print("writing", flush=True)
        sys.stdin.read()
"""


@pytest.mark.parametrize(("locked", "sweep"), [(False, sweep_here), (True, sweep_here), (True, sweep_from_a_container)])
def test_a_file_is_swept_once_its_writer_is_dead(tmp_path, locked, sweep):
    with start_python(WRITE_AND_WAIT, tmp_path / "file", locked) as process:
        try:
            process.stdout.readline()
            sweep(tmp_path)
            assert len(os.listdir(tmp_path)) == 1
        finally:
            process.kill()
    sweep(tmp_path)
    assert os.listdir(tmp_path) == []
