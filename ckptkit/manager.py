"""CheckpointManager: a run directory's public face, and a restore from top to bottom."""

import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, MutableMapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, Literal

import torch

from ckptkit.background import Background
from ckptkit.catalog import names
from ckptkit.catalog.choice import Choice, choose, read_one
from ckptkit.catalog.records import Checkpoint, Record
from ckptkit.catalog.rules import Best, Last, Rule, as_rules, best_of, whole_number
from ckptkit.catalog.run import Run
from ckptkit.catalog.writer import RunWriter
from ckptkit.errors import CheckpointError, NoCheckpointError, abbreviate, logger, warn
from ckptkit.loop import Loop, Schedule
from ckptkit.progress import Meter, size_text
from ckptkit.ranks import Collective, Ranks
from ckptkit.saving import Save, as_metrics
from ckptkit.snapshot import together
from ckptkit.snapshot.apply import plan_restore, resizing_notes
from ckptkit.snapshot.read import Contents, read_checkpoint
from ckptkit.state.capture import capture, check_state
from ckptkit.state.decode import Decoder, MapLocation
from ckptkit.storage import PathLike, StorageOptions, locate
from ckptkit.storage.urls import LONGEST_OUTAGE
from ckptkit.tensors import cuda, host
from ckptkit.tensors.staging import Staging

_KEEP_THREE = Last(3)

_Steps = Generator[int, None, None]


class CheckpointManager:
    """A directory of rolling checkpoints. It is locked at the first save.

    keep: one rule or a list, whose union stays; None keeps everything.
    weights: the entry of the state that becomes `model.safetensors`.
    group: the ranks that save together; by default all, if torch.distributed is in use. Each makes every call.
    timeout: seconds to wait for a rank that makes no progress. A store gets half as long, and at most 120.
    progress: whether rank 0 shows a bar during a long save or restore; by default, on a terminal.
    storage_options: for fsspec's driver, if `directory` is a URL.
    """

    def __init__(
        self,
        directory: PathLike,
        *,
        keep: Rule | Iterable[Rule] | None = _KEEP_THREE,
        weights: str | None = "model",
        group: Any = None,
        timeout: float = 600.0,
        progress: bool | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        if not isinstance(weights, str | None):
            raise TypeError(f"weights must be the name of an entry of the state, not a {type(weights).__name__}")
        if not isinstance(timeout, int | float) or not 0 < timeout < 1e9:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
        if not isinstance(progress, bool | None):
            raise TypeError(f"progress must be True, False or None, not {progress!r}")
        self._ranks = Ranks(group, timeout)
        self._run = Run(*locate(directory, storage_options, longest_outage=min(timeout / 2, LONGEST_OUTAGE)))
        self._rules = as_rules(keep)
        self._weights = weights
        self._writer = RunWriter(self._run, self._rules)
        self._partly_restored = False
        self._progress = progress
        self._calling = threading.RLock()
        self._background = Background()
        self._staging = Staging()
        self._has_lacked_memory = False
        self._restored: Checkpoint | None = None
        """Where `steps` goes on from, until a save makes the newest checkpoint the right one."""
        self._trained_since_restore = False
        self._loop: Loop | None = None
        self._iterator: Callable[[], _Steps | None] = lambda: None

    def save(
        self,
        step: int,
        state: Mapping[str, Any],
        *,
        metrics: Mapping[str, Any] | None = None,
        weights_only: bool = False,
    ) -> Checkpoint:
        """Write a checkpoint that survives a power cut, and only then prune older ones."""
        with self._turn():
            started, waited = time.monotonic(), self._background.seconds_waited()
            with self._ranks.call("save") as call:
                numbers, save = as_metrics(metrics), self._begin_save(call, step, state, weights_only)
                with self._meter(call, f"Saving step {save.step}") as meter:
                    checkpoint = save.finish(numbers, meter)
            return self._after_save(call, save, checkpoint, started, waited + time.monotonic() - started)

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

        def finish() -> Checkpoint:
            with open_call, meter:
                checkpoint = save.finish(numbers, meter)
            stall = waited + (copied if is_detached else time.monotonic()) - started
            return self._after_save(call, save, checkpoint, started, stall)

        def on_advance() -> None:
            self._background.stop_if_aborted()
            call.progress()

        with self._turn():
            started, waited = time.monotonic(), self._background.seconds_waited()
            free_memory = host.free_memory()  # before any rank on this host takes its share
            with ExitStack() as stack:
                call = stack.enter_context(self._ranks.call("save"))
                numbers, save = as_metrics(metrics), self._begin_save(call, step, state, weights_only)
                is_detached = save.detach(self._staging, free_memory)
                if not is_detached and not self._has_lacked_memory:
                    self._has_lacked_memory = True
                    warn("host memory cannot hold a copy of the state, so saves run in the foreground until it can")
                meter = Meter(on_advance=on_advance) if is_detached else self._meter(call, f"Saving step {save.step}")
                open_call, copied = stack.pop_all(), time.monotonic()
            title = f"the background save of step {save.step} to {self._run.path}"
            return self._background.start(title, finish, here=not is_detached)

    def steps(
        self, state: MutableMapping[str, Any], total: int, *, every: int | timedelta, background: bool = True
    ) -> Iterator[int]:
        """Restore, then yield the steps that remain of 1 to `total`, saving each after its body has run if it is due.

        SIGTERM, SIGUSR1 or Ctrl-C lets the step finish, saves it and raises `Preempted`.
        every: a number of steps, or a timedelta. The last step is always saved.
        background: whether the saves before the last are `save_async`.
        """
        check_state(state)
        loop = Loop(self, self._ranks, self._background, state, Schedule(every), background)
        iterator = self._run_loop(loop, whole_number(total, "total", 0), self._iterator)
        # Weakly, so that leaving the `for` statement ends the loop and puts the signal handlers back.
        self._iterator = weakref.ref(iterator)
        return iterator

    def request_save(self, metrics: Mapping[str, Any] | None = None) -> None:
        """In the body of `steps`: save this step when it ends, with these metrics."""
        if self._loop is None:
            raise CheckpointError("request_save() belongs in the body of steps(); elsewhere call save()")
        self._loop.requested = (self._loop.requested or {}) | as_metrics(metrics)

    def restore(
        self,
        state: MutableMapping[str, Any],
        step: int | Checkpoint | None = None,
        *,
        strict: bool = True,
        rng: bool = True,
    ) -> Checkpoint | None:
        """Put the newest good checkpoint, or the one of `step`, into `state` in place. None on a first run.

        strict: raise if the checkpoint and the state differ in their keys; otherwise only warn.
        rng: also restore the global random number generators.
        """
        # Tensors made in inference mode could never be trained.
        with self._turn(), self._writer.turn, torch.inference_mode(False), self._ranks.call("restore") as call:
            started = time.monotonic()
            check_state(state)
            choice = self._choose(call, step, state)
            if choice is None:
                return None
            checkpoint, manifest = choice.record.checkpoint, choice.record.manifest
            assert manifest is not None
            source = checkpoint.path + (" (a weights-only checkpoint)" if checkpoint.weights_only else "")
            with cuda.pinned_uploads():
                plan = plan_restore(state, choice.contents, manifest, call, strict=strict, rng=rng)
                plan.check(source)
                for message in plan.warnings(source):
                    warn(message)
                call.agree()

                self._partly_restored = True
                plan.apply()
            call.agree()
            self._partly_restored = False
        self._writer.note_restored(choice.record, fully_verified=call.size == 1)
        if self._loop is None:
            self._restored, self._trained_since_restore = checkpoint, False
        elif state.keys() == self._loop.state.keys():
            self._restored, self._loop.rolled_back_to = checkpoint, checkpoint.step
        if call.is_leader:
            size, seconds = size_text(checkpoint.size), time.monotonic() - started
            logger.info("restored step %d: %s in %.2f s, from %s", checkpoint.step, size, seconds, source)
        return checkpoint

    def load(self, step: int | Checkpoint | None = None, *, map_location: MapLocation = "cpu") -> dict[str, Any]:
        """What `restore` would use, as plain data: each object is its `state_dict()`."""
        with self._turn(), self._writer.turn, torch.inference_mode(False), self._ranks.call("load") as call:
            choice = self._choose(call, step, None)
            if choice is None:
                raise NoCheckpointError(f"there is no checkpoint in {self._run.path}")
            loaded = choice.contents.decode(Decoder(choice.contents.tensors, map_location=map_location))
            call.agree()
        assert choice.record.manifest is not None
        for message in resizing_notes(choice.record.manifest, call.size, list(loaded)):
            warn(message)
        return loaded

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first, without those known to be damaged. It reads manifests, not contents."""
        self.wait()
        records = self._run.records().values()
        for record in records:
            if record.error is not None:
                raise record.error
        return [record.checkpoint for record in records if record.is_usable]

    def best(self, metric: str, mode: Literal["min", "max"]) -> Checkpoint | None:
        """The checkpoint with the lowest or highest `metric`, or None if none has it. NaN never wins."""
        rule, newest_first = Best(metric, mode), self.checkpoints()[::-1]
        return next((newest_first[position] for position in best_of(dict(enumerate(newest_first)), rule)), None)

    def wait(self) -> None:
        """Wait for the save in flight, and raise its failure unless its future already has."""
        self._background.wait()

    def close(self) -> None:
        """Wait for the save in flight, and let another process write to the directory. This manager can still read."""
        if iterator := self._iterator():
            iterator.close()
        if self._background.settle():
            self._writer.close()
            self._staging.release()
            self.wait()

    def __enter__(self) -> "CheckpointManager":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"CheckpointManager({self._run.path!r}, keep={self._rules and list(self._rules)})"

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._calling:
            self.wait()
            yield

    def _meter(self, call: Collective, label: str) -> Meter:
        return Meter(label, self._progress if call.is_leader else False, call.progress)

    def _run_loop(self, loop: Loop, total: int, earlier: Callable[[], _Steps | None]) -> _Steps:
        if iterator := earlier():
            iterator.close()
        self.wait()
        start = self._restored
        if start is None or self._trained_since_restore:
            start = self.restore(loop.state, start)
        step = start.step if start else 0
        if step >= total:
            return
        with self._turn(), self._ranks.call("steps") as call:
            self._begin_save(call, step + 1, loop.state, weights_only=False).rehearse()
        self._loop, self._trained_since_restore = loop, True
        try:
            last = yield from loop.run(step, total)
        finally:
            self._loop = None
        self._restored, self._trained_since_restore = last or self._restored, False

    def _begin_save(self, call: Collective, step: int, state: Mapping[str, Any], weights_only: bool) -> Save:
        step = whole_number(step, "step", 0)
        self._writer.check_open()
        check_state(state)
        if self._partly_restored:
            raise CheckpointError("the last restore failed part-way and left a mixed state: restore again, then save")
        needs_weights = weights_only or any(rule.weights_only for rule in self._rules or ())
        if needs_weights and self._weights not in state:
            raise ValueError(
                f"a weights-only save or rule needs the entry {self._weights!r}, and the state has "
                f"{abbreviate([repr(name) for name in state]) or 'none'}: name the right one with weights="
            )
        captured = capture(state, self._weights, weights_only=weights_only, alone=call.size == 1)
        return Save(call, self._run, self._writer, step, captured)

    def _after_save(
        self, call: Collective, save: Save, checkpoint: Checkpoint, started: float, stall: float
    ) -> Checkpoint:
        self._restored = None
        if call.is_leader:
            size, seconds = size_text(checkpoint.size), time.monotonic() - started
            logger.info("saved step %d: %s in %.2f s, with a stall of %.2f s", save.step, size, seconds, stall)
        for message in save.warnings:
            warn(message)
        return checkpoint

    def _choose(
        self, call: Collective, step: int | Checkpoint | None, target: Mapping[str, Any] | None
    ) -> Choice[Contents] | None:
        """Every rank reads and checks its part of the same checkpoint."""
        storage, slot, number = self._run.storage, None, None
        if isinstance(step, Checkpoint):
            slot = names.parse_slot(storage.split(step.path)[1])
            if slot is None or storage.resolve(self._run.path_of(slot)) != storage.resolve(step.path):
                raise NoCheckpointError(f"{step.path} is not a checkpoint of {self._run.path}")
        elif step is not None:
            number = whole_number(step, "step", 0)

        def pick(run: Run, read: together.Read) -> Choice[Contents] | None:
            if slot is not None:
                return read_one(storage, run.path_of(slot), read)
            return choose(run, read, step=number, on_damage=self._writer.note_damaged)

        def read(record: Record) -> Contents:
            with self._meter(call, f"Reading step {record.checkpoint.step}") as meter:
                return read_checkpoint(storage, record, call, meter, target=target)

        requests = call.gather(slot.name if slot else "the newest" if number is None else f"step {number}")
        call.require_same("what to read", requests)
        together.check_directory_is_shared(call, self._run)
        choice = together.choose_together(call, self._run, read, pick)
        for message in choice.warnings if choice else ():
            warn(message)
        return choice
