"""What only a real GPU can show. `make test-gpu` runs it, with no fixture but pytest's own.

Most tests also run on the CPU, which shows that the tests themselves are right.
"""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from ckptkit import CheckpointManager, ResumableLoader, Trainable
from tests.ranks import on_ranks
from tests.support import assert_same, plain, run_python

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="fewer than two CUDA devices")
on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
both_saves = pytest.mark.parametrize("method", ["save", "save_async"])

# The self-check would hide a fault of the fast path behind a warning.
pytestmark = pytest.mark.filterwarnings("error::ckptkit.CheckpointWarning")


def build(device, seed, kind="plain"):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Dropout(), nn.Flatten(), nn.Linear(32, 100_000), nn.LayerNorm(100_000))
    model.to(device, torch.bfloat16 if kind == "bf16" else torch.float32)
    if kind == "channels_last":
        model.to(memory_format=torch.channels_last)
    model[3].requires_grad_(kind != "Trainable")
    options = {"fused": {"fused": True}, "capturable": {"capturable": device != "cpu"}}.get(kind, {})
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], **options)
    return {"model": model, "optimizer": optimizer}


def train(state):
    first = next(state["model"].parameters())
    state["optimizer"].zero_grad()
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        state["model"](torch.randn(2, 3, 4, 4, device=first.device, dtype=first.dtype)).sin().sum().backward()
    state["optimizer"].step()


@on_both
@both_saves
@pytest.mark.parametrize("kind", ["bf16", "channels_last", "fused", "capturable", "Trainable"])
def test_a_resume_is_exact(tmp_path, device, method, kind):
    def marked(state):
        return state | {"model": Trainable(state["model"])} if kind == "Trainable" else state

    first = build(device, 0, kind)
    with CheckpointManager(tmp_path) as manager:
        for step in (1, 2):
            train(first)
            getattr(manager, method)(step, marked(first))
        train(first)
    second = build(device, 1, kind)
    CheckpointManager(tmp_path).restore(marked(second))
    train(second)
    assert_same(plain(second), plain(first))
    for ours, theirs in zip(*(each["optimizer"].state.values() for each in (first, second)), strict=True):
        assert [(each.device, each.stride()) for each in ours.values()] == [
            (each.device, each.stride()) for each in theirs.values()
        ]


@on_both
def test_a_frozen_tensor_that_changes_through_data_is_saved(tmp_path, device):
    model, manager = build(device, 0, "Trainable")["model"], CheckpointManager(tmp_path)
    manager.save(1, {"model": Trainable(model)})
    model[3].weight.data[-1, -1] += 1
    manager.save(2, {"model": Trainable(model)})
    assert_same(manager.load()["model"]["3.weight"], model[3].weight.detach().cpu())


@on_both
@both_saves
def test_the_conj_and_neg_bits_are_applied(tmp_path, device, method):
    numbers = torch.randn(3000, 1000, dtype=torch.complex64, device=device)
    state, manager = {"conj": numbers.conj(), "neg": numbers.conj().imag}, CheckpointManager(tmp_path)
    for step in (1, 2):  # the first is also the self-check
        getattr(manager, method)(step, state)
        assert all(torch.equal(saved, state[name]) for name, saved in manager.load(map_location=device).items())


@needs_gpu
def test_a_cuda_graph_goes_on_after_a_roll_back(tmp_path):
    model, batch = nn.Linear(64, 64).cuda(), torch.randn(8, 64, device="cuda")
    optimizer = torch.optim.Adam(model.parameters(), torch.tensor(0.01, device="cuda"), capturable=True)

    def step():
        optimizer.zero_grad()
        model(batch).square().sum().backward()
        optimizer.step()

    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    manager, state = CheckpointManager(tmp_path), {"model": model, "optimizer": optimizer}
    manager.save(1, state)
    graph.replay()
    expected = plain(state)
    graph.replay()
    manager.restore(state)
    graph.replay()
    assert_same(plain(state), expected)


@needs_gpu
@both_saves
def test_saves_and_roll_backs_allocate_and_reserve_little(tmp_path, method):
    state = {"model": nn.Linear(8192, 8192).cuda(), "turned": torch.ones(8192, 8192, device="cuda").T}
    with CheckpointManager(tmp_path) as manager:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        for step in range(3):
            getattr(manager, method)(step, state)
            manager.restore(state)
    assert torch.cuda.max_memory_allocated() - allocated < 128 << 20
    assert torch.cuda.max_memory_reserved() - reserved < 192 << 20


@needs_gpu
def test_the_copy_follows_queued_kernels_and_precedes_later_ones(tmp_path):
    manager, tensor = CheckpointManager(tmp_path), torch.zeros(50_000_000, device="cuda")
    for step in (1, 3):  # the first save is also the self-check, which waits for everything
        torch.cuda._sleep(1_000_000_000)
        tensor.add_(1)
        manager.save_async(step, {"model": tensor})
        tensor.add_(1)
        assert manager.load()["model"].unique().tolist() == [step]


@on_both
def test_a_loader_under_a_default_device(device):
    def batches():
        loader = DataLoader(torch.arange(8), batch_size=2, shuffle=True, generator=torch.Generator(device))
        return torch.cat(list(ResumableLoader(loader, seed=0))).tolist()

    with torch.device(device):
        assert batches() == batches() and sorted(batches()) == list(range(8))


@needs_gpu
def test_a_restore_does_not_initialise_cuda_and_its_generator_beats_an_earlier_seed(tmp_path):
    torch.rand(3, device="cuda")
    CheckpointManager(tmp_path).save(1, {"model": torch.ones(3, device="cuda")})
    code = """
        import sys, torch, ckptkit
        torch.manual_seed(5)
        ckptkit.CheckpointManager(sys.argv[1]).restore({"model": torch.zeros(3)})
        print(torch.cuda.is_initialized(), torch.rand(1, device="cuda").item())
    """
    assert run_python(code, tmp_path).split() == ["False", str(torch.rand(1, device="cuda").item())]


@needs_two_gpus
def test_the_second_gpu_keeps_its_tensors_and_the_first_gets_no_context(tmp_path):
    code = """
        import sys, torch, ckptkit
        torch.cuda.set_device(1)
        manager, state = ckptkit.CheckpointManager(sys.argv[1]), {"model": torch.nn.Linear(4096, 4096).cuda()}
        manager.save(1, state | {"extra": torch.ones(1).cuda()})
        manager.restore(state := state | {"extra": None})
        manager.save_async(2, state).result()
        print(state["extra"].device, torch._C._cuda_hasPrimaryContext(0))
    """
    assert run_python(code, tmp_path) == "cuda:1 False\n"


def sharded_job(rank, directory, device):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    if device == "cuda":
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        torch.cuda.set_device(rank)
    mesh = DeviceMesh.from_group(dist.new_group(backend="nccl" if device == "cuda" else "gloo"), device)

    def job(name, total, seed):
        torch.manual_seed(seed)
        model = fully_shard(nn.Sequential(nn.Linear(64, 4096), nn.Dropout(), nn.Linear(4096, 64)).to(device), mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in CheckpointManager(directory / name).steps({"model": model, "optimizer": optimizer}, total, every=1):
            model(torch.randn(4, 64, device=device) + rank).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return [each.detach().full_tensor() for each in model.parameters()]

    job("stopped", 2, 0)
    assert_same(job("stopped", 4, 1), job("whole", 4, 0))


@on_both
def test_fsdp2_resumes_exactly_over_the_devices_own_backend(tmp_path, device):
    on_ranks(min(2, torch.cuda.device_count()) if device == "cuda" else 2, sharded_job, tmp_path, device)
