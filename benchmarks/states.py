"""The states that are saved and restored."""

from typing import Any

import torch
from torch import nn

WIDTH, VOCABULARY, CONTEXT, LAYERS = 768, 50257, 1024, 12
SMALL_TENSORS = 20_000


def gpt2_model(layers: int = LAYERS) -> nn.Module:
    """GPT-2's parameters: 124 million in 148 tensors."""

    def block() -> nn.Module:
        sizes = ((WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH))
        return nn.Sequential(nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH), *(nn.Linear(*size) for size in sizes))

    embeddings = (nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH))
    return nn.Sequential(*embeddings, *(block() for _ in range(layers)), nn.LayerNorm(WIDTH))


def gpt2(*, trained: bool, layers: int = LAYERS) -> dict[str, Any]:
    return with_adam(gpt2_model(layers), trained=trained)


def with_adam(model: nn.Module, *, trained: bool) -> dict[str, Any]:
    """Trained, it has Adam's moments; otherwise it is what a script has just before it resumes."""
    optimizer = torch.optim.AdamW(model.parameters())
    if trained:
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
        optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def small_tensors() -> dict[str, Any]:
    return {"model": {f"layer{index}.weight": torch.randn(16, 16) for index in range(SMALL_TENSORS)}}


def as_plain(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value.state_dict() if hasattr(value, "state_dict") else value for name, value in state.items()}


def with_empty_moments(state: dict[str, Any]) -> dict[str, Any]:
    """The plain state with room for Adam's moments, since DCP loads only in place."""
    plain = as_plain(state)
    plain["optimizer"]["state"] = {
        index: {"step": torch.zeros(()), "exp_avg": torch.empty_like(weight), "exp_avg_sq": torch.empty_like(weight)}
        for index, weight in enumerate(state["model"].parameters())
    }
    return plain


def size_of(state: dict[str, Any]) -> int:
    moments = (tensor for each in state["optimizer"].state.values() for tensor in each.values())
    return sum(tensor.nbytes for tensor in (*state["model"].state_dict().values(), *moments))
