"""`ckptkit copy`, and pins."""

import json
import shutil
import threading

import pytest

from ckptkit import Best, CheckpointManager, Last, NoCheckpointError
from ckptkit.run import commit, copying
from tests.support import assert_same, command, damage, marked, step_dirs, steps_of, tree_of


@pytest.fixture
def saved(run):
    with CheckpointManager(run, keep=[Last(9), Best("loss", "min")]) as manager:
        return [manager.save(step, marked(step), metrics={"loss": abs(step - 2)}) for step in (1, 2, 3)]


def results(*arguments):
    code, output, _ = command("copy", *arguments, "--json")
    return code, {each["step"]: each["result"] for each in json.loads(output)["checkpoints"]}


def test_a_run_goes_there_and_back_and_only_what_is_missing_is_copied(saved, run, place, tmp_path):
    options = [f"-o{key}={json.dumps(value)}" for key, value in (place.options or {}).items()]
    assert results(run, place / "far", "--best", "--weights-only", *options) == (0, {2: "copied"})
    assert [(each.step, each.weights_only) for each in place.manager("far").checkpoints()] == [(2, True)]
    assert results(run, place / "far", "--step=3", *options) == (0, {3: "copied"})
    assert results(run, place / "far", *options) == (0, {1: "copied", 2: "copied", 3: "present"})
    assert results(place / "far", tmp_path / "back", *options)[0] == 0
    assert tree_of(tmp_path / "back") == tree_of(run)


def test_one_checkpoint_under_any_name(saved, tmp_path):
    renamed = shutil.copytree(saved[1].path, tmp_path / "best")
    assert "Copied 1 of 1" in command("copy", renamed, tmp_path / "far")[1]
    assert_same(CheckpointManager(tmp_path / "far").load(2), marked(2))


def test_damage_is_not_copied_and_a_damaged_copy_is_replaced_only_by_a_good_one(saved, run, tmp_path):
    far = tmp_path / "far"
    command("copy", run, far)
    for step in (2, 3):
        (far / f"step-0000000{step}" / "state.json").unlink()
    damage(saved[2], "state.json")
    assert results(run, far) == (1, {1: "present", 2: "copied", 3: "damaged"})
    assert (far / "step-00000003" / "model.safetensors").exists()
    assert results(run, tmp_path / "new")[0] == 1 and step_dirs(tmp_path / "new") == ["step-00000001", "step-00000002"]


def test_it_refuses_another_run_a_diverged_one_and_a_place_inside_the_source(saved, run, tmp_path):
    command("copy", run, tmp_path / "diverged")
    for directory in (run, tmp_path / "other", tmp_path / "diverged"):
        with CheckpointManager(directory) as manager:
            manager.save(4, {})
    for name, cause in (("other", "two different runs"), ("diverged", "gone on in two ways"), ("run/x", "of its own")):
        code, _, error = command("copy", run, tmp_path / name)
        assert code == 2 and cause in error


def test_a_writer_that_prunes_the_source_meanwhile_is_no_damage(run, tmp_path, monkeypatch):
    def overtaken(*arguments):
        if steps_of(manager) == [1]:
            manager.save(2, marked(2))
        copy_file(*arguments)

    manager, copy_file = CheckpointManager(run, keep=Last(1)), copying.copy_file
    manager.save(1, marked(1))
    monkeypatch.setattr(copying, "copy_file", overtaken)
    assert results(run, tmp_path / "far") == (0, {2: "copied"}) and step_dirs(tmp_path / "far") == ["step-00000002"]


def test_a_pin_prevents_removal_thinning_and_replacement_until_it_is_undone(place):
    manager = place.manager(keep=[Last(1), Last(2, weights_only=True)])
    manager.pin(manager.save(1, marked(1)))
    for step in (1, 2, 3):
        manager.save(step, marked(10 + step))
    assert [(each.step, each.pinned) for each in manager.checkpoints()] == [(1, True), (2, False), (3, False)]
    assert_same(manager.load(1), marked(1))
    manager.unpin(1)
    manager.save(4, marked(4))
    assert steps_of(manager) == [3, 4]
    with pytest.raises(NoCheckpointError, match=r"no checkpoint of step 1 \(it has: 4, 3\)"):
        manager.pin(1)


def test_in_a_loop_a_pin_requests_the_save_and_holds_in_the_mirror_too(run, tmp_path):
    manager = CheckpointManager(run, keep=Last(1), mirror=tmp_path / "far")
    for step in manager.steps(marked(0), 30, every=5):
        if step in (3, 11):
            manager.pin(min(step, 10))
    for directory in (run, tmp_path / "far"):
        assert [(each.step, each.pinned) for each in CheckpointManager(directory).checkpoints()] == [
            (3, True),
            (10, True),
            (30, False),
        ]


def test_the_command_works_beside_a_writer_and_ls_and_prune_know_of_it(run):
    with CheckpointManager(run, keep=Last(1)) as manager:
        manager.save(1, marked(1))
        assert command("pin", run, "--step=1")[0] == 0
        manager.save(2, marked(2))
    assert "pinned" in command("ls", run)[1] and "it is pinned" in command("prune", run, "--last=1", "--yes")[1]
    assert command("pin", run, "--step=1", "--undo")[0] == command("prune", run, "--last=1", "--yes")[0] == 0
    assert step_dirs(run) == ["step-00000002"]


def test_a_pin_that_comes_after_the_writer_has_looked_fails(run, monkeypatch):
    def delete_slowly(*arguments):
        pinner.start()
        while not (run / "step-00000001" / ".pinned").exists():
            pinner.join(0.01)
        delete(*arguments)

    manager, delete, outcome = CheckpointManager(run, keep=Last(1)), commit.delete, []
    pinner = threading.Thread(target=lambda: outcome.extend(command("pin", run, "--step=1")))
    manager.save(1, marked(1))
    monkeypatch.setattr(commit, "delete", delete_slowly)
    manager.save(2, marked(2))
    pinner.join()
    assert outcome[0] == 2 and "too late" in outcome[2] and step_dirs(run) == ["step-00000002"]
