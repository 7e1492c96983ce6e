"""The paths for a GPU. Those tests that need one skip without it; the rest run the same code on stand-ins."""

import contextlib

import pytest
import torch
from torch import nn

from ckptkit import CheckpointManager
from ckptkit.tensors import cuda
from tests.support import assert_same, plain, run_python

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def build(device, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4096, 4099), nn.Linear(4099, 3)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(2, 4096, device=device)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    odd = {"turned": torch.randn(4000, 3000, device=device).T, "flags": torch.rand(5, device=device) > 0.5}
    return {"model": model, "optimizer": optimizer, **odd}


@pytest.mark.parametrize("method", ["save", "save_async"])
def test_the_gpu_paths_move_the_right_bytes_with_the_cpu_standing_in(manager, monkeypatch, method):
    source, target, pinned = build("cpu", 0), build("cpu", 1), []
    on_gpu = {tensor.untyped_storage().data_ptr() for each in (source, target) for tensor in each["model"].parameters()}
    on_gpu.add(source["turned"].data_ptr())
    monkeypatch.setattr(cuda, "is_cuda", lambda tensor: tensor.untyped_storage().data_ptr() in on_gpu)
    monkeypatch.setattr(cuda, "side_stream", lambda device: contextlib.nullcontext(lambda: None))
    monkeypatch.setattr(
        cuda, "pinned_bytes", lambda size, _: pinned.append(size) or torch.empty(size, dtype=torch.uint8)
    )
    monkeypatch.setattr(cuda, "pin", lambda buffer, _: pinned.append(len(buffer)) or pinned.clear)
    monkeypatch.setattr(cuda, "pinned_uploads", cuda._Uploads)
    getattr(manager, method)(1, source)
    manager.wait()
    assert pinned
    pinned.clear()
    manager.restore(target)
    assert pinned
    assert_same(plain(target), plain(source))


@needs_gpu
@pytest.mark.parametrize("method", ["save", "save_async"])
def test_a_gpu_state_makes_the_round_trip_with_little_extra_memory_there(manager, method):
    source, target = build("cuda", 0), build("cuda", 1)
    for action in (lambda: getattr(manager, method)(1, source), lambda: manager.restore(target)):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        action()
        manager.wait()
        assert torch.cuda.max_memory_allocated() - before < 60 << 20
    assert_same(plain(target), plain(source))
    assert target["optimizer"].state_dict()["state"][0]["exp_avg"].is_cuda


@needs_gpu
def test_the_copy_follows_queued_kernels_and_precedes_later_ones(manager):
    tensor = torch.zeros(50_000_000, device="cuda")
    torch.cuda._sleep(1_000_000_000)
    tensor.add_(1)
    manager.save_async(1, {"model": tensor})
    tensor.add_(1)
    assert manager.load()["model"].unique().tolist() == [1]


@needs_gpu
def test_cuda_is_never_initialised_by_a_save_or_a_restore(run):
    with CheckpointManager(run) as manager:
        manager.save(1, {"model": torch.ones(3, device="cuda")})
    code = """
        import sys, torch, ckptkit
        for step in ckptkit.CheckpointManager(sys.argv[1]).steps({"model": torch.zeros(3)}, 4, every=1):
            pass
        print(torch.cuda.is_initialized())
    """
    assert run_python(code, run) == "False\n"


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="fewer than two CUDA devices")
def test_no_other_gpu_gets_a_context(run):
    code = """
        import sys, torch, ckptkit
        torch.cuda.set_device(1)
        manager, state = ckptkit.CheckpointManager(sys.argv[1]), {"model": torch.nn.Linear(4096, 4096).cuda()}
        manager.save(1, state), manager.save_async(2, state), manager.restore(state), manager.close()
        print(torch._C._cuda_hasPrimaryContext(0))
    """
    assert run_python(code, run) == "False\n"
