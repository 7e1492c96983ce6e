import logging
import math
import os
import shutil
from contextlib import nullcontext
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest

import ckptkit
from ckptkit import Best, Checkpoint, CheckpointManager, CheckpointWarning, Every, Last
from ckptkit.run.retention import decide
from ckptkit.storage.local import LocalStorage
from tests.support import assert_same, damage, marked, step_dirs, steps_of, with_nan

pytestmark = pytest.mark.filterwarnings("ignore:.*has NaN:ckptkit.CheckpointWarning")


def saved(run, keep, steps, losses=None):
    manager = CheckpointManager(run, keep=keep)
    for index, step in enumerate(steps):
        manager.save(step, marked(step), metrics=losses and {"loss": losses[index]})
    return manager


def short_names(run):
    return [name.removeprefix("step-").lstrip("0") for name in step_dirs(run)]


@pytest.mark.parametrize(
    ("keep", "steps", "expected"),
    [
        (None, [1, 2, 3, 4, 5], [1, 2, 3, 4, 5]),
        (Last(2), [1, 2, 3, 4, 5], [4, 5]),
        (Every(10), [5, 10, 15, 20, 25], [10, 20, 25]),
        (Every(10), [0, 7, 14, 18, 21, 49, 50, 51], [0, 14, 21, 49, 50, 51]),
        ([Last(2), Every(4)], range(1, 12), [4, 8, 10, 11]),
    ],
)
def test_rules_by_step(run, keep, steps, expected):
    assert steps_of(saved(run, keep, steps)) == expected
    assert len(step_dirs(run)) == len(expected)


def test_the_default_keeps_three(run):
    with CheckpointManager(run) as manager:
        for step in range(5):
            manager.save(step, {})
        assert steps_of(manager) == [2, 3, 4]


@pytest.mark.parametrize(("keep", "expected"), [(Best("loss", "min"), [3, 6]), (Best("loss", "max", 2), [2, 4, 6])])
def test_best_never_lets_nan_win_and_the_newest_stays(run, keep, expected):
    assert steps_of(saved(run, keep, range(1, 7), [math.nan, 0.8, 0.1, 0.9, 0.1, 0.5])) == expected


def test_a_misspelt_metric_warns(run):
    with pytest.warns(CheckpointWarning, match=r"'los'.*loss"):
        saved(run, Best("los", "min"), [1], [0.5])


def test_every_by_time():
    def at(step, minutes):
        created = datetime(2024, 1, 1, tzinfo=timezone.utc) + timedelta(minutes=minutes)
        return Checkpoint(step, "", {}, created, 0, False, False)

    run = {step: at(step, minutes) for step, minutes in reversed(list(enumerate([10, 50, 60, 119, 200, 210, 220])))}
    assert list(decide(run, [Every(timedelta(hours=1))])) == [1, 3, 5]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Last(0),
        lambda: Last(-1),
        lambda: Last(2.5),
        lambda: Every(0),
        lambda: Every(timedelta(0)),
        lambda: Best("loss", "lowest"),
        lambda: Best("loss", "min", 0),
        lambda: CheckpointManager("x", keep=3),
        lambda: CheckpointManager("x", keep=[]),
        lambda: CheckpointManager("x", keep=[Last]),
    ],
)
def test_bad_rules_are_refused(make):
    with pytest.raises((TypeError, ValueError), match=r"must|no rule"):
        make()


def test_thinning_leaves_weights_that_stand_alone(run):
    manager = saved(run, [Last(1), Best("loss", "min", weights_only=True)], [1, 2, 3], [0.5, 0.1, 0.3])
    best = manager.best("loss", "min")
    assert sorted(os.listdir(best.path)) == [".thinned", "manifest.json", "model.safetensors"]
    assert (best.step, best.weights_only, best.size) == (2, True, Path(best.path, "model.safetensors").stat().st_size)
    assert_same(ckptkit.load_weights(best), marked(2)["model"])
    assert ckptkit.verify(run).ok
    manager.save(4, marked(4), metrics={"loss": 0.05})
    assert short_names(run) == ["4"]


def test_the_only_full_checkpoint_is_never_thinned(run):
    manager = saved(run, Last(3, weights_only=True), range(1, 6))
    assert [(each.step, each.weights_only) for each in manager.checkpoints()] == [(3, True), (4, True), (5, False)]


@pytest.mark.parametrize("weights_only", [False, True])
def test_nan_and_weights_only_saves_never_rotate_out_the_way_back(run, weights_only):
    manager = saved(run, Last(2), [1, 2, 3])
    for step in range(4, 9):
        manager.save(step, marked(step) if weights_only else with_nan(step), weights_only=weights_only)
    assert steps_of(manager) == [2, 3, 7, 8]


def test_nothing_good_goes_until_this_process_knows_of_a_later_good_one(run):
    saved(run, None, [1, 2, 3]).close()
    manager = CheckpointManager(run, keep=Last(1))
    manager.save(4, with_nan(4))
    assert steps_of(manager) == [1, 2, 3, 4]
    assert manager.restore(marked(0)).step == 3
    manager.save(5, with_nan(5))
    assert steps_of(manager) == [3, 5]


def test_a_damaged_checkpoint_counts_for_nothing_and_stays(run):
    damage(saved(run, Last(2), [1, 2, 3]).checkpoints()[-1])
    manager = CheckpointManager(run, keep=Last(2))
    with pytest.warns(CheckpointWarning, match="damaged"):
        manager.restore(marked(0))
    manager.save(3, marked(3))
    assert short_names(run) == ["2", "3", "3-r1"]
    for step in (4, 5):
        manager.save(step, marked(step))
    assert short_names(run) == ["3", "4-r1", "5-r1"]


def test_damage_that_comes_while_the_writer_runs_is_noticed_before_a_deletion(run):
    manager = saved(run, Last(2), [1, 2])
    os.remove(run / "step-00000002" / "state.json")
    manager.save(3, marked(3))
    assert short_names(run) == ["1", "2", "3"]


def test_after_a_roll_back_the_abandoned_steps_come_last(run):
    manager = saved(run, Last(4), [10, 20, 30, 40])
    manager.restore(state := marked(0), 20)
    rolled_back = manager.save(25, state)
    assert short_names(run) == ["10", "20", "25-r1", "40"]
    assert steps_of(manager) == [10, 20, 40, 25]
    assert manager.restore(marked(0)).step == 25
    damage(rolled_back)
    assert ckptkit.verify(run).resume_from.step == 20
    with pytest.warns(CheckpointWarning):
        assert manager.restore(marked(0)).step == 20
    assert manager.save(22, marked(22)).path.endswith("-r2")


def test_a_second_save_of_a_step_replaces_the_first_unless_it_is_worse(run):
    manager = saved(run, Last(3), [1, 1])
    assert short_names(run) == ["1-r1"]
    manager.save(1, marked(1), weights_only=True)
    manager.save(1, with_nan(1))
    assert short_names(run) == ["1-r1", "1-r2", "1-r3"]
    assert manager.restore(marked(0), 1).path.endswith("-r1")
    manager.save(1, marked(1))
    assert short_names(run) == ["1-r4"]


def test_a_second_save_does_not_replace_the_best(run):
    manager = saved(run, [Last(1), Best("loss", "min")], [1, 1, 2, 2], [0.2, 0.2, 0.1, 0.5])
    assert short_names(run) == ["2-r1", "2-r2"]
    assert manager.best("loss", "min").metrics == {"loss": 0.1}


def test_only_ckptkits_own_files_are_removed(run, tmp_path):
    other = saved(tmp_path / "other", None, [1]).checkpoints()[0]
    manager = saved(run, Last(1), [2])
    (run / "step-00000001").symlink_to(other.path)
    theirs = [run / "notes.txt", run / "step-00000002" / "model-fp16.safetensors", run / "step-7" / "state.json"]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    manager.save(3, marked(3))
    assert all(path.read_text() == "mine" for path in theirs)
    assert os.listdir(run / "step-00000002") == ["model-fp16.safetensors"]
    assert [(item.step, item.status) for item in ckptkit.verify(run).items if item.checkpoint] == [(1, "ok"), (3, "ok")]


def test_a_half_finished_copy_is_damage_and_stays(run):
    manager = saved(run, Last(1), [2])
    shutil.copytree(run / "step-00000002", run / "step-00000001", ignore=shutil.ignore_patterns("manifest.json"))
    manager.save(3, marked(3))
    assert [(item.step, item.status) for item in ckptkit.verify(run).items] == [(1, "damaged"), (3, "ok")]


def test_a_failure_to_prune_only_warns_and_is_made_up_later(run, monkeypatch):
    def refuse(self, source, target):
        raise PermissionError("not now")

    manager = saved(run, Last(1), [1])
    with monkeypatch.context() as patch, pytest.warns(CheckpointWarning, match="could not delete.*not now"):
        patch.setattr(LocalStorage, "rename", refuse)
        assert manager.save(2, marked(2)).step == 2
    manager.save(3, marked(3))
    assert short_names(run) == ["3"]


def continued(run, *steps):
    """Saves by a new manager that was given no rules."""
    with CheckpointManager(run) as manager:
        manager.restore(marked(0))
        for step in steps:
            manager.save(step, marked(step), metrics={"other": 1})
        return steps_of(manager)


@pytest.mark.parametrize(
    ("keep", "expected"),
    [
        ([Last(1), Every(20), Best("loss", "min")], [20, 30, 40, 52, 53, 54]),
        (Every(timedelta(days=36500)), [10, 52, 53, 54]),
        (Last(5), [50, 51, 52, 53, 54]),
        (None, [10, 20, 30, 40, 50, 51, 52, 53, 54]),
    ],
)
def test_a_manager_without_keep_goes_on_with_the_runs_own_rules(run, keep, expected):
    saved(run, keep, range(10, 60, 10), [5, 4, 1, 2, 3]).close()
    continued(run, 51, 52)
    assert continued(run, 53, 54) == expected
    assert steps_of(saved(run, Last(3), [55])) == [53, 54, 55], "rules that are given take their place"
    assert continued(run, 56) == [54, 55, 56]


def test_an_inherited_rule_fails_no_save(run):
    saved(run, [Last(1), Every(1, weights_only=True)], [1]).close()
    with CheckpointManager(run) as manager:
        for step in range(2, 7):
            manager.save(step, {"no weights": step})
    assert short_names(run) == ["1", "2", "3", "4", "5", "6"]


@pytest.mark.parametrize("notes", [None, "", '{"keep": [{"rule": "Worst"}]}'])
def test_where_no_rules_are_recorded_the_history_stays_and_the_rest_rotates(run, notes):
    saved(run, None, range(1, 7)).close()
    (run / ".run.json").unlink() if notes is None else (run / ".run.json").write_text(notes)
    with nullcontext() if notes is None else pytest.warns(CheckpointWarning, match=r"\.run\.json is damaged"):
        assert continued(run, 7, 8) == [1, 2, 3, 6, 7, 8]
    assert continued(run, 9, 10, 11) == [1, 2, 3, 9, 10, 11]


def test_each_removal_is_logged(run, caplog):
    caplog.set_level(logging.INFO, "ckptkit")
    saved(run, [Last(1), Last(2, weights_only=True)], [1, 2, 3])
    assert [line.replace(f"{run}{os.sep}", "") for line in caplog.messages if not line.startswith("saved")] == [
        "thinned step-00000001: only its weights are kept",
        "deleted step-00000001: no rule keeps it",
        "thinned step-00000002: only its weights are kept",
    ]


@pytest.mark.parametrize("file", ["state.json", "manifest.json"])
def test_what_was_rolled_back_over_is_abandoned_even_below_the_next_save(run, file):
    manager = saved(run, Last(9), [1000, 1400, 1700])
    manager.restore(state := marked(0), 1000)
    damage(manager.save(2000, state), file)
    assert short_names(run) == ["1000", "1400", "1700", "2000-r1"]
    assert ckptkit.verify(run).resume_from.step == 1000
    with pytest.warns(CheckpointWarning, match="using step 1000"):
        assert CheckpointManager(run).restore(marked(0)).step == 1000


def test_abandoned_steps_go_first_and_a_return_to_them_brings_them_back(run):
    manager = saved(run, Last(3), [10, 14, 17])
    manager.restore(state := marked(0), 10)
    manager.save(20, state)
    assert short_names(run) == ["10", "17", "20-r1"]
    manager.restore(state, 17)
    damage(manager.save(30, state))
    assert short_names(run) == ["10", "17", "30-r2"] and ckptkit.verify(run).resume_from.step == 17


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_milestone_is_the_first_good_checkpoint(run, weights_only):
    manager = saved(run, [Last(1), Every(1000)], [900])
    manager.save(1010, marked(1) if weights_only else with_nan(1), weights_only=weights_only)
    for step in (1020, 1500, 1600):
        manager.save(step, marked(step))
    assert steps_of(manager) == [1020, 1600]
