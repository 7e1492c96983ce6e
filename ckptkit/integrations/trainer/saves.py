"""Trainer's saves under `attach`: who writes the files, and who is told once they are finished."""

import copy
import os
import shutil
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from ckptkit.engine.saving.saver import Saver
from ckptkit.integrations.attached import AttachedRun, FrameworkSaves
from ckptkit.integrations.deferred import DeferredWrites
from ckptkit.integrations.replacing import replaced
from ckptkit.integrations.trainer import adoption, private
from ckptkit.job.job import Metrics, State
from ckptkit.readers.tools.trainer_folder import STATE_FILE
from ckptkit.run import pruning, subfolders
from ckptkit.run.records import Checkpoint, Committed, Status, inspect
from ckptkit.state import rng
from ckptkit.storage import locate


class TrainerSaves(FrameworkSaves):
    """The Hub push and `on_save` follow each save once it is committed.

    A callback of the user's may look at the model or add files, so with one of those training waits for the commit.
    """

    def __init__(self, run: AttachedRun, saver: Saver, trainer: Any, methods: private.Methods) -> None:
        super().__init__(run, saver)
        self._trainer, self._methods = trainer, methods
        self._call_on_save: Callable[..., Any] = trainer.callback_handler.on_save
        self._unannounced: tuple[Future[Checkpoint], Any] | None = None
        """A background save, and Trainer's state at its step."""

    def is_weights_only(self) -> bool:
        """A save at a notice is always full, or the run would be lost."""
        job = self._run.job
        return bool(self._trainer.args.save_only_model) and not (job is not None and job.is_urgent)

    def save(self, step: int, state: State, metrics: Metrics, *, pin: bool) -> Checkpoint:
        self.announce_finished()
        if not self._has_listener():
            checkpoint = super().save(step, state, metrics, pin=pin)
            self._announce(checkpoint, self._trainer.state)
            return checkpoint
        with self._saver.copies.held_back():
            checkpoint = super().save(step, state, metrics, pin=pin)
            before = adoption.trainers_files(checkpoint.path)
            self._announce(checkpoint, self._trainer.state)
            with self._run.ranks.call("on_save") as call:
                is_writer = self._run.owns_disk(call)
                call.agree()
                after = adoption.trainers_files(checkpoint.path)
                changes = call.gather(sorted({name for name, _ in before.items() ^ after.items()}))
                has_changed, at_rank_0 = call.broadcast([any(changes), changes and changes[0]])
            outdated = [] if call.is_leader else at_rank_0
            return self._save_again(checkpoint, outdated, is_writer=is_writer) if has_changed else checkpoint

    def _save_again(self, first: Checkpoint, outdated: list[str], *, is_writer: bool) -> Checkpoint:
        """What the callbacks have added or removed belongs to the checkpoint, and to its copy in the mirror.

        outdated: the files that have changed on rank 0's disk, if this is another.
        """

        def write(folder: str) -> None:
            adoption.link_files(first.path, folder, is_writer=is_writer)
            for name in outdated if is_writer else ():
                Path(folder, name).unlink(missing_ok=True)

        if is_writer:  # so that the added files go with the save that this one replaces
            subfolders.note(*locate(first.path), adoption.trainers_files(first.path))
        second = self._run.save_instead(first.step, write, first.metrics, weights_only=first.weights_only)
        inventory = self._run.places.home.inventory
        for slot, record in inventory.records.items() if is_writer else ():
            if isinstance(record, Committed) and record.manifest.created == first.created:
                # Without a file it would pass for damaged, and no rule removes that.
                pruning.remove(record, "delete", "on_save changed it, so it was saved again")
                inventory.forget(slot)
        return second

    def save_async(self, step: int, state: State, metrics: Metrics, *, pin: bool) -> Future[Checkpoint]:
        if self._has_listener():
            future = Future[Checkpoint]()
            future.set_result(self.save(step, state, metrics, pin=pin))
            return future
        self.announce_finished()
        future = super().save_async(step, state, metrics, pin=pin)
        self._unannounced = future, copy.copy(self._trainer.state)
        return future

    def announce_finished(self) -> None:
        """Tell of a background save that has been committed since the last call."""
        if self._unannounced is not None and self._unannounced[0].done():
            (future, state), self._unannounced = self._unannounced, None
            if Future.exception(future) is None:  # the future's own method would count a failure as seen
                self._announce(future.result(), state)

    def write(self, folder: str, deferred: DeferredWrites | None) -> None:
        trainer, parent, methods = self._trainer, os.path.dirname(folder), self._methods
        args, state, directory = trainer.args, trainer.state, trainer.args.output_dir
        with ExitStack() as changes:
            changes.enter_context(replaced(args, "save_only_model", self.is_weights_only()))
            changes.enter_context(replaced(args, "save_on_each_node", False))  # a checkpoint has each file once
            if methods.has_users_save:
                changes.enter_context(replaced(args, "output_dir", parent))
            if deferred is not None and methods.can_defer():
                changes.enter_context(private.deferring(folder, deferred))
            methods.save_checkpoint(parent)
        is_best = state.best_model_checkpoint == folder or getattr(state, "best_global_step", None) == state.global_step
        if is_best:
            state.best_model_checkpoint = os.path.join(directory, os.path.basename(folder))
        if trainer.is_world_process_zero():
            if is_best:
                state.save_to_json(os.path.join(folder, STATE_FILE))
            for name in set(os.listdir(parent)) - {os.path.basename(folder)}:
                _move_out(os.path.join(parent, name), os.path.join(directory, name))
            _take_in(os.path.join(directory, os.path.basename(folder)), folder)

    def _has_listener(self) -> bool:
        methods = (each.on_save for each in self._trainer.callback_handler.callbacks)
        own = (each for each in methods if getattr(each, "__func__", None) is not TrainerCallback.on_save)
        return self._run.is_real and any(
            not getattr(each, "__module__", "").startswith("transformers.") for each in own
        )

    def _announce(self, checkpoint: Checkpoint, state: Any) -> None:
        if not self._run.is_real:
            return
        trainer = self._trainer
        with rng.left_alone(), replaced(trainer, "state", state):
            if trainer.args.push_to_hub:
                self._methods.push(checkpoint.path)
            trainer.control = self._call_on_save(trainer.args, state, trainer.control)


def _move_out(source: str, target: str) -> None:
    """Put what a subclass wrote beside its checkpoint where it meant it to be."""
    if os.path.isdir(source):
        shutil.copytree(source, target, dirs_exist_ok=True)
        shutil.rmtree(source)
    else:
        shutil.move(source, target)


def _take_in(early: str, folder: str) -> None:
    """Move what a callback has put into `checkpoint-N` before the save, such as an evaluation, into the checkpoint."""
    record = inspect(*locate(early))
    if record.status is Status.ABSENT and record.entries and record.entries.keys().isdisjoint(os.listdir(folder)):
        for name in record.entries:
            shutil.move(os.path.join(early, name), folder)
        os.rmdir(early)
