"""A run that has gone on in more than one way: which line wins, what is abandoned, and what stays."""

import json
import shutil
from contextlib import nullcontext
from datetime import datetime, timedelta

import pytest
import torch

import ckptkit
from ckptkit import Best, CheckpointManager, CheckpointWarning, CorruptCheckpointError, Last, Mirror
from ckptkit.engine.saving import files
from tests.fixtures import DIRECTORY
from tests.proofs.scenarios import quietly
from tests.support import command, damage, marked, step_dirs, steps_of


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def job(machine, steps=(), *, mirror="far", back_to=None, offset=0, **options):
    """Resume, save these steps, and return the mark that it resumed from."""
    with CheckpointManager(machine, mirror=mirror, **options) as manager:
        manager.restore(state := marked(0), back_to)
        resumed = state["mark"]
        for step in steps:
            state["mark"] = step + offset
            manager.save(step, state, metrics={"loss": step + offset})
    return resumed


def marks_in(directory):
    return sorted(each.metrics["loss"] for each in CheckpointManager(directory).checkpoints())


def two_lines(loser):
    return pytest.warns(CheckpointWarning, match=f"gone on in more than one way.* and not .*{loser}")


def test_the_furthest_line_wins_whichever_place_has_it_and_the_warning_comes_once():
    job("a", [100]), job("a", [900, 1000], mirror=None), job("b", [101])
    with two_lines("far/step-00000101"):
        assert job("a", [1001]) == 1000
    assert job("b", [1002]) == 1001 and job("a") == 1002


@pytest.mark.parametrize("skew", [0, -1], ids=["true clocks", "a clock that is a day behind"])
def test_of_equal_steps_the_later_written_wins_and_the_mirror_takes_both_under_one_name(monkeypatch, skew):
    job("a", [1], keep=[Last(9), Best("loss", "min", 9)]), job("b", [2], offset=100)
    with monkeypatch.context() as patch:
        set_clock(patch, days=skew)
        job("a", [2], mirror=None, offset=200)
        job("a", [2], mirror=None, offset=300)
    with two_lines("step-00000002"):
        assert job("a", [3]) == (102 if skew else 302)
    assert marks_in("far") == [1, 3, 102, 202, 302] and ckptkit.verify("far").ok


def set_clock(patch, days):
    class Clock(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + timedelta(days=days)

    patch.setattr("ckptkit.run.position.datetime", Clock)
    patch.setattr(files, "datetime", Clock)


def test_a_clock_that_goes_back_undoes_no_roll_back(monkeypatch):
    with monkeypatch.context() as patch:
        set_clock(patch, days=400)
        job("a", [10, 20, 30], keep=None)
    job("b", [11], back_to=10)
    assert job("a", [12]) == 11 and job("b") == 12


@pytest.mark.parametrize("stray", [30, 5000])
def test_a_stray_copy_never_stops_a_live_job(stray):
    job("a", [20]), job("a", [stray], mirror=None)
    with CheckpointManager("b", mirror="far", keep=Last(1)) as manager:
        manager.restore(state := marked(0))
        manager.save(100, state)
        shutil.copytree(f"a/step-{stray:08}", f"far/step-{stray:08}")
        manager.save(200, state)
    assert steps_of(CheckpointManager("far")) == [200] + [5000] * (stray == 5000)


def test_a_writer_that_the_run_has_forgotten_stops_nothing_and_is_no_other_line(monkeypatch):
    for module in ("abandonment", "position"):
        monkeypatch.setattr(f"ckptkit.run.{module}.MOST_REMEMBERED", 3)
    for step in range(1, 8):
        job("a", [step], keep=[Last(1), Best("loss", "min")])
        assert marks_in("far") == sorted({1, step})
    assert len(json.loads(open_manifest("a/step-00000007"))["manifest"]["lineage"]["saves_seen"]) == 3


def open_manifest(folder):
    with open(f"{folder}/manifest.json") as file:
        return file.read()


def test_a_named_roll_back_abandons_earlier_work_that_it_never_saw_and_a_fallback_does_not():
    job("a", [10, 20]), job("a", [30, 40], mirror=None)
    shutil.copytree("far", "far as it was")
    job("b", [11], back_to=10)
    assert job("a") == 11

    damage(CheckpointManager("far as it was").checkpoints()[-1])
    with pytest.warns(CheckpointWarning, match="using step 10"):
        job("c", [11], mirror="far as it was")
    with two_lines("step-00000011"):
        assert job("a", mirror="far as it was") == 40


def test_the_furthest_stays_until_the_run_has_passed_it_and_restoring_it_revives_its_line():
    job("a", [10, 20, 30], keep=Last(3)), job("a", [11, 12, 13, 14], back_to=10, keep=Last(1))
    assert marks_in("a") == [14, 30] and "abandoned" in command("ls", "a")[1]
    assert job("a", [31], back_to=30, keep=Last(1)) == 30 and marks_in("a") == [31]
    assert job("b") == 31


def test_prune_removes_the_furthest_only_with_abandoned_and_only_beside_a_good_one():
    job("a", [10, 20, 30], mirror=None), job("a", [11], back_to=10, mirror=None)
    assert "--abandoned deletes it" in command("prune", "a", "--last=1", "--yes")[1] and marks_in("a") == [11, 30]
    shutil.copytree("a", "b"), damage(CheckpointManager("b").checkpoints()[-1])
    for machine in "ab":
        assert command("prune", machine, "--abandoned", "--yes")[0] == 0
    assert (marks_in("a"), marks_in("b")) == ([11], [11, 30])


def test_a_save_that_is_short_of_room_gives_up_what_a_roll_back_abandoned(small_disk):
    manager, state = CheckpointManager(small_disk, keep=Last(2)), {"model": torch.zeros(7 << 20, dtype=torch.uint8)}
    manager.save(10, state), manager.save(30, state), manager.restore(state, 10)
    manager.save(11, state)
    with pytest.warns(CheckpointWarning, match="step-00000030 was given up to make room"):
        manager.save(12, state)
    assert steps_of(manager) == [11, 12]


def test_the_only_record_of_a_roll_back_outlasts_a_job_that_never_heard_of_it():
    job("a", [10, 1000], keep=Last(2))
    with CheckpointManager("b", mirror=Mirror("far", keep=Last(1))) as unaware:
        shutil.move("far/step-00001000", "late"), unaware.restore(state := marked(0))
        shutil.move("late", "far/step-00001000")
        job("a", [11], back_to=10)
        unaware.save(15, state)
    with quietly():
        assert CheckpointManager("far").restore(marked(0)).step == 15


def test_two_first_runs_that_race_for_one_mirror_both_go_on_and_each_keeps_its_own():
    first, second = (CheckpointManager(machine, mirror="far", keep=Last(1)) for machine in "ab")
    with pytest.warns(CheckpointWarning, match="another run that began beside this one"), second:
        first.restore(marked(0)), second.restore(marked(0))
        first.save(5, marked(5)), first.close()
        second.save(1, marked(1)), second.save(2, marked(2))
    assert steps_of(CheckpointManager("far")) == [2, 5] and job("b") == 2


@pytest.mark.parametrize("what_is_left", [".incomplete", None])
def test_a_run_that_lost_its_checkpoints_is_no_first_run_until_its_folders_are_removed(tmp_path, what_is_left):
    job("a", [1, 2])
    for file in tmp_path.glob("far/step-*/*"):
        file.unlink()
    if what_is_left:
        (tmp_path / "far/step-00000002" / what_is_left).write_text("token")
    for manager in (CheckpointManager("b", mirror="far"), CheckpointManager("far")):
        with pytest.raises(CorruptCheckpointError, match="has lost its checkpoints"):
            next(manager.steps(marked(0), 9))
    for folder in tmp_path.glob("far/step-*"):
        shutil.rmtree(folder)
    with CheckpointManager("far") as manager:
        assert next(manager.steps(marked(0), 9)) == 1
    (tmp_path / "far/step-00000001").mkdir()
    (tmp_path / "far/step-00000001/.incomplete").write_text("from a kill in the first save")
    assert job("far", mirror=None) == 0


@pytest.mark.parametrize("fixture", ["format-2-places", "format-2-history"])
@pytest.mark.parametrize("machine", ["a", "b", "unseen", "empty"])
def test_stored_runs_and_mirrors_go_on_with_their_rules_and_roll_backs(fixture, machine):
    """A roll-back that names alone record abandons only what its writer had seen."""
    shutil.copytree(DIRECTORY / fixture, ".", dirs_exist_ok=True)
    state = {"model": {"w": torch.zeros(1)}}
    is_unseen = (fixture, machine) == ("format-2-places", "unseen")
    for step in (61, 62, 63) if is_unseen else (24, 25, 26):
        warns = two_lines("step-00000023-r1") if step == 61 else nullcontext()
        with warns, CheckpointManager(machine, mirror="mirror", keep=Last(1)) as manager:
            assert manager.restore(state).step == step - 1
            manager.save(step, state)
    assert {20, 40} < set(steps_of(CheckpointManager("mirror"))) and ckptkit.verify("mirror").resume_from.step == step
    assert CheckpointManager("a", mirror="mirror").restore(state).step == step
    assert len(step_dirs(machine)) <= 2
