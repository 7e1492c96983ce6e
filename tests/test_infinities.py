"""Parameters that gain infinities: what is recorded, which checkpoints stay, and when a resume falls back."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ckptkit import CheckpointManager, CheckpointWarning, Last, Mirror
from ckptkit.engine.tensors.nan import count_infinities, is_finite
from ckptkit.run.formats import manifest
from ckptkit.state.devices.memory import DTYPES
from tests import fixtures, test_sharding
from tests.proofs.scenarios import quietly
from tests.ranks import on_ranks
from tests.support import command, steps_of


def build():
    model = nn.ParameterDict({name: torch.zeros(30) for name in "abcdefgh"})
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    for parameter in model.parameters():
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros(30)
    return {"model": model, "optimizer": optimizer}


def add_infinity(tensor):
    tensor.data[int(tensor.isinf().sum())] = -math.inf


def momentum(state):
    return state["optimizer"].state[state["model"]["a"]]["momentum_buffer"]


def job(run, steps, gains, **options):
    """Resume, and save these steps. `gains` names the parameters that gain an infinity at each."""
    state = build()
    with CheckpointManager(run, **{"keep": Last(1), **options}) as manager:
        manager.restore(state)
        for step in steps:
            for name in gains.get(step, ""):
                add_infinity(state["model"][name])
            assert not manager.save(step, state).has_nan
    return steps_of(CheckpointManager(run))


def record_of(checkpoint):
    return manifest.parse(Path(checkpoint.path, "manifest.json").read_bytes()).infinities


def at_each(steps, name):
    return dict.fromkeys(steps, name)


@pytest.mark.parametrize(
    ("gains", "kept"),
    [
        pytest.param({3: "a"}, [2], id="an overflow"),
        pytest.param({1: "a"}, [], id="a mask from the start"),
        pytest.param({1: "a", 6: "a"}, [5], id="an overflow in a masked parameter"),
        pytest.param({2: "a", 6: "b"}, [1, 5], id="a mask and later an overflow"),
        pytest.param({2: "a", 5: "b", 6: "c", 7: "d", 8: "de"}, [1, 4, 7], id="an overflow that spreads"),
        pytest.param(at_each(range(2, 13), "a"), [1, 11], id="pruning at every save"),
        pytest.param(at_each(range(2, 13, 2), "a"), [1, 11], id="pruning at every other save"),
        pytest.param(dict(enumerate("abcdefgh", 2)), [1, 8], id="pruning layer by layer"),
        pytest.param(at_each(range(2, 13), "a") | {6: "ab"}, [1, 5, 11], id="an overflow amid pruning"),
    ],
)
def test_the_last_checkpoint_from_before_stays_through_saves_and_resumes(run, gains, kept):
    for steps in (range(1, 6), range(6, 8), range(8, 13)):
        found = job(run, steps, gains)
    assert found == [*kept, 12]
    assert command("prune", run, "--last", "1", "--yes")[0] == 0
    assert steps_of(CheckpointManager(run)) == [*kept, 12]


def test_it_stays_in_a_mirror_also_when_the_directory_is_lost(run, tmp_path):
    mirror = Mirror(tmp_path / "far", keep=Last(1))
    job(run, range(1, 7), {3: "a"})
    job(run, [7], {}, mirror=mirror)
    shutil.rmtree(run)
    job(run, range(8, 11), {}, mirror=mirror)
    assert steps_of(CheckpointManager(tmp_path / "far")) == [2, 10]


def test_it_stays_when_nan_follows_and_goes_after_a_roll_back(run):
    job(run, range(1, 6), {3: "a"})
    state, manager = build(), CheckpointManager(run, keep=Last(1))
    manager.restore(state)
    state["model"]["a"].data.fill_(math.nan)
    with pytest.warns(CheckpointWarning, match="has NaN"):
        manager.save(6, state)
    assert steps_of(manager) == [2, 5, 6]
    manager.restore(state, 2)
    for step in (7, 8):
        manager.save(step, state)
    assert steps_of(manager) == [8]


def test_it_stays_when_its_step_is_saved_again(run):
    state, manager = build(), CheckpointManager(run, keep=Last(1))
    first = manager.save(1, state)
    add_infinity(state["model"]["a"])
    for step in (1, 2):
        last = manager.save(step, state)
    assert manager.checkpoints() == [first, last]


def test_it_stays_whole_beside_weights_only_saves(run):
    state, manager = build() | {"critic": nn.Linear(1, 1)}, CheckpointManager(run, keep=Last(1))
    manager.save(1, state)
    manager.save(2, state, weights_only=True)
    add_infinity(state["critic"].bias)
    manager.save(3, state)
    manager.save(4, state, weights_only=True)
    assert [(each.step, each.weights_only) for each in manager.checkpoints()] == [(1, False), (3, False), (4, True)]


def test_a_resume_falls_back_once_the_optimizer_is_not_finite_either(run):
    job(run, [1, 2], {2: "a"})
    state, manager = build(), CheckpointManager(run, keep=Last(1))
    assert manager.restore(state).step == 2
    add_infinity(momentum(state))
    for step in (3, 4):
        with pytest.warns(CheckpointWarning, match="overflowed in a and in the optimizer's state"):
            manager.save(step, state)
    with pytest.warns(CheckpointWarning, match="using step 2 instead"):
        assert manager.restore(state).step == 2
    assert steps_of(manager) == [1, 2, 4]


@pytest.mark.parametrize("has_mask", [False, True])
def test_infinities_in_the_optimizer_or_a_buffer_are_no_gain(run, has_mask):
    state, manager = build(), CheckpointManager(run, keep=Last(1))
    state["model"].register_buffer("bound", torch.zeros(3))
    if has_mask:
        add_infinity(state["model"]["a"])
    for step in (1, 2, 3):
        assert not manager.save(step, state).has_nan
        add_infinity(momentum(state))
        add_infinity(state["model"].bound)
    assert steps_of(manager) == [3]


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_with_no_record_stays_and_causes_no_fallback(run, version):
    shutil.copytree(fixtures.DIRECTORY / f"format-{version}" / "one-process", run)
    state, manager = fixtures.build(False), CheckpointManager(run, keep=Last(1))
    with quietly():  # of the learning rate
        assert record_of(manager.restore(state)) is None
    parameter = next(state["model"].parameters())
    parameter.data.view(-1)[0] = state["optimizer"].state[parameter]["exp_avg"].view(-1)[0] = math.inf
    for step in (8, 9, 10):
        assert not manager.save(step, state).has_nan
    assert steps_of(manager) == [7, 10]


def overflow_on_ranks(rank, root):
    for layout in ("fsdp", "zero"):
        state, manager = test_sharding.build(layout, 0), CheckpointManager(root / layout, keep=Last(1))
        test_sharding.train(state, 1)
        first, *_, last = state["model"].parameters()
        local(first).view(-1)[0] = math.inf
        assert list(record_of(manager.save(1, state)).counts.values()) == [2 if layout == "fsdp" else 1]
        manager.save(2, state)
        local(last).fill_(math.inf)  # under FSDP2, rank 1 has none of it
        manager.save(3, state)
        if rank == 1:
            moments = getattr(state["optimizer"], "optim", state["optimizer"]).state
            local(next(iter(moments.values()))["exp_avg"]).view(-1)[0] = math.inf
        with pytest.warns(CheckpointWarning, match=r"overflowed in 4\.bias and"):
            manager.save(4, state)
        assert steps_of(manager) == [2, 3, 4]


def local(tensor):
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()


@pytest.mark.filterwarnings("ignore:.*saved on 2 ranks:ckptkit.CheckpointWarning")
def test_fsdp2_shards_and_zero_partitions_count_as_one_whatever_the_layout(tmp_path):
    on_ranks(2, overflow_on_ranks, tmp_path)
    state, manager = test_sharding.build("plain", 0), CheckpointManager(tmp_path / "fsdp")
    before = record_of(manager.restore(state, 3))
    after = record_of(manager.save(5, state))
    assert (after.counts, after.before, after.has_grown) == (before.counts, before.before, False)


def test_infinities_are_counted_across_blocks_and_beside_nan(manager):
    weights = torch.ones(3_000_000)
    weights[[0, 2_096_127, 2_096_128, 2_999_999]] = torch.tensor([1, -1, 1, -1]) * math.inf
    state = {"model": {"w": weights, "half": torch.tensor([math.inf, math.nan, 1]).bfloat16(), "finite": torch.ones(2)}}
    with pytest.warns(CheckpointWarning, match="has NaN in half:"):
        assert record_of(manager.save(1, state)).counts == {"w": 4, "half": 1}


@pytest.mark.parametrize("name", [name for name, dtype in DTYPES.items() if dtype.is_floating_point])
def test_the_scan_agrees_with_torch(name):
    size = DTYPES[name].itemsize
    tops = np.arange(256 ** min(size, 2), dtype=f"u{size}")
    patterns = tops << 8 * max(0, size - 2)
    values = torch.from_numpy(patterns).view(DTYPES[name]).double()
    assert count_infinities(patterns.data, name) == values.isinf().sum()
    assert is_finite(patterns[values.isfinite().numpy()].data, name)
    assert not any(is_finite(np.array([0, each], patterns.dtype).data, name) for each in patterns[~values.isfinite()])


@pytest.mark.parametrize("change", [{"counts": {"a": -1}}, {"before": {"first": "1"}}, {"gained": None}])
def test_a_malformed_record_is_damage(run, change):
    job(run, [1, 2], {2: "a"})
    path = run / "step-00000002" / "manifest.json"
    body = json.loads(path.read_bytes())["manifest"]
    body["infinities"] |= change
    path.write_bytes(manifest.seal(json.dumps(body).encode()))
    with pytest.warns(CheckpointWarning, match="damaged.*using step 1 instead"):
        CheckpointManager(run).restore(build())
