"""The one writer of a run directory: it makes room for a save, commits it, and prunes."""

import errno
from dataclasses import dataclass, replace

from ckptkit.catalog import commit, names
from ckptkit.catalog.inventory import Inventory
from ckptkit.catalog.lock import WriterLock
from ckptkit.catalog.names import Slot
from ckptkit.catalog.order import is_good, preferred_records
from ckptkit.catalog.position import Position, check_save, new_writer_id, place_save, position_without_restore
from ckptkit.catalog.pruning import Pruner, Rules
from ckptkit.catalog.records import Committed, Status
from ckptkit.catalog.rules import Best
from ckptkit.catalog.run import Run
from ckptkit.catalog.verification import check_files
from ckptkit.errors import DamageError, DirectoryInUseError
from ckptkit.formats.lineage import Lineage
from ckptkit.formats.manifest import Manifest
from ckptkit.progress import Meter


@dataclass(frozen=True)
class Reservation:
    """Where one save goes, and what its manifest will say of its past."""

    claim: commit.Claim
    slot: Slot
    lineage: Lineage


class RunWriter:
    def __init__(self, run: Run, rules: Rules, *, prunes: bool = True) -> None:
        self.run, self._prunes = run, prunes
        self.lock = WriterLock(run)
        self.inventory = Inventory(run)
        self.pruner = Pruner(run, self.inventory, rules)
        self._id = new_writer_id()
        self._position: Position | None = None
        self._anchor: Slot | None = None
        self._is_new_here = True
        self._has_saved = False
        self._metrics_to_expect = {rule.metric for rule in rules or () if isinstance(rule, Best)}

    def move_to(self, position: Position) -> None:
        """Let the next save go on from a restore, and not from the last save."""
        self._position, self._anchor = position, position.anchor

    def note_verified(self, record: Committed) -> None:
        """Every block of this checkpoint has been found intact."""
        if record.slot is not None:
            self.inventory.proven_damaged.discard(record.slot)
            self.inventory.forget(record.slot)
        if names.DAMAGED_NOTE in record.entries:
            commit.note_damage(self.run.storage, record.path, None)

    def note_damaged(self, record: Committed, damage: Exception) -> None:
        if record.slot is not None:
            self.inventory.proven_damaged.add(record.slot)
            self.inventory.forget(record.slot)
        commit.note_damage(self.run.storage, record.path, str(damage))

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

    def reserve(self, step: int, size: int, meter: Meter) -> Reservation:
        """Check that a save of `size` bytes may go ahead, and choose its directory."""
        self.open()
        try:
            self._position = self._position or position_without_restore(self.run.path, self.inventory, step)
            check_save(self.run.path, self.inventory, self._position, step)
        except DirectoryInUseError:
            if not self._has_saved:
                self.lock.release()  # a job that was started by mistake must not keep the right one out
            raise
        slot, lineage = place_save(self.inventory, self._position, step, self._id)
        self._make_room(size, meter)
        self.inventory.forget(slot)
        return Reservation(commit.Claim(self.run.storage, self.run.path_of(slot)), slot, lineage)

    def commit(self, reservation: Reservation, manifest: Manifest, meter: Meter) -> Committed:
        """Commit a save whose files are written, and then prune."""
        claim, slot, lineage = reservation.claim, reservation.slot, reservation.lineage
        best = tuple((rule.metric, rule.mode) for rule in self.pruner.rules or () if isinstance(rule, Best))
        manifest = replace(manifest, best=best, lineage=lineage)
        self.pruner.write_notes(slot.round, lineage.roll_backs)
        claim.commit(manifest)
        record = Committed(claim.path, slot, Status.COMMITTED, manifest=manifest)
        self._position, self._has_saved = Position(record, slot, slot.step), True
        self.inventory.proven_damaged.discard(slot)
        if is_good(record.checkpoint):
            self._anchor = slot
        self.inventory.look_at(slot)
        # Without the lock a second writer may have got in, which the next save finds out.
        if self._prunes and self.lock.is_held():
            self.pruner.prune(self._anchor, lineage.roll_backs, meter)
        return record

    def metrics_never_saved(self) -> list[str]:
        """The metrics that a Best rule of this writer goes by and no checkpoint has. Only the first call looks."""
        expected, self._metrics_to_expect = self._metrics_to_expect, set()
        checkpoints = list(filter(None, self.inventory.usable.values())) if expected else []
        return sorted(name for name in expected if not any(name in each.metrics for each in checkpoints))

    def _make_room(self, size: int, meter: Meter) -> None:
        """If the disk is short of room, remove what the rules have already given up."""
        storage, path = self.run.storage, self.run.path
        if (free := storage.free_space(path)) is None or free >= size:
            return
        if self._prunes and (newest := self.inventory.newest_committed()):
            self.pruner.prune(self._anchor or self._verify_way_back(meter), newest.manifest.roll_backs, meter)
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
                    check_files(self.run.storage, record, meter)
                    return record.slot
                except DamageError as damage:
                    self.note_damaged(record, damage)
        return None
