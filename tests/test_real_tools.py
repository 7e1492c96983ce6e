"""`verify` against what the real tools do, and the real libraries' model folders. `pytest -m tools` runs these.

DeepSpeed is no development dependency, so its tests skip unless it is installed.
"""

import importlib
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec

import pytest
import torch

import ckptkit
from tests import framework_jobs, tool_jobs
from tests.ranks import NO_NAME_LOOKUPS, fork_server
from tests.support import assert_same, command

pytestmark = pytest.mark.tools

FAULTS = {
    "removed": os.remove,
    "emptied": lambda path: os.truncate(path, 0),
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
}
# These files are damaged, and `verify` says so, although a resume does not read them.
UNREAD = {"training_args.bin", "generation_config.json", "adapter_config.json"}
NEEDS_DEEPSPEED = pytest.mark.skipif(not find_spec("deepspeed"), reason="DeepSpeed is not installed")
RUNS = {
    "trainer": (tool_jobs.trainer, 1),
    "trainer on two ranks": (tool_jobs.trainer, 2),
    "trainer with shards": (partial(tool_jobs.trainer, sharded=True), 1),
    "trainer with lora": (partial(tool_jobs.trainer, lora=True), 1),
    "accelerate": (tool_jobs.accelerate, 1),
    "accelerate on two ranks": (tool_jobs.accelerate, 2),
    "deepspeed without zero": (partial(tool_jobs.deepspeed, zero_stage=0), 2),
    "deepspeed stage 2 in bf16": (partial(tool_jobs.deepspeed, zero_stage=2, bf16=True), 2),
    "deepspeed stage 3": (partial(tool_jobs.deepspeed, zero_stage=3), 2),
    "trainer under deepspeed": (partial(tool_jobs.trainer, zero_stage=2), 2),
}


def import_tools():
    os.environ.update(NO_NAME_LOOKUPS, DS_ACCELERATOR="cpu")
    for name in filter(find_spec, ("accelerate", "peft", "deepspeed")):
        importlib.import_module(name)
    return importlib.import_module("transformers").Trainer, importlib.import_module("transformers").GPT2LMHeadModel


def final_weights(job, size, *arguments):
    """A digest of the weights that the job ends with, or None if it fails."""
    try:
        return framework_jobs.launch(job, size, *arguments)[2]
    except AssertionError:
        return None


@pytest.fixture(scope="module")
def launch():
    with ProcessPoolExecutor(1, fork_server(), import_tools) as pool:
        yield lambda *arguments: pool.submit(final_weights, *arguments).result()


@pytest.mark.parametrize("name", [pytest.param(name, marks=[NEEDS_DEEPSPEED] * ("deepspeed" in name)) for name in RUNS])
def test_the_verdict_on_each_fault_is_what_the_tool_then_does(launch, tmp_path, name, tally):
    (job, size), whole, spoiled = RUNS[name], tmp_path / "whole", tmp_path / "spoiled"
    by_latest = name.startswith("deepspeed")
    newest = f"global_step{tool_jobs.SAVES}" if by_latest else f"checkpoint-{tool_jobs.SAVES}"
    expected = launch(job, size, whole)
    assert expected and launch(job, size, tmp_path / "out", whole if by_latest else whole / newest) == expected
    assert ckptkit.verify(whole).ok and ckptkit.verify(whole).resume_from.path == str(whole / newest)

    files = [path.relative_to(whole) for path in sorted((whole / newest).rglob("*")) if path.is_file()]
    # Under DeepSpeed, Trainer takes the model from the engine's own files.
    unread = UNREAD | {"config.json", "model.safetensors"} if name == "trainer under deepspeed" else UNREAD
    disagreements = []
    for file in files + ["latest"] * by_latest:
        for fault, spoil in FAULTS.items():
            shutil.rmtree(spoiled, ignore_errors=True)
            spoil(shutil.copytree(whole, spoiled) / file)
            report = ckptkit.verify(spoiled)
            chosen = report.resume_from
            is_trusted = report.ok and chosen.path == str(spoiled / newest) and "pass its name" not in chosen.note
            resumes = launch(job, size, tmp_path / "out", spoiled if by_latest else spoiled / newest) == expected
            is_spare = os.path.basename(file) in unread
            if is_trusted != resumes and not (resumes and is_spare):
                disagreements.append(f"{file} {fault}: trusted {is_trusted}, resumes {resumes}")
            if not is_trusted and file != "latest":
                assert chosen.step == tool_jobs.SAVES - 1
            tally("faults on which verify and the tool agree" if is_trusted == resumes else "faults in unread files", 1)
    assert not disagreements


@NEEDS_DEEPSPEED
def test_deepspeeds_weights_are_exported_unless_they_are_partitioned(launch, tmp_path):
    for stage in (2, 3):
        assert launch(partial(tool_jobs.deepspeed, zero_stage=stage), 2, tmp_path / f"stage{stage}")
    saved = torch.load(tmp_path / "stage2/global_step2/mp_rank_00_model_states.pt", weights_only=False)["module"]
    assert_same(ckptkit.load_weights(tmp_path / "stage2"), saved)
    code, _, error = command("export", tmp_path / "stage3", tmp_path / "out")
    assert code == 2 and "zero_to_fp32.py" in error and command("inspect", tmp_path / "stage3")[0] == 0


def test_an_adapter_of_peft(tmp_path):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    model = peft.get_peft_model(framework_jobs.language_model()[0], config)
    expected = dict(sorted(peft.get_peft_model_state_dict(model).items()))
    for folder, safe in (("new", True), ("old", False)):
        model.save_pretrained(tmp_path / folder, safe_serialization=safe)
        assert "lora_A.weight" in command("inspect", tmp_path / folder)[1]
        assert command("export", tmp_path / folder, tmp_path / f"{folder}.safetensors")[0] == 0
        for source in (folder, f"{folder}.safetensors"):
            assert_same(dict(sorted(ckptkit.load_weights(tmp_path / source).items())), expected)


@pytest.mark.parametrize("options", [{}, {"variant": "fp16", "max_shard_size": "40KB"}, {"safe_serialization": False}])
def test_a_pipeline_of_diffusers(tmp_path, options):
    import diffusers

    def make():
        blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
        unet = diffusers.UNet2DModel(8, block_out_channels=(8,), norm_num_groups=2, **blocks)
        return diffusers.LDMPipeline(
            diffusers.VQModel(block_out_channels=(8,), norm_num_groups=2), unet, diffusers.DDIMScheduler()
        )

    saved, fresh = make(), make()
    saved.save_pretrained(pipeline := tmp_path / "pipeline", **options)
    assert ckptkit.verify(pipeline).ok
    assert all(name in command("inspect", pipeline, "--depth=1")[1] for name in ("unet", "vqvae"))
    with pytest.raises(ckptkit.NoCheckpointError, match=r"several models.*unet/diffusion.*vqvae/diffusion"):
        ckptkit.load_weights(pipeline)
    ckptkit.load_weights(pipeline / "unet", fresh.unet)
    assert command("export", pipeline, tmp_path / "out", "--key=vqvae")[0] == 0
    ckptkit.load_weights(tmp_path / "out", fresh.vqvae)
    for name in ("unet", "vqvae"):
        assert_same(getattr(fresh, name).state_dict(), getattr(saved, name).state_dict())


def test_the_cache_of_the_hub():
    from huggingface_hub import constants, hf_hub_download

    file = hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    repository = os.path.join(constants.HF_HUB_CACHE, "models--distilbert--distilgpt2")
    assert file in [item.path for item in ckptkit.verify(repository).items]
    assert ckptkit.load_weights(repository)["transformer.wte.weight"].shape == (50257, 768)
