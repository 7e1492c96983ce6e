"""A LoRA fine-tune of distilgpt2 on this project's manual: python examples/lora.py runs/lora

It needs transformers and peft. The frozen model is written once, and not at each save.
Afterwards, `PeftModel.from_pretrained(base, CHECKPOINT + "/extras")` loads the adapter.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM, AutoTokenizer

import ckptkit

BASE = "distilbert/distilgpt2"
CONTEXT = 32


def main(options: argparse.Namespace) -> None:
    if "RANK" in os.environ:  # under torchrun
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE), LoraConfig(r=8, fan_in_fan_out=True)).train()
    wrapped = DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=options.lr)

    lines = (Path(__file__).parents[1] / "docs" / "guide.md").read_text("utf-8").splitlines()
    tokens = torch.tensor([token for line in tokenizer(lines).input_ids for token in line])
    windows = tokens.unfold(0, CONTEXT, CONTEXT)
    sampler = DistributedSampler(windows) if dist.is_initialized() else None
    loader = ckptkit.ResumableLoader(DataLoader(windows, batch_size=2, shuffle=sampler is None, sampler=sampler))
    batches = loader.cycle()

    def write_extras(folder: str) -> None:
        model.save_pretrained(folder, save_embedding_layers=False)
        tokenizer.save_pretrained(folder)

    state = {"model": ckptkit.Trainable(wrapped), "optimizer": optimizer, "data": loader}
    manager = ckptkit.CheckpointManager(options.directory, info=vars(options), extras=write_extras)
    for step in manager.steps(state, options.steps, every=10):
        batch = next(batches)
        loss = wrapped(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    print("the adapter is in", Path(manager.checkpoints()[-1].path, "extras"))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A LoRA fine-tune of distilgpt2.")
    parser.add_argument("directory", nargs="?", default="runs/lora")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--lr", type=float, default=1e-3)
    main(parser.parse_args())
