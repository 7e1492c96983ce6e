"""CheckpointManager: a save and a restore, each from top to bottom."""

import numbers
import time
from collections.abc import Iterable, Mapping, MutableMapping
from datetime import datetime
from typing import Any, Literal

import torch

from ckptkit.catalog import commit, names
from ckptkit.catalog.choice import Choice, choose, read_one
from ckptkit.catalog.records import Checkpoint, Record
from ckptkit.catalog.rules import Best, Last, Rule, as_rules, best_of, whole_number
from ckptkit.catalog.run import Run
from ckptkit.catalog.writer import RunWriter
from ckptkit.errors import CheckpointError, NoCheckpointError, logger, some, warn
from ckptkit.ranks import Call, Ranks
from ckptkit.snapshot import together
from ckptkit.snapshot.apply import plan_restore, resizing_notes
from ckptkit.snapshot.division import divide, outline
from ckptkit.snapshot.read import Contents, read_checkpoint
from ckptkit.snapshot.write import Snapshot, build_manifest
from ckptkit.state.capture import capture, check_state
from ckptkit.state.decode import Decoder, MapLocation
from ckptkit.storage import PathLike, locate

_KEEP_THREE = Last(3)


class CheckpointManager:
    """A directory of rolling checkpoints. It is locked at the first save.

    keep: one rule or a list, whose union stays; None keeps everything.
    weights: the entry of the state that becomes `model.safetensors`.
    group: the ranks that save together; by default all, if torch.distributed is in use. Each makes every call.
    timeout: seconds to wait for a rank that makes no progress.
    """

    def __init__(
        self,
        directory: PathLike,
        *,
        keep: Rule | Iterable[Rule] | None = _KEEP_THREE,
        weights: str | None = "model",
        group: Any = None,
        timeout: float = 600.0,
    ) -> None:
        if not isinstance(weights, str | None):
            raise TypeError(f"weights must be the name of an entry of the state, not a {type(weights).__name__}")
        if not isinstance(timeout, int | float) or not 0 < timeout < 1e9:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
        self._ranks = Ranks(group, timeout)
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
        storage = self._run.storage
        with self._writer.turn, self._ranks.call("save") as call:
            step, numeric_metrics = whole_number(step, "step", 0), _as_metrics(metrics)
            self._check_can_save(state, weights_only)
            captured = capture(state, self._weights, weights_only=weights_only, alone=call.size == 1)
            request = f"step {step}{' weights-only' if weights_only else ''} with weights {captured.weights_entry!r}"
            reports = call.gather([request, outline(captured, alone=call.size == 1)])

            orders = []
            if call.is_leader:
                call.require_same("what to save", [report[0] for report in reports])
                division = divide(call, captured, [report[1] for report in reports])
                claim = self._writer.prepare(step, division.size)
                call.on_failure(claim.abandon)
                claim.take()
                orders = [[storage.split(claim.path)[1], assignment] for assignment in division.assignments]
            name, assignment = call.scatter(orders)

            path = storage.join(self._run.path, name)
            together.await_sight(call, self._run, storage.join(path, names.MARKER))
            if not call.is_leader:
                call.on_failure(lambda: commit.withdraw(storage, path))
            written = call.gather(Snapshot(captured, assignment, call.rank).write(storage, path, call.progress))

            verdict = None
            if call.is_leader:
                manifest = build_manifest(step, numeric_metrics, captured.weights_entry, division.shards, written)
                together.await_files(call, self._run, path, manifest)
                checkpoint = self._writer.commit(claim, manifest)
                self._writer.prune(call.progress)
                with_nan = list(dict.fromkeys(tensor for report in written for tensor in report["with_nan"]))
                fields = {**vars(checkpoint), "created": checkpoint.created.isoformat()}
                verdict = [fields, self._warnings_about(checkpoint, with_nan)]
            fields, messages = call.broadcast(verdict)
        checkpoint = Checkpoint(**{**fields, "path": path, "created": datetime.fromisoformat(fields["created"])})
        for message in messages:
            warn(message)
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
        # Tensors made in inference mode could never be trained.
        with self._writer.turn, torch.inference_mode(False), self._ranks.call("restore") as call:
            check_state(state)
            choice = self._choose(call, step, state)
            if choice is None:
                return None
            checkpoint, manifest = choice.record.checkpoint, choice.record.manifest
            assert manifest is not None
            source = checkpoint.path + (" (a weights-only checkpoint)" if checkpoint.weights_only else "")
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
        logger.info("restored step %d from %s in %.2f s", checkpoint.step, source, time.monotonic() - started)
        return checkpoint

    def load(self, step: int | Checkpoint | None = None, *, map_location: MapLocation = "cpu") -> dict[str, Any]:
        """What `restore` would use, as plain data: each object is its `state_dict()`."""
        with self._writer.turn, torch.inference_mode(False), self._ranks.call("load") as call:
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

    def _warnings_about(self, checkpoint: Checkpoint, with_nan: list[str]) -> list[str]:
        messages = []
        if with_nan:
            where = some(with_nan[:3])
            messages.append(f"step {checkpoint.step} has NaN in {where}: it was saved, and a resume will skip it")
        for metric in sorted(self._metrics_to_expect) if checkpoint.metrics else ():
            self._metrics_to_expect.discard(metric)
            if not self._writer.has_metric(metric):
                given = some(list(checkpoint.metrics))
                messages.append(f"a Best rule goes by {metric!r}, and no checkpoint has it yet: {given}")
        return messages

    def _choose(
        self, call: Call, step: int | Checkpoint | None, target: Mapping[str, Any] | None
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
            return read_checkpoint(storage, record, call, target=target)

        requests = call.gather(slot.name if slot else "the newest" if number is None else f"step {number}")
        call.require_same("what to read", requests)
        together.check_directory_is_shared(call, self._run)
        choice = together.choose_together(call, self._run, read, pick)
        for message in choice.warnings if choice else ():
            warn(message)
        return choice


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
