"""One writer at a time."""

import errno
import fcntl
import os
import shutil

import pytest

from ckptkit import CheckpointError, CheckpointManager, DirectoryInUseError
from ckptkit.engine.saving.files import RankFiles
from tests.support import run_python, start_python, steps_of


def test_in_one_process_the_newer_manager_closes_the_older(run, tmp_path):
    older = CheckpointManager(run)
    older.save(1, {})
    (tmp_path / "link").symlink_to(run)
    newer = CheckpointManager(tmp_path / "link")
    newer.restore({})
    older.save(2, {})
    newer.save(3, {})
    with pytest.raises(CheckpointError, match="newer manager"):
        older.save(4, {})
    assert steps_of(older) == [1, 2, 3]


def test_a_closed_manager_reads_but_does_not_save(manager):
    manager.save(1, {"a": 1})
    manager.close()
    assert manager.load() == {"a": 1}
    with pytest.raises(CheckpointError, match="closed"):
        manager.save(2, {})


def test_a_forgotten_restore_cannot_rotate_a_run_away(run):
    with CheckpointManager(run) as manager:
        manager.save(100, {})
        with pytest.raises(DirectoryInUseError, match="already reached step 100"):
            manager.save(99, {})
    with CheckpointManager(run) as manager:
        for step in (1, 100):
            with pytest.raises(DirectoryInUseError, match=r"Call restore\(\) first"):
                manager.save(step, {})
        manager.restore({})
        with pytest.raises(DirectoryInUseError):
            manager.save(1, {})
        assert steps_of(manager) == [100]
    with CheckpointManager(run) as manager:
        assert manager.save(101, {}).step == 101


def test_saving_works_where_nothing_can_lock(manager, monkeypatch):
    def unsupported(fd, operation):
        raise OSError(errno.ENOSYS, "no locks here")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    for step in (1, 2):
        manager.save(step, {})
    assert steps_of(manager) == [1, 2]


def test_a_directory_that_was_removed_under_the_writer_is_made_again(manager, run):
    manager.save(1, {})
    shutil.rmtree(run)
    manager.save(2, {})
    assert sorted(os.listdir(run)) == [".lock", ".run.json", "step-00000002"]


def test_a_writer_whose_marker_was_taken_does_not_commit(manager, run, monkeypatch):
    write = RankFiles.write

    def overtaken(self, *arguments):
        (run / "step-00000001" / ".incomplete").write_text("another writer's token")
        return write(self, *arguments)

    monkeypatch.setattr(RankFiles, "write", overtaken)
    with pytest.raises(DirectoryInUseError, match="took over"):
        manager.save(1, {})
    assert manager.checkpoints() == []


SECOND_WRITER = """
    import sys, ckptkit
    manager = ckptkit.CheckpointManager(sys.argv[1])
    manager.restore({})
    try:
        print(manager.save(9, {}).step, flush=True)
    except ckptkit.DirectoryInUseError:
        print("refused", flush=True)
    sys.stdin.read()
"""


def test_a_writer_whose_lock_file_was_replaced_locks_the_new_one_or_gives_way(manager, run):
    manager.save(1, {})
    shutil.copytree(run.rename(run.with_name("moved")), run)
    manager.save(2, {})
    with start_python(SECOND_WRITER, run) as second:
        assert second.stdout.readline() == "refused\n"
    (run / ".lock").unlink()
    with start_python(SECOND_WRITER, run) as second:
        assert second.stdout.readline() == "9\n"
        with pytest.raises(DirectoryInUseError, match="another process is saving"):
            manager.save(10, {})


OLD_JOB = """
    import sys, ckptkit
    with ckptkit.CheckpointManager(sys.argv[1]) as manager:
        manager.restore({})
        for step in map(int, sys.argv[2:]):
            manager.save(step, {})
"""


@pytest.mark.parametrize("earlier", [[], [1000]], ids=["a first run", "a resume"])
def test_a_restore_that_another_job_has_overtaken_cannot_rotate_its_work_away(run, earlier):
    with CheckpointManager(run) as old:
        for step in earlier:
            old.save(step, {})
    new = CheckpointManager(run)
    new.restore({})
    run_python(OLD_JOB, run, 3000, 4000, 5000)
    for step in (1100, 6000):
        with pytest.raises(DirectoryInUseError, match=r"another writer has saved .*step-00005000"):
            new.save(step, {})
    assert steps_of(new) == [3000, 4000, 5000]
    new.restore({})
    assert new.save(5001, {}).path.endswith("step-00005001")


def test_two_writers_on_a_store_hear_of_each_other(place):
    first = place.manager(keep=None)
    first.save(1, {})
    with place.manager("copy") as other:
        other.save(5, {})
    place.fill("run", place.files("copy"))
    with pytest.raises(DirectoryInUseError, match="another writer has saved"):
        first.save(2, {})
    assert place.steps() == ["step-00000001", "step-00000005"]
