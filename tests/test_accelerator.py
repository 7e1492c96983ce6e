"""The paths for a GPU, on a simulated one. tests/gpu has the tests for a real one."""

import sys
import threading
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from ckptkit import CheckpointManager, CheckpointWarning, Trainable, UnsupportedStateError
from ckptkit.state import rng
from ckptkit.state.devices import accelerator, fingerprints, transfers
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


def pass_the_self_check(monkeypatch):
    """Or it would mend the fault."""

    class Everything(set):
        def __contains__(self, route):
            return True

    monkeypatch.setattr(transfers, "_has_worked", Everything())


@pytest.mark.parametrize("direction", ["from", "to"])
@pytest.mark.parametrize("wait", ["finish_queued_work", "wait_for_copies"])
@pytest.mark.parametrize("method", ["save", "save_async"])
def test_leaving_out_any_one_wait_gives_wrong_bytes(gpu, run, monkeypatch, method, wait, direction):
    def leave_out(stream):
        if sys._getframe(1).f_locals["self"]._direction != direction:
            real(stream)

    real = getattr(Stream, wait)
    monkeypatch.setattr(Stream, wait, leave_out)
    pass_the_self_check(monkeypatch)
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


def test_only_the_thread_that_trains_pins_the_buffer(gpu, manager):
    assert list(manager.steps({"model": build(gpu, 0)["model"]}, 3, every=2)) == [1, 2, 3]
    assert gpu.pinning_threads == {threading.current_thread()}


@pytest.mark.parametrize("method", ["save", "save_async"])
def test_tensors_with_the_conj_or_neg_bit_are_saved_by_value(gpu, manager, monkeypatch, method):
    pass_the_self_check(monkeypatch)
    numbers = gpu.adopt(torch.randn(40, 30, dtype=torch.complex64), DEVICES[0])
    state = {"conj": numbers.conj(), "turned": numbers.mH, "neg": numbers.conj().imag, "plain": numbers}
    assert state["conj"].is_conj() and state["neg"].is_neg()
    getattr(manager, method)(1, state)
    loaded = manager.load(map_location="cpu")
    assert all(torch.equal(loaded[name], state[name]) for name in state) and gpu.fast_copies


@pytest.mark.parametrize("method", ["save", "save_async"])
def test_checksums_of_frozen_tensors_do_not_use_up_the_self_check(gpu, manager, method):
    model = nn.Sequential(nn.Linear(64, 63).requires_grad_(False), nn.Linear(63, 5))
    for parameter in model.parameters():
        gpu.adopt(parameter, DEVICES[0])
    fingerprints._checksum_by_digest.clear()
    state = {"model": Trainable(model, save_frozen=False)}
    assert gpu.fast_copies
    gpu.spoil = torch.Tensor.zero_
    with pytest.warns(CheckpointWarning, match="gave other bytes"):
        getattr(manager, method)(1, state)
        manager.wait()
    saved = load_file(Path(manager.checkpoints()[0].path, "model-trainable.safetensors"))
    assert_same(saved["1.weight"], model[1].weight.detach())


def test_each_new_buffer_is_checked(gpu, manager):
    manager.save(1, {"model": gpu.adopt(torch.ones(9), DEVICES[0])})
    manager.save_async(2, {"model": gpu.adopt(torch.ones(9), DEVICES[0])})
    gpu.spoil = torch.Tensor.zero_
    with pytest.warns(CheckpointWarning, match="gave other bytes"):
        manager.save_async(3, {"model": gpu.adopt(torch.ones(5_000_000), DEVICES[0])})
    assert manager.load()["model"].all()


@pytest.mark.parametrize("dtype", [torch.complex128, torch.float32, torch.bfloat16], ids=str)
def test_a_loop_samples_parameters_of_any_type_and_strides(gpu, manager, dtype):
    model = nn.ParameterList([gpu.adopt(torch.randn(70, 90, dtype=dtype).T, DEVICES[0])])
    turned, straight = model[0].detach(), model[0].detach().contiguous()
    assert len(set(fingerprints.sampled({"turned": turned, "straight": straight}).values())) == 1
    for _ in manager.steps({"model": model}, 2, every=1):
        turned.add_(1)
    assert_same(manager.load()["model"]["0"], turned)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8, torch.complex64], ids=str)
def test_a_digest_on_the_device_sees_every_bit_and_no_stride(monkeypatch, dtype):
    monkeypatch.setattr(fingerprints, "_COLUMNS", 4)  # so that a small tensor has many sections
    monkeypatch.setattr(fingerprints, "_weights", fingerprints._weights.__wrapped__)
    for shape in [(), (0, 3), (7,), (5, 2), (2, 70 // dtype.itemsize)]:
        tensor = torch.ones(shape, dtype=dtype)
        data, changed = tensor.reshape(-1).view(torch.uint8), {"as it was": tensor.clone()}
        for index in range(len(data)):
            data[index] ^= 1 << index % 8
            changed[index] = tensor.clone()
            data[index] ^= 1 << index % 8
        assert len(set(fingerprints.on_device(changed).values())) == len(changed)
    tensor = (torch.rand(9, 67) * 100).to(dtype)
    shifted = torch.cat([tensor[0, :1], tensor.view(-1)])[1:].view(9, 67)
    alike = {"plain": tensor, "turned": tensor.T.contiguous().T, "shifted": shifted}
    assert len(set(fingerprints.on_device(alike).values())) == 1


def compare_on_devices(rank, run):
    gpu, manager = SimulatedDevice(setattr), CheckpointManager(run)
    torch.manual_seed(0)
    model = nn.Linear(300, 301)
    gpu.adopt(model.weight, DEVICES[rank])
    if rank == 0:  # the other rank has it on the host
        gpu.adopt(model.bias, DEVICES[0])
    manager.save(1, {"model": model})
    manager.save_async(2, {"model": model}).result()
    assert rank == 0 or gpu.fast_copies == 0, "a rank that writes nothing fetches nothing"
    for parameter in model.parameters():
        intact = parameter.detach().clone()
        if rank == 0:
            gpu.launch(DEVICES[0], parameter.data.view(-1)[-2:-1].neg_)
        with pytest.raises(UnsupportedStateError, match="should be the same on every rank"):
            manager.save_async(3, {"model": model}).result()
        parameter.data.copy_(intact)


def test_replicas_are_compared_on_their_devices_after_queued_work(run):
    on_ranks(2, compare_on_devices, run)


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
