"""What DDP, FSDP2 and DTensor keep outside any `state_dict()`: buckets, unsynced gradients and a generator."""

import contextlib
import sys
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from ckptkit import CheckpointError, CheckpointManager, CheckpointWarning
from ckptkit.state import gradients, placement, torch_private
from tests.ranks import TORCHRUN, on_ranks
from tests.support import assert_same, command


class Net(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.last, self.rows = nn.Linear(31, 3), nn.Embedding(5, 7, sparse=sparse)
        self.first, self.norm, self.rare = nn.Linear(7, 31), nn.BatchNorm1d(31), nn.Linear(31, 31)

    def forward(self, rows, uses_rare=True):
        hidden = self.norm(self.first(self.rows(rows) + torch.randn(6, 7))).tanh()
        return self.last(self.rare(hidden) if uses_rare else hidden)


DDP_OPTIONS = {
    "small buckets": {"bucket_cap_mb": 0.001},
    "views": {"gradient_as_bucket_view": True},
    "static": {"static_graph": True},
    "static with unused": {"static_graph": True},
    "unused, no_sync": {"find_unused_parameters": True},
    **{f"views, {how}": {"gradient_as_bucket_view": True} for how in ("no_sync", "accumulating", "kept", "kept first")},
    "views, wrapped later, accumulating": {"gradient_as_bucket_view": True},
    "views, unused, accumulating": {"gradient_as_bucket_view": True, "find_unused_parameters": True},
    "views, static, kept": {"gradient_as_bucket_view": True, "static_graph": True},
    **{name: {} for name in ("plain", "zero", "zero, no_sync", "bare", "wrapped later", "wrapped later, no_sync")},
    **{name: {} for name in ("sparse", "hooks", "warmed up", "wrapped again")},
}


def ddp_job(run, case, start, end):
    """Trains and saves, and returns this rank's weights and buffers."""
    torch.manual_seed(start)
    net, calls = Net(sparse=case == "sparse"), []
    model = net if "later" in case else DistributedDataParallel(net, **DDP_OPTIONS[case])
    if "zero" in case:
        optimizer = ZeroRedundancyOptimizer(net.parameters(), torch.optim.AdamW, lr=0.1)
    else:
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
    if case == "hooks":
        net.last.bias.register_post_accumulate_grad_hook(calls.append)
    if case == "warmed up" and start:
        model(torch.randint(5, (6,))).sum().backward()
    torch.manual_seed(dist.get_rank())
    state = {"model": net if case == "bare" else model, "optimizer": optimizer}
    with CheckpointManager(run, keep=None) as manager:
        if start:
            manager.restore(state, start)
        if "later" in case or "again" in case:
            model = DistributedDataParallel(net, **DDP_OPTIONS[case])
            state["model"] = model if "again" in case else net
        for step in range(start + 1, end + 1):
            syncs = "no_sync" not in case or step % 2 == 0
            if "kept first" in case:
                optimizer.zero_grad(set_to_none=False)
            with contextlib.nullcontext() if syncs else model.no_sync():
                model(torch.randint(5, (6,)), "unused" not in case or not syncs).square().mean().backward()
            if syncs and ("accumulating" not in case or step % 2 == 0):
                optimizer.step()
                if "kept first" not in case:
                    optimizer.zero_grad(set_to_none="kept" not in case)
        manager.save(end, state)
    assert len(calls) == (end - start) * (case == "hooks")
    # DDP's constructor gives every rank the buffers of rank 0.
    is_wrapped_after = "later" in case or "again" in case
    return {key: each for key, each in net.state_dict().items() if not (is_wrapped_after and "running" in key)}


def resume_ddp(rank, run, cases):
    for case in cases:
        whole = ddp_job(Path(run, case), case, 0, 8)
        for stops in [(0, 1, 2, 5, 8), (0, 1, 4, 7, 8)][: 1 + ("static" in case or "no_sync" in case)]:
            # With views, a static graph's first pass rounds in a way of its own, which a resume in its second can't.
            for start, end in pairwise(each for each in stops if each != 1 or case != "views, static, kept"):
                resumed = ddp_job(Path(run, f"{case} {stops}"), case, start, end)
            assert_same(resumed, whole, f"{case}, stopped at {stops}")


def test_ddp_and_zero_resume_exactly_on_three_ranks(run):
    on_ranks(3, resume_ddp, run, ["plain", "zero, no_sync"])


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in DDP_OPTIONS if case not in ("plain", "zero, no_sync")])
def test_so_does_every_way_to_set_ddp_up(run, case):
    on_ranks(3, resume_ddp, run, [case])


SCRIPT = """
import sys, torch, ckptkit
from torch.distributed.optim import ZeroRedundancyOptimizer

torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
layers = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.GELU(), torch.nn.Linear(64, 5))
model = torch.nn.parallel.DistributedDataParallel(layers)
optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
torch.manual_seed(torch.distributed.get_rank())
for step in ckptkit.CheckpointManager(sys.argv[1]).steps({"model": model, "optimizer": optimizer}, 100):
    optimizer.zero_grad()
    model(torch.randn(8, 16)).square().mean().backward()
    optimizer.step()
"""


@pytest.mark.drills
def test_the_drill_passes_on_three_ranks(run, tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    status, output, _ = command("drill", "--", *TORCHRUN, "--nproc-per-node=3", script, run)
    assert status == 0 and "bit for bit" in output


def sharded(seed, mesh, **options):
    torch.manual_seed(seed)
    model = fully_shard(nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3)), mesh=mesh, **options)
    torch.manual_seed(seed + dist.get_rank())
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.1, foreach=False)}


def backward(state):
    state["model"](torch.randn(2, 4)).square().sum().backward()


def parts(state):
    tensors = [*state["model"].state_dict().values()]
    tensors += [each[key] for each in state["optimizer"].state.values() for key in ("exp_avg", "exp_avg_sq")]
    return [each.to_local().clone() for each in tensors]


def finish_step(state):
    backward(state)
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    return parts(state)


class Holder:
    """An object around a model, which gets DTensors of its own to load."""

    def __init__(self, model):
        self.state_dict, self.load_state_dict = model.state_dict, model.load_state_dict


def with_cpu_offload(run, mesh):
    """The shards lie on another kind of device than the mesh's. A mesh of "cpu:0" makes torch see it that way."""
    state, resumed = (sharded(seed, mesh, offload_policy=CPUOffloadPolicy(pin_memory=False)) for seed in (0, 5))
    expected, other = finish_step(state), sharded(7, mesh)
    with CheckpointManager(run) as manager:
        manager.save(1, {**state, "held": Holder(state["model"])})
        with mock.patch.object(mesh, "_device_type" if hasattr(mesh, "_device_type") else "device_type", "cpu:0"):
            manager.restore({**resumed, "held": Holder(other["model"])})
            with (
                mock.patch.object(placement, "_as_dtensor", placement.from_local),
                pytest.raises(CheckpointError, match="DTensor copied a tensor before it was filled"),
            ):
                manager.restore({"held": Holder(other["model"])})
    assert_same(parts(resumed), expected)
    assert_same(parts(other), expected[:4])


def with_synced_gradients(run, mesh):
    state, resumed = sharded(0, mesh), sharded(5, mesh)
    backward(state)
    assert not gradients.Reach(state).must_wait()
    with CheckpointManager(run) as manager:
        manager.save(1, state)
        expected = finish_step(state)
        manager.restore(resumed)
    assert_same(finish_step(resumed), expected)


def without_the_sync(run, mesh, **options):
    state = sharded(0, mesh, **options)
    with CheckpointManager(run) as manager:
        manager.save(0, state)
        expected = finish_step(state)
        state["model"].set_requires_gradient_sync(False)
        backward(state)
        assert gradients.Reach(state).must_wait()
        with pytest.raises(CheckpointError, match="gradients that FSDP2 has not synced"):
            manager.save(1, state)
        manager.save(1, state, weights_only=True)
        with gradients.saving_without_those_out_of_reach(), pytest.warns(CheckpointWarning, match="could not wait"):
            manager.save(2, state)
        state["model"].set_requires_gradient_sync(True)
        manager.restore(state, 0)
    assert_same(finish_step(state), expected)


def with_partial_sums(run, mesh):
    def build():
        scale = nn.Parameter(distribute_tensor(torch.ones(3), mesh, [Replicate()]))
        return {"scale": scale, "optimizer": torch.optim.SGD([scale])}

    state, resumed = build(), build()
    (DTensor.from_local(torch.rand(2, 3) + dist.get_rank(), mesh, [Shard(0)]) * state["scale"]).sum().backward()
    with CheckpointManager(run) as manager:
        manager.save(1, state)
        manager.restore(resumed)
    saved, restored = state["scale"].grad, resumed["scale"].grad
    assert saved.placements[0].is_partial() and restored.placements == saved.placements
    assert_same(restored.to_local(), saved.to_local())


def with_dtensors_generator(run, mesh, has_own_state):
    """torch's generator needs a GPU. This one has its interface: with a state of its own up to 2.8, then without."""
    library = sys.modules[torch_private.DTENSOR_RANDOM]

    class Tracker:
        def __init__(self, mesh, run_state_sync=True):
            self.has_synced = run_state_sync
            if has_own_state:
                self.rng_states = {"parallel-rng": torch.zeros(16, dtype=torch.uint8)}

    state = sharded(0, mesh)
    with (
        CheckpointManager(run) as manager,
        mock.patch.multiple(
            library, OffsetBasedRNGTracker=Tracker, is_rng_supported_mesh=bool, _rng_tracker=Tracker(mesh)
        ),
    ):
        if has_own_state:
            library._rng_tracker.rng_states["parallel-rng"] += 9
        manager.save(1, state)
        expected, library._rng_tracker = torch.rand(3), None
        with mock.patch.object(mesh, "_device_type" if hasattr(mesh, "_device_type") else "device_type", "cpu:0"):
            manager.restore(state)
        assert not library._rng_tracker.has_synced and torch.equal(torch.rand(3), expected)
        assert not has_own_state or library._rng_tracker.rng_states["parallel-rng"].tolist() == [9] * 16


def fsdp_cases(rank, run):
    mesh = init_device_mesh("cpu", (2,))
    with_cpu_offload(run / "offload", mesh)
    with_synced_gradients(run / "synced", mesh)
    without_the_sync(run / "unsynced", mesh)
    without_the_sync(run / "mixed", mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    with_partial_sums(run / "partial", mesh)
    for has_own_state in (True, False):
        with_dtensors_generator(run / f"generator-{has_own_state}", mesh, has_own_state)


def test_fsdp_with_offload_waiting_gradients_and_a_generator(run):
    on_ranks(2, fsdp_cases, run)
