"""`steps` and `save` know which objects a restore went into."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import ckptkit
from ckptkit import CheckpointManager, CheckpointWarning, PerRank, StateMismatchError
from tests.support import step_dirs

pytestmark = pytest.mark.filterwarnings("ignore:.*which were not restored:ckptkit.CheckpointWarning")


def counter():
    model = nn.Linear(1, 1)
    nn.init.zeros_(model.weight)
    return model


def train(manager, state, model, total, body=lambda step: None):
    """The model's weight counts the steps that it has been through."""
    for step in manager.steps(state, total, every=2):
        model.weight.data += 1
        body(step)
    return model.weight.item()


@pytest.fixture(params=["model", "net"])
def entry(request):
    return request.param


@pytest.fixture
def trained(run, entry):
    with CheckpointManager(run, keep=None) as manager:
        model = counter()
        train(manager, {entry: model, "config": {"width": 1}, "tokens": 7}, model, 6)
    return CheckpointManager(run)


@pytest.mark.parametrize(("step", "total", "expected"), [(None, 8, "step-00000008"), (2, 3, "step-00000003-r1")])
def test_after_reading_the_config_the_loop_restores_the_same_checkpoint(trained, run, entry, step, total, expected):
    state = {"config": {}}
    trained.restore(state, step)
    state |= {entry: (model := counter()), "tokens": 0}
    assert train(trained, state, model, total) == total and state["tokens"] == 7 and expected in step_dirs(run)


def test_a_notebook_that_builds_its_model_again_gets_the_run_back(manager, entry):
    for total in (4, 6, 8):
        model = counter()
        assert train(manager, {entry: model}, model, total) == total
    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None, "the manager keeps no model alive"


WRAPPERS = {
    "DataParallel": nn.DataParallel,
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "PerRank": PerRank,
    "a larger model": lambda model: nn.Sequential(model, nn.Linear(1, 1)),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_restored_weights_go_on_as_they_are_whatever_wraps_them(trained, entry, wrapper):
    trained.restore({entry: (model := counter())})
    model.weight.data += 100
    assert train(trained, {entry: WRAPPERS[wrapper](model)}, model, 7) == 107


def test_new_entries_beside_the_weights_stay_with_a_warning(trained, entry):
    trained.restore({entry: (model := counter()), "tokens": 0})
    state = {entry: model, "optimizer": torch.optim.SGD(model.parameters(), 0.5), "config": {"width": 2}, "tokens": 0}
    with pytest.warns(CheckpointWarning, match=r"state\['optimizer'\], state\['config'\], state\['tokens'\] stays"):
        assert train(trained, state, model, 7) == 7
    assert state["config"] == {"width": 2}


def test_a_restore_in_parts_and_a_value_set_by_hand_are_silent(trained, entry):
    state = {entry: (model := counter()), "config": {}, "tokens": 0}
    trained.restore({"config": state["config"]})
    trained.restore({entry: model})
    trained.restore(state)
    state["tokens"] = 99
    assert train(trained, state, model, 7) == 7 and state["tokens"] == 99


def test_one_half_of_a_gan_that_is_built_again_is_restored(manager):
    state = {"generator": counter(), "critic": counter()}
    train(manager, state, state["critic"], 4)
    state["critic"] = counter()
    assert train(manager, state, state["critic"], 6) == 6


def test_a_teacher_that_is_read_before_the_loop_does_not_roll_the_student_back(trained, run, entry):
    trained.restore({entry: (model := counter())})
    trained.restore({entry: (teacher := counter())}, 2)
    assert train(trained, {entry: model}, model, 8) == 8 and teacher.weight == 2
    assert step_dirs(run)[-1] == "step-00000008"


def test_restoring_into_other_objects_in_the_body_is_no_roll_back(manager, run, entry):
    model, teacher, draws = counter(), counter(), []

    def body(step):
        draws.append(torch.rand(1).item())
        if step == 5:
            manager.restore({entry: teacher}, 2)

    assert train(manager, {entry: model}, model, 8, body) == 8 and teacher.weight == 2
    assert len(set(draws)) == 8 and step_dirs(run) == [f"step-0000000{step}" for step in (2, 4, 6, 8)]


def test_a_copy_for_evaluation_in_a_loop_of_ones_own_is_no_roll_back(manager, run, entry):
    state = {entry: counter()}
    for step in (1, 2, 3):
        manager.save(step, state)
        manager.restore(copy.deepcopy(state), 1)
    assert step_dirs(run) == ["step-00000001", "step-00000002", "step-00000003"]


def test_a_save_of_weights_that_the_restore_passed_over_warns(trained, entry):
    trained.restore({"config": {}})
    with pytest.warns(CheckpointWarning, match=rf"passed over state\['{entry}'\]"):
        trained.save(7, {entry: counter(), "config": {}})


def test_steps_names_a_way_forward_that_exists(trained, entry):
    state = {entry: (model := counter()), "new": nn.Linear(1, 1)}
    with pytest.raises(StateMismatchError, match=r"call restore\(state, strict=False\) before steps"):
        train(trained, state, model, 7)
    with pytest.warns(CheckpointWarning, match="keep their present values"):
        trained.restore(state, strict=False)
    assert train(trained, state, model, 7) == 7 and ckptkit.verify(trained.checkpoints()[-1].path).ok
