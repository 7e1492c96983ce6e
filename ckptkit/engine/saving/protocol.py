"""One save on one rank, from top to bottom.

A save takes three rounds of messages, whatever the number of ranks. `plan_save` has the first, which settles who writes
what. A background save then copies this rank's share, and leaves the other two, in `write_and_commit`, to a thread.
Other tools write their files in between: see `tool_files`. Frozen tensors add a round, and nodes with a disk each add
a few: see `destination`.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import Any

from ckptkit.engine.saving.assignment import Assignment
from ckptkit.engine.saving.destination import Destination, destination_of
from ckptkit.engine.saving.extras import ExtraFiles
from ckptkit.engine.saving.files import RankFiles, Written, build_manifest
from ckptkit.engine.saving.frozen import FrozenKeeper, Omission, as_shared_copy, frozen_parts
from ckptkit.engine.saving.plan import WritePlan, outline
from ckptkit.engine.saving.planning import Planning, report_of
from ckptkit.engine.saving.replicas import Replicas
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
    # Round 1: the ranks mean the same save, and every tensor gets a writer.
    kind = "" if captured.is_full else " weights-only"
    tools = f" and Files {captured.tool_entries}" if captured.tool_entries else ""
    request, frozen = f"step {step}{kind} with weights {captured.weights_entry!r}{tools}", frozen_parts(captured)
    reports = call.gather([request, frozen, None if frozen else _report(call, captured)])
    call.require_same("what to save", [request for request, _, _ in reports])
    planning, left_out = Planning(call, captured), None
    if any(parts for _, parts, _ in reports):
        with writer.lock.turn:
            writer.check(step)
            decision, left_out = keeper.decide((parts for _, parts, _ in reports), is_trial=is_trial)
        reply = call.broadcast(decision)
    else:
        reply = call.scatter(planning.replies_to([report for _, _, report in reports]))
    if not isinstance(reply, Omission):
        return _planned(call, step, captured, planning, reply)

    # With frozen tensors, that round has only settled which of them stay out, and the rest get writers in another.
    if reply.to_copy and reply.copy is not None and not is_trial:
        _write_shared_copy(_divide(call, step, as_shared_copy(captured, reply.to_copy)), reply.copy, writer)
        keeper.note_written(reply.copy)
        captured.warnings += filter(None, [reply.warning])
    for name in reply.left_out:
        if name in captured.tensors and captured.tensors[name].frozen:
            del captured.tensors[name]
            captured.features.add("frozen")
    return replace(_divide(call, step, captured), left_out=left_out)


def write_and_commit(save: Save, writer: RunWriter, remarks: Remarks, meter: Meter) -> Saved:
    call, captured, run, tools = save.call, save.captured, writer.run, save.tools
    with writer.lock.turn, writer.freeing_room_if_full():
        if tools is not None:
            tools.finish(call, meter)
        # Round 2: rank 0 compares the replicas, locks the run and claims a directory. Every rank then writes and syncs
        # its own files there.
        files = RankFiles(captured, save.assignment, call.rank)
        reserve = partial(writer.reserve, save.step, meter=meter, naming=save.naming)
        destination = _claim_directory(save, files, writer, meter, reserve)
        path, claim, written = destination.path, destination.claim, destination.write(files)
        if tools is not None and call.is_leader:  # only rank 0 knows yet that all ranks are done with the folder
            tools.workspace.remove()

        # Round 3: rank 0 alone commits and prunes, and tells the others.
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


def _report(call: Collective, captured: Captured) -> list[Any]:
    return report_of(outline(captured, alone=call.size == 1))


def _divide(call: Collective, step: int, captured: Captured) -> Save:
    planning = Planning(call, captured)
    return _planned(
        call, step, captured, planning, call.scatter(planning.replies_to(call.gather(_report(call, captured))))
    )


def _planned(call: Collective, step: int, captured: Captured, planning: Planning, reply: Any) -> Save:
    mine = planning.assignment_from(reply)
    replicas = Replicas(call, captured, mine.tensor_names, mine.compared_by_host, planning.checksums)
    return Save(call, step, captured, mine, replicas, planning.plan)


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
