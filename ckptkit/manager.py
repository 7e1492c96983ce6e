"""CheckpointManager: a run directory's public face. It checks arguments, and calls into the packages below."""

import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from concurrent.futures import Future
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Literal

from ckptkit.drill.seam import surroundings
from ckptkit.engine.holdings import Holdings
from ckptkit.engine.restoring.protocol import Options
from ckptkit.engine.restoring.restorer import Restorer
from ckptkit.engine.restoring.wanted import Which
from ckptkit.engine.saving.arguments import as_metrics
from ckptkit.engine.saving.background import Background
from ckptkit.engine.saving.extras import WriteExtras
from ckptkit.engine.saving.saver import Saver
from ckptkit.errors import CheckpointError, abbreviate, warn
from ckptkit.job.ending import Ending
from ckptkit.job.job import Body, Collaborators, Job, Settings
from ckptkit.job.schedule import Clock, Deadline, Interval, Schedule
from ckptkit.job.steps import Steps
from ckptkit.ranks import Ranks
from ckptkit.run import added_metrics, elsewhere, following
from ckptkit.run.directory import Run
from ckptkit.run.mirror import AS_THE_MANAGER, Mirror
from ckptkit.run.place import Place
from ckptkit.run.places import require_apart
from ckptkit.run.records import Checkpoint, DanglingLinkError, is_usable
from ckptkit.run.rules import DEFAULT_RULE, Best, Rule, as_rules, whole_number
from ckptkit.run.writer import RunWriter
from ckptkit.state.capture import check_state
from ckptkit.state.decode import MapLocation
from ckptkit.state.gradients import Reach
from ckptkit.storage import PathLike, Storage, StorageOptions
from ckptkit.storage.urls import LONGEST_OUTAGE

_ADVICE_IN_STEPS = "To go on with the parts that match, call restore(state, strict=False) before steps()."


class CheckpointManager:
    """A directory of rolling checkpoints. It is locked at the first save.

    keep: one rule or a list, whose union stays; None keeps everything. Left out, the run's own rules go on.
    weights: the entry of the state that becomes `model.safetensors`.
    group: the ranks that save together; by default all, if torch.distributed is in use. Each makes every call.
    timeout: seconds to wait for a rank that makes no progress. A store gets half as long, and at most 120.
    progress: whether rank 0 shows a bar during a long save or restore; by default, on a terminal.
    storage_options: for fsspec's driver, if `directory` is a URL.
    info: plain values that describe the run. Each save records them as `Checkpoint.info`, and nothing restores them.
    extras: a function that writes files into the folder that it is given. They become each checkpoint's `extras/`.
    mirror: a path, a URL or a `Mirror`. Threads copy the checkpoints there, and a restore looks in both places.
    shared: False if `directory` lies on each node's own disk. The mirror then has the whole checkpoints.
    """

    def __init__(
        self,
        directory: PathLike,
        *,
        keep: Rule | Iterable[Rule] | None = DEFAULT_RULE,
        weights: str | None = "model",
        group: Any = None,
        timeout: float = 600.0,
        progress: bool | None = None,
        storage_options: StorageOptions = None,
        info: Mapping[str, Any] | None = None,
        extras: WriteExtras | None = None,
        mirror: PathLike | Mirror | None = None,
        shared: bool = True,
    ) -> None:
        if not isinstance(weights, str | None):
            raise TypeError(f"weights must be the name of an entry of the state, not a {type(weights).__name__}")
        if not isinstance(timeout, int | float) or not 0 < timeout < 1e9:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
        if not isinstance(progress, bool | None):
            raise TypeError(f"progress must be True, False or None, not {progress!r}")
        if not isinstance(shared, bool):
            raise TypeError(f"shared must be True or False, not {shared!r}")
        if not shared and mirror is None:
            raise ValueError(
                "shared=False needs a mirror= that every node reaches, such as a bucket's URL: each disk has only its "
                "own part of a checkpoint, so without one the run would be lost with any of its nodes"
            )
        self._surroundings = surroundings()
        find = partial(
            self._surroundings.locate, options=storage_options, longest_outage=min(timeout / 2, LONGEST_OUTAGE)
        )
        home = Place(Run(*find(directory)), () if keep is DEFAULT_RULE else as_rules(keep))
        mirrors = [_mirror_of(home, each, find, storage_options) for each in ([] if mirror is None else [mirror])]
        self._places = self._surroundings.places(home, mirrors)
        self._places.is_shared = shared
        writer, ranks, self._holdings = RunWriter(self._places), Ranks(group, timeout), Holdings(weights)
        self._saver = Saver(writer, ranks, self._holdings, progress, info, extras)
        self._restorer = Restorer(writer, ranks, self._holdings, progress, find, self._saver.copies.nodes)
        restore = partial(_restore_for_job, self._saver.background, self._restorer)
        self._collaborators = Collaborators(ranks, self._holdings, self._saver, self._saver.copies, restore)
        self._clock: Clock = time.monotonic
        # Weakly, so that leaving the `for` statement ends the loop and puts the signal handlers back.
        self._steps: Callable[[], Steps | None] = lambda: None
        self._job: Callable[[], Job | None] = lambda: None
        self._ending: Ending | None = None

    def save(
        self,
        step: int,
        state: Mapping[str, Any],
        *,
        metrics: Mapping[str, Any] | None = None,
        weights_only: bool = False,
    ) -> Checkpoint:
        """Write a checkpoint that survives a power cut, and only then prune older ones."""
        return self._saver.save(step, state, metrics, weights_only=weights_only)

    def save_async(
        self,
        step: int,
        state: Mapping[str, Any],
        *,
        metrics: Mapping[str, Any] | None = None,
        weights_only: bool = False,
    ) -> Future[Checkpoint]:
        """Copy the state and return; threads write it. One save is in flight at a time, and the next waits.

        A failure is raised by the future, else by the manager's next call. A script that ends waits for it.
        """
        return self._saver.save_async(step, state, metrics, weights_only=weights_only)

    def steps(
        self,
        state: MutableMapping[str, Any],
        total: int,
        *,
        every: Interval = "auto",
        background: bool = True,
        until: datetime | timedelta | None = None,
    ) -> Iterator[int]:
        """Restore, then yield the steps that remain of 1 to `total`, saving each after its body has run if it is due.

        SIGTERM, SIGUSR1, SIGUSR2, SIGHUP or Ctrl-C lets the step finish, saves it and raises `Preempted`.
        every: a number of steps, a timedelta, or "auto" to spend about 1% of the time. The last step is always saved.
        background: whether the saves before the last are `save_async`.
        until: a datetime, or a timedelta from now. The loop saves and raises `Preempted` early enough to be safe then.
        """

        def on_start() -> None:
            if (unfinished := self._steps()) is not None:
                unfinished.close()
            if self._ending is not None:
                self._ending.forget()
            self._steps, self._job, self._ending = reference, weakref.ref(job), job.ending

        check_state(state)
        clock, total = self._clock, whole_number(total, "total", 0)
        settings = Settings(total, Schedule(every, clock), Deadline(until, clock), background, clock)
        restorer = self._restorer
        new_job = self._surroundings.job(Job, lambda: restorer.longest_restore)
        job = new_job(state, settings, replace(self._collaborators, must_wait=Reach(state).must_wait))
        iterator = Steps(job, on_start)
        reference = weakref.ref(iterator)
        return iterator

    def request_save(self, metrics: Mapping[str, Any] | None = None) -> None:
        """In the body of `steps`: save this step when it ends, with these metrics."""
        body = self._body("request_save() belongs in the body of steps(); elsewhere call save()")
        body.metrics = (body.metrics or {}) | as_metrics(metrics)

    def request_stop(self) -> None:
        """In the body of `steps`: save this step when it ends, and then end the loop. A `break` would not save it."""
        self._body("request_stop() belongs in the body of steps()").stops = True

    def restore(
        self,
        state: MutableMapping[str, Any],
        step: Which = None,
        *,
        strict: bool = True,
        rng: bool = True,
    ) -> Checkpoint | None:
        """Put the newest good checkpoint, or the one of `step`, into `state` in place. None on a first run.

        step: a number, a `Checkpoint`, or the path or URL of any checkpoint, also another run's.
        strict: raise if the checkpoint and the state differ in their keys; otherwise only warn.
        rng: also restore the global random number generators.
        """
        check_state(state)
        job = self._job()
        with self._saver.background.turn():
            if job is None or job.body is None:
                checkpoint = self._restorer.restore(state, step, Options(strict, rng))
                self._saver.copies.after_restore()
                return checkpoint
            # In the body of a loop, only a restore into its own weights rolls it back.
            is_roll_back = self._holdings.has_weights_of(job.state, state)
            checkpoint = self._restorer.restore(state, step, Options(strict, rng and is_roll_back))
        if is_roll_back and checkpoint is not None:
            job.roll_back(checkpoint)
        return checkpoint

    def load(
        self, step: Which = None, *, map_location: MapLocation = "cpu", entries: Iterable[str] | None = None
    ) -> dict[str, Any]:
        """What `restore` would use, as plain data: each object is its `state_dict()`, and `Files` are bytes by path.

        entries: the names of the entries to read; by default all.
        """
        names = None if entries is None else [entries] if isinstance(entries, str) else list(entries)
        with self._saver.background.turn():
            return self._restorer.load(step, map_location, names)

    def checkpoints(self) -> list[Checkpoint]:
        """The run's checkpoints, oldest first, without those known to be damaged. It reads manifests, not contents."""
        self.wait()
        records = self._places.look().oldest_first()
        for record in records:
            if isinstance(record.error, DanglingLinkError):
                warn(f"{record.path} is left out. {record.error.strerror}")
            elif record.error is not None:
                raise record.error
        return [record.checkpoint for record in records if is_usable(record)]

    def best(self, metric: str, mode: Literal["min", "max"]) -> Checkpoint | None:
        """The checkpoint with the lowest or highest `metric`, or None if none has it. NaN never wins.

        One that a roll-back abandoned wins only if no other has the metric.
        """
        rule = Best(metric, mode)
        known = sorted({name for each in self.checkpoints() for name in each.metrics})
        expected = {each.metric for each in self._places.home.rules or () if isinstance(each, Best)}
        if known and metric not in {*known, *expected}:
            warn(
                f"no checkpoint has the metric {metric!r}, so best() gives None, which restore() takes for the newest. "
                f"The saved metrics are: {abbreviate(known, 20)}"
            )
        added_metrics.warn_of_lost(self._places.order(), metric)
        order, seen = self._places.order(), {place.run.path for place in self._places.all}
        unseen = elsewhere.out_of_sight(self._places.home.notes.elsewhere, order, seen)
        if (better := elsewhere.better(unseen, order, rule)) is not None:
            warn(f"the run's best {metric} is step {better.step}, which lies in {elsewhere.describe(better)}")
        return next((each.checkpoint for each in order.best(rule)), None)

    def follow(self, name: str = "follower", *, timeout: float | None = None) -> Iterator[Checkpoint]:
        """Yield each good checkpoint once, oldest first, until the run has finished. It involves no other rank.

        The checkpoint in hand and the ten newest that it has not finished are kept from the rules.
        name: under the same name it goes on where it was, and yields again one whose body did not finish.
        timeout: seconds without a new checkpoint after which it raises TimeoutError.
        """
        places = self._places
        writable = [each.run for each in (places.home, *places.mirrors)]
        return following.follow([each.run for each in places.all], writable, name, timeout)

    def add_metrics(self, step: int | Checkpoint, metrics: Mapping[str, Any]) -> None:
        """Add metrics to a checkpoint, from any process. They count like those of its save, and a later value wins."""
        which, values, places = _as_step(step), as_metrics(metrics), self._places
        self.wait()
        added_metrics.add([each.run for each in (places.home, *places.mirrors)], which, values)

    def pin(self, step: int | Checkpoint) -> None:
        """Keep a checkpoint whatever the rules say, in the directory and in the mirror.

        In the body of `steps`, pinning the current step also requests its save.
        """
        job = self._job()
        if job is not None and job.body is not None and not isinstance(step, Checkpoint) and step == job.step:
            self.request_save()
            job.body.pins = True
            return
        self.wait()
        self._places.pin(_as_step(step))

    def unpin(self, step: int | Checkpoint) -> None:
        """Let the rules decide on a checkpoint again, from the next save on."""
        job = self._job()
        if job is not None and job.body is not None and job.body.pins and step == job.step:
            job.body.pins = False
            return
        self.wait()
        self._places.unpin(_as_step(step))

    def wait(self) -> None:
        """Wait for the save in flight, and raise its failure unless its future already has."""
        self._saver.background.wait()

    def close(self) -> None:
        """Wait for the save in flight and for the mirror, and let another process write. The manager can still read."""
        self._close(sys.exc_info()[1])

    def __enter__(self) -> "CheckpointManager":
        return self

    def __exit__(self, kind: object = None, error: BaseException | None = None, traceback: object = None) -> None:
        self._close(error)

    def __repr__(self) -> str:
        rules = self._places.home.rules
        return f"CheckpointManager({self._places.home.run.path!r}, keep={rules and list(rules)})"

    def _close(self, error: BaseException | None) -> None:
        try:
            if (unfinished := self._steps()) is not None:
                unfinished.close()
            if self._ending is not None:
                self._ending.conclude(error)
        finally:
            self._saver.close(error)

    def _body(self, otherwise: str) -> Body:
        job = self._job()
        if job is None or job.body is None:
            raise CheckpointError(otherwise)
        return job.body


def _restore_for_job(
    background: Background, restorer: Restorer, state: MutableMapping[str, Any], checkpoint: Checkpoint | None
) -> Checkpoint | None:
    with background.turn():
        return restorer.restore(state, checkpoint, Options(advice=_ADVICE_IN_STEPS), is_repeat=checkpoint is not None)


def _mirror_of(
    home: Place, given: PathLike | Mirror, find: Callable[..., tuple[Storage, str]], options: StorageOptions
) -> Place:
    mirror = given if isinstance(given, Mirror) else Mirror(given)
    run = Run(*find(mirror.directory, options=options if mirror.storage_options is None else mirror.storage_options))
    require_apart(home.run, run)
    return Place(run, gains_from=home) if mirror.keep is AS_THE_MANAGER else Place(run, as_rules(mirror.keep))


def _as_step(step: int | Checkpoint) -> int | Checkpoint:
    return step if isinstance(step, Checkpoint) else whole_number(step, "step", 0)
