"""DDP, FSDP2, HSDP, tensor parallelism and ZeRO: exact resume, and resharding."""

import copy
import json
import os
import random
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import ckptkit
from ckptkit import CheckpointManager, CheckpointWarning, PerRank, RankError, UnsupportedStateError
from ckptkit.engine.saving import plan
from ckptkit.run.checked import CheckedFile
from tests.ranks import on_ranks
from tests.support import assert_same, damage, make_model, train

RESIZED = r"saved on \d ranks and is read on \d"


def build(layout, seed):
    """Five rows cut unevenly, and the last layer's single row leaves ranks with nothing."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 5), nn.Dropout(0.1), nn.Linear(5, 1))
    size = dist.get_world_size() if dist.is_initialized() else 1
    mesh = None
    if layout in ("fsdp", "tp", "hsdp", "fsdp+tp"):
        mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("outer", "inner")) if size == 4 else None
        mesh = mesh if layout in ("hsdp", "fsdp+tp") else init_device_mesh("cpu", (size,))
    if layout in ("tp", "fsdp+tp"):
        model[3] = nn.Identity()
        parallelize_module(
            model, mesh if layout == "tp" else mesh["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()}
        )
    if layout in ("fsdp", "hsdp", "fsdp+tp"):
        for module in (model[0], model):
            fully_shard(module, mesh=mesh["outer"] if layout == "fsdp+tp" else mesh)
    if layout in ("ddp", "zero"):
        model = nn.parallel.DistributedDataParallel(model)
    if layout == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    torch.manual_seed(seed + (dist.get_rank() if size > 1 and "tp" not in layout else 0))
    return {"optimizer": optimizer, "model": model, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2)}


def gathered(state):
    """Weights and optimizer state, put together by torch's own collectives."""

    def whole(tensor):
        return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()

    if isinstance(optimizer := state["optimizer"], ZeroRedundancyOptimizer):
        for rank in range(dist.get_world_size()):
            optimizer.consolidate_state_dict(rank)
            if rank == dist.get_rank():
                moments = copy.deepcopy(optimizer.state_dict()["state"])
    else:
        moments = optimizer.state_dict()["state"]
    return {
        "weights": [whole(tensor) for tensor in state["model"].state_dict().values()],
        "moments": {
            index: {key: whole(value) for key, value in each.items()} for index, each in sorted(moments.items())
        },
        "rate": optimizer.param_groups[0]["lr"],
    }


def resume_exactly(rank, run, layout):
    state = build(layout, 0)
    train(state, 3)
    saved = gathered(state)
    with torch.no_grad(), torch.random.fork_rng():
        state["model"](torch.ones(1, 4))  # FSDP2 now shows gathered parameters
    with CheckpointManager(run) as manager:
        checkpoint = manager.save(3, state)
    train(state, 3)
    resumed = build(layout, 100)
    assert CheckpointManager(run).restore(resumed) == checkpoint
    assert_same(gathered(resumed), saved)
    train(resumed, 3)
    assert_same(gathered(resumed), gathered(state))
    return saved


@pytest.mark.parametrize(
    ("layout", "size"),
    [
        ("ddp", 2),
        ("ddp", 3),
        ("fsdp", 2),
        ("fsdp", 3),
        ("fsdp", 4),
        ("hsdp", 4),
        ("tp", 2),
        ("fsdp+tp", 4),
        ("zero", 3),
    ],
)
def test_exact_resume_and_reading_in_one_process(run, layout, size):
    saved = on_ranks(size, resume_exactly, run, layout)[0]
    assert ckptkit.verify(run).ok
    assert_same(list(ckptkit.load_weights(run).values()), saved["weights"])
    assert_same(CheckpointManager(run).load()["optimizer"]["state"], saved["moments"])
    stored = sum(tensor.numel() for file in run.glob("*/model*.safetensors") for tensor in load_file(file).values())
    assert stored == sum(tensor.numel() for tensor in saved["weights"]), "each weight is written once"
    assert (run / "step-00000003" / "model.safetensors").exists() == (layout in ("ddp", "zero"))


def save_trained(rank, run, layout):
    state = build(layout, 0)
    train(state, 3)
    random.seed(0), np.random.seed(0)
    state["noise"] = torch.Generator().manual_seed(rank)
    with CheckpointManager(run) as manager:
        manager.save(3, state | {"position": 10 + rank})
    return gathered(state)


def restore_resized(rank, run, layout):
    state = build(layout, 100) | {"position": 0, "noise": torch.Generator()}
    with pytest.warns(CheckpointWarning, match=RESIZED), CheckpointManager(run) as manager:
        manager.restore(state)
        restored = gathered(state)
        draws = random.random(), np.random.rand(), torch.rand(1).item(), torch.rand(1, generator=state["noise"]).item()
        train(state, 1)
        manager.save(4, state)
    return restored, state["position"], draws


@pytest.mark.parametrize(
    ("source", "saved_on", "target", "restored_on"),
    [
        ("fsdp", 2, "fsdp", 3),
        ("fsdp", 4, "fsdp", 2),
        ("fsdp", 2, "plain", 1),
        ("plain", 1, "fsdp", 2),
        ("ddp", 2, "fsdp", 3),
        ("fsdp+tp", 4, "ddp", 2),
        ("fsdp", 3, "tp", 2),
        ("zero", 2, "zero", 3),
        ("zero", 3, "plain", 1),
    ],
)
@pytest.mark.slow
def test_resharding(run, source, saved_on, target, restored_on):
    def launch(size, *arguments):
        return on_ranks(size, *arguments) if size > 1 else [arguments[0](0, *arguments[1:])]

    saved = launch(saved_on, save_trained, run, source)[0]
    restored, positions, draws = zip(*launch(restored_on, restore_resized, run, target), strict=True)
    for each in restored:
        assert_same(each, saved)
    assert list(positions) == [10 + rank if rank < saved_on else 10 for rank in range(restored_on)]
    assert all(len(set(stream)) == restored_on for stream in zip(*draws, strict=True))


def roll_zero_back_to_the_start(rank, run):
    state, manager = build("zero", 0), CheckpointManager(run)
    manager.save(0, state)
    train(state, 2)
    expected = gathered(state)
    manager.restore(state)
    train(state, 2)
    assert_same(gathered(state), expected)


def test_a_roll_back_leaves_zero_no_later_moments(run):
    on_ranks(2, roll_zero_back_to_the_start, run)


def big(mesh, dim, fill):
    values = torch.arange(4096 * 3073, dtype=torch.int32).view(4096, 3073) * fill
    return distribute_tensor(values, mesh, [Shard(dim)], src_data_rank=None)


def read_only_what_is_needed(rank, run):
    mesh, manager = init_device_mesh("cpu", (2,)), CheckpointManager(run)
    blocks, read_block = set(), CheckedFile.read_block
    CheckedFile.read_block = lambda self, index, buffer: (
        blocks.add((self.name, index)),
        read_block(self, index, buffer),
    )[1]
    state = {"model": {"w": big(mesh, 0, 0)}}
    manager.restore(state, rng=False)
    assert torch.equal(state["model"]["w"].to_local(), big(mesh, 0, 1).to_local())
    from_plain = sorted(index for name, index in blocks if name.startswith("model"))
    manager.save(2, state)
    blocks.clear()
    manager.restore(state)
    shard_files = {name for name, _ in blocks if name.startswith("model-rank")}
    state = {"model": {"w": big(mesh, 1, 0)}}
    manager.restore(state)
    assert torch.equal(state["model"]["w"].to_local(), big(mesh, 1, 1).to_local())
    return from_plain, shard_files


def test_each_rank_reads_only_the_blocks_that_it_needs(run):
    with CheckpointManager(run) as manager:
        manager.save(1, {"model": {"w": torch.arange(4096 * 3073, dtype=torch.int32).view(4096, 3073)}})
    assert on_ranks(2, read_only_what_is_needed, run) == [
        ([0, 1, 2, 3], {"model-rank-00000.safetensors"}),
        ([0, 3, 4, 5, 6], {"model-rank-00001.safetensors"}),  # the header is in block 0
    ]


def fall_back_together(rank, run):
    manager, state = (
        CheckpointManager(run, keep=[ckptkit.Last(2), ckptkit.Every(1, weights_only=True)]),
        build("fsdp", 0),
    )
    history = []
    for step in (1, 2, 3):
        train(state, 1)
        history.append(gathered(state))
        newest = manager.save(step, state)
    if rank == 0:
        damage(newest, "state-rank-00002.safetensors")
    dist.barrier()
    with pytest.warns(CheckpointWarning, match=r"state-rank-00002\.safetensors.*using step 2"):
        manager.restore(state)
    assert_same(gathered(state), history[1])
    ckptkit.load_weights(run / "step-00000001", state["model"])
    assert_same(gathered(state)["weights"], history[0]["weights"])
    return manager.save(3, state).path


def test_damage_to_one_ranks_part_makes_all_fall_back_and_thinned_shards_stand_alone(run):
    assert set(on_ranks(3, fall_back_together, run)) == {str(run / "step-00000003-r1")}
    assert not list(run.glob("step-00000001/state*"))


def keep_what_differs(rank, run):
    def make(rank, seed):
        model = make_model(seed)
        model[1].running_mean.fill_(rank + seed)
        expert = make_model(10 + rank + seed)
        optimizer = torch.optim.SGD(expert.parameters(), momentum=0.9)
        expert(torch.randn(3, 4)).sum().backward()
        optimizer.step()
        differing = {"position": rank + seed, "queue": torch.full((3,), rank + seed), "same": torch.full((3,), seed)}
        only_here = {"log": [seed]} if rank == 1 else {}
        return {"model": model, "expert": PerRank(expert), "tuner": PerRank(optimizer), **differing, **only_here}

    def contents(state):
        return {k: v.obj.state_dict() if isinstance(v, PerRank) else v for k, v in state.items() if k != "model"}

    manager, saved, target = CheckpointManager(run), make(rank, 0), make(rank, 50)
    manager.save(1, saved)
    expected = torch.rand(1)
    manager.restore(target)
    assert_same(contents(target), contents(saved))
    assert target["model"][1].running_mean.eq(rank).all()
    assert torch.rand(1) == expected
    with pytest.raises(UnsupportedStateError, match=r"expert/0\.weight.*differ on ranks 1, 2.*PerRank"):
        manager.save(2, saved | {"expert": saved["expert"].obj})
    manager.save(2, {"model": saved["expert"]}, weights_only=True)
    assert_same(manager.load(2)["model"], saved["expert"].obj.state_dict())
    return expected.item()


def test_what_differs_comes_back_to_the_rank_that_saved_it(run):
    assert len(set(on_ranks(3, keep_what_differs, run))) == 3
    assert "same" not in load_file(run / "step-00000001" / "state-rank-00001.safetensors")
    with pytest.warns(CheckpointWarning, match=r"state\['model'\] differed between ranks"):
        ckptkit.load_weights(run)


def spread_the_work(rank, run):
    plan.SMALLEST_SHARE = 100

    def make(seed):
        torch.manual_seed(seed)
        model = nn.parallel.DistributedDataParallel(
            nn.Sequential(nn.Linear(4, 64), *(nn.Linear(64, 64) for _ in range(5)))
        )
        optimizer = torch.optim.AdamW(model.parameters())
        return {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2)}

    state = make(0)
    written, replace = [], os.replace
    os.replace = lambda source, target: (written.append(os.path.basename(target)), replace(source, target))
    train(state, 1)
    manager, target = CheckpointManager(run), make(1)
    manager.save(1, state)
    manager.restore(target)
    assert_same(gathered(target), gathered(state))
    return [name for name in written if "-of-" in name], state["model"].module.state_dict()


def test_a_large_replicated_state_is_written_once_by_all_and_loads_without_ckptkit(run):
    files, weights = zip(*on_ranks(4, spread_the_work, run), strict=True)
    assert all(files) and len({name for each in files for name in each}) == sum(map(len, files))
    index = json.loads((run / "step-00000001" / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(index.values())) > 1
    assert_same({key: load_file(run / "step-00000001" / index[key])[key] for key in weights[0]}, dict(weights[0]))


def refuse_what_cannot_be_placed(rank, run):
    mesh, manager, local = init_device_mesh("cpu", (2,)), CheckpointManager(run), torch.ones(4)
    warnings.simplefilter("ignore", FutureWarning)
    fsdp1 = FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cpu"))
    uneven = DTensor.from_local(torch.ones(1 + 2 * rank), mesh, [Shard(0)], shape=torch.Size([4]), stride=(1,))
    strided = DTensor.from_local(local, mesh, [_StridedShard(0, split_factor=2)], shape=torch.Size([8]), stride=(1,))
    for value, cause in [
        (fsdp1, r"fully_shard.*ckptkit\.Files\("),
        (torch.optim.SGD(fsdp1.parameters()), r"fully_shard.*ckptkit\.Files\("),
        (DTensor.from_local(local, mesh, [Partial()]), "redistribute"),
        (strided, "redistribute"),
        (uneven, "distribute_tensor"),
        (DTensor.from_local(local, mesh, [Shard(0)]) if rank else None, "do not add up"),
    ]:
        with pytest.raises(UnsupportedStateError, match=cause) as caught:
            manager.save(1, {"value": value})
        assert isinstance(caught.value, RankError)
    alone = CheckpointManager(run / str(rank), group=dist.new_subgroups(1)[0])
    with pytest.raises(UnsupportedStateError, match="do not add up"):
        alone.save(1, {"value": DTensor.from_local(local, mesh, [Shard(0)])})
    with pytest.raises(UnsupportedStateError, match="outside the manager's group"):
        alone.save(1, {"value": ZeroRedundancyOptimizer(nn.Linear(2, 2).parameters(), torch.optim.SGD)})


def test_nothing_is_saved_incomplete(run):
    on_ranks(2, refuse_what_cannot_be_placed, run)
    assert not run.exists()


def unusual_meshes(rank, run):
    some, everyone, manager = DeviceMesh("cpu", [1, 2]), init_device_mesh("cpu", (3,)), CheckpointManager(run)

    def make(fill):
        values = torch.arange(10.0).view(5, 2) * fill
        model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
        model[1].weight = model[0].weight
        fully_shard(model, mesh=everyone)
        return {
            "model": model,
            "without rank 0": distribute_tensor(values, some, [Shard(0)], src_data_rank=None),
            "replicated": [distribute_tensor(values, everyone, [Replicate()])],
        }

    saved, target = make(1), make(0)
    manager.save(1, saved)
    manager.restore(target)
    for pick in (lambda s: s["model"][1].weight, lambda s: s["without rank 0"], lambda s: s["replicated"][0]):
        assert torch.equal(pick(target).to_local(), pick(saved).to_local())
    loaded = manager.load()
    assert loaded["without rank 0"].flatten().tolist() == list(range(10))
    assert loaded["model"]["0.weight"] is loaded["model"]["1.weight"]
    with pytest.raises(ckptkit.StateMismatchError, match="misshapen"):
        manager.restore(
            target | {"replicated": [None], "model": fully_shard(nn.Sequential(nn.Embedding(9, 3)), mesh=everyone)}
        )


def test_ranks_outside_a_mesh_replicas_and_ties(run):
    on_ranks(3, unusual_meshes, run)


def nan_on_one_rank(rank, run):
    state, manager = build("fsdp", 0), CheckpointManager(run)
    manager.save(1, state)
    if rank == 1:
        state["model"][0].weight.to_local().data[0, 0] = torch.nan
    with pytest.warns(CheckpointWarning, match=r"NaN in 0\.weight"):
        assert manager.save(2, state).has_nan
    with pytest.warns(CheckpointWarning, match="using step 1"):
        assert manager.restore(state).step == 1
    assert not state["model"][0].weight.to_local().isnan().any()


def test_nan_in_one_ranks_shard_flags_the_checkpoint_for_all(run):
    on_ranks(2, nan_on_one_rank, run)


def keep_factored_state(rank, run):
    manager, state, resumed = CheckpointManager(run), build("fsdp", 0), build("fsdp", 1)
    weight = state["model"][0].weight
    kept = state["optimizer"].state[weight] = {
        "step": torch.tensor(1.0),
        "rows": distribute_tensor(torch.rand(8, 1), weight.device_mesh, [Shard(0)]),
        "columns": distribute_tensor(torch.rand(1, 4), weight.device_mesh, [Replicate()]),
        "codebook": torch.ones(3, 7),
    }
    manager.save(2, state)
    manager.restore(resumed)
    restored = resumed["optimizer"].state[resumed["model"][0].weight]
    assert_same(restored["codebook"], kept["codebook"])
    for key in ("rows", "columns"):
        assert restored[key].placements == kept[key].placements
        assert_same(restored[key].full_tensor(), kept[key].full_tensor())


@pytest.mark.parametrize("size", [1, 2])
def test_sharded_optimizer_state_of_another_shape_than_its_parameter(run, size):
    on_ranks(size, keep_factored_state, run)
    assert (run / "step-00000002" / "model.safetensors").exists() == (size == 1)


def save_after_the_group_is_gone(rank, run):
    states = {"ddp": build("ddp", 0), "fsdp": build("fsdp", 0), "own": {"expert": PerRank(nn.Linear(1, 1))}}
    states["differing"] = {"model": nn.Identity(), "position": rank}
    managers = {name: CheckpointManager(run / name) for name in states}
    for name, state in states.items():
        managers[name].save(1, state)
    dist.barrier()
    dist.destroy_process_group()
    os.environ["WORLD_SIZE"] = "2"
    for name in ("fsdp", "own", "differing"):
        for manager in (managers[name], CheckpointManager(run / name)):
            with pytest.raises(UnsupportedStateError, match="other ranks hold parts of"):
                manager.save(2, states[name])
    if rank == 0:
        managers["differing"].save(2, states["differing"], weights_only=True)
        with pytest.raises(UnsupportedStateError, match="other ranks hold parts of"):
            managers["differing"].save(3, states["differing"])
        with pytest.raises(UnsupportedStateError, match="replace their checkpoint of step 1"):
            managers["ddp"].save(1, states["ddp"])
        with pytest.warns(CheckpointWarning, match="without the other ranks' random numbers"):
            managers["ddp"].save(2, states["ddp"])


def test_a_save_after_the_group_is_destroyed_is_refused_if_it_needs_other_ranks(run):
    on_ranks(2, save_after_the_group_is_gone, run)
    assert sorted(path.parent.name for path in run.glob("*/step-00000002")) == ["ddp", "differing"]
