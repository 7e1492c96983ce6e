"""One save on one rank, from top to bottom.

A save takes the same few rounds of messages whatever the number of ranks. `plan_save` divides the work and changes no
file. A background save then copies this rank's share, and leaves `write_and_commit` to a thread.
"""

import socket
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from ckptkit.catalog import commit, names
from ckptkit.catalog.records import Checkpoint
from ckptkit.catalog.writer import Reservation, RunWriter
from ckptkit.errors import abbreviate
from ckptkit.progress import Meter
from ckptkit.ranks import Collective, message, visibility
from ckptkit.saving.files import RankFiles, Written, build_manifest
from ckptkit.saving.plan import Assignment, WritePlan, divide, outline
from ckptkit.state.capture import Captured


@dataclass
class Save:
    """A save whose work has been divided between the ranks."""

    call: Collective
    step: int
    captured: Captured
    assignment: Assignment
    plan: WritePlan | None
    """Only rank 0 has it."""


@message
@dataclass
class Verdict:
    """What rank 0 tells the others of a committed save."""

    fields: dict[str, Any]
    """Those of the Checkpoint."""
    warnings: list[str]


@dataclass(frozen=True)
class Saved:
    checkpoint: Checkpoint
    warnings: list[str]


def plan_save(call: Collective, step: int, captured: Captured, *, compare_in_full: bool = False) -> Save:
    kind = "" if captured.is_full else " weights-only"
    request = f"step {step}{kind} with weights {captured.weights_entry!r}"
    own = outline(captured, alone=call.size == 1, compare_in_full=compare_in_full)
    reports = call.gather([request, socket.gethostname(), own])
    plan = None
    if call.is_leader:
        requests, hosts, outlines = zip(*reports, strict=True)
        call.require_same("what to save", requests)
        plan, crowding = divide(call, captured, list(outlines)), Counter(hosts)
        for assignment, host in zip(plan.assignments, hosts, strict=True):
            assignment.ranks_on_host = crowding[host]
    return Save(call, step, captured, call.scatter(plan.assignments if plan else []), plan)


def write_and_commit(save: Save, writer: RunWriter, metrics: dict[str, float], meter: Meter) -> Saved:
    call, captured, run = save.call, save.captured, writer.run
    with writer.lock.turn:
        files = RankFiles(captured, save.assignment, call.rank)
        # Rank 0 locks the run and claims a directory. Every rank then writes and syncs its own files there.
        path, reservation = _claim_directory(save, writer, meter)
        written = call.gather(files.write(run.storage, path, meter))

        # Rank 0 alone commits and prunes, and tells the others.
        verdict = None
        if save.plan is not None and reservation is not None:
            manifest = build_manifest(save.step, metrics, captured.weights_entry, save.plan.shards, written)
            visibility.await_files(call, run, path, manifest)
            checkpoint = writer.commit(reservation, manifest, meter).checkpoint
            fields = {**vars(checkpoint), "created": checkpoint.created.isoformat()}
            verdict = Verdict(fields, _warnings_about(checkpoint, written, writer))
        agreed: Verdict = call.broadcast(verdict)
    created = datetime.fromisoformat(agreed.fields["created"])
    return Saved(Checkpoint(**{**agreed.fields, "path": path, "created": created}), agreed.warnings)


def preflight(save: Save, writer: RunWriter, meter: Meter) -> None:
    """Raise what `write_and_commit` would raise before it wrote its first tensor, and leave nothing behind."""
    with writer.lock.turn:
        RankFiles(save.captured, save.assignment, save.call.rank)
        _, reservation = _claim_directory(save, writer, meter)
        save.call.gather(None)
        if reservation is not None:
            reservation.claim.abandon()
        save.call.broadcast(None)


def _claim_directory(save: Save, writer: RunWriter, meter: Meter) -> tuple[str, Reservation | None]:
    call, storage, reservation = save.call, writer.run.storage, None
    call.gather(None)
    if save.plan is not None:
        reservation = writer.reserve(save.step, save.plan.size, meter)
        call.on_failure(reservation.claim.abandon)
        reservation.claim.take()
    path = storage.join(writer.run.path, call.broadcast(reservation and reservation.slot.name))
    visibility.await_sight(call, writer.run, storage.join(path, names.MARKER))
    if not call.is_leader:
        call.on_failure(lambda: commit.withdraw(storage, path))
    return path, reservation


def _warnings_about(checkpoint: Checkpoint, written: list[Written], writer: RunWriter) -> list[str]:
    messages = []
    if with_nan := list(dict.fromkeys(tensor for report in written for tensor in report.with_nan)):
        where = abbreviate(with_nan[:3])
        messages.append(f"step {checkpoint.step} has NaN in {where}: it was saved, and a resume will skip it")
    for metric in writer.metrics_never_saved() if checkpoint.metrics else ():
        saved = abbreviate(list(checkpoint.metrics))
        messages.append(f"Best({metric!r}) matches no checkpoint. The saved metrics are: {saved}")
    return messages
