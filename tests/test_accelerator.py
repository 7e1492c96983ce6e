"""The paths for a GPU, on a simulated one. tests/gpu has the tests for a real one."""

import sys
import warnings

import pytest
import torch
from torch import nn

from ckptkit import CheckpointManager, CheckpointWarning
from ckptkit.state import rng
from ckptkit.tensors import accelerator, transfers
from tests.ranks import on_ranks
from tests.simulated_device import DEVICES, SimulatedDevice, Stream
from tests.support import assert_same, plain


@pytest.fixture
def gpu(monkeypatch):
    return SimulatedDevice(monkeypatch.setattr)


def build(gpu, seed, trained=True):
    """A model on two devices, one of whose layers spans blocks."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(1500, 1501), nn.Linear(1501, 3))
    optimizer = torch.optim.AdamW(model.parameters())
    if trained:
        model(torch.randn(2, 1500)).sum().backward()
        optimizer.step()
    for layer, device in zip(model, DEVICES, strict=True):
        for parameter in layer.parameters():
            for tensor in (parameter, *(each for each in optimizer.state.get(parameter, {}).values() if each.dim())):
                gpu.adopt(tensor, device)
    odd = {"turned": torch.randn(1600, 1400).T, "flags": torch.rand(5) > 0.5, "half": torch.randn(9).bfloat16()}
    return {"model": model, "optimizer": optimizer, **{name: gpu.adopt(odd[name], DEVICES[1]) for name in odd}}


def round_trip(gpu, run, method, trained=True):
    """Kernels are queued before the save and before the restore."""
    source, target = build(gpu, 0), build(gpu, 1, trained)
    expected = plain(source)
    expected["turned"] += 1
    gpu.launch(DEVICES[1], lambda: source["turned"].add_(1))
    with CheckpointManager(run) as manager:
        getattr(manager, method)(1, source)
        gpu.synchronize()
        source["turned"].zero_()
        gpu.launch(DEVICES[0], target["model"][0].weight.data.zero_)
        manager.restore(target)
    gpu.synchronize()
    assert_same(plain(target), expected)
    return target


@pytest.mark.parametrize("trained", [True, False], ids=["a roll-back", "a resume"])
@pytest.mark.parametrize("method", ["save", "save_async"])
def test_the_right_bytes_take_the_fast_path(gpu, run, method, trained):
    target = round_trip(gpu, run, method, trained)
    assert gpu.fast_copies > 30 and list(gpu.streams) == DEVICES
    for layer, device in zip(target["model"], DEVICES, strict=True):
        moments = target["optimizer"].state[layer.weight]
        assert [gpu.device_of(moments[key]) for key in ("exp_avg", "step")] == [device, accelerator.HOST]


@pytest.mark.parametrize("direction", ["from", "to"])
@pytest.mark.parametrize("wait", ["finish_queued_work", "wait_for_copies"])
@pytest.mark.parametrize("method", ["save", "save_async"])
def test_leaving_out_any_one_wait_gives_wrong_bytes(gpu, run, monkeypatch, method, wait, direction):
    def leave_out(stream):
        if sys._getframe(1).f_locals["self"]._direction != direction:
            real(stream)

    real = getattr(Stream, wait)
    monkeypatch.setattr(Stream, wait, leave_out)
    transfers._has_worked.update({(device, direction): True for device in DEVICES})  # or the self-check would mend it
    with pytest.raises(AssertionError, match=r"value\['(model|turned)'\]"):
        round_trip(gpu, run, method)


def refuse(target):
    raise RuntimeError("CUDA error: invalid argument")


@pytest.mark.parametrize(("fault", "cause"), [(torch.Tensor.zero_, "gave other bytes"), (refuse, "invalid argument")])
@pytest.mark.parametrize("method", ["save", "save_async"])
def test_a_faulty_fast_path_warns_once_and_gives_way_to_plain_copies(gpu, run, method, fault, cause):
    gpu.spoil = fault
    with pytest.warns(CheckpointWarning, match=cause) as caught:
        round_trip(gpu, run / "first", method)
    assert sorted(str(each.message).split()[3:5] for each in caught) == [
        [direction, str(device)] for direction in ("from", "to") for device in DEVICES
    ]
    gpu.fast_copies = 0
    round_trip(gpu, run / "second", method)
    assert gpu.fast_copies == 0


def test_a_tensor_with_no_counterpart_goes_to_the_device_of_the_live_state(gpu, manager, monkeypatch):
    manager.save(1, {"model": build(gpu, 0)["model"][1], "queue": [gpu.adopt(torch.ones(3), DEVICES[1])]})
    state = {"model": build(gpu, 1)["model"][1], "queue": []}
    manager.restore(state)
    assert gpu.device_of(state["queue"][0]) == DEVICES[1] and state["queue"][0].tolist() == [1, 1, 1]


def test_a_cuda_generator_loads_without_cuda_and_onto_the_meta_device(manager, monkeypatch):
    generator, state_of = torch.Generator().manual_seed(3), rng.state_of
    manager.save(1, {"noise": generator, "sum": torch.ones(2)})
    loaded = manager.load(map_location="meta")
    assert loaded["sum"].is_meta and torch.equal(loaded["noise"].get_state(), generator.get_state())
    with monkeypatch.context() as patch:
        patch.setattr(rng, "state_of", lambda each: {**state_of(each), "device": "cuda:1"})
        manager.save(2, {"noise": generator})
    if not torch.cuda.is_available():
        assert_same(manager.load()["noise"], {"device": "cuda:1", "state": generator.get_state()})


def pretend_cuda(seed):
    """A CPU generator stands in for the device's."""
    generator = torch.Generator().manual_seed(seed)
    for name, value in {"is_initialized": True, "device_count": 1, "current_device": 0}.items():
        setattr(torch.cuda, name, lambda value=value: value)
    torch.cuda.default_generators, torch.cuda._lazy_call = (generator,), lambda action, **options: action()
    torch.cuda.get_rng_state_all = lambda: [generator.get_state()]
    torch.cuda.set_rng_state = lambda state, index: generator.set_state(state)
    torch.cuda.manual_seed_all = generator.manual_seed
    return generator


def save_then_resize(rank, run, restores):
    generator, draws = pretend_cuda(100 + rank), []
    warnings.simplefilter("ignore", CheckpointWarning)
    for name, seed in (("alike", 5), ("apart", 5 + rank)):
        if restores:
            CheckpointManager(run / name).restore({})
        else:
            generator.manual_seed(seed)
            CheckpointManager(run / name).save(1, {})
        draws.append((torch.rand(1, generator=generator).item(), torch.rand(1).item()))
    return draws


def test_ranks_that_had_one_accelerator_generator_keep_it_on_another_number_of_ranks(run):
    saved = on_ranks(2, save_then_resize, run, False)[0][0][0]
    alike, apart = zip(*on_ranks(3, save_then_resize, run, True), strict=True)
    assert {on_device for on_device, _ in alike} == {saved} and len({on_host for _, on_host in alike}) == 3
    assert len({on_device for on_device, _ in apart}) == 3
