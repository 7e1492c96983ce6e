"""The one writer of a run directory: it makes room for a save, commits it, and prunes."""

import errno
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Protocol

from ckptkit.catalog import commit, names, places, shared_copy
from ckptkit.catalog.inventory import Inventory
from ckptkit.catalog.lock import WriterLock
from ckptkit.catalog.names import Slot
from ckptkit.catalog.order import is_good, preferred_records
from ckptkit.catalog.position import Position, RunView, check_save, new_writer_id, place_save, position_without_restore
from ckptkit.catalog.pruning import Pruner, Rules
from ckptkit.catalog.records import Committed, Record, Status, inspect, is_usable
from ckptkit.catalog.rules import Best
from ckptkit.catalog.run import Run
from ckptkit.catalog.verification import check_files
from ckptkit.errors import DamageError, DirectoryInUseError
from ckptkit.formats.lineage import Lineage
from ckptkit.formats.manifest import Manifest, dump
from ckptkit.progress import Meter
from ckptkit.storage import Entry


class MirrorView(Protocol):
    """What a writer needs to know of its run's mirror. Neither call waits for the mirror."""

    @property
    def records(self) -> Mapping[Slot, Record]:
        """The mirror's checkpoints, as last seen."""

    def awaited(self, here: Mapping[Slot, Record]) -> Container[Slot]:
        """Which of the directory's checkpoints must stay until they have been copied."""


class RunWriter:
    """The one writer of a run directory: it locks, claims, commits and prunes.

    `rules` are those that were given explicitly. Without any, the run's own go on.
    """

    def __init__(self, run: Run, rules: Rules, *, prunes: bool = True) -> None:
        self.run, self._prunes = run, prunes
        self.lock = WriterLock(run)
        self.inventory = Inventory(run)
        self.pruner = Pruner(run, self.inventory, rules)
        self.mirror: MirrorView | None = None
        self.has_saved = False
        self._id = new_writer_id()
        self._position: Position | None = None
        self._anchor: Slot | None = None
        self._lineage: Lineage | None = None
        self._last_full: Committed | None = None
        self._is_new_here = True
        self._metrics_to_expect = {rule.metric for rule in rules or () if isinstance(rule, Best)}

    def move_to(self, position: Position) -> None:
        """Let the next save go on from a restore, and not from the last save."""
        self._position, self._anchor = position, position.anchor
        self._last_full = None if position.is_elsewhere else position.base

    def note_verified(self, record: Committed) -> None:
        """Every block of this checkpoint has been found intact."""
        if record.slot is not None:
            self.inventory.proven_damaged.discard(record.slot)
            self.inventory.forget(record.slot)
        if names.DAMAGED_NOTE in record.entries or record.twin is not None:
            commit.note_damage(self.run.storage, record.path, None)

    def note_damaged(self, record: Committed, damage: Exception | str) -> None:
        if record.slot is not None and record.storage is self.run.storage:
            self.inventory.proven_damaged.add(record.slot)
            self.inventory.forget(record.slot)
        commit.note_damage(record.storage, record.path, str(damage))

    def open(self) -> None:
        """Lock the directory if it is not locked yet, and bring the inventory up to date."""
        self.lock.check_open()
        if not self.lock.is_held():
            self.lock.take()
            self.inventory.forget_all()
            self._is_new_here = True
        self.inventory.refresh()
        if self._is_new_here:
            self.pruner.read_notes()
            commit.sync_ancestors(self.run.storage, self.run.path)
            self._is_new_here = False

    def check(self, step: int) -> Position:
        """Raise DirectoryInUseError unless this step may be saved now."""
        self.open()
        try:
            view = self._view()
            self._position = self._position or position_without_restore(self.run.path, view, step)
            check_save(self.run.path, view, self._position, step)
        except DirectoryInUseError:
            if not self.has_saved:
                self.lock.release()  # a job that was started by mistake must not keep the right one out
            raise
        return self._position

    def previous_checkpoint(self) -> Committed | None:
        """The full checkpoint that the next save follows; if there is none, the newest of any kind."""
        if self._last_full is None:
            usable = [record for _, record in sorted(self.inventory.records.items()) if is_usable(record)]
            return max(reversed(usable), key=lambda record: not record.checkpoint.weights_only, default=None)
        return self._last_full

    def reserve(self, step: int, size: int, meter: Meter) -> commit.Claim:
        """Check that a save of `size` bytes may go ahead, and choose its directory."""
        position = self.check(step)
        slot, self._lineage = place_save(self._view(), position, step, self._id)
        self._make_room(size, meter)
        self.inventory.forget(slot)
        return commit.Claim(self.run.storage, self.run.path_of(slot))

    def reserve_shared_copy(self, name: str, size: int, meter: Meter) -> commit.Claim:
        """The same for the shared copy of frozen tensors, in place of a damaged or unfinished one."""
        path = self.run.storage.join(self.run.path, name)
        if (earlier := inspect(self.run.storage, path)).error is not None:
            raise earlier.error
        if earlier.status is not Status.ABSENT:
            shared_copy.remove(earlier, "it is written again")
        self._make_room(size, meter)
        return commit.Claim(self.run.storage, path)

    def commit(self, claim: commit.Claim, manifest: Manifest, meter: Meter, *, is_pinned: bool = False) -> Committed:
        """Commit a save whose files are written, and then prune."""
        storage, slot = self.run.storage, names.parse_slot(self.run.storage.split(claim.path)[1])
        assert slot is not None and self._lineage is not None
        best = tuple((rule.metric, rule.mode) for rule in self.pruner.rules or () if isinstance(rule, Best))
        lineage, notes = replace(self._lineage, round=slot.round), {names.PINNED_NOTE: Entry(0)} if is_pinned else {}
        self.pruner.write_notes(slot.round, lineage.roll_backs)
        for name in notes:
            storage.create_exclusive(storage.join(claim.path, name), b"")
        manifest = claim.commit(dump(replace(manifest, best=best, lineage=lineage)))
        record = Committed(storage, claim.path, slot, Status.COMMITTED, notes, manifest=manifest)
        self._position, self.has_saved = Position(record, slot, slot.step), True
        self._last_full = self._last_full if record.checkpoint.weights_only else record
        self.inventory.proven_damaged.discard(slot)
        if is_good(record.checkpoint):
            self._anchor = slot
        self.inventory.look_at(slot)
        self.prune(meter)
        return record

    def prune(self, meter: Meter) -> None:
        # Without the lock a second writer may have got in, which the next save finds out.
        if self._prunes and self.lock.is_held():
            self._remove_given_up(
                self._anchor, meter, self.mirror.awaited(self.inventory.records) if self.mirror else ()
            )
            self.pruner.remove_unused_copies()

    def metrics_never_saved(self) -> list[str]:
        """The metrics that a Best rule of this writer goes by and no checkpoint has. Only the first call looks."""
        expected, self._metrics_to_expect = self._metrics_to_expect, set()
        checkpoints = list(filter(None, self.inventory.usable.values())) if expected else []
        return sorted(name for name in expected if not any(name in each.metrics for each in checkpoints))

    def _view(self) -> RunView:
        records, usable = self.inventory.records, self.inventory.usable
        sides: list[places.Records] = [records]
        if self.mirror is not None and (there := self.mirror.records):
            places.require_one_run(records, there)
            sides.append(there)
            records = {**there, **records}
            usable = {slot: each.checkpoint if is_usable(each) else None for slot, each in there.items()} | usable
        return RunView(records, usable, list(filter(None, map(places.newest_committed, sides))))

    def _remove_given_up(self, anchor: Slot | None, meter: Meter, held: Container[Slot]) -> None:
        if newest := places.newest_committed(self.inventory.records):
            self.pruner.prune(anchor, newest.manifest.roll_backs, meter, held)

    def _make_room(self, size: int, meter: Meter) -> None:
        """If the disk is short of room, remove what the rules have given up: last of all what waits for the mirror."""
        storage, path = self.run.storage, self.run.path

        def lacks_room() -> bool:
            return (free := storage.free_space(path)) is not None and free < size

        if not lacks_room():
            return
        anchor = self._anchor or (self._verify_way_back(meter) if self._prunes else None)
        awaited = [self.mirror.awaited(self.inventory.records)] if self.mirror else []
        for held in [*awaited, ()] if self._prunes else ():
            if lacks_room():
                self._remove_given_up(anchor, meter, held)
                self.inventory.refresh()
        if (free := storage.free_space(path)) is not None and free < size:
            message = (
                f"No space left on device: the checkpoint needs {size:,} bytes and {free:,} are free. Older "
                "checkpoints go only after a save, so keep fewer: `ckptkit prune DIRECTORY --last N` makes room"
            )
            raise OSError(errno.ENOSPC, message, path)

    def _verify_way_back(self, meter: Meter) -> Slot | None:
        """The newest good checkpoint, checked in full. A restore on several ranks has read only parts of it."""
        newest_first = [record for _, record in sorted(self.inventory.records.items(), reverse=True)]
        for record in preferred_records(self.run, newest_first):
            if isinstance(record, Committed) and record.slot and is_good(self.inventory.usable.get(record.slot)):
                try:
                    check_files(record, meter)
                    return record.slot
                except DamageError as damage:
                    self.note_damaged(record, damage)
        return None
