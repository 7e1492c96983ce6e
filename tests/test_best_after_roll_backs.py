"""Which checkpoint is the best, once a roll-back has abandoned some."""

import json
import shutil

import pytest
from safetensors.torch import load_file

from ckptkit import Best, CheckpointManager, CheckpointWarning, Last, Mirror
from tests.support import command, marked, steps_of


def rolled_back(run, **options):
    """Steps 2 and 3 score best and are abandoned. Of the run that went on, step 4 is the best."""
    state = marked(0)
    with CheckpointManager(run, **options) as manager:
        for step, loss in {1: 5, 2: 1, 3: 2, 4: 3, 5: 4}.items():
            if step == 4:
                manager.restore(state, 1)
            state["model"]["w"].fill_(step)
            manager.save(step, state, metrics={"loss": loss} | ({"once": 0} if step == 2 else {}))
            if step == 1:
                manager.pin(1)
    return manager


def test_export_ls_and_the_manager_agree_on_a_best_that_the_rule_keeps(run, tmp_path):
    rolled_back(run, keep=[Last(1), Best("loss", "min")])
    manager = CheckpointManager(run)
    assert steps_of(manager) == [1, 2, 4, 5] and manager.best("loss", "min").step == 4
    assert manager.best("once", "min").step == 2, "an abandoned one comes last, and is not left out"
    assert command("export", run, tmp_path / "out", "--best")[::2] == (0, "")
    assert load_file(tmp_path / "out/model.safetensors")["w"][0] == 4
    (marked_line,) = [line for line in command("ls", run)[1].splitlines() if "best loss" in line]
    assert "abandoned" not in marked_line


def test_an_abandoned_checkpoint_in_the_mirror_is_not_the_best(run, tmp_path):
    mirror = Mirror(tmp_path / "mirror", keep=None)
    rolled_back(run, keep=None, mirror=mirror)
    for name in ("step-00000002", "step-00000003"):
        shutil.rmtree(run / name)
    with CheckpointManager(run, keep=None, mirror=mirror) as manager:
        manager.restore(state := marked(0))
        manager.save(6, state)
        assert manager.best("loss", "min").step == 4
    status, output, errors = command("export", run, tmp_path / "out", "--best=loss:min", "--json")
    assert (status, errors) == (0, "") and json.loads(output)["source"].endswith("step-00000004-r1")


def test_best_names_a_better_one_in_a_mirror_that_it_was_not_given(run, tmp_path):
    options = {"keep": [Last(1), Best("loss", "min")], "mirror": tmp_path / "mirror"}
    for directory, step in ((tmp_path / "lost", 1), (run, 2)):
        with CheckpointManager(directory, **options) as manager:
            manager.restore(state := marked(0))
            manager.save(step, state, metrics={"loss": step})
    assert CheckpointManager(run, **options).best("loss", "min").step == 1
    with pytest.warns(CheckpointWarning, match="best loss is step 1"):
        CheckpointManager(run).best("loss", "min")
