"""`attach`: one line that gives a framework's trainer all that `steps` has."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from types import EllipsisType
from typing import Any

from ckptkit.integrations.attached import Options
from ckptkit.job.schedule import Interval
from ckptkit.run.mirror import Mirror
from ckptkit.run.rules import Rule
from ckptkit.state.libraries import is_instance
from ckptkit.storage import PathLike, StorageOptions


def attach(
    trainer: Any,
    directory: PathLike | None = None,
    *,
    keep: Rule | Iterable[Rule] | EllipsisType | None = ...,
    mirror: PathLike | Mirror | None = None,
    every: Interval | EllipsisType = ...,
    until: datetime | timedelta | None = None,
    background: bool = True,
    shared: bool = True,
    storage_options: StorageOptions = None,
) -> None:
    """Make Hugging Face's `train()` or Lightning's `fit()` resume by itself, save safely, and stop at a notice.

    directory: the run's directory. Lightning needs one, and Hugging Face's is `output_dir`.
    keep, mirror, shared, storage_options: as for `CheckpointManager`.
    every, until, background: as for `CheckpointManager.steps`. A step is the framework's `global_step`.
    Left out, `keep` and `every` follow Hugging Face's `TrainingArguments`.
    """
    options = Options.checked(directory, keep, mirror, every, until, background, shared, storage_options)
    if is_instance(trainer, "transformers.trainer", "Trainer"):
        from ckptkit.integrations.trainer.attaching import attach_trainer

        attach_trainer(trainer, options)
    elif any(is_instance(trainer, package, "Trainer") for package in ("lightning.pytorch", "pytorch_lightning")):
        from ckptkit.integrations.lightning.attaching import attach_lightning

        attach_lightning(trainer, options)
    else:
        raise TypeError(f"attach takes a Trainer of Hugging Face's or of Lightning's, not a {type(trainer).__name__}")
