"""Paths that must not pass for a first run, and restores from anywhere."""

import shutil

import pytest

import ckptkit
from ckptkit import CheckpointManager, CheckpointWarning, DirectoryInUseError, NoCheckpointError
from tests.support import assert_same, command, marked, step_dirs, steps_of, tree_of


@pytest.fixture
def other(tmp_path):
    with CheckpointManager(tmp_path / "other") as manager:
        return [manager.save(step, marked(step)) for step in (400, 500)]


def test_a_checkpoints_own_directory_is_no_run(other, tmp_path):
    for path in (other[0].path, shutil.copytree(other[0].path, tmp_path / "best")):
        before, manager = tree_of(path), CheckpointManager(path)
        for call in (lambda m: m.restore({}), lambda m: m.save(1, {}), lambda m: next(m.steps({}, 2, every=1))):
            with pytest.raises(NoCheckpointError, match=r"is one checkpoint.*restore\(state, path\)"):
                call(manager)
        assert tree_of(path) == before


@pytest.mark.parametrize("is_mount_point", [False, True])
def test_a_link_to_an_absent_volume_is_named(manager, run, tmp_path, is_mount_point):
    manager.save(1, marked(1))
    if is_mount_point:
        (tmp_path / "volume").mkdir()
    (run / "step-00005000").symlink_to(tmp_path / "volume")
    with pytest.raises(OSError, match=r"links to .*volume.*mounted") as caught:
        CheckpointManager(run).restore(marked(0))
    assert not isinstance(caught.value, FileNotFoundError)
    with pytest.raises(DirectoryInUseError, match="reached step 5000"):
        CheckpointManager(run).save(100, marked(0))
    with pytest.warns(CheckpointWarning, match="step-00005000 is left out"):
        assert steps_of(manager) == [1]
    assert [item.status for item in ckptkit.verify(run).items] == ["ok", "unreadable"]
    assert "it is a link" in command("prune", run, "--last=1", "--yes")[1]


def test_a_run_behind_a_link_to_an_absent_volume_is_no_first_run(tmp_path):
    (tmp_path / "scratch").symlink_to(tmp_path / "volume")
    with pytest.raises(OSError, match="mounted"):
        CheckpointManager(tmp_path / "scratch" / "runs" / "a").restore({})
    (tmp_path / "volume").mkdir()
    assert CheckpointManager(tmp_path / "scratch" / "runs" / "a").restore({}) is None


def test_restore_and_load_take_any_checkpoint(manager, other, tmp_path):
    renamed = shutil.copytree(other[0].path, tmp_path / "best")
    for source, step in [
        *((other[0], 400), (other[0].path, 400), (renamed, 400)),
        *((renamed / "model.safetensors", 400), (tmp_path / "other", 500)),
    ]:
        state = marked(0)
        assert manager.restore(state, source).step == step
        assert_same((state, manager.load(source)), (marked(step), marked(step)))
    ckptkit.save({}, tmp_path / "last.pt")
    for source, cause in [
        ("400", "pass a number"),
        (tmp_path / "last.pt", "ckptkit import"),
        (tmp_path, "no checkpoint"),
    ]:
        with pytest.raises(NoCheckpointError, match=cause):
            manager.restore(marked(0), source)


def test_a_fork_starts_a_run_of_its_own_once(run, other):
    def job(total):
        state, manager = marked(0), CheckpointManager(run)
        manager.restore(state) or manager.restore(state, other[0].path)
        return list(manager.steps(state, total, every=10))

    before = tree_of(other[0].path)
    assert (job(402), job(403)) == ([401, 402], [403])
    state, manager = marked(0), CheckpointManager(run)
    manager.restore(state, other[1])
    with pytest.raises(DirectoryInUseError, match=r"another run's checkpoint.*manager\.restore\(state\) or"):
        next(manager.steps(state, 600, every=10))
    assert step_dirs(run) == ["step-00000402", "step-00000403"] and tree_of(other[0].path) == before


def test_a_copy_of_the_runs_own_checkpoint_rolls_it_back(manager, run, tmp_path):
    archived = shutil.copytree(manager.save(1, marked(1)).path, tmp_path / "archived")
    manager.save(2, marked(2))
    manager.restore(state := marked(0), archived)
    assert manager.save(3, state).path.endswith("step-00000003-r1")
