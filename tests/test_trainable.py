"""Trainable: frozen tensors are written once, or not at all, and always checked."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ckptkit import CheckpointManager, CheckpointWarning, Last, StateMismatchError, Trainable
from tests.proofs.scenarios import quietly
from tests.ranks import on_ranks
from tests.simulated_device import DEVICES, SimulatedDevice
from tests.support import assert_same, flip_bit
from tests.test_sharding import gathered

pytestmark = pytest.mark.filterwarnings("ignore:.*which were not restored:ckptkit.CheckpointWarning")

TRAINED = ["1.num_batches_tracked", "1.running_mean", "1.running_var", "2.bias", "2.weight"]


def build(base=0, head=0):
    torch.manual_seed(base)
    frozen = nn.Sequential(nn.Linear(4, 9), nn.BatchNorm1d(9)).requires_grad_(False)
    torch.manual_seed(100 + head)
    return nn.Sequential(*frozen, nn.Linear(9, 2))


def stored(checkpoint):
    return sorted(load_file(Path(checkpoint.path, "model-trainable.safetensors")))


def copies(run):
    return sorted(Path(run).glob("frozen-*"))


def test_the_frozen_part_is_written_once_and_goes_with_the_last_checkpoint_that_needs_it(run):
    model, written = build(), set()
    for step in (1, 2, 3):
        with CheckpointManager(run, keep=Last(2)) as manager:
            manager.restore({"model": model})
            checkpoint = manager.save(step, {"model": Trainable(model)})
        written |= {os.stat(copy / "model-frozen.safetensors").st_mtime_ns for copy in copies(run)}
    assert len(written) == 1
    assert stored(checkpoint) == TRAINED and not Path(checkpoint.path, "model.safetensors").exists()
    assert_same(manager.load()["model"], model.state_dict())
    with CheckpointManager(run, keep=Last(2)) as manager:
        manager.save(4, {"model": model})
        assert copies(run)
        manager.save(5, {"model": model})
    assert not copies(run)


@pytest.mark.parametrize("mark", [Trainable, lambda model: model])
def test_a_matching_base_reads_nothing_more_and_another_gets_the_shared_copy(manager, run, tmp_path, mark):
    source = build()
    alone = shutil.copytree(manager.save(1, {"model": Trainable(source)}).path, tmp_path / "alone" / "step-00000001")
    for directory, target in ((alone.parent, build(0, 1)), (run, build(1, 1))):
        CheckpointManager(directory).restore({"model": mark(target)})
        assert_same(target.state_dict(), source.state_dict())
    with pytest.raises(StateMismatchError, match=r"0\.weight, 0\.bias, which have other values here.*is gone"):
        CheckpointManager(alone.parent).restore({"model": mark(target := build(1, 1))})
    assert_same(target.state_dict(), build(1, 1).state_dict())


@pytest.mark.parametrize("save_frozen", [True, False])
def test_a_frozen_tensor_that_changes_is_saved(manager, save_frozen):
    model = build()
    manager.save(1, {"model": Trainable(model, save_frozen=save_frozen)})
    model[0].weight.data[3, 2] += 1e-6
    model[2].bias.requires_grad_(False)
    for step in (2, 3):
        assert stored(manager.save(step, {"model": Trainable(model, save_frozen=save_frozen)})) == [
            "0.weight",
            *TRAINED,
        ]
    manager.restore({"model": (target := build(0, 1))})
    assert_same(target.state_dict(), model.state_dict())


def test_without_save_frozen_nothing_is_written_and_a_wrong_base_is_named(manager, run):
    marked = Trainable(model := build(), save_frozen=False)
    model[0].bias.data += 1
    assert stored(manager.save(1, {"model": marked})) == ["0.bias", *TRAINED] and not copies(run)
    with pytest.raises(StateMismatchError, match=r"0\.weight, which.*save_frozen=False"):
        manager.restore({"model": build(1)})
    with pytest.warns(CheckpointWarning, match=r"lacks 3 frozen tensors: 0\.weight, 1\.weight, 1\.bias"):
        assert sorted(manager.load()["model"]) == ["0.bias", *TRAINED]


@pytest.mark.parametrize("fault", [shutil.rmtree, lambda copy: flip_bit(copy / "model-frozen.safetensors")])
def test_a_lost_shared_copy_is_no_damage_to_a_checkpoint_and_is_written_again(run, fault):
    state = {"model": Trainable(build()), "teacher": Trainable(build(5))}
    with CheckpointManager(run) as manager:
        manager.save(1, state)
    fault(*copies(run))
    with pytest.raises(StateMismatchError, match="shared copy"):
        CheckpointManager(run).restore({"model": build(1)})
    with pytest.warns(CheckpointWarning, match="so it is written again"), CheckpointManager(run) as manager:
        assert list(manager.steps(state, 2, every=1)) == [2]
    manager.restore(target := {"model": build(1), "teacher": build(2)}, 1)
    assert_same(target["teacher"].state_dict(), build(5).state_dict())


def test_a_writer_finds_a_flipped_bit_in_the_shared_copy_by_itself(run):
    state = {"model": Trainable(build())}
    with CheckpointManager(run) as manager:
        manager.save(1, state)
    flip_bit(copies(run)[0] / "model-frozen.safetensors")
    with pytest.warns(CheckpointWarning, match="checksum mismatch.*written again"), CheckpointManager(run) as manager:
        list(manager.steps(state, 2, every=1))
    manager.restore({"model": build(1)})


def test_on_an_accelerator_a_frozen_tensor_is_fetched_only_when_it_has_changed(manager, monkeypatch):
    gpu, model = SimulatedDevice(monkeypatch.setattr), build(7)
    gpu.adopt(model[0].weight, DEVICES[0])
    manager.save(1, {"model": Trainable(model)})
    gpu.fast_copies = 0
    assert stored(manager.save(2, {"model": Trainable(model)})) == TRAINED and gpu.fast_copies == 0
    gpu.launch(DEVICES[0], lambda: model[0].weight.data.view(torch.int32)[0, :2].bitwise_xor_(-(2**31)))
    assert "0.weight" in stored(manager.save(3, {"model": Trainable(model)})), "two flipped top bits do not cancel"


def wrapped(layout, base, head):
    model = build(base, head)
    model[1] = nn.Tanh()
    if layout == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    if layout == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    return {"model": model, "optimizer": torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])}


def go_on(rank, run, layout, base, save_frozen, step):
    state = wrapped(layout, base, step)
    marked = state | {"model": Trainable(state["model"], save_frozen=save_frozen)}
    with quietly(), CheckpointManager(run) as manager:  # of the number of ranks
        manager.restore(marked)
        restored = gathered(state)
        state["model"](torch.ones(2, 4)).sum().backward()
        state["optimizer"].step()
        checkpoint = manager.save(step, marked)
    assert not [name for file in Path(checkpoint.path).glob("model*") for name in load_file(file) if name[0] == "0"]
    return restored, gathered(state)


@pytest.mark.parametrize(("save_frozen", "bases"), [(True, [0, 1, 2, 0]), (False, [0, 0, 0, 0])])
def test_across_layouts_and_numbers_of_ranks(run, save_frozen, bases):
    saved = None
    for step, (layout, size) in enumerate([("fsdp", 2), ("fsdp", 3), ("plain", 1), ("ddp", 2)]):
        arguments = (run, layout, bases[step], save_frozen, step)
        restored, trained = on_ranks(size, go_on, *arguments)[-1] if size > 1 else go_on(0, *arguments)
        assert_same(restored, saved or restored)
        saved = trained
    assert len(copies(run)) == save_frozen
