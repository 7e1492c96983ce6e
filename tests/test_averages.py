"""`export --average`."""

import json
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from ckptkit import Best, CheckpointManager, Last
from tests import fixtures
from tests.support import assert_same, command, damage, run_python, tree_of


def weights(value):
    return {"model": {"w": torch.full((3,), float(value)), "count": torch.tensor(int(value))}}


def mean_of(run, *options):
    """The mean, the integer, and the warnings."""
    status, _, errors = command("export", run, out := run.parent / "mean.safetensors", "--force", *options)
    assert status == 0, errors
    return load_file(out)["w"][0].item(), load_file(out)["count"].item(), errors


def test_the_newest_or_the_best_with_integers_from_the_newest_of_them(run, tmp_path):
    with CheckpointManager(run, keep=[Last(1), Best("loss", "min", 9, weights_only=True)]) as manager:
        saved = [manager.save(step, weights(step), metrics={"loss": x}) for step, x in {1: 2, 2: 1, 4: 3, 8: 4}.items()]
    assert mean_of(run, "--average=2") == (6, 8, "")
    assert mean_of(run, "--average=1") == (8, 8, "")
    assert mean_of(run, "--average=2", "--best") == (1.5, 2, "")
    assert mean_of(run, "--average=2", "--best=loss:max") == (6, 8, "")
    report = json.loads(command("export", run, tmp_path / "out", "--average=2", "--best", "--json")[1])
    assert report["sources"] == [saved[1].path, saved[0].path]
    for arguments, cause in [
        ([run, "--average=5"], "has 4 good checkpoints to average, not 5"),
        ([run, "--average=2", "--step=4"], "not both"),
        ([run, "--average=0"], "range"),
        ([saved[0].path, "--average=2"], "takes a run's checkpoints"),
    ]:
        status, _, errors = command("export", arguments[0], tmp_path / "none", *arguments[1:])
        assert status == 2 and cause in errors and not tree_of(tmp_path / "none")


@pytest.mark.filterwarnings("ignore::ckptkit.CheckpointWarning")
def test_damage_and_nan_are_passed_over(manager, run, tmp_path):
    saved = {step: manager.save(step, weights(step)) for step in (1, 3, 5, 9)}
    manager.save(10, {"model": {"w": torch.full((3,), torch.nan), "count": torch.tensor(0)}})
    damage(saved[5])
    *result, errors = mean_of(run, "--average=2")
    assert result == [6, 9] and f"{saved[5].path} is damaged" in errors and "has NaN; using steps 3, 9" in errors
    assert command("export", run, tmp_path / "none", "--average=4")[0] == 1 and not tree_of(tmp_path / "none")


@pytest.mark.parametrize("options", [[], ["--best=loss:min"]])
def test_what_was_abandoned_is_in_no_mean(manager, run, tmp_path, options):
    state = weights(0)
    for step in (1, 8, 9, 3):
        if step == 3:
            manager.restore(state, 1)
        state["model"]["w"].fill_(step)
        manager.save(step, state, metrics={"loss": -step})
    assert mean_of(run, "--average=2", *options)[0] == 2
    assert command("export", run, tmp_path / "none", "--average=3", *options)[0] == 2


def test_every_dtype_and_tie_is_kept_and_the_sum_is_wider(manager, run, tmp_path):
    floats = [torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
    torch.manual_seed(0)
    frozen, states = torch.randn(50), []
    for step in range(7):
        state = {str(each): torch.randn(8, 8, dtype=each if each.is_complex else None).to(each).T for each in floats}
        state |= {
            f"lowest {each}": torch.tensor([torch.finfo(each).min, -torch.inf], dtype=each) for each in floats[1:4]
        }
        state |= {
            "frozen": frozen,
            "mask": torch.tensor([step == 6]),
            "none": torch.ones(0),
            "zero": torch.tensor(-0.0),
        }
        states.append(state | {"tied": state["torch.float32"]})
        manager.save(step, {"model": states[-1]})
    assert command("export", run, tmp_path / "out", "--average=7")[::2] == (0, "")
    result = load_file(path := tmp_path / "out/model.safetensors")
    with safe_open(path, "pt") as file:
        assert file.metadata()["tied"] == "torch.float32" and result.keys() == states[0].keys() - {"tied"}
    for dtype in floats:
        wide = torch.complex128 if dtype.is_complex else torch.float64
        exact, mean = torch.stack([each[str(dtype)].to(wide) for each in states]).mean(0), result.pop(str(dtype))
        assert mean.dtype == dtype
        torch.testing.assert_close(mean.to(wide), exact.to(dtype).to(wide), rtol=0, atol=1e-15)
    for name, tensor in result.items():
        assert_same(tensor, states[-1][name], name)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: state.pop("b"), "only one has b"),
        (lambda state: state.update(b=torch.ones(1)), "b is float32 [1] in one and float32 [2] in the other"),
        (lambda state: state.update(b=state["b"].half()), "b is float16 [2] in one"),
        (lambda state: state.update(b=state["a"]), "b is tied to a in only one"),
    ],
)
def test_checkpoints_that_do_not_match_are_refused(manager, run, tmp_path, change, cause):
    manager.save(1, {"model": (state := {"a": torch.ones(2), "b": torch.ones(2)})})
    change(state)
    manager.save(2, {"model": state})
    status, _, errors = command("export", run, tmp_path / "out", "--average=2")
    assert status == 2 and cause in errors and not tree_of(tmp_path / "out")


@pytest.mark.filterwarnings("ignore::ckptkit.CheckpointWarning")
def test_a_sharded_checkpoint_and_a_whole_one(run, tmp_path):
    shutil.copytree(fixtures.DIRECTORY / "format-1/sharded", run)
    model = fixtures.build(False)["model"]
    with CheckpointManager(run, keep=None) as manager:
        step = manager.restore(state := {"model": model}).step
        earlier = {name: each.clone() for name, each in model.state_dict().items()}
        for parameter in model.parameters():
            parameter.data.mul_(3)
        manager.save(step + 1, state)
    assert command("export", run, tmp_path / "out", "--average=2")[0] == 0
    for name, mean in load_file(tmp_path / "out/model.safetensors").items():
        assert_same(mean, ((earlier[name].double() + model.state_dict()[name]) / 2).to(mean.dtype), name)


PEAK = """
import re, sys, torch
from ckptkit.cli import main
import ckptkit.weights.export_several
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
before = peak()
main(["export", *sys.argv[1:], "--average=3", "--json"], standalone_mode=False)
assert peak() - before < 300, peak() - before
"""


@pytest.mark.slow
def test_memory_follows_the_largest_tensor(manager, run, tmp_path):
    state = {"model": {str(number): torch.ones(10 << 20) for number in range(10)}}  # 400 MiB
    for step in range(3):
        manager.save(step, state)
    run_python(PEAK, run, tmp_path / "out")
    assert (tmp_path / "out/model.safetensors").stat().st_size > 400 << 20
