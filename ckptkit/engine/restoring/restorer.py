"""A manager's `restore` and `load`."""

import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch

from ckptkit.engine.collector import collector_paused
from ckptkit.engine.holdings import Holdings
from ckptkit.engine.nodes import Nodes
from ckptkit.engine.restoring import protocol, tool_files
from ckptkit.engine.restoring.across_nodes import NodeAttempts
from ckptkit.engine.restoring.frozen import open_source
from ckptkit.engine.restoring.generators import resizing_notes
from ckptkit.engine.restoring.protocol import Options, Prepared, State
from ckptkit.engine.restoring.together import Attempt, Attempts
from ckptkit.engine.restoring.wanted import Locate, Which, resolve
from ckptkit.errors import DamageError, NoCheckpointError, abbreviate, logger, warn
from ckptkit.ranks import Collective, Ranks
from ckptkit.readers.own_format import drop_unsaved
from ckptkit.run.contents import Contents
from ckptkit.run.position import Position, Seen, position_after_restore
from ckptkit.run.records import Checkpoint, Committed
from ckptkit.run.writer import RunWriter
from ckptkit.state import loaders, settings
from ckptkit.state.capture import check_state
from ckptkit.state.decode import Decoder, MapLocation
from ckptkit.storage.progress import Meter, size_text

T = TypeVar("T")


class Restorer:
    """A manager's reads of its run. The caller sees to it that no save is in flight."""

    def __init__(
        self,
        writer: RunWriter,
        ranks: Ranks,
        holdings: Holdings,
        progress: bool | None,
        locate: Locate,
        nodes: Nodes | None,
    ) -> None:
        self.longest_restore = 0.0
        """In seconds."""
        self._writer, self._places, self._ranks, self._holdings = writer, writer.places, ranks, holdings
        self._progress, self._locate = progress, locate
        self._new_attempts = Attempts if nodes is None else partial(NodeAttempts, nodes=nodes)

    def restore(self, state: State, which: Which, options: Options, *, is_repeat: bool = False) -> Checkpoint | None:
        """Restore the state from one checkpoint, on every rank.

        is_repeat: whether the state is put back to where it stood, which the user did not choose: it abandons nothing.
        """
        started, earlier = time.monotonic(), self._holdings.position_of(state)
        options = replace(options, is_beside_others=self._holdings.generators_go_with_others(state))

        def prepare(attempt: Attempt) -> Prepared:
            opened.close()  # the last candidate's files
            meter = opened.enter_context(call.meter(f"Reading step {attempt.record.manifest.step}", self._progress))
            return protocol.prepare(attempt, state, options, meter, opened, self._places.home.run)

        # Tensors made in inference mode could never be trained.
        with (
            self._writer.lock.turn,
            collector_paused(),
            torch.inference_mode(False),
            self._ranks.call("restore") as call,
            ExitStack() as opened,
        ):
            check_state(state)
            settings.note_starting_values(state)
            wanted = resolve(which, self._places, self._locate)
            attempts = self._new_attempts(call, self._places, wanted)
            if (found := _first_readable(attempts, prepare)) is None:
                self._writer.note_newest(Position(None, Seen()))
                return None
            record, prepared = found[0].record, found[1]
            for message in found[0].warnings + prepared.plan.warnings(prepared.title):
                warn(message)
            call.agree()

            contents, starts = prepared.source.contents, settings.starts_by_place(state)
            entries = [*contents.entries, *record.tool_entries]
            with self._holdings.restoring(state, entries), loaders.reporting_to(call.progress):
                prepared.apply()
                damaged = {name for names in call.gather(list(contents.made_good)) for name in names}
                repairs = self._mend(call, record, damaged, opened)
                attempts.mend_own_disk(record, call.broadcast(sorted(damaged)))
            base = record
            if record.manifest.left_out:
                base = replace(
                    record, manifest=replace(record.manifest, left_out=prepared.frozen.under_this_layout(call))
                )

        if is_verified := call.size == 1 and not damaged and self._places.place_of(record) is self._places.home:
            self._places.home.note_intact(record)
        position = position_after_restore(
            attempts.order,
            base,
            attempts.damaged,
            is_named=wanted.is_named,
            is_elsewhere=wanted.is_elsewhere,
            is_verified=is_verified,
        )
        if not wanted.is_named:
            self._writer.note_newest(position)
        self._holdings.note(state, record.checkpoint, entries, earlier if is_repeat else position)
        if options.rng and state.keys() >= set(entries):
            self._holdings.claim_generators(state)
        seconds = time.monotonic() - started
        self.longest_restore = max(self.longest_restore, seconds)
        if call.is_leader:
            step, size = record.manifest.step, record.checkpoint.size
            figures = {"event": "restored", "step": step, "bytes": size, "seconds": seconds}
            message = "restored step %d: %s in %.2f s, from %s"
            logger.info(message, step, size_text(size), seconds, prepared.title, extra=figures)
        for message in contents.repairs() + repairs + settings.changes_undone(state, starts, contents.starting_values):
            warn(message)
        return record.checkpoint

    def load(self, which: Which, map_location: MapLocation, entries: Collection[str] | None) -> dict[str, Any]:
        def read(attempt: Attempt) -> tuple[dict[str, Any], list[str]]:
            return attempt.on_every_rank(lambda: read_here(attempt))

        def read_here(attempt: Attempt) -> tuple[dict[str, Any], list[str]]:
            manifest = attempt.record.manifest
            weights_only = entries is not None and set(entries) == {manifest.weights_entry}
            with (
                Contents(attempt.record, call.rank, call.size, weights_only=weights_only) as contents,
                call.meter(f"Reading step {manifest.step}", self._progress) as meter,
                ExitStack() as opened,
            ):
                contents.entries = nodes = _pick(contents, entries)
                source, notes = open_source(contents, meter, opened)[0], drop_unsaved(contents)
                requests = source.allocate(list(nodes.values()))
                source.read_into(requests, every_block=call.size == 1 and entries is None)
                files = tool_files.read_whole(contents, entries, meter)
            decoder = Decoder({each.name: each.target for each in requests}, map_location=map_location)
            unmerged = [name for name in nodes if name not in contents.merged]
            return decoder.decode_entries(nodes) | files, notes + contents.repairs() + resizing_notes(
                manifest, call.size, unmerged
            )

        with self._writer.lock.turn, torch.inference_mode(False), self._ranks.call("load") as call:
            attempts = self._new_attempts(call, self._places, resolve(which, self._places, self._locate))
            if (found := _first_readable(attempts, read)) is None:
                raise NoCheckpointError(f"there is no checkpoint in {self._writer.run.path}")
        attempt, (loaded, notes) = found
        for message in attempt.warnings + notes:
            warn(message)
        return loaded

    def _mend(self, call: Collective, record: Committed, damaged: set[str], opened: ExitStack) -> list[str]:
        """On rank 0: rewrite what was found damaged in one place from another. Returns the warnings that remain."""
        if not call.is_leader or self._places.place_of(record) is None:
            return []
        if damaged:
            opened.close()  # Windows can't replace an open file
        reports = self._places.mend(record, damaged, Meter(on_advance=call.progress))
        if damaged and record.path in reports:  # the ranks that found this damage warn of it
            logger.warning("%s", reports.pop(record.path))
        return list(reports.values())


def _first_readable(attempts: Attempts, read: Callable[[Attempt], T]) -> tuple[Attempt, T] | None:
    with closing(attempts):
        for attempt in attempts:
            try:
                return attempt, read(attempt)
            except DamageError as damage:
                attempts.rule_out(attempt.record, damage)
    return None


def _pick(contents: Contents, entries: Collection[str] | None) -> dict[str, Any]:
    known = [*contents.entries, *contents.record.tool_entries]
    if absent := [name for name in entries or () if name not in known]:
        present = abbreviate([repr(name) for name in known], 20) or "none"
        raise NoCheckpointError(f"{contents.record.path} has no entry {absent[0]!r} (it has: {present})")
    return {name: node for name, node in contents.entries.items() if entries is None or name in entries}
