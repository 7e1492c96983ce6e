"""One save on one rank, from top to bottom."""

import numbers
import socket
from collections import Counter
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from ckptkit.catalog import commit, names
from ckptkit.catalog.records import Checkpoint
from ckptkit.catalog.run import Run
from ckptkit.catalog.writer import RunWriter
from ckptkit.errors import abbreviate
from ckptkit.progress import Meter
from ckptkit.ranks import Collective
from ckptkit.snapshot import together
from ckptkit.snapshot.division import divide, outline
from ckptkit.snapshot.write import Snapshot, build_manifest
from ckptkit.state.capture import Captured
from ckptkit.tensors.staging import Staging


class Save:
    """Making one divides the work between the ranks, and touches no file."""

    def __init__(self, call: Collective, run: Run, writer: RunWriter, step: int, captured: Captured) -> None:
        self.step = step
        self.warnings: list[str] = []
        self._call, self._run, self._writer, self._captured = call, run, writer, captured
        kind = "" if captured.is_full else " weights-only"
        request = f"step {step}{kind} with weights {captured.weights_entry!r}"
        reports = call.gather([request, socket.gethostname(), outline(captured, alone=call.size == 1)])

        orders = []
        if call.is_leader:
            requests, hosts, outlines = zip(*reports, strict=True)
            call.require_same("what to save", requests)
            self._division, crowding = divide(call, captured, list(outlines)), Counter(hosts)
            orders = list(zip(self._division.assignments, map(crowding.get, hosts), strict=True))
        self._assignment, self._ranks_on_host = call.scatter(orders)

    def detach(self, staging: Staging, free_memory: int | None) -> bool:
        """Copy the tensors that this rank writes, so that the live state may change. False if they don't fit."""
        shared = (name for _, members in self._assignment["shared"].values() for name in members)
        listed = [self._captured.tensors[name] for name in (*shared, *self._assignment["own"])]
        copies = staging.copy([each.tensor for each in listed], free_memory and free_memory // self._ranks_on_host)
        for each, copy in zip(listed, copies or (), strict=False):
            each.tensor = copy
        return copies is not None

    def rehearse(self) -> None:
        """Raise what `finish` would raise before it wrote its first tensor, and leave nothing behind."""
        with self._writer.turn:
            Snapshot(self._captured, self._assignment, self._call.rank)
            self._claim_directory()
            self._call.gather(None)
            if self._call.is_leader:
                self._claim.abandon()
            self._call.broadcast(None)

    def finish(self, metrics: dict[str, float], meter: Meter) -> Checkpoint:
        call, run, captured = self._call, self._run, self._captured
        with self._writer.turn:
            snapshot = Snapshot(captured, self._assignment, call.rank)
            path = self._claim_directory()
            written = call.gather(snapshot.write(run.storage, path, meter))

            verdict = None
            if call.is_leader:
                manifest = build_manifest(self.step, metrics, captured.weights_entry, self._division.shards, written)
                together.await_files(call, run, path, manifest)
                checkpoint = self._writer.commit(self._claim, manifest)
                self._writer.prune(call.progress)
                with_nan = list(dict.fromkeys(tensor for report in written for tensor in report["with_nan"]))
                fields = {**vars(checkpoint), "created": checkpoint.created.isoformat()}
                verdict = [fields, self._warnings_about(checkpoint, with_nan)]
            fields, self.warnings = call.broadcast(verdict)
        return Checkpoint(**{**fields, "path": path, "created": datetime.fromisoformat(fields["created"])})

    def _claim_directory(self) -> str:
        call, storage, name = self._call, self._run.storage, None
        call.gather(None)
        if call.is_leader:
            self._claim = self._writer.prepare(self.step, self._division.size)
            call.on_failure(self._claim.abandon)
            self._claim.take()
            name = storage.split(self._claim.path)[1]
        path = storage.join(self._run.path, call.broadcast(name))
        together.await_sight(call, self._run, storage.join(path, names.MARKER))
        if not call.is_leader:
            call.on_failure(lambda: commit.withdraw(storage, path))
        return path

    def _warnings_about(self, checkpoint: Checkpoint, with_nan: list[str]) -> list[str]:
        messages = []
        if with_nan:
            where = abbreviate(with_nan[:3])
            messages.append(f"step {checkpoint.step} has NaN in {where}: it was saved, and a resume will skip it")
        for metric in self._writer.metrics_never_given() if checkpoint.metrics else ():
            given = abbreviate(list(checkpoint.metrics))
            messages.append(f"a Best rule goes by {metric!r}, and no checkpoint has it yet: {given}")
        return messages


def as_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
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
