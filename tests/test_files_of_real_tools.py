"""The manual's recipes for `Files`, with the real tools: a run that was resumed ends like an unbroken one."""

import os
import random

import numpy as np
import pytest

import ckptkit
from tests.ranks import on_ranks
from tests.support import assert_same, command
from tests.test_recipes import RECIPES


def run_recipe(rank, size, directory, script, total, result):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", DS_ACCELERATOR="cpu")
    os.makedirs(directory, exist_ok=True)
    os.chdir(directory)
    random.seed(rank), np.random.seed(rank)
    if "import deepspeed" in script:
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it takes minutes to compile, and gloo will do
    assert script.count(", 100):") == 1
    exec(script.replace(", 100):", f", {total}, every=2):"), variables := {})
    return eval(result, variables)


def resume(tmp_path, size, script, result):
    """What the expression `result` gives on each rank, which must be the same as after an unbroken run."""
    unbroken = on_ranks(size, run_recipe, size, tmp_path / "unbroken", script, 7, result)
    ends = [on_ranks(size, run_recipe, size, tmp_path / "resumed", script, total, result) for total in (3, 7)]
    assert None not in unbroken
    assert_same(ends[-1], unbroken)
    with pytest.raises(AssertionError):
        assert_same(ends[0], unbroken)
    return unbroken


def runs_are_equal(tmp_path):
    status, output, errors = command("diff", tmp_path / "unbroken/runs/recipe", tmp_path / "resumed/runs/recipe")
    assert status == 0, output + errors


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "result"),
    [
        ("Accelerate's save_state", "dict(accelerator.unwrap_model(model).state_dict())"),
        ("FSDP1", "{name: each.clone() for name, each in model.state_dict().items()}"),
    ],
)
def test_torchs_own_and_accelerate(tmp_path, name, result):
    weights, _ = resume(tmp_path, 2, RECIPES[name], result)
    runs_are_equal(tmp_path)
    assert_same(sorted(ckptkit.load_weights(tmp_path / "resumed/runs/recipe").items()), sorted(weights.items()))


@pytest.mark.tools
@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed(tmp_path, stage):
    pytest.importorskip("deepspeed")
    script = RECIPES["DeepSpeed"].replace('"stage": 3', f'"stage": {stage}')
    ends = resume(tmp_path, 2, script, "[getattr(p, 'ds_tensor', p).detach().clone() for p in model.parameters()]")
    runs_are_equal(tmp_path)
    if stage == 2:
        assert_same(list(ckptkit.load_weights(tmp_path / "resumed/runs/recipe").values()), ends[0])
    else:
        with pytest.raises(ckptkit.UnsupportedStateError, match="zero_to_fp32"):
            ckptkit.load_weights(tmp_path / "resumed/runs/recipe")


@pytest.mark.tools
def test_stable_baselines3(tmp_path):
    pytest.importorskip("stable_baselines3")
    resume(tmp_path, 1, RECIPES["stable-baselines3"], "dict(agent.policy.state_dict())")


def save_nan_in_the_optimizer(rank, directory, script, optimizer):
    poison = f"""
    if step == 3 and torch.distributed.get_rank() == 1:
        next(each["exp_avg"] for each in {optimizer}.state.values() if each["exp_avg"].numel()).fill_(torch.nan)
"""
    with pytest.warns(ckptkit.CheckpointWarning, match="step 3 has NaN"):
        return run_recipe(rank, 2, directory, script.rstrip() + poison, 3, "[c.has_nan for c in manager.checkpoints()]")


@pytest.mark.slow
def test_nan_in_another_ranks_shard_of_the_optimizer_is_found(tmp_path):
    assert on_ranks(2, save_nan_in_the_optimizer, tmp_path, RECIPES["FSDP1"], "optimizer") == [[False, True]] * 2


@pytest.mark.tools
def test_nan_in_deepspeeds_optimizer_is_found(tmp_path):
    pytest.importorskip("deepspeed")
    assert on_ranks(2, save_nan_in_the_optimizer, tmp_path, RECIPES["DeepSpeed"], "optimizer") == [[False, True]] * 2
