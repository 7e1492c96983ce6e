"""Every element of a replicated tensor is compared between the ranks, at every save."""

import threading
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import ckptkit
from ckptkit import CheckpointManager, UnsupportedStateError
from ckptkit.engine.saving import plan, protocol
from ckptkit.run.records import read_manifest
from ckptkit.storage.local import LocalStorage
from tests.ranks import on_ranks
from tests.support import assert_same, plain, step_dirs


def build():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(200, 200) for _ in range(3)))
    model[1].weight.data = model[1].weight.data.T
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(200)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


@contextmanager
def one_bit_flipped(tensor, here):
    bits = tensor.detach().view(torch.int32)
    bits[7, 11] ^= int(here)
    yield
    bits[7, 11] ^= int(here)


def corrupt_one_element(rank, run):
    plan.SMALLEST_SHARE = 1  # so that each rank writes some of these tensors, and not others
    state, manager = build(), CheckpointManager(run)
    model, moments = state["model"], state["optimizer"].state
    tensors = {"0.weight": model[0].weight, "1.weight": model[1].weight}
    tensors["optimizer/model.2.weight/exp_avg_sq"] = moments[model[2].weight]["exp_avg_sq"]
    manager.save(1, state)
    for save in (manager.save, lambda *arguments: manager.save_async(*arguments).result()):
        for name, tensor in tensors.items():
            for culprit in range(3):
                message = f"{name} should be the same on every rank, and differ on rank {culprit}[.]"
                with one_bit_flipped(tensor, rank == culprit), pytest.raises(UnsupportedStateError, match=message):
                    save(2, state)
    with one_bit_flipped(model[0].weight, rank == 0), pytest.raises(UnsupportedStateError, match="differ on rank 0"):
        next(CheckpointManager(run.with_name("loop")).steps(state, 9, every=1))
    assert step_dirs(run) == ["step-00000001"]
    train_on_before_the_verdict(rank, manager, state)
    differ_where_rank_0_has_nothing(rank, run.with_name("stages"))


def differ_where_rank_0_has_nothing(rank, run):
    """Experts may do so. Each rank's is saved, and they are not taken for one model."""
    torch.manual_seed(0)
    manager, layer = CheckpointManager(run), nn.Linear(200, 200)
    state = {"model": nn.ModuleDict({"last" if rank else "first": layer})}
    assert read_manifest(LocalStorage(), manager.save(1, state).path).rank_specific == ()
    with one_bit_flipped(layer.weight, rank == 2):
        assert read_manifest(LocalStorage(), manager.save_async(2, state).result().path).rank_specific == ("model",)


def train_on_before_the_verdict(rank, manager, state):
    """What counts is the state at the call, however late the save's thread looks at it."""
    has_trained, write, held = threading.Event(), protocol.write_and_commit, []

    def write_later(*arguments):
        held.append(has_trained.wait(60))
        return write(*arguments)

    protocol.write_and_commit, expected = write_later, plain(state)
    future = manager.save_async(2, state)
    for parameter in state["model"].parameters():
        parameter.data.add_(rank + 1)
        state["optimizer"].state[parameter]["exp_avg"].add_(rank + 1)
    has_trained.set()
    assert future.result().step == 2 and held == [True]
    manager.restore(state)
    assert_same(plain(state), expected)


def test_one_flipped_bit_on_any_rank_fails_any_save_and_training_on_does_not(run):
    on_ranks(3, corrupt_one_element, run)
    assert ckptkit.verify(run).ok
