"""Switching over from torch.distributed.checkpoint: its folders are inspected, exported, loaded and imported."""

import json
import math
import os

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import ckptkit
from ckptkit import CheckpointManager
from ckptkit.state.devices import lazy
from ckptkit.storage import BLOCK_SIZE
from tests.ranks import on_ranks
from tests.support import assert_same, command, flip_bit, make_state, plain, problems, run_python, train
from tests.test_convert import exported, in_order

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def two_groups(seed=0, steps=0):
    state = make_state(seed, width=100)
    parameters = list(state["model"].parameters())
    state["optimizer"] = torch.optim.AdamW([{"params": parameters[3:], "lr": 0.02}, {"params": parameters[:3]}])
    state["scheduler"] = torch.optim.lr_scheduler.MultiStepLR(state["optimizer"], [2, 4])
    train(state, steps)
    return state


def by_name(state, **options):
    model, optimizer = get_state_dict(state["model"], state["optimizer"], options=StateDictOptions(**options))
    return plain(state) | {"model": model, "optimizer": optimizer}


def as_torchtitan(state):
    entries = by_name(state, flatten_optimizer_state_dict=True)
    return entries.pop("model") | entries


LAYOUTS = {"by number": plain, "by name": by_name, "app": lambda state: {"app": by_name(state)}, "flat": as_torchtitan}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_run_goes_on_exactly_after_an_import(tmp_path, run, layout):
    state = two_groups(steps=3)
    dcp.save(LAYOUTS[layout](state) | {"step": 3}, checkpoint_id=(folder := tmp_path / "saved"))
    assert ckptkit.verify(folder).items[0].step == 3
    assert_same(exported(folder, tmp_path / "out"), in_order(state["model"].state_dict()))
    assert_same(in_order(ckptkit.load_weights(folder)), in_order(state["model"].state_dict()))
    assert command("import", folder, run, "--drop=step")[::2] == (0, "")

    resumed = two_groups(seed=1)
    assert CheckpointManager(run).restore(resumed).step == 3
    for each in (state, resumed):
        torch.manual_seed(0)
        train(each, 3)
    assert_same(resumed["model"].state_dict(), state["model"].state_dict())
    assert resumed["scheduler"].state_dict() == state["scheduler"].state_dict() and resumed["tokens"] == state["tokens"]


def whole_tensors():
    torch.manual_seed(0)
    return {"rows": torch.randn(7, 50), "columns": torch.randn(40, 9), "few": torch.randn(1, 3), "none": torch.ones(0)}


def save_from_two_ranks(rank, directory):
    mesh, tensors = init_device_mesh("cpu", (2,)), whole_tensors()
    for name, axis in (("rows", 0), ("columns", 1), ("few", 0)):
        tensors[name] = distribute_tensor(tensors[name], mesh, [Shard(axis)])
    dcp.save({"model": tensors}, checkpoint_id=directory / "together")
    if torch.__version__ >= "2.9":
        dcp.save({"model": tensors}, checkpoint_id=directory / "apart", use_collectives=False)


def test_shards_of_several_ranks_are_put_together(tmp_path):
    on_ranks(2, save_from_two_ranks, tmp_path)
    for folder in list(tmp_path.iterdir()):
        assert ckptkit.verify(folder).items[0].status == "ok"
        assert ["columns", "float32", "[40,", "9],"] in [
            line.split()[:4] for line in command("inspect", folder)[1].splitlines()
        ]
        assert_same(exported(folder, f"{folder}.safetensors"), in_order(whole_tensors()))
        assert command("import", folder, f"{folder}-run", "--step=1")[0] == 0
        assert_same(in_order(ckptkit.load_weights(f"{folder}-run")), in_order(whole_tensors()))
        for file in folder.glob("__1*"):
            file.unlink()
        assert "missing" in problems(folder)[0] and command("export", folder, tmp_path / "out")[0] == 1


def test_an_item_is_checked_when_it_is_read(tmp_path, run):
    moment = torch.arange(5000.0)
    dcp.save(
        {"model": {"w": torch.ones(5000)}, "optimizer": {"m": moment}}, checkpoint_id=(folder := tmp_path / "saved")
    )
    flip_bit(data := folder / "__0_0.distcp", data.read_bytes().index(moment.numpy().tobytes()) + 99)
    assert command("export", folder, tmp_path / "a")[0] == 0
    for arguments in (["export", folder, tmp_path / "b", "--key=optimizer"], ["import", folder, run, "--step=1"]):
        code, _, error = command(*arguments)
        assert code == 1 and "checksum mismatch in tensor optimizer.m" in error
    assert not os.listdir(tmp_path / "b") and CheckpointManager(run).checkpoints() == []


def test_import_finds_nan_and_reads_a_transposed_tensor(tmp_path, run):
    turned = torch.randn(1500, 2000).T
    turned[-1, -1] = torch.nan
    dcp.save({"model": {"w": turned}}, checkpoint_id=tmp_path / "step-5")
    code, output, error = command("import", tmp_path / "step-5", run, "--json")
    assert code == 0 and json.loads(output)["step"] == 5 and "has NaN" in error
    with pytest.warns(ckptkit.CheckpointWarning, match="NaN"):
        assert_same(ckptkit.load_weights(run)["w"], turned)


def test_import_reads_a_large_tensor_a_block_at_a_time(tmp_path, run, monkeypatch):
    weights = {"w": torch.randn(3001, 1000)}
    dcp.save({"model": weights}, checkpoint_id=tmp_path / "step-5")
    sizes, allocate = [], lazy.allocate
    monkeypatch.setattr(lazy, "allocate", lambda shape, dtype: sizes.append(math.prod(shape)) or allocate(shape, dtype))
    assert command("import", tmp_path / "step-5", run)[0] == 0
    assert sum(sizes) == weights["w"].numel() and 4 * max(sizes) <= BLOCK_SIZE
    assert_same(ckptkit.load_weights(run), weights)


PEAK_GROWTH = """
    import sys
    from ckptkit.cli import main

    def peak():
        return int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) >> 10

    for source in sys.argv[1:]:
        before = peak()
        main(["export", source, source + "-out"], standalone_mode=False)
        main(["import", source, source + "-run", "--step=1"], standalone_mode=False)
    print(peak() - before)
"""


@pytest.mark.tools
@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="it reads the peak memory from /proc")
def test_memory_follows_the_largest_tensor(tmp_path):
    for name, size in (("tiny", 100), ("large", 2 << 20)):  # the large one has 40 tensors of 8 MiB
        tensors = dict.fromkeys(map(str, range(20)), torch.ones(size))
        dcp.save({"model": tensors, "moments": tensors}, checkpoint_id=tmp_path / name)
    assert int(run_python(PEAK_GROWTH, tmp_path / "tiny", tmp_path / "large").split()[-1]) < 160
    assert ckptkit.verify(tmp_path / "large-run").resume_from.checkpoint.size > 320 << 20
