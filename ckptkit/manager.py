"""CheckpointManager: a save and a restore, each from top to bottom."""

import numbers
import time
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any, Literal

import torch

from ckptkit.catalog import names
from ckptkit.catalog.choice import Choice, choose, read_one
from ckptkit.catalog.records import Checkpoint, Record
from ckptkit.catalog.rules import Best, Last, Rule, as_rules, best_of, whole_number
from ckptkit.catalog.run import Run
from ckptkit.catalog.writer import RunWriter
from ckptkit.errors import CheckpointError, NoCheckpointError, logger, some, warn
from ckptkit.snapshot.read import Contents, read_checkpoint
from ckptkit.snapshot.write import Snapshot
from ckptkit.state.capture import RNG_PATH, capture, check_state
from ckptkit.state.decode import Decoder, MapLocation
from ckptkit.state.match import match
from ckptkit.state.plan import Plan, Stage
from ckptkit.state.rng import plan_globals
from ckptkit.state.walk import show
from ckptkit.storage import PathLike, locate

_KEEP_THREE = Last(3)


class CheckpointManager:
    """A directory of rolling checkpoints. Nothing is created or locked before the first save.

    keep: one rule or a list, whose union stays; None keeps everything.
    weights: the entry of the state that becomes `model.safetensors`.
    """

    def __init__(
        self, directory: PathLike, *, keep: Rule | Iterable[Rule] | None = _KEEP_THREE, weights: str | None = "model"
    ) -> None:
        if not isinstance(weights, str | None):
            raise TypeError(f"weights must be the name of an entry of the state, not a {type(weights).__name__}")
        self._run = Run(*locate(directory))
        self._rules = as_rules(keep)
        self._weights = weights
        self._writer = RunWriter(self._run, self._rules)
        self._partly_restored = False
        self._metrics_to_expect = {rule.metric for rule in self._rules or () if isinstance(rule, Best)}

    def save(
        self,
        step: int,
        state: Mapping[str, Any],
        *,
        metrics: Mapping[str, Any] | None = None,
        weights_only: bool = False,
    ) -> Checkpoint:
        """Write a checkpoint that survives a power cut, and only then prune older ones."""
        started = time.monotonic()
        step, numeric_metrics = whole_number(step, "step", 0), _as_metrics(metrics)
        with self._writer.turn:
            self._check_can_save(state, weights_only)
            snapshot = Snapshot(capture(state, self._weights, weights_only=weights_only))
            claim = self._writer.prepare(step, snapshot.size)
            try:
                claim.take()
                manifest = snapshot.write(self._run.storage, claim.path, step, numeric_metrics)
                checkpoint = self._writer.commit(claim, manifest)
            except BaseException:
                claim.abandon()
                raise
            self._writer.prune()
            self._warn_about(checkpoint, snapshot.with_nan)
        logger.info("saved step %d: %.1f MB in %.2f s", step, checkpoint.size / 1e6, time.monotonic() - started)
        return checkpoint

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
        started = time.monotonic()
        check_state(state)
        # Tensors made in inference mode could never be trained.
        with self._writer.turn, torch.inference_mode(False):
            choice = self._choose(step, lambda record: read_checkpoint(self._run.storage, record, wanted=state))
            if choice is None:
                return None
            checkpoint = choice.record.checkpoint
            source = checkpoint.path + (" (a weights-only checkpoint)" if checkpoint.weights_only else "")
            plan = self._plan(state, choice.contents, strict, rng)
            plan.check(source)
            for message in plan.warnings(source):
                warn(message)
            self._partly_restored = True
            plan.apply()
            self._partly_restored = False
            self._writer.note_restored(choice.record)
        logger.info("restored step %d from %s in %.2f s", checkpoint.step, source, time.monotonic() - started)
        return checkpoint

    def load(self, step: int | Checkpoint | None = None, *, map_location: MapLocation = "cpu") -> dict[str, Any]:
        """What `restore` would use, as plain data: each object is its `state_dict()`."""
        with self._writer.turn, torch.inference_mode(False):
            choice = self._choose(step, lambda record: read_checkpoint(self._run.storage, record))
            if choice is None:
                raise NoCheckpointError(f"there is no checkpoint in {self._run.path}")
            return choice.contents.decode(Decoder(choice.contents.tensors, map_location=map_location))

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first, without those known to be damaged. It reads manifests, not contents."""
        records = self._run.records().values()
        for record in records:
            if record.error is not None:
                raise record.error
        return [record.checkpoint for record in records if record.counts]

    def best(self, metric: str, mode: Literal["min", "max"]) -> Checkpoint | None:
        """The checkpoint with the lowest or highest `metric`, or None if none has it. NaN never wins."""
        rule, newest_first = Best(metric, mode), self.checkpoints()[::-1]
        return next((newest_first[position] for position in best_of(dict(enumerate(newest_first)), rule)), None)

    def close(self) -> None:
        """Let another process write to the directory. This manager can still read."""
        self._writer.close()

    def __enter__(self) -> "CheckpointManager":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"CheckpointManager({self._run.path!r}, keep={self._rules and list(self._rules)})"

    def _check_can_save(self, state: Mapping[str, Any], weights_only: bool) -> None:
        self._writer.check_open()
        check_state(state)
        if self._partly_restored:
            raise CheckpointError("the last restore failed part-way and left a mixed state: restore again, then save")
        needs_weights = weights_only or any(rule.weights_only for rule in self._rules or ())
        if needs_weights and self._weights not in state:
            raise ValueError(
                f"a weights-only save or rule needs the entry {self._weights!r}, and the state has "
                f"{some([repr(name) for name in state]) or 'none'}: name the right one with weights="
            )

    def _warn_about(self, checkpoint: Checkpoint, with_nan: list[str]) -> None:
        if with_nan:
            warn(f"step {checkpoint.step} has NaN in {some(with_nan, 3)}: it was saved, and a resume will skip it")
        for metric in sorted(self._metrics_to_expect) if checkpoint.metrics else ():
            self._metrics_to_expect.discard(metric)
            if not self._writer.has_metric(metric):
                warn(f"a Best rule goes by {metric!r}, and no checkpoint has it yet: {some(list(checkpoint.metrics))}")

    def _choose(self, step: int | Checkpoint | None, read: Callable[[Record], Contents]) -> Choice[Contents] | None:
        choice: Choice[Contents] | None
        if isinstance(step, Checkpoint):
            slot = names.parse_slot(self._run.storage.split(step.path)[1])
            if slot is None or self._run.storage.resolve(self._run.path_of(slot)) != self._run.storage.resolve(
                step.path
            ):
                raise NoCheckpointError(f"{step.path} is not a checkpoint of {self._run.path}")
            choice = read_one(self._run.storage, self._run.path_of(slot), read)
        else:
            number = None if step is None else whole_number(step, "step", 0)
            choice = choose(self._run, read, step=number, on_damage=self._writer.note_damaged)
        for message in choice.warnings if choice else ():
            warn(message)
        return choice

    def _plan(self, state: MutableMapping[str, Any], contents: Contents, strict: bool, rng: bool) -> Plan:
        decoder = Decoder(contents.tensors, keep_objects=True)
        saved = contents.decode(decoder)
        plan = match(state, saved, strict=strict, weights_entry=self._weights, saved_devices=decoder.saved_devices)
        for name in contents.passed_over:
            plan.unclaimed(show((name,)))
        if rng and contents.rng is not None:
            plan.add(Stage.GENERATORS, (), plan_globals(decoder.decode(contents.rng, RNG_PATH), plan.notes.append))
        return plan


def _as_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    if not isinstance(metrics, Mapping | None):
        raise TypeError(f'metrics must be a dict such as {{"val_loss": 0.3}}, not a {type(metrics).__name__}')
    converted: dict[str, float] = {}
    for name, value in (metrics or {}).items():
        is_array_of_one = hasattr(value, "item") and all(size == 1 for size in getattr(value, "shape", ()))
        number = value.item() if is_array_of_one else value
        if not isinstance(name, str) or not isinstance(number, numbers.Real):
            raise TypeError(f"metrics map names to single real numbers, and {name!r} is {value!r:.80}")
        converted[str(name)] = int(number) if isinstance(number, int) and abs(number) < 2**63 else float(number)
    return converted
