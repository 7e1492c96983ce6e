"""Long lists of numbers are packed into tensors, and lists that share their children are refused."""

import math
from argparse import Namespace
from collections import deque
from pathlib import Path

import pytest
import torch
from torch import nn

import ckptkit
from ckptkit import CheckpointManager, UnsupportedStateError
from ckptkit.state import packing
from tests.proofs.test_parsers import bounded
from tests.ranks import on_ranks
from tests.support import assert_same, command, flip_bit, tensor_range

FLOATS = [index / 7 for index in range(3 * packing.SHORTEST + 5)]
INTS = [-(2**63), 2**63 - 1, *range(2 * packing.SHORTEST)]

LISTS = {
    "floats": [*FLOATS, math.nan, -math.inf, -0.0],
    "ints": INTS,
    "a tuple": tuple(INTS),
    "a deque": deque(FLOATS, 100_000),
    "others among them": [0, *FLOATS, None, torch.ones(2), b"x" * 999, *INTS, 2**63, *INTS, True],
    "bools": [True] * packing.SHORTEST,
}


@pytest.mark.parametrize("name", LISTS)
@pytest.mark.parametrize("save", ["save", "save_async"])
def test_they_come_back_exactly(manager, name, save):
    saved = {"model": nn.Linear(1, 1), "history": LISTS[name]}
    getattr(manager, save)(1, saved)
    live = deque([1.0], 100_000) if name == "a deque" else type(LISTS[name])([1.0])
    state = {"model": saved["model"], "history": live}
    assert not manager.restore(state).has_nan
    assert state["history"] is live or name == "a tuple"
    assert_same(state["history"], LISTS[name])
    assert_same(manager.load()["history"], LISTS[name])


def test_a_list_of_several_runs_stays_out_of_the_tree_and_is_copied_before_training_goes_on(manager):
    history = list(range(1_200_000))
    future = manager.save_async(1, {"history": history})
    history.reverse()
    assert Path(future.result().path, "state.json").stat().st_size < 20_000
    manager.restore({"history": history})
    assert history == list(range(1_200_000))


class History:
    def __init__(self, values):
        self.values = values

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


def test_an_object_an_optimizer_and_a_new_key_get_real_lists(manager):
    def build(values):
        optimizer = torch.optim.SGD([{"params": [nn.Parameter(torch.ones(1))], "rates": values}])
        return {
            "object": History(values),
            "optimizer": optimizer,
            "new": {"a": values} if values else {},
            "none": values or None,
        }

    manager.save(1, build(FLOATS))
    manager.restore(state := build([]))
    found = [state["object"].values, state["optimizer"].param_groups[0]["rates"], state["new"]["a"], state["none"]]
    assert_same(found, [FLOATS] * 4)


def test_damage_to_the_numbers_causes_a_fallback(manager):
    manager.save(1, {"history": INTS})
    path = Path(manager.save(2, {"history": FLOATS}).path, "state.safetensors")
    flip_bit(path, tensor_range(path, "history/0")[0])
    with pytest.warns(ckptkit.CheckpointWarning, match="damaged"):
        assert manager.restore(state := {"history": []}).step == 1
    assert state == {"history": INTS}


def test_the_commands_follow_them(manager, tmp_path):
    first, second = (manager.save(step, {"history": [*FLOATS, float(step)]}).path for step in (1, 2))
    assert command("inspect", first)[0] == 0
    assert [command("diff", first, other)[0] for other in (first, second)] == [0, 1]
    torch.save({"model": {"w": torch.ones(1)}, "history": FLOATS}, tmp_path / "old.pt")
    assert command("import", tmp_path / "old.pt", tmp_path / "new", "--step=1")[0] == 0
    assert CheckpointManager(tmp_path / "new").load()["history"] == FLOATS


def each_rank_keeps_its_own(rank, run):
    saved = {"same": FLOATS, "own": [*INTS, rank]}
    with CheckpointManager(run) as manager:
        manager.save(1, saved)
        manager.restore(state := {"same": [], "own": []})
    assert state == saved


@pytest.mark.slow
def test_each_rank_keeps_its_own(run):
    on_ranks(2, each_rank_keeps_its_own, run)


def doubled(wrap=lambda inner: [inner, inner]):
    value = [1]
    for _ in range(40):
        value = wrap(value)
    return value


class Holder:
    def state_dict(self):
        return {"tree": doubled()}

    def load_state_dict(self, state):
        raise AssertionError


SHARING = {
    "lists": doubled,
    "dicts": lambda: doubled(lambda inner: {"a": inner, "b": inner}),
    "in a namespace": lambda: Namespace(tree=doubled(lambda inner: (inner, inner))),
    "in an object": Holder,
    "wide": lambda: [[0] * 100_000] * 100_000,
}


@pytest.mark.parametrize("name", SHARING)
@pytest.mark.parametrize(
    "call", [lambda manager, state: manager.save(1, state), lambda manager, state: next(manager.steps(state, 5))]
)
def test_containers_that_repeat_without_end_are_refused_quickly(manager, name, call):
    state = {"value": SHARING[name]()}
    try:
        with bounded(), pytest.raises(UnsupportedStateError, match="holds the same lists or dicts in so many places"):
            call(manager, state)
    finally:
        state.clear()  # or the report of a failure would print it


def test_ordinary_sharing_is_saved(manager):
    manager.save(1, state := {"grid": [[(0, 0)] * 20] * 500})
    assert manager.load() == state
