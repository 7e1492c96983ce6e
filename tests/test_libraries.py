"""The state of real fine-tuning libraries and training frameworks. Each job runs in a process of its own."""

import copy
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

import ckptkit
from ckptkit import CheckpointManager, ResumableLoader, StateMismatchError, Trainable
from tests.ranks import on_ranks
from tests.support import assert_same, plain


def resumes_exactly(run, build, batch):
    """`build(seed)` gives a state. The resume starts from another seed, and the roll-back from later steps."""

    def train(state, steps):
        model = getattr(state["model"], "obj", state["model"])
        for _ in range(steps):
            state["optimizer"].zero_grad()
            model(batch).float().square().mean().backward()
            state["optimizer"].step()
        return model(batch).detach()

    first, second = build(0), build(1)
    train(first, 2)
    CheckpointManager(run).save(2, first)
    expected = train(first, 2)
    for state in (second, first):
        CheckpointManager(run).restore(state)
        assert_same(train(state, 2), expected)


def quantized_layers(rank, run):
    from bitsandbytes import nn as bnb

    layers = {
        "nf4": lambda: bnb.Linear4bit(64, 64, quant_type="nf4", compress_statistics=True),
        "fp4": lambda: bnb.Linear4bit(
            64, 64, quant_type="fp4", compress_statistics=False, quant_storage=torch.bfloat16
        ),
        "int8": lambda: bnb.Linear8bitLt(64, 64, has_fp16_weights=False),
    }

    def build(seed, name, mark):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(8, 64), layers[name]().requires_grad_(False), nn.Linear(64, 2)).to("cpu")
        trained = [each for each in model.parameters() if each.requires_grad]
        return {"model": mark(model), "optimizer": torch.optim.AdamW(trained)}

    for name in layers:
        for label, mark in (("whole", lambda model: model), ("trainable", Trainable)):
            resumes_exactly(
                run / name / label, lambda seed, name=name, mark=mark: build(seed, name, mark), torch.ones(2, 8)
            )
        assert not [key for key in load_file(next(run.glob(f"{name}/trainable/step*/model*"))) if key.startswith("1.")]
    with pytest.raises(StateMismatchError, match=r"model\.1\.weight is not quantized here as it is"):
        CheckpointManager(run / "nf4" / "whole").restore(build(0, "fp4", Trainable), strict=False)


def test_bitsandbytes_layers_resume_exactly_onto_another_base(run):
    on_ranks(1, quantized_layers, run)


def subclasses(rank, run):
    torch.compiler.set_stance("force_eager")  # torchao compiles its step
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torchao.optim import AdamW8bit
    from torchao.prototype import quantized_training
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    # torchao allows its stable classes by itself, but FSDP2 can shard only this one.
    torch.serialization.add_safe_globals([quantized_training.Int8QuantizedTrainingLinearWeight])

    def build(seed, layout):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128), nn.Linear(128, 2))
        shardable = quantized_training.int8_weight_only_quantized_training()
        quantize_(model[0].requires_grad_(False), shardable if layout == "fsdp" else Int8WeightOnlyConfig())
        if layout == "fsdp":
            fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        else:
            model = nn.parallel.DistributedDataParallel(model, init_sync=False)
        trained = [each for each in model.parameters() if each.requires_grad]
        return {"model": Trainable(model) if layout == "trainable" else model, "optimizer": AdamW8bit(trained)}

    for layout in ("ddp", "trainable", "fsdp"):
        resumes_exactly(run / layout, lambda seed, layout=layout: build(seed, layout), torch.ones(2, 128) * (1 + rank))
    with pytest.raises(StateMismatchError, match="needs the layout that it was saved on"):
        CheckpointManager(run / "fsdp").restore(build(0, "ddp"))


def test_torchaos_subclasses_under_ddp_and_fsdp2(run):
    on_ranks(2, subclasses, run)
    assert not list(run.glob("ddp/step*/model-rank*")), "equal weights are stored once"
    assert b"cpu" not in next(run.glob("ddp/step*/state.safetensors")).read_bytes()


def with_accelerate(model, optimizer, loader):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    if dist.get_world_size() > 1:
        with pytest.raises(TypeError, match=r"ResumableLoader\(accelerator.prepare\(loader\)\)"):
            accelerator.prepare(ResumableLoader(loader))
    return (*accelerator.prepare(model, optimizer, scheduler, loader), accelerator.gather_for_metrics)


def with_fabric(model, optimizer, loader):
    from lightning.fabric import Fabric
    from lightning.fabric.plugins.environments import TorchElasticEnvironment

    size = dist.get_world_size()
    ddp = {"strategy": "ddp", "devices": size, "plugins": TorchElasticEnvironment()}
    fabric = Fabric(accelerator="cpu", **ddp if size > 1 else {})
    fabric.launch()
    model, optimizer = fabric.setup(model, optimizer)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    return (
        model,
        optimizer,
        scheduler,
        fabric.setup_dataloaders(loader),
        lambda batch: fabric.all_gather(batch).flatten(),
    )


def framework_job(rank, run, set_up):
    size = str(dist.get_world_size())
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")

    def job(name, total, seed):
        torch.manual_seed(seed + rank)
        model = nn.Sequential(nn.Linear(1, 4), nn.Dropout(), nn.Linear(4, 1))
        loader = DataLoader(torch.arange(12.0), batch_size=2, shuffle=True)
        model, optimizer, scheduler, loader, gather = set_up(model, torch.optim.AdamW(model.parameters()), loader)
        with pytest.raises(ckptkit.UnsupportedStateError, match=r"wrap it as ckptkit\.ResumableLoader"):
            CheckpointManager(run / "bare").save(1, {"data": loader})
        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": ResumableLoader(loader)}
        batches, seen = state["data"].cycle(), []
        for _ in CheckpointManager(run / name).steps(state, total, every=2):
            seen += gather(batch := next(batches)).tolist()
            optimizer.zero_grad()
            model(batch[:, None]).square().sum().backward()
            optimizer.step(), scheduler.step()
        return seen, plain(state)

    seen, expected = job("whole", 8, 0)
    assert sorted(seen[:12]) == list(range(12)) != seen[:12], "the ranks share one shuffled epoch"
    first, (rest, resumed) = job("resumed", 2, 0)[0], job("resumed", 8, 50)
    assert first + rest == seen
    assert_same(resumed, expected)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("set_up", [with_accelerate, with_fabric])
@pytest.mark.slow
def test_what_a_framework_prepares_resumes_exactly_and_restores_into_plain_objects(run, set_up, size):
    on_ranks(size, framework_job, run, set_up)
    model = nn.Sequential(nn.Linear(1, 4), nn.Dropout(), nn.Linear(4, 1))
    state = {"model": model, "optimizer": (optimizer := torch.optim.AdamW(model.parameters()))}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(not restored|is read on 1)")
        CheckpointManager(run / "whole").restore(state | {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 3)})
    assert optimizer.state[model[0].weight]["step"] == 8


def adapter_into_a_live_model(rank, folder):
    import peft

    def tuned(seed, name):
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=2, target_modules=["0"], modules_to_save=["1"], init_lora_weights=False)
        return peft.get_peft_model(copy.deepcopy(base), config, adapter_name=name)

    base, inputs = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), torch.randn(3, 4)
    trained, fresh = tuned(1, "default"), tuned(2, "other")
    nn.init.normal_(trained.base_model.model[1].modules_to_save["default"].weight)
    trained.save_pretrained(folder)
    assert not torch.equal(fresh(inputs), trained(inputs))
    ckptkit.load_weights(folder, fresh)
    assert torch.equal(fresh(inputs), trained(inputs))

    weights = load_file(folder / "adapter_model.safetensors")
    torch.save({key: value for key, value in weights.items() if "lora_B" not in key}, folder / "partial.pt")
    with pytest.raises(StateMismatchError, match=r"missing: \S*lora_B.other.weight\n"):
        ckptkit.load_weights(folder / "partial.pt", fresh)


def test_an_adapter_of_peft_loads_into_a_live_model(tmp_path):
    on_ranks(1, adapter_into_a_live_model, tmp_path)
