"""One save on one rank, from top to bottom.

A save takes four rounds of messages, whatever the number of ranks. `plan_save` has the first two: they settle what is
left out and who writes what. A background save then copies this rank's share, and leaves the other two, in
`write_and_commit`, to a thread. Other tools write their files in between: see `tool_files`. Nodes with a disk
each take a few more rounds: see `destination`.
"""

import socket
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import Any

from ckptkit.engine.saving import stages
from ckptkit.engine.saving.assignment import Assignment, Outline, interned
from ckptkit.engine.saving.destination import Destination, destination_of
from ckptkit.engine.saving.extras import ExtraFiles
from ckptkit.engine.saving.files import RankFiles, Written, build_manifest
from ckptkit.engine.saving.frozen import FrozenKeeper, as_shared_copy, frozen_parts
from ckptkit.engine.saving.plan import WritePlan, divide, outline
from ckptkit.engine.saving.replicas import Replicas, checksums_of
from ckptkit.engine.saving.stages import ChecksumsWanted
from ckptkit.engine.saving.tool_files import ToolFiles
from ckptkit.errors import abbreviate
from ckptkit.ranks import Collective, message
from ckptkit.run import subfolders
from ckptkit.run.commit import Claim
from ckptkit.run.directory import Run
from ckptkit.run.formats.frozen import LeftOut
from ckptkit.run.formats.manifest import EXTRAS, FileRecord, Manifest, dump
from ckptkit.run.formats.tool_paths import TRAINER
from ckptkit.run.names import Naming
from ckptkit.run.records import Checkpoint
from ckptkit.run.writer import RunWriter
from ckptkit.state.capture import Captured
from ckptkit.storage.progress import Meter


@dataclass
class Save:
    """A save whose work has been divided between the ranks."""

    call: Collective
    step: int
    captured: Captured
    assignment: Assignment
    replicas: Replicas
    plan: WritePlan | None
    """Only rank 0 has it."""
    left_out: LeftOut | None = None
    """Only rank 0 has it."""
    tools: ToolFiles | None = None
    """What other tools have written for it."""

    @property
    def naming(self) -> Naming:
        return Naming.TRAINER if TRAINER in self.captured.tool_entries else Naming.OWN


@dataclass(frozen=True)
class Remarks:
    """What a checkpoint records beside its state. Rank 0's count."""

    metrics: dict[str, float] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)
    extras: ExtraFiles | None = None
    is_pinned: bool = False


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


def plan_save(
    call: Collective,
    step: int,
    captured: Captured,
    writer: RunWriter,
    keeper: FrozenKeeper,
    *,
    is_trial: bool = False,
) -> Save:
    # Round 1: the ranks mean the same save, and rank 0 decides which frozen tensors stay out of it.
    kind = "" if captured.is_full else " weights-only"
    tools = f" and Files {captured.tool_entries}" if captured.tool_entries else ""
    reports = call.gather([f"step {step}{kind} with weights {captured.weights_entry!r}{tools}", frozen_parts(captured)])
    call.require_same("what to save", [request for request, _ in reports])
    decision, left_out = None, None
    if any(parts for _, parts in reports):
        with writer.lock.turn:
            writer.check(step)
            decision, left_out = keeper.decide((parts for _, parts in reports), is_trial=is_trial)
    if (omission := call.broadcast(decision)) is not None:
        if omission.to_copy and not is_trial:
            copy = _divide(call, step, as_shared_copy(captured, omission.to_copy))
            _write_shared_copy(copy, omission.copy, writer)
            keeper.note_written(omission.copy)
            captured.warnings += filter(None, [omission.warning])
        for name in omission.left_out:
            if name in captured.tensors and captured.tensors[name].frozen:
                del captured.tensors[name]
                captured.features.add("frozen")
    # Round 2: every remaining tensor gets a writer.
    return replace(_divide(call, step, captured), left_out=left_out)


def write_and_commit(save: Save, writer: RunWriter, remarks: Remarks, meter: Meter) -> Saved:
    call, captured, run, tools = save.call, save.captured, writer.run, save.tools
    with writer.lock.turn, writer.freeing_room_if_full():
        if tools is not None:
            tools.finish(call, meter)
        # Round 3: rank 0 compares the replicas, locks the run and claims a directory. Every rank then writes and syncs
        # its own files there.
        files = RankFiles(captured, save.assignment, call.rank)
        reserve = partial(writer.reserve, save.step, meter=meter, naming=save.naming)
        destination = _claim_directory(save, files, writer, meter, reserve)
        path, claim, written = destination.path, destination.claim, destination.write(files)
        if tools is not None and call.is_leader:  # only rank 0 knows yet that all ranks are done with the folder
            tools.workspace.remove()

        # Round 4: rank 0 alone commits and prunes, and tells the others.
        verdict = None
        if save.plan is not None and claim is not None:
            previous = writer.previous_checkpoint()
            manifest = build_manifest(
                save.step,
                remarks.metrics,
                captured.weights_entry,
                save.plan.shards,
                written,
                previous.manifest if previous else None,
                save.replicas.rank_specific,
            )
            manifest = tools.recorded_in(manifest) if tools else manifest
            destination.await_files(manifest)
            extra_files, warnings = _write_extras(remarks.extras, run, path, meter)
            manifest = replace(manifest, info=remarks.info, extras=extra_files, left_out=save.left_out)
            checkpoint = writer.commit(claim, manifest, meter, is_pinned=remarks.is_pinned).checkpoint
            name = run.storage.split(checkpoint.path)[1]
            fields = {**vars(checkpoint), "path": name, "created": checkpoint.created.isoformat()}
            verdict = Verdict(fields, warnings + _warnings_about(manifest, written, writer))
        else:
            destination.join_commit()
        agreed: Verdict = destination.conclude(verdict)
    if tools is not None:
        tools.workspace.remove()
    created, path = datetime.fromisoformat(agreed.fields["created"]), run.storage.join(run.path, agreed.fields["path"])
    return Saved(Checkpoint(**{**agreed.fields, "path": path, "created": created}), agreed.warnings)


def preflight(save: Save, writer: RunWriter, meter: Meter) -> None:
    """Raise what `write_and_commit` would raise before it wrote its first tensor, and leave nothing behind."""
    with writer.lock.turn:
        files = RankFiles(save.captured, save.assignment, save.call.rank)
        reserve = partial(writer.reserve, save.step, meter=meter, naming=save.naming)
        claim = _claim_directory(save, files, writer, meter, reserve).claim
        save.call.agree()
        if claim is not None:
            claim.abandon()
        save.call.agree()


def agree_on_plan(
    call: Collective, captured: Captured, own: Outline
) -> tuple[Assignment, WritePlan | None, dict[str, str]]:
    """This rank's assignment; on rank 0 the whole plan; and the checksums that were taken to make it."""
    reports, checksums = call.gather([socket.gethostname(), own.pack()]), dict[str, str]()
    hosts, outlines = [host for host, _ in reports], Outline.unpack(packed for _, packed in reports)

    def plan_with(found: Mapping[tuple[int, ...], list[str]]) -> WritePlan | None:
        if not call.is_leader:
            return None
        plan, crowding = divide(call, captured, outlines, found), Counter(hosts)
        for assignment, host in zip(plan.assignments, hosts, strict=True):
            assignment.ranks_on_host = crowding[host]
        return plan

    questions = stages.questions(outlines) if call.is_leader else []
    plan = None if questions else plan_with({})
    if isinstance(reply := call.scatter(interned(plan.assignments) if plan else questions), ChecksumsWanted):
        checksums = checksums_of(captured, reply.names)
        plan = plan_with(stages.alike(outlines, call.gather(checksums)))
        reply = call.scatter(interned(plan.assignments) if plan else [])
    return reply, plan, checksums


def _divide(call: Collective, step: int, captured: Captured) -> Save:
    mine, plan, checksums = agree_on_plan(call, captured, outline(captured, alone=call.size == 1))
    replicas = Replicas(call, captured, mine.tensor_names, mine.compared_by_host, checksums)
    return Save(call, step, captured, mine, replicas, plan)


def _write_shared_copy(save: Save, name: str, writer: RunWriter) -> None:
    """The frozen tensors take the same rounds as a checkpoint, but never in the background, so nothing is staged."""
    call, meter = save.call, Meter(on_advance=save.call.progress)
    with writer.lock.turn:
        files = RankFiles(save.captured, save.assignment, call.rank)
        reserve = partial(writer.reserve_shared_copy, name, meter=meter)
        destination = _claim_directory(save, files, writer, meter, reserve)
        written = destination.write(files)
        if save.plan is not None and destination.claim is not None:
            manifest = build_manifest(save.step, {}, save.captured.weights_entry, save.plan.shards, written)
            destination.await_files(manifest)
            destination.claim.commit(dump(manifest))
        else:
            destination.join_commit()
        call.broadcast(None)


def _claim_directory(
    save: Save, files: RankFiles, writer: RunWriter, meter: Meter, reserve: Callable[[int], Claim]
) -> Destination:
    destination = destination_of(save.call, writer, save.tools, meter)
    destination.lend(files)
    save.replicas.compare()
    destination.take(save.assignment.disk_size, reserve)
    return destination


def _write_extras(
    files: ExtraFiles | None, run: Run, path: str, meter: Meter
) -> tuple[tuple[FileRecord, ...], list[str]]:
    """Their records, and a warning if they could not be written. They never cost a save."""
    if files is None:
        return (), []
    try:
        return files.write(run.storage, path, meter), []
    except OSError as error:
        with suppress(OSError):
            subfolders.remove_noted(run.storage, path, EXTRAS)
        return (), [f"{path} was saved without its extras: {error}"]
    finally:
        files.discard()


def _warnings_about(manifest: Manifest, written: list[Written], writer: RunWriter) -> list[str]:
    messages, outcome = [], "it was saved, and a resume will skip it"
    if with_nan := list(dict.fromkeys(tensor for report in written for tensor in report.with_nan)):
        messages.append(f"step {manifest.step} has NaN in {abbreviate(with_nan[:3])}: {outcome}")
    elif manifest.has_nan and manifest.infinities is not None:
        where = abbreviate(sorted(manifest.infinities.gained), 3)
        messages.append(f"step {manifest.step} has overflowed in {where} and in the optimizer's state: {outcome}")
    for metric in writer.metrics_never_saved() if manifest.metrics else ():
        saved = abbreviate(list(manifest.metrics))
        messages.append(f"Best({metric!r}) matches no checkpoint. The saved metrics are: {saved}")
    return messages
