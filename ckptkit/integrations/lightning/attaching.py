"""Putting another `fit()` on Lightning's Trainer."""

import inspect
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from functools import partial, wraps
from typing import Any

from ckptkit.errors import CheckpointError, abbreviate, warn
from ckptkit.integrations import starting
from ckptkit.integrations.attached import Options
from ckptkit.integrations.lightning import private
from ckptkit.integrations.lightning.fitting import Fitting
from ckptkit.integrations.lightning.plugin import AtomicCheckpointIO, as_attached, last_good
from ckptkit.manager import CheckpointManager
from ckptkit.run.rules import DEFAULT_RULE, Last
from ckptkit.state.libraries import is_instance

_FOREGROUND_INTERVAL = timedelta(minutes=10)


def attach_lightning(trainer: Any, options: Options) -> None:
    if options.directory is None:
        raise ValueError('under Lightning, attach needs the directory of the run, as in attach(trainer, "runs/gpt")')
    manager = CheckpointManager(options.directory, **options.manager_arguments())  # raises for a bad argument
    package = next(each for each in private.PACKAGES if is_instance(trainer, each, "Trainer"))
    strategy, internals = trainer.strategy, private.Internals(trainer)
    if type(strategy.checkpoint_io) is sys.modules[package].plugins.TorchCheckpointIO:
        strategy.checkpoint_io = AtomicCheckpointIO()
    if missing := internals.missing():
        _attach_plugin(trainer, sys.modules[package], manager, options, missing)
        return
    if isinstance(strategy.checkpoint_io, AtomicCheckpointIO):
        as_attached(strategy.checkpoint_io)
    internals["fit"] = _Fit(trainer, options)


class _Fit:
    """What `fit()` runs on each rank. It can be pickled, for the strategies that spawn their ranks."""

    def __init__(self, trainer: Any, options: Options) -> None:
        self._trainer, self._options = trainer, options
        self.__name__ = private.NAMES["fit"]

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        trainer = self._trainer
        own = partial(getattr(type(trainer), self.__name__), trainer)
        if trainer.fast_dev_run or any(private.tuners_of(trainer)):  # neither is the run
            return own(*arguments, **named)
        call = inspect.signature(own).bind(*arguments, **named)
        call.apply_defaults()
        request, call.arguments["ckpt_path"] = call.arguments["ckpt_path"], None
        if request is None and private.Internals(trainer)["has_users_path"]:
            request = trainer.ckpt_path
        if request == "best":
            raise ValueError('under attach, ckpt_path="best" would differ at each requeue: give the path itself')
        weights_only = tuple(value for name, value in call.arguments.items() if name == "weights_only")
        return Fitting(trainer, self._options, request, weights_only).run(partial(own, *call.args, **call.kwargs))


def _attach_plugin(
    trainer: Any, package: Any, manager: CheckpointManager, options: Options, missing: list[str]
) -> None:
    """For a version of Lightning that has to save by itself, with a ModelCheckpoint."""
    assert options.directory is not None
    lack, directory = f"this version of Lightning lacks {abbreviate(missing)}", os.fspath(options.directory)
    rules = (DEFAULT_RULE,) if options.keep is ... else options.keep
    counts = [rule.n for rule in rules or () if isinstance(rule, Last)]
    if options.mirror is not None or options.until is not None or len(counts) < len(rules or ()):
        raise CheckpointError(f"{lack}, so attach cannot give it a mirror, `until` or rules but Last: upgrade ckptkit")
    if manager.checkpoints():
        raise CheckpointError(f"{lack}, so attach cannot resume {directory} exactly: upgrade ckptkit")
    warn(f"{lack}, so it saves and resumes by itself, in the foreground. Its files are still atomic and checked")
    every = options.every if isinstance(options.every, int | timedelta) else _FOREGROUND_INTERVAL
    interval = {"every_n_train_steps" if isinstance(every, int) else "train_time_interval": every}
    saver = package.callbacks.ModelCheckpoint(
        directory, monitor="step", mode="max", save_top_k=max(counts, default=-1), **interval
    )
    trainer.callbacks.append(saver)
    own_fit: Callable[..., Any] = trainer.fit

    @wraps(own_fit)
    def fit(*arguments: Any, **named: Any) -> None:
        call = inspect.signature(own_fit).bind(*arguments, **named)
        request, newest = call.arguments.get("ckpt_path"), last_good(directory, storage_options=options.storage_options)
        call.arguments["ckpt_path"] = starting.without_a_job(request, newest, directory)
        own_fit(*call.args, **call.kwargs)
        trainer.save_checkpoint(os.path.join(directory, "last.ckpt"))

    trainer.fit = fit
