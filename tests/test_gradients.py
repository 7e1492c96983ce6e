"""Gradients that wait for their optimizer are saved and restored, and no others."""

import json
import math
from pathlib import Path

import pytest
import torch
from torch import nn

import ckptkit
from ckptkit import CheckpointManager
from tests.support import assert_same, command, plain


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.body, self.rare = nn.Embedding(5, 4, sparse=True), nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, uses_rare=True):
        hidden = self.body(self.rows(torch.randint(5, (3,))))
        return self.rare(hidden) if uses_rare else hidden


def build(seed=0):
    torch.manual_seed(seed)
    model, critic = Net(), nn.Linear(4, 1)
    return {
        "model": model,
        "optimizer": torch.optim.Adam([*model.body.parameters(), *model.rare.parameters()], 0.1),
        "for_rows": torch.optim.SparseAdam(model.rows.parameters(), 0.1),
        "critic": critic,
        "for_critic": torch.optim.SGD(critic.parameters(), 0.1, momentum=0.9),
    }


def accumulating(step, model, optimizer, for_rows, **others):
    model().square().sum().backward()
    for each in (optimizer, for_rows) if step % 3 == 0 else ():
        each.step()
        each.zero_grad()


def zeroing_late(step, model, optimizer, for_rows, **others):
    if step % 3 == 1:
        model.zero_grad()
    model().square().sum().backward()
    for each in (optimizer, for_rows) if step % 3 == 0 else ():
        each.step()


def zeroing_in_place(step, model, optimizer, for_rows, **others):
    """Adam goes on moving a layer whose gradient is zero, and passes over one that has none."""
    model(uses_rare=step == 1).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    for_rows.zero_grad()


def out_of_phase(step, model, optimizer, critic, for_critic, **others):
    critic(model()).square().sum().backward()
    for each in [optimizer] * (step % 2 == 0) + [for_critic] * (step % 3 == 0):
        each.step()
        each.zero_grad()
    model.rows.zero_grad()


@pytest.mark.parametrize("body", [accumulating, zeroing_late, zeroing_in_place, out_of_phase])
def test_a_run_goes_on_exactly_from_any_step(manager, body):
    whole = build()
    for step in range(1, 7):
        body(step, **whole)
        (manager.save_async if step % 2 else manager.save)(step, whole)
    expected = plain(whole)
    for start in range(1, 6):
        for state in (build(1), whole):  # a new process, and a roll-back over other gradients
            manager.restore(state, start)
            for step in range(start + 1, 7):
                body(step, **state)
            assert_same(plain(state), expected)
            body(7, **state)


def requires(checkpoint):
    return json.loads(Path(checkpoint.path, "manifest.json").read_bytes())["manifest"]["requires"]


@pytest.mark.parametrize("body", [zeroing_late, zeroing_in_place])
def test_used_and_zeroed_gradients_take_no_room(manager, body):
    state = build()
    for step in (1, 2, 3):
        body(step, **state)
    checkpoint = manager.save(3, state)
    assert requires(checkpoint) == [] and b"gradients" not in Path(checkpoint.path, "state.safetensors").read_bytes()


def test_an_overflow_in_a_gradient_is_no_nan_and_diff_sees_it(manager):
    state = build()
    accumulating(1, **state)
    first = manager.save(1, state)
    state["model"].body.bias.grad[0] = math.nan
    second = manager.save(2, state)
    assert requires(second) == ["gradients"] and not second.has_nan
    resumed = build(1)
    assert manager.restore(resumed).step == 2
    assert_same(resumed["model"].body.bias.grad, state["model"].body.bias.grad)
    status, output, _ = command("diff", first.path, second.path)
    assert status == 1 and "gradients" in output
    assert ckptkit.load_weights(second).keys() == state["model"].state_dict().keys()
    assert manager.load()["optimizer"].keys() == {"state", "param_groups"}


def test_a_live_gradient_keeps_its_address(manager):
    """A captured CUDA graph writes to it."""
    state = build()
    for step in (1, 2, 3):
        zeroing_late(step, **state)
        manager.save(step, state)
    gradient = state["model"].body.weight.grad
    for step in (3, 2):
        manager.restore(state, step)
        assert state["model"].body.weight.grad is gradient and bool(gradient.any()) == (step == 2)


@pytest.mark.slow
def test_a_compiled_step_stays_one_graph(run):
    model = nn.Linear(2, 2)
    state = {"model": model, "optimizer": (optimizer := torch.optim.SGD(model.parameters(), 0.1))}
    manager, graphs = CheckpointManager(run), []
    model(torch.ones(2)).sum().backward()
    before = model.bias.detach().clone()
    torch.compile(lambda: optimizer.step(), backend=lambda graph, inputs: graphs.append(graph) or graph)()
    assert len(graphs) == 1 and torch.allclose(model.bias, before - 0.1)
    assert manager.save(1, state).step == 1


def test_a_nan_between_micro_batches_does_not_poison_every_resume(run):
    def job(bad_step=None):
        model = nn.Linear(4, 1)
        optimizer = torch.optim.AdamW(model.parameters())
        with CheckpointManager(run) as manager:
            for step in manager.steps({"model": model, "optimizer": optimizer}, 12, every=2, background=False):
                (model(torch.ones(4)).sum() * (math.nan if step == bad_step else 1)).backward()
                if step % 4 == 0:
                    optimizer.step(), optimizer.zero_grad()
        return model.weight

    with pytest.warns(ckptkit.CheckpointWarning, match="NaN"):
        assert job(bad_step=5).isnan().all()
    with pytest.warns(ckptkit.CheckpointWarning) as warnings:
        assert job().isfinite().all()
    assert any("goes on without them" in str(each.message) for each in warnings)
