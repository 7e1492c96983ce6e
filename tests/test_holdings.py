"""`steps` and `save` know which objects a restore went into."""

import copy
import gc
import shutil
import weakref

import pytest
import torch
from torch import nn

import ckptkit
from ckptkit import CheckpointManager, CheckpointWarning, DirectoryInUseError, PerRank, StateMismatchError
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


@pytest.mark.parametrize("step", [None, 2])
def test_after_reading_the_config_the_loop_restores_the_newest(trained, run, entry, step):
    state = {"config": {}}
    trained.restore(state, step)
    state |= {entry: (model := counter()), "tokens": 0}
    assert train(trained, state, model, 8) == 8 and state["tokens"] == 7 and step_dirs(run)[-1] == "step-00000008"


class Agent:
    """Weights that lie inside an object, where nothing marks them as weights."""

    def __init__(self):
        self.weight = counter().weight

    def state_dict(self):
        return {"weight": self.weight.data}

    def load_state_dict(self, state):
        self.weight.data.copy_(state["weight"])


@pytest.mark.parametrize("new", [counter, Agent])
@pytest.mark.parametrize("rest", [{}, {"tokens": 0}])
def test_a_new_student_never_follows_the_restore_of_a_teacher(run, entry, new, rest):
    with CheckpointManager(run) as manager:
        train(manager, {entry: (model := new()), "tokens": 0}, model, 10)
    with CheckpointManager(run) as manager:
        manager.restore({entry: (teacher := new()), **rest}, 6)
        with pytest.raises(DirectoryInUseError, match="reached step 10"):
            manager.save(7, {entry: new(), "tokens": 0})
        seen = []
        assert train(manager, {entry: (student := new()), "tokens": 0}, student, 11, seen.append) == 11
    assert seen == [11] and teacher.weight == 6 and step_dirs(run) == [f"step-{step:08d}" for step in (8, 10, 11)]


def test_a_teacher_in_the_students_state_does_not_roll_it_back(manager, run):
    state = {"student": counter(), "teacher": counter()}
    train(manager, state, state["student"], 6)
    state = {"student": counter(), "teacher": counter()}
    manager.restore({"teacher": state["teacher"]}, 2)
    seen = []
    assert train(manager, state, state["student"], 7, seen.append) == 7 and seen == [7]


def test_a_new_module_beside_restored_ones_keeps_their_roll_back(trained, run, entry):
    trained.restore({entry: (model := counter())}, 2)
    with pytest.warns(CheckpointWarning, match=r"state\['head'\] stays"):
        assert train(trained, {entry: model, "head": counter()}, model, 3) == 3
    assert "step-00000003-r1" in step_dirs(run)


def test_a_loop_that_replaces_its_tensors_still_goes_on_from_its_roll_back(manager, run):
    state, seen = {"model": {"w": torch.zeros(1)}}, []
    for step in manager.steps(state, 6, every=2):
        seen.append(step)
        state["model"] = {"w": state["model"]["w"] + 1}
        if len(seen) == 5:
            manager.restore(state, 2)
    assert manager.load()["model"]["w"] == 6 and step_dirs(run)[-1] == "step-00000006-r1"


class Fragile(Agent):
    fails = False

    def load_state_dict(self, state):
        if self.fails:
            raise MemoryError
        super().load_state_dict(state)


def test_objects_that_a_restore_left_halfway_are_refused_until_they_are_restored(manager, entry):
    def new():
        return {entry: counter(), "agent": Fragile(), "config": {"width": 1}}

    def refuses(state):
        with pytest.raises(ckptkit.CheckpointError, match="mixed state in"):
            manager.save(2, state)

    manager.save(1, state := new())
    state["agent"].fails = True
    with pytest.raises(StateMismatchError, match="partly restored"):
        manager.restore(state)
    for other in ({"config": {}}, new()):
        manager.restore(other)
        refuses(state)
    refuses({"renamed": nn.DataParallel(state[entry])})
    refuses({entry: state[entry].state_dict()})
    manager.restore({entry: state[entry]})
    refuses(state)
    manager.save(1, other)
    state["agent"].fails = False
    assert train(manager, state, state[entry], 2) == 1, "a loop restores them first"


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


def test_weights_that_are_changed_between_two_loops_go_on_as_they_are(manager, entry):
    state = {entry: (model := counter())}
    assert [train(manager, state, model, total) for total in (2, 4)] == [2, 4]
    model.weight.data += 100
    assert train(manager, state, model, 6) == 106


def test_a_rebuilt_model_with_the_old_optimizer_is_refused_and_a_second_stage_is_not(manager):
    state = {"model": (model := counter()), "optimizer": torch.optim.SGD(model.parameters())}
    for _ in manager.steps(state, 9):
        break
    with pytest.raises(StateMismatchError, match="belongs to an earlier model"):
        train(manager, state | {"model": counter()}, model, 4)
    state |= {"head": counter(), "masters": torch.optim.SGD([nn.Parameter(torch.zeros(1))])}
    model.requires_grad_(False)
    assert [train(manager, state, model, total) for total in (2, 4)] == [2, 4]


def test_after_its_directory_was_deleted_a_new_model_starts_afresh_and_a_trained_one_raises(manager, run):
    state = {"model": (model := counter())}
    train(manager, state, model, 2)
    for _ in manager.steps(state, 9):
        break
    shutil.rmtree(run)
    with pytest.raises(ckptkit.NoCheckpointError, match="make a new manager"):
        train(manager, state, model, 4)
    state["model"] = counter()
    assert train(manager, state, state["model"], 1) == 1


@pytest.mark.parametrize("name", ["optimizer", "scheduler", "scaler", "data"])
def test_a_state_dict_that_is_never_renewed_is_refused_unless_it_is_a_snapshot(tmp_path, name):
    optimizer = torch.optim.SGD((model := counter()).parameters())
    live = {
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
        "scaler": torch.amp.GradScaler("cpu"),
        "data": ckptkit.ResumableLoader(torch.utils.data.DataLoader(range(4))),
    }[name]
    state = {"model": model.state_dict(), name: live.state_dict()}
    with pytest.raises(ckptkit.UnsupportedStateError, match=rf"^state\['{name}'\]: a state_dict.. is a copy"):
        train(CheckpointManager(tmp_path / "stale"), state, model, 4)
    assert step_dirs(tmp_path / "stale") == []
    train(CheckpointManager(tmp_path / "renewed"), state, model, 4, lambda _: state.update({name: live.state_dict()}))
    train(CheckpointManager(tmp_path / "snapshot"), state | {"live": live}, model, 4)
    assert step_dirs(tmp_path / "renewed") == step_dirs(tmp_path / "snapshot") == ["step-00000002", "step-00000004"]


@pytest.mark.parametrize("when", ["before the loop", "in the body"])
def test_a_teacher_from_another_run_leaves_the_students_random_numbers_alone(run, when):
    CheckpointManager(run / "teacher").save(1, {"model": counter(), "tokens": 1})

    def draws(name, total):
        def read_teacher():
            CheckpointManager(run / "teacher").restore({"model": teacher})

        torch.manual_seed(1)
        state, teacher = {"model": counter(), "draws": []}, counter()
        with CheckpointManager(run / name) as manager:
            manager.restore(state)
            if when == "before the loop":
                read_teacher()
            for _ in manager.steps(state, total):
                if when == "in the body":
                    read_teacher()
                state["draws"].append(torch.rand(1).item())
        return state["draws"]

    draws("resumed", 2)
    assert draws("resumed", 4) == (whole := draws("whole", 4)) and len(set(whole)) == 4


@pytest.mark.parametrize("restores_first", [False, True])
@pytest.mark.parametrize("stop", [2, 4, 6, 8])
def test_a_script_with_two_loops_resumes_exactly_in_either(run, stop, restores_first):
    def script(name, stop=None):
        torch.manual_seed(0)
        state = {"model": (model := counter())}
        with CheckpointManager(run / name) as manager:
            if restores_first:
                manager.restore(state)
            train(manager, state, model, min(4, stop or 4))
            if stop and stop <= 4:
                return None
            model.weight.data *= 10
            student = nn.Linear(1, 1)
            train(
                manager, state | {"student": student}, model, stop or 8, lambda _: student.bias.data.add_(torch.rand(1))
            )
        return model.weight.item(), student.bias.item()

    script("resumed", stop)
    assert script("resumed") == script("whole")


def test_a_break_says_which_steps_are_not_saved(manager, capfd):
    for step in manager.steps({"model": counter()}, 99, every=5):
        if step == 8:
            break
    assert "left in step 8, and has saved no step after 5" in capfd.readouterr().err
