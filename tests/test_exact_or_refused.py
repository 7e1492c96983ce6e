"""State that lies beside the values is restored, and a restore that could only go wrong is refused."""

import dataclasses
import random
import warnings
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn

from ckptkit import CheckpointManager, CheckpointWarning, StateMismatchError, UnsupportedStateError
from tests.proofs.scenarios import quietly
from tests.support import assert_same, make_state, plain, train


def job(run, total, starts_frozen, change=None, before=None):
    """A script whose first layer is frozen or unfrozen in step 3."""
    torch.manual_seed(0)
    model, scale = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)), nn.Parameter(torch.ones(1))
    model[0].requires_grad_(not starts_frozen)
    optimizer = torch.optim.AdamW([scale, *(each for each in model.parameters() if each.requires_grad)], 0.1)
    state = {"model": model, "optimizer": optimizer, "scale": scale}
    with CheckpointManager(run, keep=None) as manager:
        if before:
            before(manager, state)
        for step in manager.steps(state, total, every=2):
            if step == 3 and change:
                change(state)
            optimizer.zero_grad()
            (model(torch.randn(3, 2)) * scale).square().sum().backward()
            optimizer.step()
    return state


def freeze(state):
    state["model"][0].requires_grad_(False)
    state["scale"].requires_grad_(False)


def unfreeze(state):
    state["optimizer"].add_param_group({"params": state["model"][0].requires_grad_(True).parameters()})


@pytest.mark.parametrize(("starts_frozen", "change"), [(False, freeze), (True, unfreeze)])
def test_a_flag_that_changed_in_mid_run_comes_back(run, starts_frozen, change):
    for total in (4, 6, 8):
        resumed = job(run / "resumed", total, starts_frozen, change)
    assert_same(plain(resumed), plain(job(run / "whole", 8, starts_frozen, change)))


def test_a_roll_back_undoes_a_freeze(run):
    state = job(run, 4, False, freeze)
    CheckpointManager(run).restore(state, 2)
    assert state["model"][0].weight.requires_grad and state["scale"].requires_grad


@pytest.mark.parametrize("looks_first", [False, True])
def test_a_script_that_now_starts_with_another_flag_has_its_way(run, looks_first):
    def before(manager, state):
        if looks_first:
            manager.restore(state)
        state["model"][0].requires_grad_(False)
        manager.restore(state)

    first = job(run, 4, False)
    for total in (6, 8):
        with quietly():
            state = job(run, total, False, before=before)
        assert not state["model"][0].weight.requires_grad
        assert torch.equal(state["model"][0].weight, first["model"][0].weight)


def test_without_a_record_the_flags_stay(manager):
    manager.save(1, {"model": nn.Linear(2, 2).requires_grad_(False)})
    manager.save(2, {"model": nn.Linear(2, 2).state_dict()})
    for step in (1, 2):
        for flag in (True, False):
            manager.restore({"model": (model := nn.Linear(2, 2).requires_grad_(flag))}, step)
            assert model.weight.requires_grad == flag


class Moments:
    def __init__(self, count=0):
        self.count, self.mean, self.seen = count, torch.full((2,), float(count)), torch.zeros(count)
        self.inner, self.parent = Slotted(count), self


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class WithHandle:
    def __init__(self, count):
        self.count, self.handle = count, print

    def __getstate__(self):
        return {"count": self.count}

    def __setstate__(self, state):
        self.count = state["count"]


@dataclasses.dataclass
class Environment:
    moments: Moments


@pytest.mark.parametrize("place", [lambda value: value, lambda value: {"a": [value]}, Environment])
def test_an_object_of_an_allowed_class_is_filled_in_place(manager, place):
    moments, other = Moments(), WithHandle(0)
    mean, inner = moments.mean, moments.inner
    with torch.serialization.safe_globals([Moments, Slotted, WithHandle]):
        manager.save(1, {"moments": place(Moments(3)), "other": WithHandle(4)})
        manager.restore({"moments": place(moments), "other": other})
    assert (moments.count, mean.tolist(), len(moments.seen), inner.value) == (3, [3, 3], 3, 3)
    assert moments.mean is mean and moments.inner is inner and moments.parent is moments
    assert (other.count, other.handle) == (4, print)


@pytest.mark.parametrize("name", ["model", "net"])
def test_only_a_restore_of_the_weights_rewinds_the_generators(manager, name):
    def draw():
        return random.random(), np.random.rand(), torch.rand(1).item()

    state = {name: nn.Linear(2, 2), "config": {"width": 2}, "mean": torch.ones(1)}
    manager.save(1, state)
    after_the_save = draw()
    with quietly():
        manager.restore({"config": {}, "mean": torch.zeros(1)})
        assert all(now != then for now, then in zip(draw(), after_the_save, strict=True))
        manager.restore({name: state[name]})
    assert draw() == after_the_save


@pytest.mark.parametrize("strict", [True, False])
def test_an_optimizer_that_has_lost_the_models_parameters_is_refused(manager, strict):
    manager.save(1, make_state(steps=1))
    state = make_state(seed=1)
    state["model"][3] = nn.Linear(8, 2)
    before = plain(state)
    with pytest.raises(StateMismatchError, match=r"held model\.3\.weight, model\.3\.bias at the save"):
        manager.restore(state, strict=strict)
    assert_same(plain(state), before)


def test_an_optimizer_without_its_model_or_with_master_weights_is_not(manager):
    manager.save(1, saved := make_state(steps=1))
    state = make_state(seed=1)
    with quietly():
        manager.restore({"optimizer": state["optimizer"]})
    manager.restore({**state, "model": state["model"].state_dict()})
    assert_same(state["optimizer"].state_dict(), saved["optimizer"].state_dict())
    for each in (saved, state):
        each["optimizer"] = torch.optim.SGD([parameter.detach().clone() for parameter in each["model"].parameters()])
    manager.save(2, saved)
    assert manager.restore(state).step == 2


@pytest.mark.parametrize("name", ["model", "net"])
def test_a_lenient_restore_in_which_no_weight_matches_is_refused(manager, name):
    manager.save(1, {"model": (saved := nn.Sequential(nn.Linear(2, 2))), "seen": 5})
    state = {name: nn.Linear(2, 2), "seen": 0}
    with pytest.raises(StateMismatchError, match=f"no key of state.'{name}'. is in the checkpoint"):
        manager.restore(state, strict=False)
    assert state["seen"] == 0
    longer = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    with pytest.warns(CheckpointWarning, match="keep their present values"):
        manager.restore({"model": longer, "seen": 0, "ema": nn.Linear(2, 2)}, strict=False)
    assert torch.equal(longer[0].weight, saved[0].weight)


def test_keys_that_a_load_hook_converts_are_restored_with_their_optimizer(manager):
    def build(normalize, seed):
        state = make_state(seed)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            normalize(state["model"][0])
        optimizer = torch.optim.AdamW(state["model"].parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 9)
        return {"optimizer": optimizer, "model": state["model"], "scheduler": scheduler}

    train(old := build(nn.utils.weight_norm, 0), 2)
    manager.save(2, old)
    train(old, 2)
    manager.restore(new := build(nn.utils.parametrizations.weight_norm, 1))
    train(new, 2)
    assert torch.equal(new["model"][0].parametrizations.weight.original1, old["model"][0].weight_v)


def test_a_load_hook_may_read_the_values_that_it_converts(manager):
    def convert(module, state, prefix, *others):
        state["weight"] = state.pop("packed") * state.pop("scale").item()

    manager.save(1, {"model": {"packed": torch.ones(2, 2), "scale": torch.tensor(3.0)}})
    (model := nn.Linear(2, 2, bias=False)).register_load_state_dict_pre_hook(convert)
    manager.restore({"model": model})
    assert model.weight.tolist() == [[3, 3], [3, 3]]


def test_a_post_hook_runs_even_if_every_tensor_is_filled_in_place(manager):
    manager.save(1, {"model": (saved := nn.Sequential(nn.Linear(1, 1)))})
    model, seen = nn.Sequential(nn.Linear(1, 1)), []
    model[0].register_load_state_dict_post_hook(lambda module, keys: seen.append(module.bias.item()))
    manager.restore({"model": model})
    assert seen == [saved[0].bias.item()]


@pytest.mark.parametrize("name", ["model", "teacher"])
def test_a_partly_gathered_model_is_refused_and_a_gathered_one_is_not(manager, name):
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
    for parameter in model.parameters():
        parameter.ds_shape = parameter.shape
    manager.save(1, {name: model})
    model[0].weight.data = torch.empty(0)
    with pytest.raises(UnsupportedStateError, match=r"ZeRO-3's placeholders for 0\.weight,.*ckptkit\.Files\("):
        manager.save(2, {name: model})
    assert [each.step for each in manager.checkpoints()] == [1]


@pytest.mark.parametrize("name", ["cfg", "hyper"])
def test_a_changed_dict_warns_whatever_it_is_called_and_its_progress_does_not(manager, name):
    def start(rate):
        manager.restore(state := {name: {"rate": rate, "seen": 0, "last": deque()}})
        state[name]["seen"] += 1
        manager.save(state[name]["seen"], state)

    start(0.1)
    start(0.1)
    with pytest.warns(CheckpointWarning, match=r"rate is 0\.1 again, not 0\.5"):
        start(0.5)
