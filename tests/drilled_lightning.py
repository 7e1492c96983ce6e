"""A Lightning script for the drill, with a logger, a saver and a timer. With "counter" it keeps a number outside."""

import os
import sys
import time

import lightning.pytorch as pl
import torch

import ckptkit
from ckptkit.integrations.lightning import AtomicCheckpointIO
from tests.lightning_jobs import module_class

seen = 0


class Cooling(pl.Callback):
    def on_train_batch_start(self, trainer, module, *arguments):
        global seen
        seen += 1
        module.log("time", time.time() % 1000)
        if "counter" in sys.argv:
            trainer.optimizers[0].param_groups[0]["lr"] = 0.01 / seen


torch.manual_seed(0)
trainer = pl.Trainer(
    max_steps=4 if "short" in sys.argv else -1,
    max_epochs=9,
    max_time="01:00:00:00",
    accelerator="cpu",
    logger=pl.loggers.CSVLogger(os.path.dirname(sys.argv[1])),
    callbacks=[Cooling()],
    plugins=[AtomicCheckpointIO()],
)
ckptkit.attach(trainer, sys.argv[1])
trainer.fit(module_class(pl)["Regression"](setting=time.time(), scheduler="val/loss"))
