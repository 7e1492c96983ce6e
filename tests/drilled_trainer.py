"""A Trainer script for the drill. With "counter" it keeps a number outside the checkpoint."""

import sys

import transformers

import ckptkit
from tests.trainer_jobs import Examples, plain_trainer, tiny_model

seen = 0


class Cooling(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, optimizer=None, **context):
        global seen
        seen += 1
        optimizer.param_groups[0]["lr"] = 0.01 / seen


settings = {
    "output_dir": sys.argv[1],
    "max_steps": 4 if "short" in sys.argv else 40,
    "use_cpu": True,
    "logging_steps": 2,
}
settings |= {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "save_total_limit": 1, "report_to": []}
trainer = plain_trainer(tiny_model(), settings, train_dataset=Examples(True), eval_dataset=Examples(False, 4))
if "counter" in sys.argv:
    trainer.add_callback(Cooling())
ckptkit.attach(trainer)
trainer.train()
