"""A tiny Trainer under `attach`, with dropout and augmentation, to which things happen at given steps."""

import os
import random
import signal
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils.data import Dataset, IterableDataset

import ckptkit
from ckptkit.engine.saving import destination
from ckptkit.storage import system
from tests.framework_jobs import digest
from tests.support import wait_for_saves

EXAMPLES = 22


def example(number, is_augmented):
    tokens = torch.randint(20, (5,), generator=torch.Generator().manual_seed(number))
    if is_augmented:
        tokens = (tokens + torch.randint(3, (5,)) + random.randrange(3)) % 20
    return {"input_ids": tokens, "labels": tokens}


class Examples(Dataset):
    def __init__(self, is_augmented, count=EXAMPLES):
        self.is_augmented, self.count = is_augmented, count

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        return example(range(self.count)[number], self.is_augmented)


class Stream(IterableDataset):
    """It knows its position, and counts what it has read."""

    read = 0

    def __init__(self, is_augmented, count=EXAMPLES - 1):
        self.is_augmented, self.count, self.position = is_augmented, count, 0

    def __iter__(self):
        while self.position < self.count:
            self.position, Stream.read = self.position + 1, Stream.read + 1
            yield example(self.position, self.is_augmented)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class ReplayBuffer(IterableDataset):
    def __iter__(self):
        while True:
            yield example(int.from_bytes(os.urandom(4), "big"), False)


def unseeded_split(dataset, size):
    generator = torch.Generator()
    generator.seed()
    return torch.utils.data.random_split(dataset, [size, len(dataset) - size], generator)[0]


def die(*arguments):
    os.kill(os.getpid(), signal.SIGKILL)


def die_at_change(count):
    """Kill this process at its `count`th sync or rename from now."""

    def counted(real, *arguments):
        return die() if next(countdown, None) is None else real(*arguments)

    countdown = iter(range(count))
    for name in ("fsync", "replace"):
        setattr(system, name, partial(counted, getattr(system, name)))


def pass_on_no_weights():
    """The tests' files are so small that they would all reach the other disks with the small files."""
    destination.SMALL = 50_000


def tiny_model(lora=False):
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=20, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    if lora:
        import peft

        lora_config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, lora_dropout=0.1)
        model = peft.get_peft_model(model, lora_config)
    return model


def job(rank, size, directory, *, attach=True, resume=None, events=(), callbacks=list, make=None, data="augmented",
        lora=False, losses=None, before=None, after=None, nodes=None, **settings):  # fmt: skip
    """attach: True, its options, or False for a plain Trainer.

    events: by step, "kill", "nan", "stop", a signal, or a number of changes on the disk after which to die.
    losses: by step, what the evaluation gives.
    nodes: for each rank, the letter of its own directory.
    """
    import transformers

    class Events(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **context):
            if dict(events).get(state.global_step) == "kill" and outcome.steps and rank == size - 1:
                wait_for_saves()
                die()

        def on_step_end(self, args, state, control, **context):
            outcome.steps.append(state.global_step)
            event = dict(events).get(state.global_step)
            if event == "nan":
                next(each for each in model.parameters() if each.requires_grad).data.fill_(torch.nan)
            elif isinstance(event, signal.Signals) and rank == size - 1:
                signal.raise_signal(event)
            elif type(event) is int:
                die_at_change(event)
            control.should_training_stop |= event == "stop"

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if before is not None:
        before()
    directory = directory / nodes[rank] if nodes else directory
    outcome, model = SimpleNamespace(steps=[], error=None), tiny_model(lora)
    defaults = {"max_steps": 12, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.01}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "ddp_backend": "gloo" if size > 1 else None}
    dataset = {
        "augmented": lambda: Examples(True),
        "fixed": lambda: Examples(False),
        "stream": lambda: Stream(True),
        "fixed stream": lambda: Stream(False),
        "replay": ReplayBuffer,
        "unseeded split": lambda: unseeded_split(Examples(False, 80), EXAMPLES),
    }.get(data, data)()
    trainer = (make or plain_trainer)(
        model,
        {"output_dir": str(directory), **defaults, **settings, **quiet},
        train_dataset=dataset,
        eval_dataset=Examples(False, 4),
        callbacks=[Events(), *callbacks()],
        compute_metrics=losses and (lambda _: {"score": losses.get(trainer.state.global_step, 9.0)}),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    try:
        if attach:
            ckptkit.attach(trainer, **({} if attach is True else attach))
        trainer.train(resume_from_checkpoint=resume)
        outcome.after = after and after(trainer)
    except (ckptkit.Preempted, ckptkit.CheckpointError, ValueError) as error:
        outcome.error = error if isinstance(error, ckptkit.Preempted) else f"{type(error).__name__}: {error}"
    outcome.weights, outcome.best, outcome.read = (
        digest(trainer.model),
        trainer.state.best_model_checkpoint,
        Stream.read,
    )
    return outcome


def plain_trainer(model, settings, **arguments):
    import transformers

    return transformers.Trainer(model, transformers.TrainingArguments(**settings), **arguments)
