"""A tiny Lightning run under `attach`, with dropout and augmentation, to which things happen at given steps."""

import importlib
import logging
import os
import random
import signal
from types import SimpleNamespace

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import ckptkit
from tests.framework_jobs import digest
from tests.support import wait_for_saves
from tests.trainer_jobs import die, die_at_change, tiny_model, unseeded_split

EXAMPLES = 14
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def example(number, is_augmented=True):
    """Its first value is its number."""
    values = torch.randn(3, generator=torch.Generator().manual_seed(number))
    noise = torch.rand(3) + random.random() if is_augmented else 0
    return torch.cat([torch.tensor([float(number)]), values + noise])


class Examples(Dataset):
    def __init__(self, count=EXAMPLES, is_augmented=True):
        self.count, self.is_augmented = count, is_augmented

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        return example(number, self.is_augmented)


class Stream(IterableDataset):
    """It keeps its position from one pass to the next, and counts what it has read."""

    read = 0

    def __init__(self, count=EXAMPLES):
        self.count, self.position = count, 0

    def __iter__(self):
        while self.position < self.count:
            self.position, Stream.read = self.position + 1, Stream.read + 1
            yield example(self.position - 1)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Forgetful(IterableDataset):
    def __iter__(self):
        return map(example, range(EXAMPLES))


class ReplayBuffer(IterableDataset):
    def __iter__(self):
        while True:
            yield example(int.from_bytes(os.urandom(2), "little") % 100)


class Batches:
    """No DataLoader, and of no known length."""

    def __iter__(self):
        for pair in torch.randperm(EXAMPLES).view(-1, 2).tolist():
            yield torch.stack([example(number) for number in pair])


class OwnLoader(DataLoader):
    def __iter__(self):
        return (batch.clone() for batch in super().__iter__())


def stateful(dataset, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, 2, **options)


LOADERS = {
    "shuffled": lambda size: DataLoader(Examples(EXAMPLES * size), 2, shuffle=True),
    "ordered": lambda size: DataLoader(Examples(EXAMPLES * size, is_augmented=False), 2),
    "larger batches": lambda size: DataLoader(Examples(), 4, shuffle=True),
    "workers": lambda size: DataLoader(Examples(), 2, shuffle=True, num_workers=2, persistent_workers=True),
    "split": lambda size: DataLoader(torch.utils.data.random_split(Examples(20), [EXAMPLES, 6])[0], 2),
    "unseeded split": lambda size: DataLoader(unseeded_split(Examples(60), EXAMPLES), 2),
    "stream": lambda size: DataLoader(Stream(), 2),
    "long stream": lambda size: DataLoader(Stream(1000), 2),
    "forgetful": lambda size: DataLoader(Forgetful(), 2),
    "replay": lambda size: DataLoader(ReplayBuffer(), 2),
    "iterable": lambda size: Batches(),
    "own loader": lambda size: OwnLoader(Examples(), 2, shuffle=True),
    "resumable": lambda size: ckptkit.ResumableLoader(DataLoader(Examples(), 2, shuffle=True)),
    "stateful": lambda size: stateful(Examples(), shuffle=True),
    "stateful stream": lambda size: stateful(Stream()),
    "two": lambda size: {"a": DataLoader(Examples(), 2, shuffle=True), "b": DataLoader(Examples(6), 2, shuffle=True)},
    "two streams": lambda size: {"a": DataLoader(Stream(), 2), "b": DataLoader(Stream(6), 2)},
}


def module_class(pl):
    class Regression(pl.LightningModule):
        def __init__(self, setting=None, scheduler="step", data="shuffled", scores=None):
            import torchmetrics

            super().__init__()
            self.save_hyperparameters("setting", logger=False)
            self.scheduler, self.data, self.scores, self.seen, self.logs = scheduler, data, scores, [], []
            self.layers = nn.Sequential(nn.Linear(3, 16), nn.Dropout(0.3), nn.Tanh(), nn.Linear(16, 1))
            self.mean = torchmetrics.MeanMetric()

        def loss(self, batch):
            return (self.layers(batch[:, 1:]) - batch[:, :1] / 10).square().mean()

        def training_step(self, batch):
            batch = torch.cat(list(batch.values())) if isinstance(batch, dict) else batch
            self.seen.append(batch[:, 0].int().tolist())
            loss = self.loss(batch)
            self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
            self.mean.update(loss.detach())
            self.log("mean", self.mean, on_step=False, on_epoch=True)
            return loss

        def validation_step(self, batch):
            loss = self.loss(batch + torch.rand(4))
            self.log("val/loss", self.scores.get(self.global_step, 9.0) if self.scores else loss, sync_dist=True)

        def on_train_end(self):
            self.logs = {name: float(each) for name, each in self.trainer.callback_metrics.items()}

        def train_dataloader(self):
            return LOADERS[self.data](self.trainer.world_size)

        def val_dataloader(self):
            workers = {"num_workers": 1, "persistent_workers": True} if self.data == "workers" else {}
            return DataLoader(Examples(4, is_augmented=False), 2, **workers)

        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches  # which makes the loaders before anything is restored
            optimizer, kinds = torch.optim.AdamW(self.parameters(), 0.02), torch.optim.lr_scheduler
            if self.scheduler in ("step", "epoch"):
                config = {"scheduler": kinds.ExponentialLR(optimizer, 0.9), "interval": self.scheduler}
            else:
                plateau = kinds.ReduceLROnPlateau(optimizer, patience=0, factor=0.5, threshold=0.9)
                config = {"scheduler": plateau, "monitor": self.scheduler}
            return {"optimizer": optimizer, "lr_scheduler": config}

    class Normed(Regression):
        """Its statistics differ from rank to rank."""

        def __init__(self, **settings):
            super().__init__(**settings)
            self.layers = nn.Sequential(nn.Linear(3, 2048), nn.BatchNorm1d(2048), nn.Linear(2048, 1))

    class Drifting(Normed):
        def on_train_start(self):
            self.layers[0].weight.data += self.global_rank

    class Adversarial(Regression):
        """One optimizer steps with each batch, and the other with every second."""

        def __init__(self, **settings):
            super().__init__(**settings)
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch))
            for optimizer in self.optimizers()[: 1 + batch_idx % 2]:
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return [torch.optim.Adam(self.layers[number].parameters(), 0.02) for number in (0, 3)]

    class Annealed(Regression):
        """At an epoch's start it draws a value that it does not save, and changes some that it does."""

        def __init__(self, **settings):
            super().__init__(**settings)
            self.register_buffer("temperature", torch.ones(()))

        def on_train_epoch_start(self):
            self.weight = torch.rand(()) + self.current_epoch
            self.temperature *= 0.5
            if self.current_epoch == 1 and self.trainer.world_size == 1:
                self.layers[3].requires_grad_(False)
            self.trainer.optimizers[0].param_groups[0]["eps"] *= 10

        def loss(self, batch):
            return super().loss(batch) * getattr(self, "weight", 1) * self.temperature

    class Lora(Regression):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.layers = tiny_model(lora=True)

        def loss(self, batch):
            tokens = (batch * 3).long() % 20
            return self.layers(tokens, labels=tokens).loss

    class Sharded(Annealed):
        def configure_model(self):
            from torch.distributed.fsdp import fully_shard

            fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    return {each.__name__: each for each in (Regression, Normed, Drifting, Adversarial, Annealed, Lora, Sharded)}


def job(rank, size, directory, *, attach=True, resume=None, events=(), callbacks=None, package="lightning.pytorch",
        module="Regression", before=None, after=None, fit=(), **settings):  # fmt: skip
    """events: by step, "nan", "stop", a signal or a count of syncs to live; or "kill" or "late stop" a batch later."""
    pl = importlib.import_module(package)

    class Events(pl.Callback):
        def on_train_batch_start(self, trainer, *arguments):
            self.before = trainer.global_step
            if dict(events).get(trainer.global_step) == "kill" and outcome.steps and rank == size - 1:
                wait_for_saves()
                die()

        def on_train_batch_end(self, trainer, *arguments):
            if trainer.global_step == self.before:
                trainer.should_stop |= dict(events).get(trainer.global_step) == "late stop"
                return
            outcome.steps.append(trainer.global_step)
            event = dict(events).get(trainer.global_step)
            if event == "nan":
                next(model.parameters()).data.fill_(torch.nan)
            elif isinstance(event, signal.Signals) and rank == size - 1:
                signal.raise_signal(event)
            elif type(event) is int:
                die_at_change(event)
            trainer.should_stop |= event == "stop"

    for name in (package, "lightning.pytorch.utilities.rank_zero", "lightning.fabric", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    random.seed(0)
    torch.manual_seed(0)
    own = {name: settings.pop(name) for name in ("setting", "scheduler", "data", "scores") if name in settings}
    outcome, model = SimpleNamespace(steps=[], error=None), module_class(pl)[module](**own)
    torch.manual_seed(rank)
    added = callbacks(pl) if callbacks else []
    options = {"max_epochs": 3, "devices": size, "strategy": "ddp" if size > 1 else "auto", **QUIET}
    options["enable_checkpointing"] = any(isinstance(each, pl.callbacks.ModelCheckpoint) for each in added)
    if module == "Sharded":
        options["strategy"] = pl.strategies.ModelParallelStrategy(size, 1, settings.pop("is_split", True))
    if before is not None:
        before()
    directory = str(directory).format(rank=rank)
    root = os.path.dirname(directory)
    trainer = pl.Trainer(callbacks=[Events(), *added], default_root_dir=root, **options | settings)
    try:
        if attach:
            ckptkit.attach(trainer, directory, **{"every": 2} | ({} if attach is True else attach))
        trainer.fit(model, ckpt_path=resume, **dict(fit))
        outcome.after = after and after(trainer, model)
    except (ckptkit.Preempted, ckptkit.CheckpointError, ValueError) as error:
        outcome.error = error if isinstance(error, ckptkit.Preempted) else f"{type(error).__name__}: {error}"
    outcome.weights, outcome.seen, outcome.logs, outcome.read = digest(model), model.seen, model.logs, Stream.read
    outcome.epoch = trainer.current_epoch
    return outcome
