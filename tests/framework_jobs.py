"""Tiny training runs of the real frameworks. Each resumes by itself, and can be killed in one of its saves."""

import hashlib
import multiprocessing
import os
import signal
import warnings
from types import SimpleNamespace

import torch
from torch import nn

from tests.ranks import NO_NAME_LOOKUPS
from tests.s3_server import free_port

STEPS = 10
SLURM = {"SLURM_NTASKS": "1", "SLURM_JOB_NAME": "job", "SLURM_JOB_ID": "1", "SLURM_PROCID": "0"}


def import_frameworks():
    import lightning
    import peft
    import transformers

    os.environ.update(NO_NAME_LOOKUPS)
    return transformers.Trainer, transformers.GPT2LMHeadModel, lightning.Trainer, peft.LoraConfig


def launch(job, size, *arguments):
    """As torchrun would: when one rank dies, the rest are killed. Returns what rank 0 did, or None."""
    context, port = multiprocessing.get_context("fork"), free_port()
    receiver, sender = context.Pipe(duplex=False)
    processes = [context.Process(target=_main, args=(job, rank, size, port, sender, arguments)) for rank in range(size)]
    for process in processes:
        process.start()
    try:
        waiting = {process.sentinel: process for process in processes}
        while waiting:
            ended = multiprocessing.connection.wait(waiting, 90)
            assert ended, "a rank hangs"
            (process := waiting.pop(ended[0])).join()
            if process.exitcode == -signal.SIGKILL:
                return None
            assert process.exitcode == 0
        return receiver.recv()
    finally:
        for process in processes:
            process.kill()
            process.join()


def _main(job, rank, size, port, sender, arguments):
    torch.set_num_threads(1)
    if size > 1:
        settings = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "GROUP_RANK": 0}
        settings |= {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "TORCHELASTIC_RUN_ID": "test",
            "OMP_NUM_THREADS": 1,
        }
        os.environ.update({name: str(value) for name, value in settings.items()}, GLOO_SOCKET_IFNAME="lo")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outcome = job(rank, size, *arguments)
    messages = [str(each.message) for each in caught if each.category.__name__ == "CheckpointWarning"]
    if rank == 0 and isinstance(outcome, SimpleNamespace):
        sender.send(SimpleNamespace(**vars(outcome), warnings=messages))
    elif rank == 0:
        start, model = outcome
        sender.send((start and os.path.basename(start), messages, digest(model)))
    os._exit(0)


def digest(model):
    local = (getattr(each, "to_local", each.detach)().detach() for each in model.parameters())
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in local)).hexdigest()


def _die(*arguments):
    os.kill(os.getpid(), signal.SIGKILL)


def language_model():
    """And its examples."""
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=20, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config), [{"input_ids": x, "labels": x} for x in torch.randint(20, (64, 5))]


def trainer_job(
    rank, size, directory, killed_in=None, guard=None, nan_from=None, signal_at=None, adapters=(), **settings
):
    import transformers

    from ckptkit.integrations.transformers import CheckpointGuard, last_good

    class Saboteur(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **context):
            if state.global_step == killed_in and rank == size - 1:
                torch.save = lambda value, path, save=torch.save: (
                    _die() if "rng_state" in str(path) else save(value, path)
                )
            if state.global_step == nan_from:
                model.lm_head.weight.data[0] = torch.nan
            if state.global_step == signal_at:  # what Trainer's handler of SIGTERM does, three seconds later
                jit = next(each for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager"))
                jit.jit_manager.is_checkpoint_requested = True

    model, data = language_model()
    if adapters:
        import peft

        config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
        model = peft.get_peft_model(model, config, adapter_name=adapters[0])
        for name in adapters[1:]:
            model.add_adapter(name, config)
    settings = {
        "max_steps": STEPS,
        "save_steps": 2,
        "per_device_train_batch_size": 2,
        "learning_rate": 0.01,
        **settings,
    }
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "ddp_backend": "gloo" if size > 1 else None}
    callbacks = [Saboteur(), *([] if guard is None else [CheckpointGuard(**guard)])]
    arguments = transformers.TrainingArguments(str(directory), **settings, **quiet)
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:4], callbacks=callbacks)
    trainer.train(resume_from_checkpoint=(start := last_good(directory)))
    return start, model


def lightning_module():
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self, width=16):
            super().__init__()
            self.save_hyperparameters()
            self.layers = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 1))

        def training_step(self, batch):
            self.log("val/loss", 1.0)
            return (self.layers(batch) - batch.sum(1, keepdim=True)).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    return Regression


def lightning_job(rank, size, directory, killed_in=None, nan_from=None, slurm_signal_at=None, sharded=False, **saving):
    import lightning
    from lightning.pytorch.callbacks import Callback, ModelCheckpoint
    from torch.distributed.fsdp import fully_shard

    from ckptkit.integrations.lightning import AtomicCheckpointIO, last_good
    from ckptkit.storage import system

    class Saboteur(Callback):
        def on_train_batch_end(self, trainer, *arguments):
            if trainer.global_step == killed_in:
                system.write_at = lambda fd, data, offset: _die(os.pwrite(fd, data[:999], offset))
            if trainer.global_step == nan_from:
                model.layers[0].weight.data[0] = torch.nan
            if trainer.global_step == slurm_signal_at:
                signal.raise_signal(signal.SIGUSR1)
                _die()

    if slurm_signal_at:
        os.environ.update(SLURM)
        lightning.pytorch.trainer.connectors.signal_connector.call = lambda *arguments, **options: 0  # scontrol
    torch.manual_seed(0)
    model, data = lightning_module()(), torch.utils.data.DataLoader(torch.randn(4 * size, 4), 2)
    saver = ModelCheckpoint(directory, monitor="step", mode="max", save_top_k=3, enable_version_counter=False, **saving)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    parallel = {"devices": size, "strategy": "ddp" if size > 1 else "auto"}
    if sharded:
        parallel["strategy"] = lightning.pytorch.strategies.ModelParallelStrategy(size, 1)
        type(model).configure_model = lambda self: fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])
    options = {
        "default_root_dir": os.path.dirname(directory),
        "plugins": [AtomicCheckpointIO()],
        "callbacks": [Saboteur(), saver],
        **quiet,
        **parallel,
    }
    lightning.Trainer(max_epochs=STEPS // 2, **options).fit(model, data, ckpt_path=(start := last_good(directory)))
    return start, model
