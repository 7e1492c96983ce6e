"""Putting another `train()` on a Trainer."""

import os
from dataclasses import replace
from functools import wraps
from typing import Any

from huggingface_hub.hf_api import DEFAULT_IGNORE_PATTERNS

from ckptkit.errors import CheckpointError, abbreviate, warn
from ckptkit.integrations import starting
from ckptkit.integrations.attached import Options
from ckptkit.integrations.trainer import private
from ckptkit.integrations.trainer.guard import CheckpointGuard, last_good
from ckptkit.integrations.trainer.training import Training
from ckptkit.manager import CheckpointManager
from ckptkit.run import names
from ckptkit.state.libraries import is_instance

_NOT_FOR_THE_HUB = (
    names.LOCK,
    ".ckptkit-*",
    f"{names.RUN_NOTES}*",
    f".{names.RUN_NOTES}*",
    f"{names.PROBE_PREFIX}*",
    f"{names.FOLLOWERS}/*",
    f"{names.RESERVED}/*",
)
"""A push uploads `output_dir`, and these name machines and buckets, or are still being written."""


def attach_trainer(trainer: Any, options: Options) -> None:
    directory = trainer.args.output_dir
    if options.directory is not None and os.path.realpath(options.directory) != os.path.realpath(directory):
        raise ValueError(f"Trainer's run lies in its output_dir, {directory}: set that, and leave the directory out")
    if "://" in directory:
        raise ValueError(f"Trainer writes only to a disk: give it a local output_dir, and pass mirror={directory!r}")
    CheckpointManager(directory, **options.manager_arguments())  # raises for a bad argument
    DEFAULT_IGNORE_PATTERNS.extend(each for each in _NOT_FOR_THE_HUB if each not in DEFAULT_IGNORE_PATTERNS)
    own_train = getattr(trainer.train, "without_ckptkit", trainer.train)
    if missing := private.missing_from(trainer):
        _attach_guard(trainer, own_train, options, missing)
        return
    _relieve_of_signals(trainer)

    @wraps(own_train)
    def train(resume_from_checkpoint: Any = None, trial: Any = None, *arguments: Any, **more: Any) -> Any:
        nonlocal options
        if trial is not None:
            raise ValueError("attach cannot follow a hyperparameter search: attach only the Trainer of the final run")
        if (guard := trainer.pop_callback(CheckpointGuard)) is not None and options.keep is ...:
            options = replace(options, keep=guard.keep)
        return Training(trainer, options).run(
            lambda folder: (
                own_train(folder, None, *arguments, **more)
                if arguments
                else own_train(resume_from_checkpoint=folder, **more)
            ),
            resume_from_checkpoint,
        )

    train.without_ckptkit = own_train  # type: ignore[attr-defined]
    trainer.train = train


def _relieve_of_signals(trainer: Any) -> None:
    """The job saves at SIGTERM in place of `enable_jit_checkpoint`, whose save can fall into the middle of a step."""
    for callback in list(trainer.callback_handler.callbacks):
        if is_instance(callback, "transformers.trainer_jit_checkpoint", "JITCheckpointCallback"):
            callback.on_train_end(trainer.args, trainer.state, trainer.control)  # puts the earlier handler back
            trainer.remove_callback(callback)


def _attach_guard(trainer: Any, own_train: Any, options: Options, missing: list[str]) -> None:
    """For a version of Trainer that has to save by itself."""
    lack = f"this version of Trainer lacks {abbreviate(missing)}"
    if options.mirror is not None or options.until is not None or options.every is not ...:
        raise CheckpointError(f"{lack}, so attach cannot give it a mirror, `every` or `until`: upgrade ckptkit")
    warn(f"{lack}, so it saves in the foreground and not at a signal. Its folders are still synced, sealed and checked")
    trainer.pop_callback(CheckpointGuard)
    trainer.add_callback(CheckpointGuard(keep=options.keep))

    @wraps(own_train)
    def train(resume_from_checkpoint: Any = None, *arguments: Any, **more: Any) -> Any:
        directory = trainer.args.output_dir
        return own_train(
            starting.without_a_job(resume_from_checkpoint, last_good(directory), directory), *arguments, **more
        )

    train.without_ckptkit = own_train  # type: ignore[attr-defined]
    trainer.train = train
