"""For Hugging Face's Trainer: checkpoints that are synced and sealed before any is pruned, and the last good one."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import EllipsisType
from typing import Any

from transformers import TrainerCallback

from ckptkit.drill.seam import surroundings
from ckptkit.errors import CorruptCheckpointError, DamageError, NoCheckpointError, warn
from ckptkit.integrations.best import BestWatch
from ckptkit.integrations.resuming import first_good, warn_of_checkpoints_below, warn_of_unfinished_first_save
from ckptkit.integrations.trainer import folders, sealed_run
from ckptkit.ranks import Collective, Ranks
from ckptkit.ranks.visibility import eventually
from ckptkit.readers import nan_search, seals
from ckptkit.readers.scope import Scope
from ckptkit.readers.tools.items import Item
from ckptkit.readers.tools.listing import Folder
from ckptkit.readers.tools.trainer_folder import FOLDER, STATE_FILE, TrainerFolder
from ckptkit.readers.tools.trainer_state import metrics_at
from ckptkit.run import commit, names
from ckptkit.run.directory import Run
from ckptkit.run.formats import seal, tool_paths
from ckptkit.run.records import has_manifest
from ckptkit.run.rules import Best, Last, Rule, Rules, as_rules
from ckptkit.state.devices.sharded import is_dtensor
from ckptkit.storage import PathLike, Storage, locate
from ckptkit.storage.progress import Meter


class CheckpointGuard(TrainerCallback):  # type: ignore[misc,unused-ignore]
    """After each of Trainer's saves it waits for all ranks, syncs and seals the folder, and only then prunes.

    keep: a rule, a list of rules, or None for everything; by default `Last(save_total_limit)`. The best model stays.
    """

    def __init__(self, *, keep: Rule | Iterable[Rule] | EllipsisType | None = ...) -> None:
        self.keep = keep if keep is ... else as_rules(keep)
        self._limit: int | None = None
        self._best: BestWatch | None = None
        self._evaluated: dict[str, float] | None = None
        """The metrics of an evaluation that may go on with another data set."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        surroundings().admit_framework("Hugging Face's Trainer")
        if state.is_hyper_param_search:
            raise ValueError("CheckpointGuard cannot find the folders of a hyperparameter search")
        # Trainer's own rotation comes before any callback, and goes by modification time.
        self._limit, args.save_total_limit = args.save_total_limit or self._limit, None
        by_limit = (Last(self._limit),) if self._limit and self._limit > 0 else None
        self._rules: Rules = by_limit if self.keep is ... else self.keep
        self._ranks = Ranks(None, args.ddp_timeout)
        found = folders.in_directory(*locate(args.output_dir))
        self._versions = {step: _version_of(path) for step, path in found} if _saves_at_signal(args) else {}
        self._unannounced: set[int] = set()
        saved = (metrics_at(step, state.log_history) for step, _ in found if step <= state.global_step)
        self._best = BestWatch((rule for rule in self._rules or () if isinstance(rule, Best)), saved)

    def on_evaluate(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        metrics = metrics_at(state.global_step, state.log_history)
        if self._best is not None and state.global_step and self._best.has_news(metrics, has_evaluated=True):
            self._evaluated = metrics
            with self._ranks.call("on_evaluate") as call:
                control.should_save |= call.on_any_rank(call.is_leader and self._best.would_keep(metrics))

    def on_log(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        if self._best is not None:
            self._best.has_news(metrics_at(state.global_step, state.log_history), has_evaluated=False)

    def on_step_begin(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        """Note a save by `enable_jit_checkpoint`, which Trainer makes in this hook and its aliases, with no `on_save`.

        It may have written over a sealed folder. The new seal waits for the end, since the ranks save at other times.
        """
        self._require_metrics(args)
        if not (_saves_at_signal(args) and control.should_training_stop and args.should_save):
            return
        storage, directory = locate(args.output_dir)
        path = storage.join(directory, f"checkpoint-{state.global_step}")
        if _version_of(path) != self._versions.get(state.global_step):
            storage.remove(storage.join(path, seal.NAME))
            storage.sync_dir(path)  # with its old seal, the folder would look damaged
            self._unannounced.add(state.global_step)

    on_pre_optimizer_step = on_step_end = on_epoch_end = on_step_begin

    def on_save(self, args: Any, state: Any, control: Any, model: Any = None, **context: Any) -> None:
        with self._ranks.call("on_save") as call:
            has_nan = call.broadcast(any(call.gather(model is not None and _has_nan(model))))
            if args.should_save:
                self._seal_and_prune(call, args, state, {state.global_step: has_nan})
            call.agree()
        if self._best is not None and not has_nan:
            self._best.note_saved(metrics_at(state.global_step, state.log_history))

    def on_train_end(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        args.save_total_limit, self._limit = self._limit, None
        self._require_metrics(args)
        self._best = None
        if not _saves_at_signal(args):
            return
        with self._ranks.call("on_train_end") as call:
            call.agree()  # every rank has written its files
            if self._unannounced:
                self._seal_and_prune(call, args, state, {})
            call.agree()

    def _require_metrics(self, args: Any) -> None:
        metrics, self._evaluated = self._evaluated, None
        if self._best is not None and metrics is not None:
            self._best.require_metrics(metrics, Run(*locate(args.output_dir)))

    def _seal_and_prune(self, call: Collective, args: Any, state: Any, nan_by_step: dict[int, bool]) -> None:
        """Seal the folders of these steps and of the saves that Trainer did not announce, and then prune."""
        storage, directory = locate(args.output_dir)
        scope, anchor = Scope(storage, quick=True, meter=Meter(on_advance=call.progress)), None
        for step in sorted({*self._unannounced, *nan_by_step}):
            path = storage.join(directory, f"checkpoint-{step}")
            _drop_earlier_records(storage, path)
            _await_whole(call, scope, path)
            has_nan = nan_by_step[step] if step in nan_by_step else nan_search.has_nan(scope, path)
            seals.make_seal(scope, path, has_nan=has_nan)
            self._unannounced.discard(step)
            self._versions[step], anchor = _version_of(path), None if has_nan else step
            if has_nan:
                warn(f"{path} has NaN in its weights: it was sealed, and last_good will skip it")
        self._require_metrics(args)  # before a rule that matches nothing lets the best checkpoint go
        sealed_run.prune(scope, directory, self._rules, state, anchor)


def last_good(output_dir: PathLike) -> str | None:
    """For `resume_from_checkpoint`: the newest intact folder, sealed or not, or None on a first run.

    It warns for each one that it passes for damage or NaN, and raises if all are damaged. A run that was killed in its
    first save is still a first run.
    """
    storage, directory = locate(output_dir)
    if not (found := folders.in_directory(storage, directory)):
        with suppress(FileNotFoundError), Scope(storage).session() as session:
            if TrainerFolder.detect(Folder(session, directory)):
                raise NoCheckpointError(f"{directory} is one checkpoint: give last_good the directory above it")
        warn_of_checkpoints_below(storage, directory, FOLDER.fullmatch)
    elif all(folders.is_unfinished_first_save(storage, path) for _, path in found):
        warn_of_unfinished_first_save(found[0][1])
        return None

    def newest_first() -> Iterator[Item]:
        for _, path in reversed(found):
            item = folders.check(Scope(storage), path)
            if item.status == "damaged" or names.DAMAGED_NOTE in storage.names(path):
                commit.note_damage(storage, path, str(DamageError(*item.problems)) if item.problems else None)
            yield item

    return first_good(storage, directory, newest_first())


def _await_whole(call: Collective, scope: Scope, path: str) -> None:
    if not eventually(call, lambda: folders.check(scope, path, by_checksums=False).is_sound):
        problems = folders.check(scope, path, by_checksums=False).problems
        raise CorruptCheckpointError(f"Trainer's save to {path} is not whole ({DamageError(*problems)})")


def _saves_at_signal(args: Any) -> bool:
    return bool(getattr(args, "enable_jit_checkpoint", False))  # new in transformers 5


def _version_of(path: str) -> int | None:
    """A number that changes whenever Trainer finishes a save to this folder. None if it never has."""
    try:
        return os.stat(os.path.join(path, STATE_FILE)).st_mtime_ns
    except FileNotFoundError:
        return None


def _drop_earlier_records(storage: Storage, path: str) -> None:
    """Trainer may have written over a folder that was thinned, or that `attach` committed."""
    with suppress(FileNotFoundError):
        was_committed = has_manifest(storage, path)
        for name in storage.names(path):
            if name == names.THINNED_NOTE or (was_committed and tool_paths.is_reserved(name)):
                storage.remove(storage.join(path, name))


def _has_nan(model: Any) -> bool:
    trained = (each.detach() for each in model.parameters() if each.requires_grad)
    local = (each.to_local() if is_dtensor(each) else each for each in trained)
    return any(each.numel() and each.is_floating_point() and each.max().isnan() for each in local)
