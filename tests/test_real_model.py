"""distilgpt2, from the Hugging Face Hub."""

from pathlib import Path

import pytest
import torch
import xxhash
from transformers import AutoConfig, AutoModelForCausalLM

from ckptkit import CheckpointManager, CheckpointWarning
from tests.support import flip_bit, tensor_range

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
