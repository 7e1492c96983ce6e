"""The names that `attach` relies on and that Lightning does not promise to keep. A test fails if one changes."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial, reduce
from typing import Any

from ckptkit.integrations.replacing import replaced

PACKAGES = ("lightning.pytorch", "pytorch_lightning")
NAMES = {
    "fit": "_fit_impl",
    "select_path": "_checkpoint_connector._select_ckpt_path",
    "parse_path": "_checkpoint_connector._parse_ckpt_path",
    "has_users_path": "_checkpoint_connector._user_managed",
    "load": "_checkpoint_connector._restore_modules_and_callbacks",
    "loaded": "_checkpoint_connector._loaded_checkpoint",
    "dump": "_checkpoint_connector.dump_checkpoint",
    "restore_model": "_checkpoint_connector.restore_model",
    "restore_datamodule": "_checkpoint_connector.restore_datamodule",
    "restore_callbacks": "_checkpoint_connector.restore_callbacks",
    "restore_optimizers": "_checkpoint_connector.restore_optimizers_and_schedulers",
    "plugin": "strategy._checkpoint_io",
    "register_signals": "_signal_connector.register_signal_handlers",
    "requeue": "_signal_connector._slurm_sigusr_handler_fn",
    "cluster": "_accelerator_connector.cluster_environment",
    "latest_metrics": "_logger_connector._callback_metrics",
    "run_stage": "_run_stage",
    "run_epochs": "fit_loop.run",
    "can_stop_early": "fit_loop._can_stop_early",
    "make_loaders": "fit_loop.setup_data",
    "load_loaders": "fit_loop._load_combined_loader_states",
    "loader_states": "fit_loop._combined_loader_states_to_load",
    "combined_loader": "fit_loop._combined_loader",
    "loaders_made_in": "fit_loop._last_train_dl_reload_epoch",
    "begin_training": "fit_loop.on_run_start",
    "end_training": "fit_loop.on_run_end",
    "begin_epoch": "fit_loop.on_advance_start",
    "end_epoch": "fit_loop.on_advance_end",
    "epochs": "fit_loop.epoch_progress",
    "batches": "fit_loop.epoch_loop.batch_progress",
    "logged_steps": "fit_loop.epoch_loop._batches_that_stepped",
    "reset_batches": "fit_loop.epoch_loop.reset",
    "begin_batches": "fit_loop.epoch_loop.on_run_start",
    "end_batch": "fit_loop.epoch_loop.on_advance_end",
    "is_last_batch": "fit_loop.epoch_loop._num_ready_batches_reached",
    "is_validation_due": "fit_loop.epoch_loop._should_check_val_fx",
    "results": "fit_loop.epoch_loop._results",
    "update_result": "fit_loop.epoch_loop._results.update_metrics",
    "begin_validation": "fit_loop.epoch_loop.val_loop.reset",
    "validation_loader": "fit_loop.epoch_loop.val_loop._combined_loader",
}
"""By ckptkit's name for each, its path from the trainer. Without one of them, Lightning has to save by itself."""

_RESTART_FLAGS = ("_restarting", "_loaded_from_state_dict", "_resuming_from_checkpoint")


class Internals:
    """A trainer's private attributes and methods, under the keys of NAMES."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def __getitem__(self, name: str) -> Any:
        return getattr(*self._find(name))

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(*self._find(name), value)

    def replaced(self, name: str, value: Any) -> AbstractContextManager[None]:
        return replaced(*self._find(name), value)

    def wrapped(self, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
        """Within this block a method's calls go to `wrapper`, which gets the method as its first argument."""
        return self.replaced(name, partial(wrapper, self[name]))

    def missing(self) -> list[str]:
        return [path for name, path in NAMES.items() if not self._has(name)]

    def forget_restart(self) -> None:
        """Keep the loops from guessing where the checkpoint was made: they skip hooks, or count an epoch twice."""
        outer = self._trainer.fit_loop
        for loop in (outer, outer.epoch_loop, outer.epoch_loop.val_loop):
            vars(loop).update(dict.fromkeys(vars(loop).keys() & _RESTART_FLAGS, False))

    def _has(self, name: str) -> bool:
        try:
            return hasattr(*self._find(name))
        except AttributeError:
            return False

    def _find(self, name: str) -> tuple[Any, str]:
        *owners, attribute = NAMES[name].split(".")
        return reduce(getattr, owners, self._trainer), attribute


def read_from(combined: Any, iterables: list[Any]) -> None:
    """Have a CombinedLoader read other iterables, while `trainer.train_dataloader` stays the user's."""
    combined._flattened = iterables


def mode_of(combined: Any) -> str:
    return str(combined._mode)


def without_prefetch(fetcher: Any) -> AbstractContextManager[None]:
    return replaced(fetcher, "prefetch_batches", 0)


def seconds_to_wait(strategy: Any) -> float:
    """How long the strategy's ranks wait for each other."""
    timeout = getattr(strategy, "_timeout", None)
    return 1800.0 if timeout is None else float(timeout.total_seconds())


def tuners_of(trainer: Any) -> list[bool]:
    """For each callback that trains by itself before the run, whether `fit()` ends with that, as under a Tuner."""
    return [each._early_exit for each in trainer.callbacks if hasattr(each, "_early_exit")]


def state_names_of(metric: Any) -> list[str]:
    """The attributes in which a metric of torchmetrics keeps what it has seen."""
    return [*metric._defaults, "_update_count"]
