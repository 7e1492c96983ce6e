"""One call of Trainer's `train()` under `attach`. Its hooks drive the job."""

import logging
import math
import os
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from datetime import timedelta
from typing import Any

from torch import Tensor
from transformers import EarlyStoppingCallback, TrainerCallback
from transformers.trainer_callback import DefaultFlowCallback, ExportableState

from ckptkit.errors import CorruptCheckpointError, DamageError, UnsupportedStateError, tell
from ckptkit.integrations import starting
from ckptkit.integrations.attached import AttachedRun, Options
from ckptkit.integrations.deferred import DeferredWrites, tensors_of
from ckptkit.integrations.replacing import replaced
from ckptkit.integrations.trainer import adoption, best_model, folders, private, settings
from ckptkit.integrations.trainer.feed import Feed, feed_for
from ckptkit.integrations.trainer.saves import TrainerSaves
from ckptkit.job.schedule import Interval
from ckptkit.readers.scope import Scope
from ckptkit.readers.tools.trainer_state import best_rule, best_step, metrics_at
from ckptkit.run.formats.tool_paths import TRAINER
from ckptkit.run.rules import Best, Last
from ckptkit.state import loaders, rng
from ckptkit.storage import locate


class Training(TrainerCallback):  # type: ignore[misc,unused-ignore]
    """The job's step ends after all that Trainer does for it: its log, its evaluation, and those of an epoch's end."""

    entry = TRAINER

    def __init__(self, trainer: Any, options: Options) -> None:
        args = trainer.args
        self._trainer, self._methods = trainer, private.Methods(trainer)
        self._best_rule = best_rule(vars(args))
        self._limit = args.save_total_limit if (args.save_total_limit or 0) > 0 else None
        given = options.keep if options.keep is not ... else self._limit and (Last(self._limit),)
        self._watched = [rule for rule in given or () if isinstance(rule, Best)]
        self._watched += [self._best_rule] if self._best_rule and args.load_best_model_at_end else []
        keep = tuple(dict.fromkeys(filter(None, (*given, self._best_rule)))) if given else None
        self._run = AttachedRun(self, replace(options, directory=args.output_dir, keep=keep), args.ddp_timeout)
        self._run.saves = self._saves = TrainerSaves(self._run, self._run._saver, trainer, self._methods)
        self._while_training = ExitStack()
        self._feed = self._latest_feed = Feed(())
        self._folder: str | None = None
        """What Trainer resumes from."""
        self._has_begun = self._has_stepped = self._has_evaluated = self._wants_save = False
        self._is_between_epochs = self._is_cut_short = self._is_over = self._has_found_best = False

    def run(self, train: Callable[[str | None], Any], request: object) -> Any:
        trainer, run, error = self._trainer, self._run, None
        try:
            adoption.adopt(run, self._limit or 1, os.fspath(request) if starting.is_path(request) else None)  # type: ignore[call-overload]
            if (foreign := run.resume(request)) is not None:
                self._require_intact(foreign)
            self._folder = foreign or (run.folder and str(run.folder))
            with self._while_training as changes:
                self._take_over(changes)
                if self._folder is not None:  # an unbroken run would not evaluate here
                    changes.enter_context(replaced(trainer.args, "eval_on_start", False))
                return train(self._folder)
        except BaseException as raised:
            error = raised
            raise
        finally:
            run.finish(error)

    # What the attached run asks of its framework.

    def write(self, folder: str, deferred: DeferredWrites | None) -> None:
        self._saves.write(folder, deferred)

    def progress(self) -> dict[str, Any]:
        trainer, earlier = self._trainer, self._run.saved_progress.get("settings", {})
        return {"data": self._feed.progress(), "settings": settings.to_record(trainer.args, trainer.state, earlier)}

    def metrics(self) -> dict[str, float]:
        state = self._trainer.state
        logged = metrics_at(state.global_step, state.log_history)
        # A save with the training loss alone would seem to have missed the rules' metrics.
        is_of_use = any(name.startswith("eval_") for name in logged) or any(e.metric in logged for e in self._watched)
        return logged if is_of_use or self._has_evaluated else {}

    def tensors_to_defer(self) -> list[Tensor]:
        trainer = self._trainer
        if not self._methods.can_defer():
            return []
        is_adapter = hasattr(trainer.model, "peft_config")
        weights = [each for each in trainer.model.parameters() if each.requires_grad or not is_adapter]
        return weights + ([] if self._saves.is_weights_only() else tensors_of(trainer.optimizer))

    def objects(self) -> list[Any]:
        trainer = self._trainer
        return [trainer.model, trainer.optimizer, trainer.lr_scheduler, trainer.accelerator.scaler]

    # Trainer's callbacks.

    def on_train_begin(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        run = self._run
        if run.job is not None:  # `auto_find_batch_size` starts again
            run.job.leave(MemoryError("the batch was too large"))
        self._has_begun, self._feed = True, self._latest_feed
        if private.miscounts_epochs(self._feed, args.gradient_accumulation_steps):
            raise UnsupportedStateError(
                f"an epoch has {len(self._feed):,} batches, which gradient_accumulation_steps does not divide, and "
                "this version of Trainer cannot resume such a run exactly: upgrade transformers to 4.57 or later"
            )
        state.compute_steps(args, state.max_steps)
        has_stopped_early = self._folder is not None and self._restore(self._folder, args, state)
        total = state.global_step if has_stopped_early else state.max_steps
        if not run.begin(
            state.global_step, total, self._interval(args, state), self._trainer.model_wrapped, self._watched
        ):
            self._feed.is_dry = control.should_training_stop = True
            self._end()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        if self._folder is not None and not self._is_between_epochs:
            self._run.rewind_generators()
        self._is_between_epochs = False

    def on_step_end(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        self._has_stepped = True
        control.should_save &= self._run.options.every is ...

    def on_epoch_end(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        control.should_save &= self._run.options.every is ...
        self._is_between_epochs = True
        self._is_cut_short = control.should_training_stop and not self._feed.has_ended_epoch
        if not self._is_cut_short:
            self._feed.end_epoch()

    def on_evaluate(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        self._has_evaluated = self._has_stepped

    def on_train_end(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        self._end()
        self._find_best(is_read=False)

    def _take_over(self, changes: ExitStack) -> None:
        trainer, handler = self._trainer, self._trainer.callback_handler
        make_loader = trainer.get_train_dataloader

        def get_train_dataloader() -> Any:
            if self._has_begun and not trainer.args.auto_find_batch_size:
                return make_loader()  # for a callback
            self._latest_feed = feed_for(make_loader())
            return self._latest_feed

        def skip(loader: Any, batches: int) -> Any:
            self._feed.skip(batches)
            return loader

        def request_save(*arguments: Any, **options: Any) -> None:
            self._wants_save = True

        def leave_unannounced(args: Any, state: Any, control: Any, **context: Any) -> Any:
            control.should_save = False
            return control

        changes.enter_context(
            self._methods.replaced_by(
                log_save_evaluate=self._log_save_evaluate, save_checkpoint=request_save, load_best_model=self._load_best
            )
        )
        changes.enter_context(replaced(trainer, "get_train_dataloader", get_train_dataloader))
        changes.enter_context(private.skipping_with(trainer, skip))
        (log := logging.getLogger("transformers.trainer")).addFilter(self._is_true)
        changes.callback(log.removeFilter, self._is_true)
        changes.enter_context(replaced(handler, "on_save", leave_unannounced))
        # After the callback that schedules saves, and before the user's, who may ask for more.
        flows = [number for number, each in enumerate(handler.callbacks) if isinstance(each, DefaultFlowCallback)]
        handler.callbacks.insert(flows[0] + 1 if flows else 0, self)
        changes.callback(handler.remove_callback, self)

    def _is_true(self, record: logging.LogRecord) -> bool:
        """Whether a line of Trainer's log holds under `attach`, which fetches the best model and may give no batch."""
        text = str(record.msg)
        return not ("does not exist anymore" in text or (self._is_over and "not to be a single sample" in text))

    def _require_intact(self, path: str) -> None:
        with self._run.ranks.call("attach") as call:
            call.agree()  # first, so that the other ranks see rank 0's progress
            item = (
                folders.check(Scope(locate(path)[0], meter=call.meter("Checking", None)), path)
                if call.is_leader
                else None
            )
            if item is not None and not (item.is_sound and item.can_resume):
                problem = DamageError(*item.problems) if item.problems else item.note
                raise CorruptCheckpointError(f"Trainer cannot resume from {path} ({problem})")
            call.agree()

    def _restore(self, folder: str, args: Any, state: Any) -> bool:
        """Bring back what Trainer's own resume leaves out. Returns whether early stopping has ended the run."""
        run, progress = self._run, self._run.saved_progress
        if not progress:
            self._methods.load_generators(folder)
            run.rewind_generators = rng.plan_globals(rng.capture_globals(), lambda note: None)
        if "settings" in progress:
            settings.compare(progress["settings"], args, state)
        self._feed.on_resuming_epoch = run.rewind_generators
        if not args.ignore_data_skip and state.global_step < state.max_steps:
            with run.ranks.call("attach") as call, loaders.reporting_to(call.progress):
                self._feed.restore(progress.get("data", {}))
                call.agree()
        # Trainer drops a best model that is not on this machine, and keeps the path of the one before a move.
        if (best := best_step(folders.read_state(*locate(folder)))) is not None:
            is_ours = run.restored is not None and any(each.step == best for each in run.checkpoints())
            if is_ours or state.best_model_checkpoint is None:
                state.best_model_checkpoint = os.path.join(args.output_dir, f"checkpoint-{best}")
        callbacks = self._trainer.callback_handler.callbacks
        _restore_callbacks(callbacks, state.stateful_callbacks)
        stoppers = (each for each in callbacks if isinstance(each, EarlyStoppingCallback))
        return any(each.early_stopping_patience_counter >= max(1, each.early_stopping_patience) for each in stoppers)

    def _interval(self, args: Any, state: Any) -> Interval:
        if (every := self._run.options.every) is not ...:
            return every
        if args.save_strategy == "no" and state.is_world_process_zero:
            tell('with save_strategy="no", only the last step and a notice are saved. Pass every= to survive a kill')
        return math.ceil(state.save_steps) if args.save_strategy == "steps" and state.save_steps > 0 else timedelta.max

    def _log_save_evaluate(self, *arguments: Any, **options: Any) -> None:
        """Trainer calls this after each step, and again after each epoch."""
        if self._is_over:
            return
        # A run that goes on later would not have evaluated in the middle of this epoch.
        with rng.left_alone() if self._is_between_epochs and self._is_cut_short else nullcontext():
            self._methods.log_save_evaluate(*arguments, **options)
        trainer, control = self._trainer, self._trainer.control
        ends_epoch = self._feed.has_ended_epoch or control.should_epoch_stop or control.should_training_stop
        if not self._has_stepped or (ends_epoch and not self._is_between_epochs):
            return
        self._saves.announce_finished()
        goes_on = self._run.after_step(
            trainer.state.global_step,
            wants_save=self._wants_save,
            has_evaluated=self._has_evaluated,
            stops=control.should_training_stop,
        )
        if not goes_on:
            trainer.control.should_training_stop = True
            self._end()
        self._has_stepped = self._has_evaluated = self._wants_save = False

    def _end(self) -> None:
        if not self._is_over:
            self._is_over = True
            self._run.end()
            self._saves.announce_finished()
            # With a limit of 1, Trainer would now delete all but the best model.
            self._while_training.enter_context(replaced(self._trainer.args, "save_total_limit", None))

    def _load_best(self) -> None:
        self._end()
        state = self._trainer.state
        self._find_best(is_read=True)
        if state.best_model_checkpoint is not None:
            with replaced(state, "best_model_checkpoint", str(self._run.folder or state.best_model_checkpoint)):
                self._methods.load_best_model()
        self._run.release_folder()

    def _find_best(self, *, is_read: bool) -> None:
        state, directory = self._trainer.state, os.path.realpath(self._trainer.args.output_dir)
        if self._has_found_best or self._best_rule is None or state.best_model_checkpoint is None:
            return
        self._has_found_best = True
        if os.path.dirname(os.path.realpath(state.best_model_checkpoint)) == directory:  # or it is from before a fork
            step = best_step(vars(state))
            state.best_model_checkpoint = best_model.bring_home(self._run, step, self._best_rule, is_read=is_read)


def _restore_callbacks(callbacks: list[Any], saved: dict[str, Any]) -> None:
    """Give the live callbacks their saved attributes, such as early stopping's count. Their arguments stay."""
    by_name: dict[str, list[Any]] = {}
    for callback in callbacks:
        if isinstance(callback, ExportableState):
            by_name.setdefault(type(callback).__name__, []).append(callback)
    for name, live in by_name.items():
        states = saved.setdefault(name, {})  # Trainer's save fails on a callback that the checkpoint lacks
        # Of several of one class, Trainer adds each one's state to a list at every save.
        latest = states[-len(live) :] if isinstance(states, list) else [states]
        for callback, state in zip(live, latest, strict=False):
            vars(callback).update(state.get("attributes", {}))
