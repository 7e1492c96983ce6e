"""What a resume changes or can't carry: each warning fires on its fault, and on no healthy run."""

import dataclasses
import warnings
from argparse import Namespace

import pytest
import torch
import torchmetrics
from torch import nn
from torch.optim import lr_scheduler

from ckptkit import CheckpointManager, CheckpointWarning, StateMismatchError, UnsupportedStateError
from tests.support import assert_same, plain


def job(run, total, rate=0.1, schedule=None, before=None, body=None, **more):
    """A whole script. Returns the warnings that it got, and its state."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    state = {"model": model, "optimizer": torch.optim.AdamW(model[1].parameters(), rate), **more}
    if schedule:
        state["scheduler"] = schedule(state["optimizer"])
    with warnings.catch_warnings(record=True) as caught, CheckpointManager(run) as manager:
        warnings.simplefilter("always", CheckpointWarning)
        if before:
            before(manager, state)
        for step in manager.steps(state, total, every=2):
            if body:
                body(step, state)
            model.zero_grad()
            model(torch.randn(3, 2)).square().sum().backward()
            state["optimizer"].step()
            if schedule:
                state["scheduler"].step()
    return [str(each.message) for each in caught if each.category is CheckpointWarning], state


def by_hand(step, state):
    state["optimizer"].param_groups[0]["lr"] = 0.1 / step


SCHEDULES = {
    "cosine": lambda optimizer, length=9: lr_scheduler.CosineAnnealingLR(optimizer, length),
    "one cycle": lambda optimizer, length=9: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=length),
    "restarts": lambda optimizer, length=2: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, length, 2),
    "sequential": lambda optimizer, length=9: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, length)], [2]
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_longer_schedule_warns_and_a_schedules_progress_does_not(run, name):
    assert job(run, 2, schedule=SCHEDULES[name])[0] == job(run, 4, schedule=SCHEDULES[name])[0] == []
    (warning,) = job(run, 6, schedule=lambda optimizer: SCHEDULES[name](optimizer, 20))[0]
    assert "state['scheduler'] were changed" in warning and "again, not 20" in warning


@pytest.mark.parametrize("schedule", [None, SCHEDULES["cosine"]])
def test_a_new_learning_rate_warns_until_it_is_taken_up(run, schedule):
    def take_it_up(manager, state):
        manager.restore(state)
        state["optimizer"].param_groups[0].update(lr=0.5, **{"initial_lr": 0.5} if schedule else {})

    job(run, 2, schedule=schedule)
    for total, before in ((4, None), (6, take_it_up)):
        (warning,) = job(run, total, 0.5, schedule, before)[0]
        assert "state['optimizer']" in warning and "lr is 0.1 again, not 0.5" in warning
    assert job(run, 8, 0.5, schedule)[0] == []


def test_a_rate_that_the_loop_sets_by_hand_and_a_roll_back_are_silent(run):
    assert job(run, 4, body=by_hand)[0] == []
    messages, state = job(run, 6, body=by_hand)
    assert messages == [] and CheckpointManager(run).restore(state, 4)


@dataclasses.dataclass
class Config:
    rate: float
    token: str


@pytest.mark.parametrize("kind", [Namespace, Config, dict])
def test_flags_that_a_restore_overwrites_are_named_but_their_text_is_not(run, kind):
    assert job(run, 2, args=kind(rate=1.0, token="old"))[0] == job(run, 4, args=kind(rate=1.0, token="old"))[0] == []
    (warning,) = job(run, 6, args=kind(rate=0.1, token="secret"))[0]
    assert "rate is 1.0 again, not 0.1; token was overwritten" in warning and "info=" in warning


def test_a_new_flag_that_a_restore_removes_warns_and_a_namespace_of_counters_does_not(run):
    def count(step, state):
        state["progress"].steps += 1
        state["progress"].best = step

    for total in (2, 4):
        assert job(run, total, body=count, progress=Namespace(steps=0))[0] == []
    (warning,) = job(run, 6, progress=Namespace(steps=0, new_flag=True))[0]
    assert "new_flag was removed" in warning


def freeze(manager, state):
    state["model"][0].requires_grad_(False)


def unfreeze(step, state):
    if step == 3:
        state["model"][0].requires_grad_(True)
        state["optimizer"].add_param_group({"params": state["model"][0].parameters(), "lr": 0.01})


def test_a_group_that_was_added_in_mid_run_is_rebuilt_by_name(run):
    whole = job(run / "whole", 8, body=unfreeze)[1]
    job(run / "resumed", 4, body=unfreeze)
    messages, resumed = job(run / "resumed", 8, body=unfreeze)
    assert messages == []
    assert_same(plain(resumed), plain(whole))
    with pytest.raises(StateMismatchError, match="1 parameter groups here"):
        CheckpointManager(run / "resumed").restore({"optimizer": torch.optim.AdamW(resumed["model"][1].parameters())})


def test_a_layer_that_was_trained_and_that_the_script_now_freezes_warns(run):
    assert job(run, 4, body=unfreeze)[0] == []
    (warning,) = job(run, 6, before=freeze, body=unfreeze)[0]
    assert warning.startswith("model.0.weight, model.0.bias were trainable at the save") and "requires_grad_" in warning


class Forgetful:
    def __init__(self):
        self.count = 0

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def test_an_object_with_nothing_to_save_warns_once(run):
    (warning,) = job(run / "a", 4, counter=Forgetful())[0]
    assert "state['counter'] has nothing to save" in warning
    quiet = {"loss": nn.CrossEntropyLoss(), "scaler": torch.amp.GradScaler("cpu", enabled=False)}
    assert job(run / "b", 4, metric=torchmetrics.MeanMetric(), **quiet)[0] == []


def persistent_accuracy():
    (metric := torchmetrics.Accuracy("binary")).persistent(True)
    return metric


METRICS = {
    "sums": lambda: torchmetrics.Accuracy("binary"),
    "persistent": persistent_accuracy,
    "extremes": lambda: torchmetrics.MinMaxMetric(torchmetrics.Accuracy("binary")),
    "window": lambda: torchmetrics.wrappers.Running(torchmetrics.MeanSquaredError(), window=4),
    "lists": lambda: torchmetrics.AUROC("binary"),
    "shared work": lambda: torchmetrics.MetricCollection(
        [torchmetrics.Precision("binary"), torchmetrics.Recall("binary")]
    ),
}


@pytest.mark.parametrize("new_metric", METRICS.values(), ids=METRICS)
def test_a_metric_goes_on_adding_up_after_a_resume(run, new_metric):
    def score(place, total):
        state = {"model": nn.Linear(2, 2), "metric": new_metric()}
        with CheckpointManager(run / place) as manager:
            for step in manager.steps(state, total, every=3):
                draws = torch.rand(2, 9, generator=torch.Generator().manual_seed(step))
                state["metric"].update(draws[0], (draws[1] > 0.5).long())
                state["metric"].compute()
        return state["metric"].compute()

    score("resumed", 3)
    assert_same(score("resumed", 6), score("whole", 6))


def test_the_tallies_of_another_metric_are_refused(manager):
    manager.save(1, {"model": nn.Linear(2, 2), "metric": torchmetrics.MeanMetric()})
    with pytest.raises(StateMismatchError, match="adds up other things than the state of a MeanMetric"):
        manager.restore({"model": nn.Linear(2, 2), "metric": torchmetrics.Accuracy("binary")})


def test_weights_that_would_save_no_parameter_are_refused(manager):
    placeholders, silent = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), nn.Linear(2, 2)
    for parameter in placeholders.parameters():
        parameter.ds_shape, parameter.data = parameter.shape, torch.empty(0)
    silent.state_dict = dict
    for model in (placeholders, silent):
        with pytest.raises(UnsupportedStateError, match=r"gives no element of them.*ckptkit\.Files\("):
            manager.save(1, {"model": model})
    manager.save(1, {"model": nn.BatchNorm1d(2, affine=False)})
