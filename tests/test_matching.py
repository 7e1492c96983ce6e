"""What `restore` fills in place, writes back and refuses."""

from argparse import Namespace
from collections import Counter, deque

import numpy as np
import pytest
import torch
from torch import nn

from ckptkit import CheckpointError, CheckpointWarning, StateMismatchError
from tests.support import assert_same, make_model, make_state, plain


def test_mutable_values_are_filled_in_place_and_others_written_back(manager):
    def build(n):
        return {
            "tensor": torch.full((2,), n),
            "parameter": nn.Parameter(torch.full((2,), n * 1.0)),
            "array": np.full(2, n),
            "history": [torch.tensor(n)] * n,
            "window": deque(range(n), 5),
            "seen": set(range(n)),
            "counts": Counter({n: n, "always": n}),
            "args": Namespace(rate=n),
            "nested": {"models": (make_model(n), n)},
            "number": n,
        }

    for step, (saved, live) in enumerate([(3, 1), (1, 3)]):
        manager.save(step, build(saved))
        state = build(live)
        originals, model = dict(state), state["nested"]["models"][0]
        manager.restore(state)
        assert [name for name in state if state[name] is not originals[name]] == ["number"]
        assert state.pop("nested")["models"] == (model, saved)
        assert_same(model.state_dict(), make_model(saved).state_dict())
        assert_same(state, {name: value for name, value in build(saved).items() if name != "nested"})


def test_placeholders_that_cannot_take_the_value_are_replaced(manager):
    zero, empty = torch.tensor(0), []
    saved = {
        "a": torch.tensor(1),
        "b": torch.tensor(2),
        "sum": torch.tensor(0.5),
        "queue": torch.ones(3),
        "x": [1],
        "y": [2],
    }
    state = {"a": zero, "b": zero, "sum": torch.tensor(0), "queue": torch.empty(0), "x": empty, "y": empty}
    manager.save(1, saved)
    manager.restore(state)
    assert_same(state, saved)


def test_a_models_state_dict_is_a_working_target(manager):
    manager.save(1, {"model": make_model(1)})
    model = make_model(2)
    manager.restore({"model": model.state_dict()})
    assert_same(model.state_dict(), make_model(1).state_dict())


def test_a_wrong_model_gives_every_difference_and_changes_nothing(manager):
    manager.save(1, make_state(steps=1))
    manager.save(2, make_state(steps=2))
    state = make_state(seed=1, width=9, steps=1)
    del state["model"][3]
    state["model"].add_module("head", nn.Linear(9, 2))
    before, generator = plain(state), torch.get_rng_state()
    with pytest.raises(StateMismatchError) as caught:
        manager.restore(state)
    _, missing, unexpected, misshapen, different = str(caught.value).splitlines()
    assert different.startswith("  different: state['optimizer'] held model.3.weight, model.3.bias at the save")
    assert missing.startswith("  missing: model.head.weight; model.head.bias")
    assert unexpected.startswith("  unexpected: model.3.weight; model.3.bias")
    assert misshapen.startswith("  misshapen: model.0.weight is (8, 4) in the checkpoint and (9, 4) here")
    assert_same((plain(state), torch.get_rng_state()), (before, generator))
    with pytest.raises(StateMismatchError, match="misshapen"):
        manager.restore(state, strict=False)
    manager.save(3, state)


def test_missing_and_unclaimed_entries(manager):
    manager.save(1, {"a": 1, "b": 2})
    state = {"a": 0, "c": 0}
    with pytest.raises(StateMismatchError, match=r"missing: state\['c'\]"):
        manager.restore(state)
    assert state == {"a": 0, "c": 0}
    with pytest.warns(CheckpointWarning) as caught:
        manager.restore(state, strict=False)
    assert [str(warning.message)[-10:] for warning in caught] == ["state['c']", "state['b']"]
    assert state == {"a": 1, "c": 0}


def regrouped(state):
    parameters = list(state["model"].parameters())
    return torch.optim.AdamW([{"params": parameters[:2]}, {"params": parameters[2:]}])


@pytest.mark.parametrize(
    ("entry", "replacement", "cause"),
    [
        ("optimizer", lambda state: state["optimizer"].state_dict(), "would restore nothing"),
        ("optimizer", lambda state: torch.optim.SGD(state["model"].parameters()), "SGD here, and AdamW"),
        ("optimizer", regrouped, "2 parameter groups here"),
        ("optimizer", lambda state: torch.optim.AdamW(make_model(width=3).parameters()), "misshapen"),
        ("optimizer", lambda state: state["model"], "module here"),
        ("optimizer", lambda state: None, "None here"),
        ("scheduler", lambda state: torch.optim.lr_scheduler.StepLR(state["optimizer"], 1), "StepLR here.*MultiStepLR"),
        ("tokens", lambda state: nn.Linear(1, 1), "module here"),
        ("tokens", lambda state: nn.Parameter(torch.ones(1)), "Parameter here"),
    ],
)
def test_another_kind_of_object_is_refused_before_anything_changes(manager, entry, replacement, cause):
    manager.save(1, make_state(steps=1))
    state = make_state(seed=1)
    state[entry] = replacement(state)
    with pytest.raises(StateMismatchError, match=cause):
        manager.restore(state)
    assert_same(state["model"].state_dict(), make_model(1).state_dict())


@pytest.mark.parametrize(("kind", "width", "cause"), [("SGD", 8, "has no dampening"), ("AdamW", 3, "misshapen")])
def test_a_bare_optimizer_state_dict_is_checked_too(manager, kind, width, cause):
    manager.save(1, {"optimizer": make_state(steps=1)["optimizer"].state_dict()})
    with pytest.raises(StateMismatchError, match=cause):
        manager.restore({"optimizer": getattr(torch.optim, kind)(make_model(width=width).parameters())})


def test_a_change_of_precision_warns(manager):
    manager.save(1, {"model": make_model()})
    with pytest.warns(CheckpointWarning, match="float32 to torch.bfloat16"):
        manager.restore({"model": make_model().bfloat16()})


@pytest.mark.parametrize("error", [ValueError("no"), KeyboardInterrupt()])
def test_after_a_failed_load_state_dict_saving_waits_for_a_good_restore(manager, error):
    class Fussy:
        failing = True

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            if self.failing:
                raise error

    state = make_state() | {"data": Fussy()}
    manager.save(1, state)
    with pytest.raises((StateMismatchError, KeyboardInterrupt)) as caught:
        manager.restore(state)
    assert caught.value is error or ("state['data']" in str(caught.value) and caught.value.__cause__ is error)
    with pytest.raises(CheckpointError, match="restore again"):
        manager.save(2, state)
    state["data"].failing = False
    manager.restore(state)
    assert manager.save(2, state).step == 2
