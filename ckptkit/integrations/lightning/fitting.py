"""One call of Lightning's `fit()` under `attach`, on one rank. Its loops drive the job."""

import math
import sys
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch

from ckptkit.engine.saving.room import Outlook
from ckptkit.errors import abbreviate, tell, warn
from ckptkit.integrations.attached import AttachedRun, Options
from ckptkit.integrations.deferred import DeferredWrites
from ckptkit.integrations.lightning import counters, private, signals
from ckptkit.integrations.lightning.feed import set_generators
from ckptkit.integrations.lightning.files import LightningFiles
from ckptkit.integrations.lightning.gradients import PendingGradients
from ckptkit.integrations.lightning.logged import Logged
from ckptkit.integrations.lightning.supply import Supply
from ckptkit.integrations.lightning.switches import Switches
from ckptkit.integrations.lightning.users_files import UsersFiles
from ckptkit.integrations.replacing import replaced
from ckptkit.job.job import State
from ckptkit.run.formats.tool_paths import LIGHTNING
from ckptkit.run.rules import Best
from ckptkit.state import loaders, rng
from ckptkit.state.libraries import is_instance

_OPEN_END = sys.maxsize
"""The total of a run that goes by epochs, whose steps Lightning can only estimate."""
_BYSTANDERS = ("callback", "progress", "model_checkpoint", "early_stopping", "timer", "lr_monitor")
_HARMLESS = tuple(
    f"{package}.{module}"
    for package in private.PACKAGES
    for module in ("core.hooks", *(f"callbacks.{name}" for name in _BYSTANDERS))
)
"""The modules whose hooks at an epoch's start and end neither change what is trained nor log a metric."""


class Fitting:
    """The job's step ends after all that Lightning does for it: its validation, and the hooks of an epoch's end.

    weights_only: the argument of `fit()`, or nothing in a version that lacks it.
    """

    entry = LIGHTNING

    def __init__(self, trainer: Any, options: Options, request: object, weights_only: tuple[Any, ...]) -> None:
        self._trainer, self._request, self._weights_only = trainer, request, weights_only
        self._internals = internals = private.Internals(trainer)
        self._run = AttachedRun(self, options, private.seconds_to_wait(trainer.strategy))
        self._files = LightningFiles(trainer, internals, weights_only[0] if weights_only else False)
        self._supply = Supply(internals, remakes_loaders=bool(trainer.reload_dataloaders_every_n_epochs))
        self._logged = Logged(trainer, internals)
        self._users_files = UsersFiles(trainer, internals)
        self._gradients = PendingGradients(trainer.lightning_module)
        self._switches: Switches
        self._rules = [rule for rule in options.keep or () if isinstance(rule, Best)] if options.keep is not ... else []
        self._while_training = ExitStack()
        self._is_resumed = self._is_mid_epoch = self._is_cut_short = False
        self._has_validated = self._has_ever_validated = self._has_checked_rules = False
        self._step = 0
        """The last step that the job was told of."""
        self._evaluated: dict[str, float] = {}
        self._resume_at: counters.Place | None = None
        self._epoch_start: dict[str, Any] = {}
        """What it takes to begin the epoch in progress again."""
        self._running_at_cut: dict[str, Any] | None = None

    def run(self, fit: Callable[[], Any]) -> Any:
        internals, error = self._internals, None
        with signals.requeueing(self._trainer, internals):
            try:
                with ExitStack() as changes:
                    changes.enter_context(signals.outliving_children(self._trainer))
                    changes.callback(self._supply.hand_back)
                    changes.enter_context(internals.replaced("select_path", lambda *arguments, **options: None))
                    changes.enter_context(internals.replaced("register_signals", lambda: None))
                    changes.enter_context(internals.wrapped("load", self._load))
                    changes.enter_context(internals.wrapped("run_stage", self._run_stage))
                    changes.enter_context(internals.wrapped("load_loaders", self._on_new_loaders))
                    return fit()
            except BaseException as raised:
                error = raised
                raise
            finally:
                self._run.finish(error)

    # What the attached run asks of its framework.

    def write(self, folder: str, deferred: DeferredWrites | None) -> None:
        self._files.write(folder, deferred)

    def progress(self) -> dict[str, Any]:
        between = {"loaders_made_in": self._internals["loaders_made_in"]}
        return {
            "is_mid_epoch": self._is_mid_epoch,
            "epoch_start": self._epoch_start if self._is_mid_epoch else between,
            "data": self._supply.progress(),
            "gradients": self._gradients.progress(),
            "switches": self._switches.progress(),
            "hyperparameters": self._hyperparameters(),
            "logged": {"latest": self._logged.latest(), "running": self._running_at_cut or self._logged.running()},
        }

    def metrics(self) -> dict[str, float]:
        """Those of an evaluation. A rule's metric that every batch logs goes with a save, but asks for none."""
        job = self._run.job
        if self._evaluated or job is None or job.body is not None:
            return self._evaluated
        logged = self._logged.of_step()
        return {rule.metric: float(logged[rule.metric]) for rule in self._rules if rule.metric in logged}

    def tensors_to_defer(self) -> list[torch.Tensor]:
        return self._files.tensors_to_defer()

    def objects(self) -> list[Any]:
        trainer = self._trainer
        schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
        return [trainer.lightning_module, *trainer.optimizers, *schedulers, trainer.precision_plugin]

    # Lightning's start, in its order.

    def _load(self, own: Callable[..., None], *arguments: Any, **options: Any) -> None:
        run = self._run
        with rng.left_alone():  # what is made before training, such as a random split, must be as on the first day
            path = run.resume(self._request, partial(self._users_files.of_a_plain_run, self._request))
        loading = nullcontext(path) if run.folder is None else self._files.loading_from(run.folder)
        with loading as path, self._users_files.resuming():
            own(path, *self._weights_only)
        self._is_resumed = path is not None
        before, now = run.saved_progress.get("hyperparameters", {}), self._hyperparameters()
        if changed := [
            f"{name} was {each} and is {now[name]}" for name, each in before.items() if now.get(name, each) != each
        ]:
            warn(f"{abbreviate(changed)}. The optimizers and their schedules go on with the checkpoint's settings")

    def _hyperparameters(self) -> dict[str, str]:
        given = self._trainer.lightning_module.hparams
        plain = given.items() if isinstance(given, dict) else ()
        return {str(name): repr(each) for name, each in plain if type(each) in (int, float, bool)}

    def _on_new_loaders(self, own: Callable[[], None]) -> None:
        if self._run.job is None and private.tuners_of(self._trainer):  # they train with Lightning's own loops
            own()
        else:
            self._supply.take_over()

    def _run_stage(self, own: Callable[[], Any]) -> Any:
        trainer, internals = self._trainer, self._internals
        wrappers: dict[str, Callable[..., Any]] = {
            "run_epochs": self._run_epochs,
            "begin_epoch": self._begin_epoch,
            "reset_batches": self._reset_batches,
            "begin_batches": self._begin_batches,
            "update_result": self._logged.update_result,
            "begin_validation": self._begin_validation,
            "end_batch": self._end_batch,
            "end_epoch": self._end_epoch,
            "end_training": self._end_training,
        }
        with self._while_training as changes:
            changes.callback(self._supply.hand_back)
            changes.enter_context(self._gradients.watching(trainer.optimizers))
            for name, wrapper in wrappers.items():
                changes.enter_context(internals.wrapped(name, wrapper))
            if self._is_resumed:  # an unbroken run would not validate here
                changes.enter_context(replaced(trainer, "num_sanity_val_steps", 0))
            else:
                changes.enter_context(internals.wrapped("dump", self._users_files.mark))
            return own()

    def _run_epochs(self, own: Callable[[], None]) -> None:
        trainer, internals, run = self._trainer, self._internals, self._run
        internals["make_loaders"]()
        self._supply.take_over()
        self._switches = Switches(trainer.lightning_module)
        if self._is_resumed:
            self._find_place()
        self._step, is_finished = trainer.global_step, self._is_finished()
        total = self._step if is_finished else _OPEN_END if trainer.max_steps == -1 else trainer.max_steps
        if not is_finished:
            self._files.require_loadable_start()
        run.saves.preflight = partial(self._preflight, run.saves.preflight)
        every = "auto" if run.options.every is ... else run.options.every
        if run.begin(self._step, total, every, trainer.model, self._rules):
            own()
        elif self._is_resumed:  # the job may have been killed in the hooks of its end
            internals["begin_training"]()
            run.rewind_generators()
            internals["end_training"]()
        else:
            own()
            run.end()

    def _preflight(self, own: Callable[..., Any], step: int, state: State, outlook: Outlook) -> Any:
        return own(step, state, Outlook(step, math.inf) if outlook.last_step == _OPEN_END else outlook)

    def _find_place(self) -> None:
        trainer, internals, progress = self._trainer, self._internals, self._run.saved_progress
        if progress:
            place = counters.place_of_own(internals, is_mid_epoch=progress["is_mid_epoch"])
            self._logged.restore_latest(progress["logged"]["latest"])
            self._logged.restore_running(progress["logged"]["running"])
            self._gradients.restore(progress["gradients"])
        else:
            place = counters.place_of_foreign(internals, trainer.num_training_batches)
            internals["logged_steps"] += counters.is_within_batch(internals)
        if any(map(_has_stopped_early, trainer.callbacks)):
            tell("early stopping has ended this run. To train on, leave that callback out")
            trainer.should_stop = True
        internals.forget_restart()
        if not self._must_stop():
            counters.go_to(internals, place)
            self._resume_at = place

    # Lightning's loops.

    def _begin_epoch(self, own: Callable[[], None]) -> None:
        place, internals = self._resume_at, self._internals
        if place is None:
            self._start_epoch(own)
            return
        progress = self._run.saved_progress
        if progress:
            internals["loaders_made_in"] = progress["epoch_start"]["loaders_made_in"]
            self._switches.restore(progress["switches"])
        if place.batches:
            self._begin_epoch_again(own, place, progress)
        else:
            self._restore_data(place, progress)
            self._run.rewind_generators()
            self._start_epoch(own)
        self._logged.begin_step()

    def _start_epoch(self, own: Callable[[], None]) -> None:
        self._epoch_start = {"loaders_made_in": self._internals["loaders_made_in"], "generators": rng.capture_globals()}
        own()

    def _begin_epoch_again(self, own: Callable[[], None], place: counters.Place, progress: dict[str, Any]) -> None:
        """Repeat the hooks of the epoch's start for what they set up, and undo what they do to the saved state."""
        if progress:
            set_generators(progress["epoch_start"]["generators"])
        with ExitStack() as kept:
            if _has_hook(self._trainer, "on_train_epoch_start"):
                with rng.left_alone():
                    kept.enter_context(self._files.keeping_state())
            self._start_epoch(own)
        if progress:
            self._logged.restore_running(progress["logged"]["running"])
            self._switches.restore(progress["switches"])
        counters.set_batches(self._internals, self._restore_data(place, progress))
        self._run.rewind_generators()

    def _restore_data(self, place: counters.Place, progress: dict[str, Any]) -> int:
        with self._run.ranks.call("attach") as call, loaders.reporting_to(call.progress), rng.left_alone():
            batches = self._supply.restore(progress.get("data", {}), *place)
            call.agree()
        return batches

    def _reset_batches(self, own: Callable[[], None]) -> None:
        place, self._resume_at = self._resume_at, None
        if place is None or not place.batches:
            own()

    def _begin_batches(self, own: Callable[[Any], None], fetcher: Any) -> None:
        self._is_mid_epoch, self._is_cut_short, self._running_at_cut = True, False, None
        self._supply.begin_batches(own, fetcher, self._trainer.current_epoch)

    def _begin_validation(self, own: Callable[[], None]) -> None:
        for loader in self._internals["validation_loader"].flattened:
            # It would draw from the run's numbers whenever it starts its workers, and so once more after a resume.
            if getattr(loader, "persistent_workers", False) and loader.generator is None:
                generator = torch.Generator(torch.get_default_device()).manual_seed(torch.initial_seed())
                self._while_training.enter_context(replaced(loader, "generator", generator))
        if not self._trainer.sanity_checking:
            self._has_validated = self._has_ever_validated = True
        own()

    def _end_batch(self, own: Callable[[Any], None], fetcher: Any) -> None:
        trainer, internals = self._trainer, self._internals
        is_for_stop = False
        if trainer.should_stop:
            with replaced(trainer, "should_stop", False):
                is_for_stop = not internals["is_validation_due"](fetcher)
        self._gradients.end_batch(has_stepped=trainer.global_step != self._step)
        with ExitStack() as undone:
            if is_for_stop:  # a run that goes on later would not have validated here
                undone.enter_context(rng.left_alone())
                undone.callback(self._gradients.restore, self._gradients.progress())
            own(fetcher)
        if internals["is_last_batch"]():
            return
        if self._must_stop():
            self._is_cut_short = True
        else:
            self._end_step(is_epoch_end=False)

    def _end_epoch(self, own: Callable[[], None]) -> None:
        if self._is_cut_short:
            self._running_at_cut = self._logged.running()
            with rng.left_alone():
                own()
        else:
            own()
            self._is_mid_epoch = False
            self._supply.end_epoch()
            self._logged.end_epoch()
        self._end_step(is_epoch_end=True)

    def _end_training(self, own: Callable[[], None]) -> None:
        self._run.end()  # first, since these hooks may publish the model, or put averaged weights into it
        own()

    def _end_step(self, *, is_epoch_end: bool) -> None:
        if (step := self._trainer.global_step) == self._step:
            return
        self._step, run = step, self._run
        is_evaluation, self._has_validated = self._has_validated or is_epoch_end, False
        self._evaluated = self._read_metrics() if is_evaluation else {}
        checks_rules = is_evaluation and not self._has_checked_rules and self._has_seen_all_metrics(is_epoch_end)
        self._has_checked_rules |= checks_rules
        stops = is_epoch_end and self._is_finished()
        if run.after_step(step, wants_save=False, has_evaluated=checks_rules, stops=stops):
            self._logged.begin_step()
        else:
            run.end()

    def _read_metrics(self) -> dict[str, float]:
        """Rank 0's where a rule goes by them, since some may be logged there alone."""
        metrics = {name: float(each) for name, each in self._logged.of_step().items()}
        if not self._rules:
            return metrics
        with self._run.ranks.call("attach") as call:
            call.gather(None)
            return dict(call.broadcast(metrics))

    def _has_seen_all_metrics(self, is_epoch_end: bool) -> bool:
        """Whether a rule's metric that has not come by now never will."""
        trainer = self._trainer
        if trainer.enable_validation and not self._has_ever_validated:
            return False
        awaited = {rule.metric for rule in self._rules} & self._logged.names_at_epoch_end()
        return is_epoch_end or not (awaited or _has_hook(trainer, "on_train_epoch_end"))

    def _must_stop(self) -> bool:
        trainer = self._trainer
        is_stopped = trainer.should_stop and self._internals["can_stop_early"]
        return bool(is_stopped or -1 < trainer.max_steps <= trainer.global_step)

    def _is_finished(self) -> bool:
        trainer = self._trainer
        has_no_data = trainer.limit_train_batches == 0 or trainer.num_training_batches == 0
        return bool(has_no_data or self._must_stop() or -1 < trainer.max_epochs <= trainer.current_epoch)


def _has_hook(trainer: Any, hook: str) -> bool:
    """Whether the module or a callback does more in a hook than what Lightning's bars and savers do."""
    owners = (trainer.lightning_module, *trainer.callbacks)
    modules = (getattr(getattr(each, hook), "__module__", None) or "" for each in owners)
    return not all(each.startswith(_HARMLESS) for each in modules)


def _has_stopped_early(callback: Any) -> bool:
    if not any(is_instance(callback, f"{each}.callbacks", "EarlyStopping") for each in private.PACKAGES):
        return False
    has_reason = getattr(getattr(callback, "stopping_reason", None), "value", 0)  # new in Lightning 2.6
    return bool(has_reason or callback.stopped_epoch or callback.wait_count >= max(1, callback.patience))
