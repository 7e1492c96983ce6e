"""`steps` and `save` know which objects a restore went into."""

import copy
import gc
import shutil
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


@pytest.mark.parametrize("is_own_run", [True, False])
def test_a_teacher_that_is_read_first_does_not_take_the_students_place(trained, run, entry, tmp_path, is_own_run):
    manager, model = trained if is_own_run else CheckpointManager(tmp_path / "student"), counter()
    manager.restore({entry: (teacher := counter())}, run / "step-00000002")
    seen = []
    assert train(manager, {entry: model}, model, 8, seen.append) == 8 and teacher.weight == 2
    assert seen[0] == (7 if is_own_run else 1) and manager.checkpoints()[-1].path.endswith("step-00000008")


def test_a_roll_back_may_leave_the_data_where_it_is(manager, run):
    state, seen = {"model": counter(), "batches": 0}, []

    def body(step):
        seen.append(step)
        state["batches"] += 1
        if len(seen) == 5:
            manager.restore({"model": state["model"]}, 2)

    assert train(manager, state, state["model"], 6, body) == 6 and seen == [1, 2, 3, 4, 5, 3, 4, 5, 6]
    assert manager.load()["batches"] == 9 and step_dirs(run)[-1] == "step-00000006-r1"


def test_weights_that_are_overwritten_between_two_loops_warn(manager, entry):
    state = {entry: (model := counter())}
    assert [train(manager, state, model, total) for total in (2, 4)] == [2, 4]
    model.load_state_dict(counter().state_dict())
    with pytest.warns(CheckpointWarning, match="changed since steps.. saved step 4"):
        assert train(manager, state, model, 6) == 2
    manager.restore(state)
    model.weight.data += 100
    assert train(manager, state, model, 7) == 103


def test_a_second_loop_on_weights_that_were_never_saved_warns(manager):
    state = {"model": counter()}
    for step in manager.steps(state, 20):
        if step == 10:
            break
    with pytest.warns(CheckpointWarning, match="left in step 10 before any save"):
        train(manager, state, state["model"], 2)


def test_a_rebuilt_model_with_the_old_optimizer_warns(manager):
    state = {"model": (model := counter()), "optimizer": torch.optim.SGD(model.parameters())}
    train(manager, state, model, 2)
    state["model"] = model = counter()
    with pytest.warns(CheckpointWarning, match="belongs to an earlier model"):
        train(manager, state, model, 4)


def test_a_directory_that_was_deleted_names_the_way_to_start_afresh(manager, run):
    train(manager, {"model": (model := counter())}, model, 2)
    shutil.rmtree(run)
    with pytest.raises(ckptkit.NoCheckpointError, match="make a new manager"):
        train(manager, {"model": (model := counter())}, model, 2)


@pytest.mark.parametrize("name", ["optimizer", "scheduler", "scaler", "data"])
def test_a_state_dict_that_is_never_renewed_warns(tmp_path, name):
    optimizer = torch.optim.SGD((model := counter()).parameters())
    live = {
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
        "scaler": torch.amp.GradScaler("cpu"),
        "data": ckptkit.ResumableLoader(torch.utils.data.DataLoader(range(4))),
    }[name]
    state = {"model": model.state_dict(), name: live.state_dict()}
    with pytest.warns(CheckpointWarning, match=rf"^state\['{name}'\]: a state_dict.. is a copy") as caught:
        train(CheckpointManager(tmp_path / "stale"), state, model, 4)
    assert len(caught) == 1
    train(CheckpointManager(tmp_path / "renewed"), state, model, 4, lambda _: state.update({name: live.state_dict()}))
