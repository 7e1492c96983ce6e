"""A manager's `restore` and `load`."""

import socket
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, TypeVar

import torch

from ckptkit.access import RunAccess
from ckptkit.audit.own_format import drop_unsaved
from ckptkit.catalog.choice import Choice
from ckptkit.catalog.contents import Contents
from ckptkit.catalog.names import Slot
from ckptkit.catalog.places import Union
from ckptkit.catalog.position import Position
from ckptkit.catalog.records import Checkpoint
from ckptkit.collector import collector_paused
from ckptkit.errors import NoCheckpointError, abbreviate, logger, warn
from ckptkit.progress import size_text
from ckptkit.ranks import Collective
from ckptkit.ranks.visibility import check_directory_is_shared
from ckptkit.restore import protocol
from ckptkit.restore.frozen import open_source
from ckptkit.restore.generators import resizing_notes
from ckptkit.restore.protocol import Options, Prepared, State
from ckptkit.restore.together import Attempt, choose_together
from ckptkit.restore.wanted import Locate, Wanted, Which, resolve
from ckptkit.state import settings
from ckptkit.state.capture import check_state
from ckptkit.state.decode import Decoder, MapLocation

T = TypeVar("T")


class Restorer:
    """The caller sees to it that no save is in flight."""

    def __init__(self, access: RunAccess, locate: Locate) -> None:
        self._access, self._locate = access, locate
        self._mirror_run = access.mirror.run if access.mirror else None

    def restore(self, state: State, which: Which, options: Options) -> Checkpoint | None:
        """Restore the state from one checkpoint, on every rank."""
        writer, holdings, started = self._access.writer, self._access.holdings, time.monotonic()

        def prepare(attempt: Attempt) -> Prepared:
            opened.close()  # the last candidate's files
            meter = opened.enter_context(self._access.meter(call, f"Reading step {attempt.record.manifest.step}"))
            return protocol.prepare(attempt, state, options, meter, opened, ranks_on_host)

        # Tensors made in inference mode could never be trained.
        with (
            writer.lock.turn,
            collector_paused(),
            torch.inference_mode(False),
            self._access.ranks.call("restore") as call,
            ExitStack() as opened,
        ):
            check_state(state)
            settings.note_starting_values(state)
            wanted, ranks_on_host = self._agree_on(call, which)
            listings = self._listings()
            newest_seen, opens_round = self._look_ahead(listings) if call.is_leader else (None, False)
            if (choice := self._choose(call, wanted, prepare, listings)) is None:
                writer.move_to(Position(None, None))
                return None
            record, prepared = choice.record, choice.contents
            for message in prepared.plan.warnings(prepared.title):
                warn(message)
            call.agree()

            entries, starts = list(prepared.source.contents.entries), settings.starts_by_place(state)
            with holdings.restoring(state, entries):
                prepared.apply()
                reports = call.gather(list(map(str, prepared.source.contents.made_good.values())))
                call.broadcast(None)
            damage = [each for found in reports for each in found]
            base = record
            if record.manifest.left_out:
                base = replace(
                    record, manifest=replace(record.manifest, left_out=prepared.frozen.under_this_layout(call))
                )

        is_verified = call.size == 1 and not damage and record.storage is writer.run.storage
        if is_verified:
            writer.note_verified(record)
        elif damage:
            writer.note_damaged(record, "; ".join(damage))
        seen = max(filter(None, [newest_seen, None if wanted.is_elsewhere else record.slot]), default=None)
        position = Position(base, seen, record.manifest.step, is_verified, wanted.is_elsewhere, opens_round)
        holdings.note(state, record.checkpoint, entries, position)
        if call.is_leader:
            size, seconds = size_text(record.checkpoint.size), time.monotonic() - started
            logger.info("restored step %d: %s in %.2f s, from %s", record.manifest.step, size, seconds, prepared.title)
        contents = prepared.source.contents
        for message in contents.repairs() + settings.changes_undone(state, starts, contents.starting_values):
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
                self._access.meter(call, f"Reading step {manifest.step}") as meter,
                ExitStack() as opened,
            ):
                contents.entries = nodes = _pick(contents, entries)
                source, notes = open_source(contents, meter, opened)[0], drop_unsaved(contents)
                requests = source.allocate(list(nodes.values()))
                source.read_into(requests, every_block=call.size == 1 and entries is None)
            decoder = Decoder({each.name: each.target for each in requests}, map_location=map_location)
            unmerged = [name for name in nodes if name not in contents.merged]
            return decoder.decode_entries(nodes), notes + contents.repairs() + resizing_notes(
                manifest, call.size, unmerged
            )

        with self._access.writer.lock.turn, torch.inference_mode(False), self._access.ranks.call("load") as call:
            if (choice := self._choose(call, self._agree_on(call, which)[0], read, self._listings())) is None:
                raise NoCheckpointError(f"there is no checkpoint in {self._access.writer.run.path}")
        loaded, notes = choice.contents
        for message in notes:
            warn(message)
        return loaded

    def _resolve(self, which: Which) -> Wanted:
        return resolve(which, self._access.writer.run, self._mirror_run, self._locate)

    def _agree_on(self, call: Collective, which: Which) -> tuple[Wanted, int]:
        """What all ranks are to read, and how many of them share this rank's machine."""
        self._access.require_one_mirror(call)
        wanted = self._resolve(which)
        reports = call.gather([str(wanted), socket.gethostname()])
        call.require_same("what to read", [request for request, _ in reports])
        crowding = Counter(host for _, host in reports)
        return wanted, call.scatter([crowding[host] for _, host in reports])

    def _listings(self) -> Iterator[Union] | None:
        """Listings of both places, for a run with a mirror. The first is given twice, to spare a request."""
        if (mirror := self._access.mirror) is None:
            return None

        def listings() -> Iterator[Union]:
            # A mirror may hold a newer checkpoint, unless this manager is the run's writer.
            yield (first := mirror.both(must_answer=not self._access.writer.has_saved))
            yield first
            while True:
                yield mirror.both(must_answer=not self._access.writer.has_saved)

        return listings()

    def _look_ahead(self, listings: Iterator[Union] | None) -> tuple[Slot | None, bool]:
        """The run's newest checkpoint before one is chosen, and whether the next save must open a round."""
        if listings is None:
            newest = self._access.writer.run.newest()
            return newest.slot if newest else None, False
        both = next(listings)
        if both.mirror_has_won:
            lost = abbreviate([each.path for each in both.aside], 3)
            warn(
                f"the run went on from its mirror on another machine, so that line is taken, and not {lost}. "
                "Later saves prune those: pin one with `ckptkit pin` to keep it."
            )
        return both.in_order()[-1].slot if both.line else None, both.mirror_has_won

    def _choose(
        self, call: Collective, wanted: Wanted, read: Callable[[Attempt], T], listings: Iterator[Union] | None
    ) -> Choice[T] | None:
        writer, list_both = self._access.writer, None if listings is None else listings.__next__
        call.gather(None)
        check_directory_is_shared(call, writer.run)
        runs = [wanted.run, *filter(None, [self._mirror_run])]
        choice = choose_together(
            call, runs, read, lambda run, lead: wanted.choose(run, lead, writer.note_damaged, list_both)
        )
        for message in choice.warnings if choice else ():
            warn(message)
        return choice


def _pick(contents: Contents, entries: Collection[str] | None) -> dict[str, Any]:
    if absent := [name for name in entries or () if name not in contents.entries]:
        present = abbreviate([repr(name) for name in contents.entries], 20) or "none"
        raise NoCheckpointError(f"{contents.record.path} has no entry {absent[0]!r} (it has: {present})")
    return {name: node for name, node in contents.entries.items() if entries is None or name in entries}
