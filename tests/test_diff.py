"""`ckptkit diff`."""

import json
import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from ckptkit import CheckpointManager, Trainable
from tests.ranks import on_ranks
from tests.support import command, damage, make_model, make_state, plain, run_python


def diff(a, b):
    status, output, _ = command("diff", a, b, "--json")
    assert command("diff", a, b)[0] == status
    result = json.loads(output)
    return status, {".".join(each["keys"]): each for each in result.get("differences", [])}


@pytest.fixture(params=["manager", "torch"])
def save(request, tmp_path):
    def save(name, state):
        torch.manual_seed(0)
        (
            CheckpointManager(tmp_path / name).save(1, state)
            if request.param == "manager"
            else torch.save(state, tmp_path / name)
        )
        return tmp_path / name

    return save


def test_every_kind_of_difference(save):
    same = {"nan": math.nan, "with nan": torch.tensor([math.nan, 1]), "array": np.arange(3), "empty": torch.ones(0, 2)}
    a = same | {
        "gone": 1,
        "shape": torch.ones(2),
        "dtype": torch.ones(2),
        "value": [1, "a"],
        "w": torch.zeros(2, 2),
        "type": 1,
    }
    b = same | {"new": {}, "shape": torch.ones(3), "dtype": torch.ones(2).half(), "value": [1, "b"], "type": True}
    b["w"] = torch.tensor([[0, 3], [-4, math.inf]])
    status, found = diff(save("a", a), save("b", b))
    assert status == 1
    assert {name: each["kind"] for name, each in found.items()} == {
        "gone": "only in A",
        "new": "only in B",
        "shape": "shape",
        "dtype": "dtype",
        "value.1": "value",
        "type": "value",
        "w": "elements",
    }
    assert [found["w"][key] for key in ("elements", "of", "largest", "distance")] == [3, 4, 4, 5]
    assert found["dtype"]["elements"] == 0
    assert diff(save("c", a), save("d", a)) == (0, {})


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.complex64])
def test_one_bit_shows_in_any_dtype(save, dtype):
    first = torch.full((3,), 2**62 if dtype is torch.int64 else 1).to(dtype)
    second = first.clone()
    second.view(torch.uint8)[0] ^= 1
    assert diff(save("a", {"model": {"x": first}}), save("b", {"model": {"x": second}}))[1]["model.x"]["elements"] == 1


def test_the_summary_comes_first(tmp_path):
    for steps in (1, 2):
        CheckpointManager(tmp_path / str(steps)).save(1, make_state(steps=steps) | {"name": "same"})
    summary, details = command("diff", tmp_path / "1", tmp_path / "2")[1].split("\n\n")[1:3]
    rows = dict(line.split("  ", 1) for line in summary.splitlines())
    assert list(rows) == ["model", "optimizer", "scheduler", "tokens", "name", "global random numbers"]
    assert (rows["tokens"].strip(), rows["name"].strip()) == ("6 in A, 12 in B", "equal")
    assert details.startswith("model.0.weight") and "32 of 32 elements differ, by up to" in details


def test_a_checkpoint_equals_its_state_in_other_formats(run, tmp_path):
    state = make_state(steps=1)
    CheckpointManager(run).save(1, state)
    torch.save(plain(state), tmp_path / "state.pt")
    torch.save(plain(state), tmp_path / "legacy.pt", _use_new_zipfile_serialization=False)
    assert diff(run, tmp_path / "state.pt") == diff(tmp_path / "legacy.pt", run) == (0, {})

    CheckpointManager(tmp_path / "weights").save(1, state, weights_only=True)
    command("export", run, tmp_path / "export")
    torch.save(nn.DataParallel(state["model"]).state_dict(), tmp_path / "wrapped.pt")
    with pytest.warns(UserWarning, match="intent is to save in a single process"):
        dcp.save({"model": state["model"].state_dict()}, checkpoint_id=tmp_path / "dcp")
    for other in ("export", "wrapped.pt", "dcp"):
        assert diff(tmp_path / "weights", tmp_path / other) == (0, {}), other
    assert {name.split(".")[0] for name in diff(run, tmp_path / "export")[1]} == {"optimizer", "scheduler", "tokens"}


@dataclass
class Progress:
    seen: int


def test_instances_and_frozen_tensors(tmp_path):
    for name, seed, save_frozen in (("a", 0, True), ("b", 1, True), ("c", 0, False), ("d", 1, False)):
        model = make_model(0)
        model[0].bias.requires_grad_(False).fill_(seed)
        state = {"model": Trainable(model, save_frozen=save_frozen), "progress": Progress(seed)}
        CheckpointManager(tmp_path / name).save(1, state)
    for pair in ("ab", "cd"):
        assert sorted(diff(*(tmp_path / name for name in pair))[1]) == ["model.0.bias", "progress.seen"]


def test_a_long_list_of_numbers_is_compared_as_one_however_it_is_stored(tmp_path):
    state = {"losses": [step / 7 for step in range(100_000)], "huge": [2**70] * 2000}
    CheckpointManager(tmp_path / "run").save(1, state)
    torch.save(state, tmp_path / "same.pt")
    assert diff(tmp_path / "run", tmp_path / "same.pt") == (0, {})
    state["losses"][5] = state["huge"][9] = 0.0
    torch.save(state, tmp_path / "other.pt")
    differences = diff(tmp_path / "run", tmp_path / "other.pt")[1]
    assert sorted(differences) == ["huge.9", "losses"] and differences["losses"]["elements"] == 1


def save_sharded(rank, directory):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(make_model(), mesh=init_device_mesh("cpu", (2,)))
    CheckpointManager(directory / "sharded").save(1, {"model": model})
    for name in ("a", "b"):
        CheckpointManager(directory / name).save(
            1, {"model": model, "seen": rank * ord(name), "x": torch.ones(2) * rank * ord(name)}
        )
        shared = {"model": {"w": torch.ones(2) * ord(name)}, "losses": [float(ord(name))] * 2000}
        CheckpointManager(directory / f"shared-{name}").save(1, shared)


def test_sharding_makes_no_difference_and_a_later_ranks_values_do(tmp_path):
    on_ranks(2, save_sharded, tmp_path)
    CheckpointManager(tmp_path / "whole").save(1, {"model": make_model()})
    assert diff(tmp_path / "sharded", tmp_path / "whole") == (0, {})
    assert {name: each["rank"] for name, each in diff(tmp_path / "a", tmp_path / "b")[1].items()} == {"seen": 1, "x": 1}
    once = json.loads(command("diff", tmp_path / "shared-a", tmp_path / "shared-b", "--json")[1])["differences"]
    assert [each["rank"] for each in once] == [0, 0], "what the ranks share is compared once"


def test_what_cannot_be_told_exits_with_2(run, tmp_path):
    good = CheckpointManager(tmp_path / "good").save(1, make_state()).path
    damage(CheckpointManager(run).save(1, make_state()))
    (tmp_path / "text.pt").write_text("no checkpoint")
    for other in (run, tmp_path / "text.pt", tmp_path / "absent"):
        status, _, errors = command("diff", good, other)
        assert status == 2 and other.name in errors


@pytest.mark.slow
def test_memory_follows_the_largest_tensor(tmp_path):
    for name in (0, 1):
        CheckpointManager(tmp_path / str(name)).save(
            1, {"model": {str(i): torch.full((1 << 21,), name + 0.0) for i in range(48)}}
        )
    code = """
        import sys, torch, ckptkit.weights.differences
        from benchmarks.harness import extra_memory
        from tests.support import command
        print(extra_memory(lambda: command("diff", *sys.argv[1:])))
    """
    assert float(run_python(code, tmp_path / "0", tmp_path / "1")) < 256, "the two hold 768 MiB"
