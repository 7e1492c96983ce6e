"""For Hugging Face's Trainer: checkpoints that are synced and sealed before any is pruned, and the last good one."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timezone
from typing import Any

from transformers import TrainerCallback

from ckptkit.drill.seam import surroundings
from ckptkit.errors import CorruptCheckpointError, DamageError, NoCheckpointError, warn
from ckptkit.integrations.resuming import first_good, warn_of_checkpoints_below, warn_of_unfinished_first_save
from ckptkit.ranks import Collective, Ranks
from ckptkit.ranks.visibility import eventually
from ckptkit.readers import nan_search, seals
from ckptkit.readers.scope import Scope
from ckptkit.readers.tools.items import Item
from ckptkit.readers.tools.listing import Folder
from ckptkit.readers.tools.trainer_folder import FOLDER, STATE_FILE, TRAINING_STATE, TrainerFolder
from ckptkit.run import commit, names, retention
from ckptkit.run.formats import seal
from ckptkit.run.order import is_good
from ckptkit.run.records import Checkpoint
from ckptkit.run.rules import Last, Rule, as_rules
from ckptkit.state.devices.sharded import is_dtensor
from ckptkit.storage import PathLike, Storage, locate
from ckptkit.storage.progress import Meter

__all__ = ["CheckpointGuard", "last_good"]

_FROM_THE_LIMIT: Any = object()
_DOOMED = ".ckptkit-deleting-"


class CheckpointGuard(TrainerCallback):  # type: ignore[misc,unused-ignore]
    """After each of Trainer's saves it waits for all ranks, syncs and seals the folder, and only then prunes.

    keep: a rule, a list of rules, or None for everything; by default `Last(save_total_limit)`. The best model stays.
    """

    def __init__(self, *, keep: Rule | Iterable[Rule] | None = _FROM_THE_LIMIT) -> None:
        surroundings().admit_framework("Hugging Face's Trainer")
        self._follows_limit = keep is _FROM_THE_LIMIT
        self._rules = None if self._follows_limit else as_rules(keep)
        self._limit: int | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        if state.is_hyper_param_search:
            raise ValueError("CheckpointGuard cannot find the folders of a hyperparameter search")
        # Trainer's own rotation comes before any callback, and goes by modification time.
        self._limit, args.save_total_limit = args.save_total_limit or self._limit, None
        if self._follows_limit:
            self._rules = (Last(self._limit),) if self._limit and self._limit > 0 else None
        self._ranks = Ranks(None, args.ddp_timeout)
        storage, directory = locate(args.output_dir)
        folders = _folders(storage, directory) if _saves_at_signal(args) else []
        self._versions = {step: _version_of(path) for step, path in folders}
        self._unannounced: set[int] = set()

    def on_step_begin(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        """Note a save by `enable_jit_checkpoint`, which Trainer makes in this hook and its aliases, with no `on_save`.

        It may have written over a sealed folder. The new seal waits for the end, since the ranks save at other times.
        """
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

    def on_train_end(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        args.save_total_limit, self._limit = self._limit, None
        if not _saves_at_signal(args):
            return
        with self._ranks.call("on_train_end") as call:
            call.agree()  # every rank has written its files
            if self._unannounced:
                self._seal_and_prune(call, args, state, {})
            call.agree()

    def _seal_and_prune(self, call: Collective, args: Any, state: Any, nan_by_step: dict[int, bool]) -> None:
        """Seal the folders of these steps and of the saves that Trainer did not announce, and then prune."""
        storage, directory = locate(args.output_dir)
        scope, anchor = Scope(storage, quick=True, meter=Meter(on_advance=call.progress)), None
        for step in sorted({*self._unannounced, *nan_by_step}):
            path = storage.join(directory, f"checkpoint-{step}")
            _await_whole(call, scope, path)
            has_nan = nan_by_step[step] if step in nan_by_step else nan_search.has_nan(scope, path)
            seals.make_seal(scope, path, has_nan=has_nan)
            self._unannounced.discard(step)
            self._versions[step], anchor = _version_of(path), None if has_nan else step
            if has_nan:
                warn(f"{path} has NaN in its weights: it was sealed, and last_good will skip it")
        try:
            self._prune(scope, directory, state, anchor)
        except OSError as error:
            warn(f"could not prune the old checkpoints in {directory}: {error}")

    def _prune(self, scope: Scope, directory: str, state: Any, anchor: int | None) -> None:
        storage = scope.storage
        # A later step is from before a fallback. Trainer will write over it, and until then it counts for nothing.
        paths = {step: path for step, path in reversed(_folders(storage, directory)) if step <= state.global_step}
        known = {step: _as_checkpoint(scope, path, step, state.log_history) for step, path in paths.items()}
        best = os.path.basename(state.best_model_checkpoint or "")
        for step, removal in retention.decide({k: v for k, v in known.items() if v}, self._rules).items():
            path = paths[step]
            if (
                storage.split(path)[1] == best
                or (is_good(known[step]) and (anchor is None or step >= anchor))
                or step == getattr(state, "best_global_step", None)  # new in transformers 4.50
                or storage.stat(path).is_link
            ):
                continue
            if removal.action == "thin":
                _thin(scope, path)
            else:  # under its own name, half of it would look like damage
                storage.rename(path, storage.join(directory, _DOOMED + os.urandom(8).hex()))
        if doomed := [name for name in storage.names(directory) if name.startswith(_DOOMED)]:
            storage.sync_dir(directory)  # or a power cut could give one its name back, without its files
        for name in doomed:
            shutil.rmtree(storage.join(directory, name))


def last_good(output_dir: PathLike) -> str | None:
    """For `resume_from_checkpoint`: the newest intact folder, sealed or not, or None on a first run.

    It warns for each one that it passes for damage or NaN, and raises if all are damaged. A run that was killed in its
    first save is still a first run.
    """
    storage, directory = locate(output_dir)
    if not (folders := _folders(storage, directory)):
        with suppress(FileNotFoundError), Scope(storage).session() as session:
            if TrainerFolder.detect(Folder(session, directory)):
                raise NoCheckpointError(f"{directory} is one checkpoint: give last_good the directory above it")
        warn_of_checkpoints_below(storage, directory, FOLDER.fullmatch)
    elif all(_is_unfinished_first_save(storage, path) for _, path in folders):
        warn_of_unfinished_first_save(folders[0][1])
        return None

    def newest_first() -> Iterator[Item]:
        for _, path in reversed(folders):
            item = _check(Scope(storage), path)
            if item.status == "damaged" or names.DAMAGED_NOTE in storage.names(path):
                commit.note_damage(storage, path, str(DamageError(*item.problems)) if item.problems else None)
            yield item

    return first_good(storage, directory, newest_first())


def _await_whole(call: Collective, scope: Scope, path: str) -> None:
    if not eventually(call, lambda: _check(scope, path, by_seal=False).is_sound):
        problems = _check(scope, path, by_seal=False).problems
        raise CorruptCheckpointError(f"Trainer's save to {path} is not whole ({DamageError(*problems)})")


def _saves_at_signal(args: Any) -> bool:
    return bool(getattr(args, "enable_jit_checkpoint", False))  # new in transformers 5


def _version_of(path: str) -> int | None:
    """A number that changes whenever Trainer finishes a save to this folder. None if it never has."""
    try:
        return os.stat(os.path.join(path, STATE_FILE)).st_mtime_ns
    except FileNotFoundError:
        return None


def _is_unfinished_first_save(storage: Storage, path: str) -> bool:
    with Scope(storage, quick=True).session() as session:
        folder = Folder(session, path)
        return not folder.has_file(seal.NAME) and TrainerFolder(folder).is_unfinished_first_save()


def _check(scope: Scope, path: str, *, by_seal: bool = True) -> Item:
    """Judge a folder as Trainer's, even if the save died before it wrote anything that says so."""
    with scope.session() as session:
        folder = TrainerFolder(Folder(session, path))
        return seals.check_sealed(scope, folder) if by_seal and folder.place.has_file(seal.NAME) else folder.check()


def _folders(storage: Storage, directory: str) -> list[tuple[int, str]]:
    try:
        with Scope(storage).session() as session:
            matches = list(map(FOLDER.fullmatch, Folder(session, directory).folder_names))
    except FileNotFoundError:
        return []
    return sorted((int(match[1]), storage.join(directory, match[0])) for match in matches if match)


def _as_checkpoint(scope: Scope, path: str, step: int, history: list[dict[str, Any]]) -> Checkpoint | None:
    """A folder in the form that the retention rules take, or None if it is known to be damaged."""
    listing = scope.storage.names(path)
    if names.DAMAGED_NOTE in listing or not _check(scope, path).is_sound:
        return None
    written = datetime.fromtimestamp(os.path.getmtime(path), timezone.utc)
    sealed = seals.read_seal(scope.storage, path) if seal.NAME in listing else seal.Seal(written, ())
    logged = (pair for entry in history if entry.get("step") == step for pair in entry.items())
    metrics = {name: value for name, value in logged if isinstance(value, int | float)}
    return Checkpoint(step, path, metrics, sealed.created, 0, sealed.weights_only, sealed.has_nan)


def _thin(scope: Scope, path: str) -> None:
    storage = scope.storage
    sealed = seals.read_seal(storage, path) if seal.NAME in storage.names(path) else seals.make_seal(scope, path)
    weights = tuple(file for file in sealed.files if not TRAINING_STATE.fullmatch(file.name))
    seals.write_seal(storage, path, replace(sealed, files=weights, weights_only=True))
    for name, entry in storage.entries(path).items():
        if TRAINING_STATE.fullmatch(name):
            (shutil.rmtree if entry.is_dir else storage.remove)(storage.join(path, name))


def _has_nan(model: Any) -> bool:
    trained = (each.detach() for each in model.parameters() if each.requires_grad)
    local = (each.to_local() if is_dtensor(each) else each for each in trained)
    return any(each.numel() and each.is_floating_point() and each.max().isnan() for each in local)
