"""LoRA on GPT-2 with peft, with and without `Trainable`."""

from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import Results, files_in, in_new_process, scratch, set_cache, timed
from ckptkit import CheckpointManager, Last, Trainable

WHOLE, TRAINABLE = "the whole model", "Trainable"


def _lora(name: str, *, trained: bool) -> dict[str, Any]:
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    model = get_peft_model(GPT2LMHeadModel(GPT2Config()), LoraConfig(r=8, fan_in_fan_out=True))
    optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
    if trained:
        tokens = torch.arange(8)[None]
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return {"model": Trainable(model) if name == TRAINABLE else model, "optimizer": optimizer}


def _resume(name: str, directory: Path, warm: bool) -> float:
    state = _lora(name, trained=False)
    set_cache(directory, warm)
    elapsed = timed(lambda: CheckpointManager(directory).restore(state))
    assert state["optimizer"].state
    return elapsed


def lora(results: Results, root: Path) -> None:
    def save(name: str) -> float:
        return timed(lambda: managers[name].save(next(steps), states[name]))

    states, steps = {name: _lora(name, trained=True) for name in (WHOLE, TRAINABLE)}, count(1)
    with scratch(root / "lora") as runs:
        managers = {name: CheckpointManager(runs / name, keep=Last(1)) for name in states}
        print("\nThe first save:", ", ".join(f"{name} {save(name):.2f} s" for name in states))
        times = results.race("LoRA, a durable save after the first", {name: partial(save, name) for name in states}, 3)
        results.target("a save with Trainable / without", times[TRAINABLE] / times[WHOLE], at_most=0.1)

        model, optimizer = states[WHOLE].values()
        moments = [tensor for each in optimizer.state.values() for tensor in each.values()]
        buffers = [tensor for name, tensor in model.named_buffers() if name in model.state_dict()]
        needed = sum(tensor.nbytes for tensor in (*optimizer.param_groups[0]["params"], *moments, *buffers))
        size = sum(file.stat().st_size for file in files_in(Path(managers[TRAINABLE].checkpoints()[-1].path)))
        results.target(
            f"MB of a checkpoint beyond the {needed / 1e6:.2f} that it needs", (size - needed) / 1e6, at_most=1
        )

        for manager in managers.values():
            manager.close()
        for cache, warm in (("cold", False), ("warm", True)):
            contestants = {name: partial(in_new_process, _resume, name, runs / name, warm) for name in states}
            times = results.race(f"LoRA, a resume onto a matching base, {cache} cache", contestants)
            results.target(f"a resume with Trainable / without, {cache}", times[TRAINABLE] / times[WHOLE], at_most=0.3)
