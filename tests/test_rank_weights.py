"""`load_weights` of a model whose ranks had different weights under the same names."""

import pytest
import torch

import ckptkit
from tests.ranks import on_ranks
from tests.support import assert_same, make_model


def save_and_load(rank, run):
    model, other = make_model(rank), make_model(9)
    with ckptkit.CheckpointManager(run) as manager:
        manager.save(1, {"model": ckptkit.PerRank(model), "expert": ckptkit.PerRank(make_model(rank + 2))})
    ckptkit.load_weights(run, other)
    assert_same(other.state_dict(), model.state_dict())
    assert_same(ckptkit.load_weights(run, entry="expert"), make_model(rank + 2).state_dict())


@pytest.mark.slow
def test_each_rank_gets_its_own_and_one_process_gets_rank_0s(run):
    on_ranks(2, save_and_load, run)
    with pytest.warns(ckptkit.CheckpointWarning, match="differed between ranks"):
        assert torch.equal(ckptkit.load_weights(run)["0.weight"], make_model(0)[0].weight)
