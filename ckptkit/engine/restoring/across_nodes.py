"""Choosing a checkpoint where each node has a disk of its own.

Each rank reads its own disk, and the mirror for whatever that lacks. If a rank can't get what it needs, the disks first
make the mirror's copy whole, and all try once more.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from ckptkit.engine.nodes import Nodes
from ckptkit.engine.restoring.together import Attempts, Offer
from ckptkit.engine.restoring.wanted import Wanted
from ckptkit.errors import DamageError, Problem
from ckptkit.ranks import Collective
from ckptkit.run import names, repair
from ckptkit.run.choice import Candidate
from ckptkit.run.order import Order
from ckptkit.run.place import warning_on_failure
from ckptkit.run.places import Places
from ckptkit.run.records import Committed, Status, VanishedError, read_manifest
from ckptkit.run.subfolders import path_in
from ckptkit.storage import Entry
from ckptkit.storage.progress import Meter


class NodeAttempts(Attempts):
    """The candidates of one restore, from all the nodes' disks and the mirror."""

    def __init__(self, call: Collective, places: Places, wanted: Wanted, nodes: Nodes) -> None:
        super().__init__(call, places, wanted)
        self._nodes, self._census = nodes, ExitStack()
        self._latest: Candidate | None = None
        self._again: Candidate | None = None
        self._retried: set[str] = set()

    def close(self) -> None:
        self._census.close()

    def rule_out(self, record: Committed | None, damage: DamageError) -> None:
        call, first = self._call, self._latest
        call.gather(None)
        if first is not None and self._search is not None:  # on rank 0
            try:
                self._again = first._replace(record=self._made_whole(first.record, damage))
            except DamageError as proven:
                self._note(self._search, first.record, proven)
        # No disk may count on its part of a checkpoint that is damaged on another.
        for key in call.broadcast(sorted(self.damaged)):
            if call.owns_disk and (own := self._places.home.inventory.index.by_id.get(key)) is not None:
                self._places.home.note_damaged(own, damage)
        call.gather(None)

    def mend_own_disk(self, record: Committed, damaged_files: list[str]) -> None:
        call = self._call
        if damaged_files and call.owns_disk and not call.is_leader and record.twin is not None:
            with warning_on_failure(f"mend {record.path} from {record.twin.path}"):
                repair.mend(record, record.twin, Meter(on_advance=call.progress), damaged_files)

    def _find_disks(self) -> None:
        call, places = self._call, self._places
        self._nodes.meet(call)
        if call.is_leader and not places.has_saved and not (places.has_looked and self._wanted.is_named):
            places.look_beyond(self._nodes.mirror)
        self._census.enter_context(self._nodes.taking_census(call))
        call.gather(None)

    def _next(self, candidates: Iterator[Candidate]) -> Candidate | None:
        again, self._again = self._again, None
        self._latest = self._latest if again else next(candidates, None)
        return again or self._latest

    def _look(self) -> Order:
        self.order = self._nodes.with_stubs(super()._look())
        if not self.order.committed and not self._wanted.is_elsewhere:
            self._nodes.require_nothing_lost()
        return self.order

    def _made_whole(self, record: Committed, damage: DamageError) -> Committed:
        """The checkpoint with a whole copy in the mirror. It raises the damage that remains."""
        if record.id in self._retried or record.id not in self.order.copies or self._wanted.is_elsewhere:
            raise damage
        self._retried.add(record.id)
        try:
            self._nodes.complete(record.id, Meter(on_advance=self._call.progress), is_suspect=True)
        except VanishedError:
            raise damage from None
        self.order = self._nodes.with_stubs(self._places.order())
        return self.order.united(record)

    def _offer(self, candidate: Candidate) -> Offer:
        if self._wanted.is_elsewhere:
            return super()._offer(candidate)
        record, mirror = candidate.record, self._nodes.mirror
        mirrored = mirror.inventory.index.by_id.get(record.id)
        copies = [each and (each.slot or each.own_slot).name for each in (record, mirrored)]
        warnings = ([] if self._wanted.is_named else self._nodes.warnings_for(record)) + candidate.warnings
        is_thinned = names.THINNED_NOTE in record.entries
        return Offer(copies, record.manifest.checksum, is_thinned, warnings, candidate.is_before_nan)

    def _look_for(self, offer: Offer) -> Committed:
        if self._wanted.is_elsewhere:
            return super()._look_for(offer)
        (name, name_in_mirror), mirror = offer.copies, self._nodes.mirror.run
        notes = {names.THINNED_NOTE: Entry(0)} if offer.is_thinned else {}
        own, twin = self._places.home.run.find(name, offer.checksum), None
        if name_in_mirror is not None:
            path = path_in(mirror.storage, mirror.path, name_in_mirror)
            manifest = own.manifest if own else read_manifest(mirror.storage, path)
            twin = Committed(
                mirror.storage, path, names.parse_slot(name_in_mirror), Status.COMMITTED, notes, manifest=manifest
            )
        if own is not None and (offer.is_thinned or names.THINNED_NOTE not in own.entries):
            return replace(own, entries=own.entries | notes, twin=twin)
        if twin is None:
            raise DamageError(Problem(names.MANIFEST, "it lies on another node"))
        return twin
