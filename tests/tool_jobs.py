"""Tiny runs of Trainer, Accelerate and DeepSpeed that save at each step, and that can resume from a given folder.

Each has dropout, momentum and a schedule, so a resume that loses any part of the state ends with other weights.
"""

import os

import torch
from torch import nn

from tests.framework_jobs import language_model

SAVES = 2
STEPS = 4


def deepspeed_config(stage, **more):
    buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    return {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": stage, **buckets}, **more}


def trainer(rank, size, directory, start=None, *, lora=False, sharded=False, zero_stage=None):
    import transformers

    class SaveTheFirstSteps(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **context):
            control.should_save = state.global_step <= SAVES

    model, data = language_model()
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
    if sharded:
        save = model.save_pretrained
        model.save_pretrained = lambda *arguments, **options: save(*arguments, **options, max_shard_size="30KB")
    settings = {"max_steps": STEPS, "per_device_train_batch_size": 2, "learning_rate": 0.01, "save_strategy": "no"}
    settings |= {"use_cpu": True, "report_to": [], "disable_tqdm": True, "ddp_backend": "gloo" if size > 1 else None}
    if zero_stage is not None:
        settings["deepspeed"] = deepspeed_config(zero_stage)
    arguments = transformers.TrainingArguments(str(directory), **settings)
    transformers.Trainer(model, arguments, train_dataset=data, callbacks=[SaveTheFirstSteps()]).train(
        start and str(start)
    )
    return None, model


class Counter:
    def __init__(self):
        self.steps = 0

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def accelerate(rank, size, directory, start=None):
    from accelerate import Accelerator

    torch.manual_seed(0)
    accelerator, counter = Accelerator(cpu=True), Counter()
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    prepared, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    accelerator.register_for_checkpointing(counter)
    torch.manual_seed(rank)
    if start:
        accelerator.load_state(str(start))
    while counter.steps < STEPS:
        optimizer.zero_grad()
        accelerator.backward(prepared(torch.randn(6, 4)).square().mean())
        optimizer.step()
        scheduler.step()
        counter.steps += 1
        if counter.steps <= SAVES:
            accelerator.save_state(os.path.join(directory, f"checkpoint-{counter.steps}"))
    accelerator.wait_for_everyone()
    return None, model


def deepspeed(rank, size, directory, start=None, *, zero_stage, bf16=False):
    """It resumes as DeepSpeed does by default: from the tag that `latest` names. DeepSpeed saves no generators."""
    import deepspeed

    deepspeed.init_distributed("gloo")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    config = deepspeed_config(zero_stage, bf16={"enabled": bf16})
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters(), 0.01), config=config)[0]
    if start and engine.load_checkpoint(str(start))[0] is None:
        raise RuntimeError("DeepSpeed found no checkpoint")
    while engine.global_steps < STEPS:
        torch.manual_seed(size * engine.global_steps + rank)
        engine.backward(engine(torch.randn(2, 4, dtype=torch.bfloat16 if bf16 else None)).square().mean())
        engine.step()
        if engine.global_steps <= SAVES:
            engine.save_checkpoint(str(directory))
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return None, nn.ParameterList(parameter.detach().float().clone() for parameter in model.parameters())
