"""A manager's `restore` and `load`."""

import socket
import time
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any, TypeVar

import torch

from ckptkit.access import RunAccess
from ckptkit.catalog.choice import Choice
from ckptkit.catalog.contents import Contents
from ckptkit.catalog.position import Position
from ckptkit.catalog.records import Checkpoint
from ckptkit.errors import NoCheckpointError, abbreviate, logger, warn
from ckptkit.holdings import Origin
from ckptkit.progress import size_text
from ckptkit.ranks import Collective
from ckptkit.ranks.visibility import check_directory_is_shared
from ckptkit.restore import protocol
from ckptkit.restore.generators import resizing_notes
from ckptkit.restore.protocol import Options, Prepared, State
from ckptkit.restore.source import Source
from ckptkit.restore.together import Attempt, choose_together
from ckptkit.restore.wanted import Locate, Wanted, Which, resolve
from ckptkit.state.capture import check_state
from ckptkit.state.decode import Decoder, MapLocation

T = TypeVar("T")


class Restorer:
    """The caller sees to it that no save is in flight."""

    def __init__(self, access: RunAccess, locate: Locate) -> None:
        self._access, self._locate = access, locate

    def restore(self, state: State, which: Which, options: Options, *, is_aside: bool = False) -> Checkpoint | None:
        """is_aside: whether the run goes on from where it was, as after reading a teacher in the body of a loop."""
        writer, holdings, started = self._access.writer, self._access.holdings, time.monotonic()

        def prepare(attempt: Attempt) -> Prepared:
            opened.close()  # the last candidate's files
            meter = opened.enter_context(self._access.meter(call, f"Reading step {attempt.record.manifest.step}"))
            return protocol.prepare(attempt, state, options, meter, opened, ranks_on_host)

        # Tensors made in inference mode could never be trained.
        with (
            writer.lock.turn,
            torch.inference_mode(False),
            self._access.ranks.call("restore") as call,
            ExitStack() as opened,
        ):
            check_state(state)
            wanted, ranks_on_host = self._agree_on(call, which)
            newest = writer.run.newest() if call.is_leader else None
            if (choice := self._choose(call, wanted, prepare)) is None:
                writer.move_to(Position(None, None))
                return None
            record, prepared = choice.record, choice.contents
            for message in prepared.plan.warnings(prepared.title):
                warn(message)
            call.agree()

            holdings.note_placeholders(state)
            was_mixed, holdings.is_mixed = holdings.is_mixed, True
            prepared.apply()
            call.agree()
            holdings.is_mixed = was_mixed and is_aside

        is_verified = call.size == 1 and not wanted.is_elsewhere
        if is_verified:
            writer.note_verified(record)
        if not is_aside:
            slots = [newest.slot if newest else None, None if wanted.is_elsewhere else record.slot]
            seen = max(filter(None, slots), default=None)
            position = Position(record, seen, record.manifest.step, is_verified, wanted.is_elsewhere)
            entries = list(prepared.source.contents.entries)
            holdings.note(state, Origin(record.checkpoint, entries, set(entries).difference(state), position))
        if call.is_leader:
            size, seconds = size_text(record.checkpoint.size), time.monotonic() - started
            logger.info("restored step %d: %s in %.2f s, from %s", record.manifest.step, size, seconds, prepared.title)
        return record.checkpoint

    def load(self, which: Which, map_location: MapLocation, entries: Collection[str] | None) -> dict[str, Any]:
        def read(attempt: Attempt) -> tuple[dict[str, Any], list[str]]:
            return attempt.on_every_rank(lambda: read_here(attempt))

        def read_here(attempt: Attempt) -> tuple[dict[str, Any], list[str]]:
            manifest = attempt.record.manifest
            weights_only = entries is not None and set(entries) == {manifest.weights_entry}
            with (
                Contents(
                    attempt.run.storage, attempt.record, call.rank, call.size, weights_only=weights_only
                ) as contents,
                self._access.meter(call, f"Reading step {manifest.step}") as meter,
            ):
                nodes, source = _pick(contents, entries), Source(contents, meter)
                requests = source.allocate(list(nodes.values()))
                source.read_into(requests, every_block=call.size == 1 and entries is None)
            decoder = Decoder({each.name: each.target for each in requests}, map_location=map_location)
            unmerged = [name for name in nodes if name not in contents.merged]
            return decoder.decode_entries(nodes), resizing_notes(manifest, call.size, unmerged)

        with self._access.writer.lock.turn, torch.inference_mode(False), self._access.ranks.call("load") as call:
            if (choice := self._choose(call, self._agree_on(call, which)[0], read)) is None:
                raise NoCheckpointError(f"there is no checkpoint in {self._access.writer.run.path}")
        loaded, notes = choice.contents
        for message in notes:
            warn(message)
        return loaded

    def _agree_on(self, call: Collective, which: Which) -> tuple[Wanted, int]:
        """What all ranks are to read, and how many of them share this rank's machine."""
        wanted = resolve(which, self._access.writer.run, self._locate)
        reports = call.gather([str(wanted), socket.gethostname()])
        call.require_same("what to read", [request for request, _ in reports])
        crowding = Counter(host for _, host in reports)
        return wanted, call.scatter([crowding[host] for _, host in reports])

    def _choose(self, call: Collective, wanted: Wanted, read: Callable[[Attempt], T]) -> Choice[T] | None:
        writer = self._access.writer
        call.gather(None)
        check_directory_is_shared(call, writer.run)
        choice = choose_together(
            call, wanted.run, read, lambda run, lead: wanted.choose(run, lead, writer.note_damaged)
        )
        for message in choice.warnings if choice else ():
            warn(message)
        return choice


def _pick(contents: Contents, entries: Collection[str] | None) -> dict[str, Any]:
    if absent := [name for name in entries or () if name not in contents.entries]:
        present = abbreviate([repr(name) for name in contents.entries], 20) or "none"
        raise NoCheckpointError(f"{contents.record.path} has no entry {absent[0]!r} (it has: {present})")
    return {name: node for name, node in contents.entries.items() if entries is None or name in entries}
