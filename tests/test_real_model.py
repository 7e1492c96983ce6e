"""distilgpt2, from the Hugging Face Hub."""

import copy
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import xxhash
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ckptkit import CheckpointManager, CheckpointWarning, load_weights
from tests.ranks import on_ranks
from tests.support import ROOT, assert_same, command, flip_bit, tensor_range

pytestmark = pytest.mark.examples

NAME = "distilbert/distilgpt2"


def training_state(model):
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4)
    return {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.LinearLR(optimizer)}


def train(state):
    tokens = torch.randint(50_000, (1, 16))
    state["model"](tokens, labels=tokens).loss.backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["scheduler"].step()


def digests(tensors):
    return [xxhash.xxh3_64_hexdigest(tensor.detach().numpy()) for tensor in tensors]


def everything(state):
    moments = [moment for each in state["optimizer"].state.values() for moment in each.values()]
    return digests([*state["model"].parameters(), *moments])


def cap_memory():
    """From here on there is room for 256 MiB more, and the state takes 940."""
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (256 << 20), -1))


def job(rank, directory, fate, base):
    torch.manual_seed(0 if fate != "resumes" else 1)
    manager, state = CheckpointManager(directory), training_state(AutoModelForCausalLM.from_pretrained(base))
    if fate == "runs through":
        return [train(state) or everything(state) for _ in range(3)]
    for step in manager.steps(state, 3, every=2, background=False):
        if step == 3 and fate == "is killed":
            os.kill(os.getpid(), signal.SIGKILL)
        train(state)
    at_the_end = everything(state)
    cap_memory()
    with pytest.raises(RuntimeError, match="allocate memory"):
        copy.deepcopy(state)
    manager.restore(state, 2)
    return [everything(state), at_the_end]


def test_the_trainer_example_is_killed_moved_and_resumed(run, tmp_path):
    def start(directory, *more):
        line = [sys.executable, ROOT / "examples/trainer.py", directory, "--steps=6", "--every=2", "--length=8", *more]
        return subprocess.Popen(line, stdout=subprocess.PIPE, text=True, env={**os.environ, "PYTHONUNBUFFERED": "1"})

    def wait_for(path):
        while not path.exists():
            assert process.poll() is None
            time.sleep(0.02)

    start(tmp_path / "unbroken", "--every=6").communicate()
    process = start(tmp_path / "first machine", "--mirror", mirror := tmp_path / "mirror")
    wait_for(mirror / "checkpoint-2")
    process.kill()
    process.communicate()
    shutil.rmtree(tmp_path / "first machine")
    output = start(run, "--mirror", mirror).communicate()[0]
    assert "finished step 6" in output and output.count("'loss'") <= 4
    ends = (AutoModelForCausalLM.from_pretrained(each / "checkpoint-6") for each in (tmp_path / "unbroken", mirror))
    assert digests(next(ends).parameters()) == digests(next(ends).parameters())


def test_distilgpt2_is_killed_resumes_bit_for_bit_and_rolls_back_with_no_room_for_a_copy(run, tmp_path):
    AutoModelForCausalLM.from_pretrained(NAME).save_pretrained(base := tmp_path / "base")  # ranks look up no names
    fates = ("runs through", "is killed", "resumes")
    (expected,), killed, (found,) = (on_ranks(1, job, run, fate, base) for fate in fates)
    assert killed == [None] and found == expected[1:]


def test_a_lora_checkpoint_and_an_export_load_with_from_pretrained(run, tmp_path):
    from peft import PeftModel

    subprocess.run([sys.executable, ROOT / "examples/lora.py", run, "--steps=2"], check=True)
    (checkpoint,) = CheckpointManager(run).checkpoints()
    tuned = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(NAME), Path(checkpoint.path, "extras"))
    assert_same(dict(tuned.state_dict()), dict(load_weights(run)))
    assert checkpoint.info["steps"] == 2 and any(
        each.any() for name, each in tuned.named_parameters() if "lora_B" in name
    )

    merged, tokenizer = tuned.merge_and_unload(), AutoTokenizer.from_pretrained(NAME)

    def write_extras(folder):
        merged.config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)

    CheckpointManager(tmp_path / "merged", extras=write_extras).save(1, {"model": merged})
    assert command("export", tmp_path / "merged", tmp_path / "release")[0] == 0
    assert AutoTokenizer.from_pretrained(tmp_path / "release")("a test") == tokenizer("a test")
    assert digests(AutoModelForCausalLM.from_pretrained(tmp_path / "release").parameters()) == digests(
        merged.parameters()
    )


def test_distilgpt2_falls_back_resumes_exactly_and_loads_with_from_pretrained(run):
    manager, state = CheckpointManager(run), training_state(AutoModelForCausalLM.from_pretrained(NAME))
    train(state)
    first, first_weights = manager.save(1, state), digests(state["model"].parameters())
    train(state)
    weights_file = Path(manager.save(2, state).path, "model.safetensors")
    train(state)
    expected = everything(state)

    flip_bit(weights_file, tensor_range(weights_file, "transformer.h.3.ln_1.bias")[0])
    state = training_state(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(NAME)))
    with pytest.warns(CheckpointWarning, match=r"in tensor transformer\.h\.3\.ln_1\.bias\)"):
        assert CheckpointManager(run).restore(state) == first
    train(state)
    train(state)
    assert everything(state) == expected

    state["model"].config.save_pretrained(first.path)
    model, information = AutoModelForCausalLM.from_pretrained(first.path, output_loading_info=True)
    assert not any(information.values())
    assert digests(model.parameters()) == first_weights
    assert model.lm_head.weight is model.transformer.wte.weight
