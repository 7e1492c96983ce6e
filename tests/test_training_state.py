"""Modules, optimizers and schedulers resume exactly."""

import inspect
import random
from collections import OrderedDict, deque

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import lr_scheduler, swa_utils

import ckptkit
from ckptkit import CheckpointWarning, StateMismatchError
from tests.support import assert_same, make_model, make_state, plain, train

OPTIMIZERS = sorted(
    name
    for name, kind in vars(torch.optim).items()
    if inspect.isclass(kind) and torch.optim.Optimizer in kind.__mro__[1:]
)


def assert_resumes_exactly(manager, build, step, before=3, after=4):
    torch.manual_seed(0)
    first = build()
    for _ in range(before):
        step(first)
    manager.save(before, first)
    saved = plain(first)
    for _ in range(after):
        step(first)
    torch.manual_seed(1)
    second = build()
    manager.restore(second)
    assert_same(plain(second), saved)
    for _ in range(after):
        step(second)
    assert_same(plain(second), plain(first))


def optimize(state):
    weight = next(state["model"].parameters())
    batch = torch.randint(4, (5,)) if isinstance(state["model"], nn.Embedding) else torch.randn(5, 4).to(weight.dtype)

    def loss():
        state["optimizer"].zero_grad()
        value = state["model"](batch).square().mean()
        value.backward()
        return value

    state["optimizer"].step(loss)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer(manager, name, dtype):
    def build():
        layers = nn.Sequential(nn.Linear(4, 3, bias=False), nn.Linear(3, 2, bias=name != "Muon"))
        model = (nn.Embedding(4, 3, sparse=True) if name == "SparseAdam" else layers).to(dtype)
        options = {"SGD": {"momentum": 0.9}, "Adam": {"amsgrad": True}, "LBFGS": {"max_iter": 2}}.get(name, {})
        return {"model": model, "optimizer": getattr(torch.optim, name)(model.parameters(), lr=0.01, **options)}

    assert_resumes_exactly(manager, build, optimize)


@pytest.mark.parametrize(
    ("model", "optimizer"),
    [
        (lambda: nn.Embedding(4, 3, sparse=True), lambda p: torch.optim.SGD(p, 0.1, momentum=0.9)),
        (lambda: nn.Linear(4, 2), lambda p: torch.optim.AdamW(p, torch.tensor(0.1), fused=True)),
    ],
    ids=["sparse momentum", "fused, with a tensor rate"],
)
def test_unusual_optimizer_state(manager, model, optimizer):
    def build():
        module = model()
        return {"model": module, "optimizer": optimizer(module.parameters())}

    assert_resumes_exactly(manager, build, optimize)


SCHEDULERS = {
    "LambdaLR": lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.9**step),
    "MultiplicativeLR": lambda o: lr_scheduler.MultiplicativeLR(o, lambda step: 0.9),
    "StepLR": lambda o: lr_scheduler.StepLR(o, 2),
    "MultiStepLR": lambda o: lr_scheduler.MultiStepLR(o, [2, 5, 5]),
    "ConstantLR": lambda o: lr_scheduler.ConstantLR(o),
    "LinearLR": lambda o: lr_scheduler.LinearLR(o),
    "ExponentialLR": lambda o: lr_scheduler.ExponentialLR(o, 0.9),
    "PolynomialLR": lambda o: lr_scheduler.PolynomialLR(o, 10),
    "CosineAnnealingLR": lambda o: lr_scheduler.CosineAnnealingLR(o, 5),
    "CosineAnnealingWarmRestarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2, 2),
    "CyclicLR": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2, mode="exp_range", gamma=0.9),
    "OneCycleLR": lambda o: lr_scheduler.OneCycleLR(o, 0.1, 20),
    "ReduceLROnPlateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1),
    "SequentialLR": lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 1)], [4]),
    "ChainedScheduler": lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)]),
    "SWALR": lambda o: swa_utils.SWALR(o, 0.01),
}


def test_no_scheduler_is_left_out():
    assert set(lr_scheduler.__all__) - set(SCHEDULERS) == {"LRScheduler"}
    assert len(OPTIMIZERS) >= (15 if torch.__version__ >= "2.9" else 14)  # Muon


@pytest.mark.parametrize("name", SCHEDULERS)
def test_every_scheduler(manager, name):
    def build():
        model = nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        return {"scheduler": SCHEDULERS[name](optimizer), "model": model, "optimizer": optimizer}

    def step(state):
        optimize(state)
        state["scheduler"].step(*[1.0] * (name == "ReduceLROnPlateau"))

    assert_resumes_exactly(manager, build, step)


@pytest.mark.parametrize("enabled", [True, False])
def test_grad_scaler_and_averaged_model(manager, enabled):
    def build():
        model = make_model(random.randrange(100))
        return {
            "model": model,
            "optimizer": torch.optim.Adam(model.parameters()),
            "scaler": torch.amp.GradScaler("cpu", growth_interval=2, enabled=enabled),
            "ema": swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9)),
        }

    def step(state):
        state["optimizer"].zero_grad()
        state["scaler"].scale(state["model"](torch.randn(5, 4)).sum()).backward()
        state["scaler"].step(state["optimizer"])
        state["scaler"].update()
        state["ema"].update_parameters(state["model"])

    assert_resumes_exactly(manager, build, step)
    assert "module.0.weight" in manager.load()["ema"]


def test_a_scaler_that_was_disabled_when_saved(manager):
    manager.save(1, {"scaler": torch.amp.GradScaler("cpu", enabled=False)})
    with pytest.raises(StateMismatchError, match="saved empty"):
        manager.restore({"scaler": torch.amp.GradScaler("cpu")})


def draw():
    return random.random(), np.random.rand(), torch.rand(1).item()


def test_saving_draws_nothing_and_restoring_resumes_the_global_generators(manager):
    state = make_state(steps=2)
    before = random.getstate(), np.random.get_state(), torch.get_rng_state(), plain(state)
    manager.save(1, state)
    assert_same((random.getstate(), np.random.get_state(), torch.get_rng_state(), plain(state)), before)
    expected = draw()
    manager.restore(state, rng=False)
    assert all(new != old for new, old in zip(draw(), expected, strict=True))
    manager.restore(state)
    assert draw() == expected


def test_the_generators_are_restored_after_everything_that_draws(manager):
    class Draws:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            draw()

    manager.save(1, {"draws": Draws()})
    expected = draw()
    manager.restore({"draws": Draws()})
    assert draw() == expected


@pytest.fixture(scope="module")
def group_of_one():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def wrap_blocks(model):
    model[0] = torch.compile(model[0], backend="eager")
    model[1] = checkpoint_wrapper(torch.compile(model[1], backend="eager"))
    model[3] = nn.DataParallel(checkpoint_wrapper(model[3]))
    return model


WRAPPERS = {
    "plain": lambda model: model,
    "DataParallel": nn.DataParallel,
    "DDP": nn.parallel.DistributedDataParallel,
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "compiled DDP": lambda model: torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager"),
    "each block": wrap_blocks,
}


@pytest.mark.usefixtures("group_of_one")
@pytest.mark.parametrize("saved_as", WRAPPERS)
def test_any_wrapping_restores_into_any_other(manager, saved_as):
    def build(wrapping, seed):
        model = WRAPPERS[wrapping](make_model(seed))
        return {"model": model, "optimizer": torch.optim.Adam(model.named_parameters())}

    def tensors(state):
        return list(state["model"].state_dict().values()), state["optimizer"].state_dict()["state"]

    source = build(saved_as, 0)
    for parameter in source["model"].parameters():
        parameter.grad = torch.randn_like(parameter)
    source["optimizer"].step()
    manager.save(1, source)
    loaded, unwrapped = manager.load(), make_model()
    assert list(loaded["model"]) == list(unwrapped.state_dict())
    assert loaded["model"]._metadata == unwrapped.state_dict()._metadata
    assert loaded["optimizer"]["param_groups"][0]["param_names"] == [name for name, _ in unwrapped.named_parameters()]
    for wrapping in WRAPPERS:
        target = build(wrapping, 1)
        own_names = list(target["optimizer"].param_groups[0]["param_names"])
        manager.restore(target)
        assert_same(tensors(target), tensors(source))
        assert target["optimizer"].param_groups[0]["param_names"] == own_names


def test_state_dicts_saved_in_place_of_the_objects_restore_into_them(manager):
    source = make_state(steps=3)
    manager.save(3, plain({**source, "model": nn.DataParallel(source["model"])}))
    target = make_state(1)
    manager.restore(target)
    assert_same(plain(target), plain(source))


def two_layers(order):
    model = nn.Sequential(OrderedDict((name, nn.Linear(4, 4)) for name in order))
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def test_layers_that_swap_places_keep_their_own_moments(manager):
    source, target = two_layers("ab"), two_layers("ba")
    optimize(source)
    manager.save(1, source)
    manager.restore(target)
    for name, parameter in target["model"].named_parameters():
        assert_same(
            target["optimizer"].state[parameter], source["optimizer"].state[source["model"].get_parameter(name)]
        )


def test_a_new_layer_starts_with_fresh_moments_if_not_strict(manager):
    source, target = two_layers("ab"), two_layers("cab")
    optimize(source)
    manager.save(1, source)
    with pytest.warns(CheckpointWarning, match=r"model\.c\.weight"):
        manager.restore(target, strict=False)
    moments = target["optimizer"].state
    assert target["model"].c.weight not in moments
    assert_same(moments[target["model"].b.bias], source["optimizer"].state[source["model"].b.bias])


def test_an_optimizer_alone_is_matched_by_position(manager):
    source, target = make_state(steps=2), make_state(1)
    manager.save(1, source)
    with pytest.warns(CheckpointWarning, match="not restored"):
        manager.restore({"optimizer": target["optimizer"]})
    assert_same(plain(target)["optimizer"], plain(source)["optimizer"])


def test_optimizer_state_that_torch_would_cast_or_mangle(manager):
    def build():
        model = nn.Linear(2, 2, dtype=torch.bfloat16)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters())}

    source, target = build(), build()
    kept = {
        "master": torch.rand(2, 2),
        "codes": torch.arange(4, dtype=torch.uint8),
        "mode": "8bit",
        "seen": deque([1], 5),
    }
    source["optimizer"].state[source["model"].weight] = kept
    manager.save(1, source)
    manager.restore(target)
    assert_same(target["optimizer"].state[target["model"].weight], kept)


def tied_model(tie=True):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    if tie:
        model[1].weight = model[0].weight
    return model


def test_tied_weights(manager):
    source, tied, untied = tied_model(), tied_model(), tied_model(tie=False)
    manager.save(1, {"model": source})
    manager.restore({"model": tied})
    manager.restore({"model": untied})
    assert tied[1].weight is tied[0].weight
    assert torch.equal(tied[1].weight, source[0].weight) and torch.equal(untied[1].weight, source[0].weight)
    manager.save(2, {"model": tied_model(tie=False)})
    with pytest.raises(StateMismatchError, match="tied here"):
        manager.restore({"model": tied})


class WithExtraState(nn.Linear):
    extra = None

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_extra_state_and_channels_last(manager):
    def build():
        return nn.Sequential(nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last), WithExtraState(2, 2))

    source, target = build(), build()
    source[1].extra = {"history": [torch.rand(3)], "phase": 2}
    checkpoint = manager.save(1, {"model": source}, weights_only=True)
    ckptkit.load_weights(checkpoint, target)
    assert_same(target.state_dict(), source.state_dict())
    assert manager.load(1)["model"]["0.weight"].is_contiguous(memory_format=torch.channels_last)


def test_lazy_modules(manager):
    def build():
        model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
        return {"optimizer": torch.optim.Adam(model.parameters()), "model": model}

    source, target = build(), build()
    manager.save(0, source)
    manager.restore(target)
    assert target["model"][0].has_uninitialized_params()
    optimize(source)
    manager.save(1, source)
    manager.restore(target)
    assert_same(plain(target), plain(source))
    with pytest.raises(StateMismatchError, match="Uninitialized"):
        manager.restore(source, 0)


def test_a_meta_model_is_refused_since_loading_into_it_does_nothing(manager):
    manager.save(1, {"model": make_model()})
    with pytest.raises(StateMismatchError, match="to_empty"):
        manager.restore({"model": make_model().to("meta")})


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*(quantize|reduce_range|TypedStorage)")
def test_quantized_modules_and_observers(manager):
    def build(seed):
        torch.manual_seed(seed)
        observer = torch.ao.quantization.PerChannelMinMaxObserver()
        quantized = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 3)))
        return {"model": quantized, "observers": nn.Sequential(observer, torch.ao.quantization.MinMaxObserver())}

    source, target, batch = build(0), build(1), torch.randn(2, 4)
    source["observers"][0](batch)
    assert not manager.save(1, source).has_nan
    manager.restore(target)
    assert torch.equal(target["model"](batch), source["model"](batch))
    assert_same(target["observers"].state_dict(), source["observers"].state_dict())


def test_a_restore_in_inference_mode_can_still_be_trained(manager):
    source, target = make_state(steps=2), make_state(1)
    manager.save(2, source)
    train(source, 2)
    with torch.inference_mode():
        manager.restore(target)
    train(target, 2)
    assert_same(plain(target), plain(source))


@pytest.fixture(params=["lazy", "cuda"])
def device(request):
    """torch's lazy tensors are a real second device that needs no hardware."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    if request.param == "lazy":
        pytest.importorskip("torch._lazy.ts_backend").init()
    return request.param


class Shadow:
    def __init__(self, tensor):
        self.state = {"shadow": [tensor]}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_tensors_land_on_the_device_of_what_receives_them(manager, device):
    def build(where):
        model = nn.Linear(4, 2).to(where)
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, foreach=False)
        return {
            "model": model,
            "optimizer": optimizer,
            "ema": Shadow(torch.rand(2).to(where)),
            "sum": torch.rand(2).to(where),
        }

    def tensors(state):
        moment = state["optimizer"].state[state["model"].weight]["momentum_buffer"]
        return [state["model"].weight.detach(), moment, state["ema"].state["shadow"][0], state["sum"]]

    source, there, back = build("cpu"), build(device), build("cpu")
    optimize(source)
    manager.save(1, source)
    manager.restore(there)
    assert {tensor.device.type for tensor in tensors(there)} == {device}
    manager.save(2, there)
    manager.restore(back)
    assert all(tensor.is_cpu for tensor in tensors(back))
    assert_same(tensors(back), tensors(source))
    assert manager.load(map_location=None)["sum"].device.type == device


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_the_cuda_generator_is_restored(manager):
    torch.rand(1, device="cuda")
    manager.save(1, {})
    expected = torch.rand(4, device="cuda")
    manager.restore({})
    assert torch.equal(torch.rand(4, device="cuda"), expected)
