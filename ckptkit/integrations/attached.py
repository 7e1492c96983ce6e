"""One call of a framework's `train()` or `fit()`: where it resumes from, and the job that its hooks drive."""

import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from types import EllipsisType
from typing import Any, Protocol

from torch import Tensor, nn

from ckptkit.engine.saving.saver import Saver
from ckptkit.engine.saving.tool_files import Unwritten
from ckptkit.errors import NoCheckpointError
from ckptkit.integrations import starting
from ckptkit.integrations.best import BestWatch
from ckptkit.integrations.deferred import DeferredWrites
from ckptkit.integrations.spares import SpareFiles, replicated_among
from ckptkit.job.job import Job, Metrics, Settings, State
from ckptkit.job.schedule import Deadline, Interval, Schedule
from ckptkit.manager import CheckpointManager
from ckptkit.ranks import Collective, Ranks
from ckptkit.run import names
from ckptkit.run.mirror import Mirror
from ckptkit.run.places import Places
from ckptkit.run.records import Checkpoint, is_usable
from ckptkit.run.rules import DEFAULT_RULE, Best, Rule, Rules, as_rules
from ckptkit.run.subfolders import path_in
from ckptkit.state import buckets, rng
from ckptkit.state.files import Files, LentFolder
from ckptkit.state.plan import Plan
from ckptkit.storage import PathLike, StorageOptions

_PROGRESS = "progress"


@dataclass(frozen=True)
class Options:
    """The arguments of `attach`."""

    directory: PathLike | None
    keep: Rules | EllipsisType
    mirror: PathLike | Mirror | None
    every: Interval | EllipsisType
    until: datetime | None
    background: bool
    shared: bool
    storage_options: StorageOptions

    @classmethod
    def checked(
        cls,
        directory: PathLike | None,
        keep: Rule | Iterable[Rule] | EllipsisType | None,
        mirror: PathLike | Mirror | None,
        every: Interval | EllipsisType,
        until: datetime | timedelta | None,
        *rest: Any,
    ) -> "Options":
        """Raise for a bad argument now, and not once the model is loaded. A deadline counts from now too."""
        Schedule("auto" if every is ... else every, time.monotonic)
        Deadline(until, time.monotonic)
        deadline = datetime.now().astimezone() + until if isinstance(until, timedelta) else until
        return cls(directory, keep if keep is ... else as_rules(keep), mirror, every, deadline, *rest)

    def manager_arguments(self) -> dict[str, Any]:
        keep = DEFAULT_RULE if self.keep is ... else self.keep
        return {"keep": keep, "mirror": self.mirror, "shared": self.shared, "storage_options": self.storage_options}


class Framework(Protocol):
    """What an attached run asks of a framework, on every rank."""

    entry: str
    """Its name among `tool_paths.FRAMEWORKS`."""

    def write(self, folder: str, deferred: DeferredWrites | None) -> None:
        """Write its checkpoint into an empty folder. In a background save it may leave large files to `deferred`."""

    def progress(self) -> dict[str, Any]:
        """What its own checkpoint leaves out, such as the position in the data."""

    def metrics(self) -> dict[str, float]:
        """Those of the step that has just finished."""

    def tensors_to_defer(self) -> list[Tensor]:
        """The live tensors that `write` will leave to a thread on rank 0, as this rank has them."""

    def objects(self) -> list[Any]:
        """The live objects that its checkpoint restores."""


class _Progress:
    """The entry beside a framework's files. A restore only keeps its value, since its objects do not exist yet."""

    def __init__(self, collect: Callable[[], dict[str, Any]]) -> None:
        self._collect, self.saved = collect, dict[str, Any]()
        self.saved_beside: list[Any] = []
        """The framework's objects. A drill finds them here, and so does not report them as left out."""

    def state_dict(self) -> dict[str, Any]:
        return {"saved": self._collect()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.saved = state["saved"]


class FrameworkSaves:
    """A job's saves of a framework's files."""

    def __init__(self, run: "AttachedRun", saver: Saver) -> None:
        self.background, self.preflight = saver.background, saver.preflight
        self._run, self._saver = run, saver

    @property
    def last_step_begun(self) -> int | None:
        return self._saver.last_step_begun

    @last_step_begun.setter
    def last_step_begun(self, step: int | None) -> None:
        self._saver.last_step_begun = step

    def prepare_buffer(self, forecast: Any) -> None:
        run = self._run
        run.deferred.prepare(sum(each.nbytes for each in run.framework.tensors_to_defer()) if run.is_owner else 0)

    def save(self, step: int, state: State, metrics: Metrics, *, pin: bool) -> Checkpoint:
        metrics = self._run.begin_save(in_background=False)
        return self._saver.save(step, state, metrics, weights_only=self.is_weights_only(), pin=pin)

    def save_async(self, step: int, state: State, metrics: Metrics, *, pin: bool) -> Future[Checkpoint]:
        metrics = self._run.begin_save(in_background=True)
        return self._saver.save_async(step, state, metrics, weights_only=self.is_weights_only(), pin=pin)

    def is_weights_only(self) -> bool:
        return False


class AttachedRun(CheckpointManager):
    """A manager whose state is a framework's own files, and their progress.

    The framework calls `resume` before it loads anything, `begin` once it has, and then `after_step`, `end` and
    `finish`. Every rank makes each call.
    """

    def __init__(self, framework: Framework, options: Options, timeout: float = 600.0) -> None:
        assert options.directory is not None
        self.info: dict[str, Any] = {}
        super().__init__(
            options.directory, weights=framework.entry, timeout=timeout, info=self.info, **options.manager_arguments()
        )
        self.framework, self.options, self.deferred = framework, options, DeferredWrites()
        self.saves = FrameworkSaves(self, self._saver)
        self.job: Job | None = None
        self.restored: Checkpoint | None = None
        self.folder: LentFolder | None = None
        """The checked files of the latest restore, until `release_folder`."""
        self.rewind_generators: Callable[[], None] = lambda: None
        """Puts the global generators where they stood in the restored checkpoint."""
        self._progress_entry = _Progress(self._collect_progress)
        self.state: State = {framework.entry: Files(self._write, self._lend), _PROGRESS: self._progress_entry}
        self._write_instead: Callable[[str], None] | None = None
        self.is_owner = False
        """Whether this rank owns its disk, and so writes the framework's large files there. Known from `begin` on."""
        self._in_background = self._keeps_spares = self._has_several_disks = False
        self._model: nn.Module | None = None
        self._best = BestWatch((), ())

    @property
    def ranks(self) -> Ranks:
        return self._collaborators.ranks

    @property
    def places(self) -> Places:
        return self._places

    def owns_disk(self, call: Collective) -> bool:
        """In a call of all ranks: whether this is the one that changes the directory on its disk."""
        if (nodes := self._saver.copies.nodes) is not None:
            nodes.meet(call)
        return call.owns_disk

    @property
    def is_real(self) -> bool:
        """False in a drill."""
        return self._surroundings.is_real

    @property
    def saved_progress(self) -> dict[str, Any]:
        """What `Framework.progress` gave for the restored checkpoint. Empty if the framework wrote that by itself."""
        return dict(self._progress_entry.saved.get("framework", {}))

    def resume(self, request: object, of_a_plain_run: Callable[[], str | None] = lambda: None) -> str | None:
        """Restore what a `resume_from_checkpoint` or a `ckpt_path` stands for.

        Returns a path that the framework wrote by itself and has to load, if it is one. Otherwise see `folder`.
        of_a_plain_run: gives the path that the framework would take without `attach`. Only an empty run asks.
        """
        with self.ranks.call("attach") as call:
            requests = call.gather(str(request))
            if self.options.shared:  # or each node may spell its own directory
                call.require_same("the checkpoint to resume from", requests)
            start: starting.Resumption = call.broadcast(
                starting.decide(request, self._places, of_a_plain_run) if call.is_leader else None
            )
        self.info |= {starting.STARTED_FROM: start.paths} if start.paths else {}
        if start.is_foreign:
            return start.path
        self.restored = self.read(start.path, is_weights_only=start.is_weights_only, with_generators=True)
        self.rewind_generators = rng.plan_globals(rng.capture_globals(), lambda note: None)
        return None

    def read(self, path: str | None, *, is_weights_only: bool, with_generators: bool) -> Checkpoint | None:
        """Check a checkpoint, or for None the newest good one, and make its files `folder`. Rank 0's `path` counts."""
        run = self._places.home.run
        with self.ranks.call("attach") as call:
            call.gather(None)
            directory, slot = names.split_slot(run.storage, path or "")
            is_at_home = slot is not None and run.storage.resolve(directory) == run.storage.resolve(run.path)
            path, name = call.broadcast([path, slot.name if slot and is_at_home else None])
        path = path if name is None else path_in(run.storage, run.path, name)
        state = {name: each for name, each in self.state.items() if name != _PROGRESS or not is_weights_only}
        return self.restore(state, path, rng=with_generators)

    def release_folder(self) -> None:
        """Once the framework has loaded `folder` on this rank."""
        if self.folder is not None:
            with self.ranks.call("attach") as call:
                call.agree()
            self._drop_folder()

    def save_instead(
        self,
        step: int,
        write: Callable[[str], None],
        metrics: Mapping[str, float],
        *,
        weights_only: bool,
    ) -> Checkpoint:
        """Commit the files that `write` puts into its folder, and not those of the framework's present state."""
        self._write_instead = write
        try:
            return self._saver.save(step, self.state, metrics, weights_only=weights_only)
        finally:
            self._write_instead = None

    def begin(self, step: int, total: int, every: Interval, model: nn.Module, rules: Iterable[Best]) -> bool:
        """Start the job at the step that the framework stands at. Returns whether there is one to train.

        model: as it trains, so that DDP's buckets are found.
        rules: those for which an evaluation is saved even between two saves.
        """
        if step < total and self.restored is not None and self.restored.weights_only:
            raise NoCheckpointError(f"{self.restored.path} holds only weights, and a run cannot resume from those")
        self.release_folder()
        self._progress_entry.saved_beside = self.framework.objects()
        self._model, plan = model, Plan(strict=True)
        with self.ranks.call("attach") as call:
            self.is_owner = self.owns_disk(call)
            self._keeps_spares, self._has_several_disks = self.is_owner and not call.is_leader, call.disks.are_several
            call.agree()
        buckets.plan_restore(plan, {"model": model}, self._progress_entry.saved.get("buckets", {}), call.members)
        plan.apply()
        order = self._places.order()
        known = (each.checkpoint for each in order.committed if is_usable(each) and each.id not in order.abandoned)
        self._best = BestWatch(rules, (each.metrics for each in known if not each.has_nan))
        schedule, deadline = Schedule(every, self._clock), Deadline(self.options.until, self._clock)
        settings = Settings(total, schedule, deadline, self.options.background, self._clock)
        new_job = self._surroundings.job(Job, lambda: self._restorer.longest_restore)
        self.job = job = new_job(self.state, settings, replace(self._collaborators, saver=self.saves))
        self._ending = job.ending
        return job.begin(step)

    def after_step(self, step: int, *, wants_save: bool, has_evaluated: bool, stops: bool) -> bool:
        """Once all that belongs to a step is done, its evaluation too. Returns whether to train another."""
        assert self.job is not None and self.job.body is not None
        if self._best.has_news(metrics := self.framework.metrics(), has_evaluated=has_evaluated):
            with self.ranks.call("attach") as call:
                if call.is_leader and has_evaluated:
                    self._best.require_metrics(metrics, self._places.home.run)
                call.gather(None)
                wants_save |= call.broadcast(self._best.would_keep(metrics))
        self.job.body.metrics = {} if wants_save else None
        self.job.body.stops = stops
        return self.job.after_step(step)

    def end(self) -> None:
        """Save the last step, and wait until every place has it. It may be called again."""
        if self.job is not None:
            self.info[starting.IS_LAST] = True
            self.job.end()

    def finish(self, error: BaseException | None) -> None:
        """When the framework's call returns or raises."""
        try:
            if self.job is not None and error is not None:
                self.job.leave(error)
            self._close(error)
        finally:
            self._drop_folder()
            self.deferred.release()

    def begin_save(self, *, in_background: bool) -> dict[str, float]:
        """Returns the metrics of the save."""
        self._in_background, metrics = in_background, self.framework.metrics()
        self._best.note_saved(metrics)
        return metrics

    def _write(self, folder: str) -> Unwritten | None:
        if self._write_instead is not None:
            self._write_instead(folder)
            return None
        self.deferred.forget()
        self.framework.write(folder, self.deferred if self._in_background or self._has_several_disks else None)
        if not self._has_several_disks:
            return Unwritten(self.deferred.snapshot().write)
        assert self._model is not None
        replicated = replicated_among(self.framework.tensors_to_defer(), self._model)
        return Unwritten(SpareFiles(folder, self.deferred, replicated, is_keeper=self._keeps_spares).write)

    def _lend(self, folder: str) -> None:
        assert isinstance(folder, LentFolder)
        self._drop_folder()
        self.folder = folder

    def _drop_folder(self) -> None:
        folder, self.folder = self.folder, None
        if folder is not None:
            folder.release()

    def _collect_progress(self) -> dict[str, Any]:
        if self._model is None:
            return {}
        return {"framework": self.framework.progress(), "buckets": buckets.to_record({"model": self._model})}
