"""The one writer of a run's directory: it makes room for a save, commits it, and prunes."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from ckptkit.errors import DamageError, DirectoryInUseError
from ckptkit.run import names, shared_copy, trainer_names
from ckptkit.run.arranging import arrange
from ckptkit.run.commit import Claim
from ckptkit.run.formats.lineage import Lineage
from ckptkit.run.formats.manifest import Manifest, dump
from ckptkit.run.lock import WriterLock
from ckptkit.run.names import Naming, Slot
from ckptkit.run.order import is_good, is_good_record
from ckptkit.run.places import Places
from ckptkit.run.position import Position, Seen, check_save, place_save, position_without_restore
from ckptkit.run.pruning import GIVING_WAY, Hold
from ckptkit.run.records import Committed, Status, inspect, is_usable
from ckptkit.run.rules import Best
from ckptkit.run.verification import check_files
from ckptkit.storage import Entry
from ckptkit.storage.progress import Meter


class RunWriter:
    """The one writer of a run's directory: it locks, claims, commits and prunes."""

    def __init__(self, places: Places, *, prunes: bool = True) -> None:
        self.places, self.home, self.run = places, places.home, places.home.run
        self.lock = WriterLock(self.run)
        self._prunes = prunes
        self._newest: Position | None = None
        self._restored: Position | None = None
        self._lineage: Lineage | None = None
        self._last_full: Committed | None = None
        self._metrics_to_expect = {rule.metric for rule in self.home.given or () if isinstance(rule, Best)}

    def go_on_from(self, position: Position | None) -> None:
        """Let the next save go on from a restore of its very weights. With None it follows the newest checkpoint."""
        if position is not self._restored:
            self._restored = position
            if (now := position or self._newest) is not None:
                self._stand_at(now)

    def note_newest(self, position: Position) -> None:
        """A restore has found the run's newest good checkpoint, or none. Any state may be saved above that."""
        lowest, last = position.lowest_step + (position.base is not None), self.places.last_save
        if last is None or not position.departure.opens_round:
            self._newest = replace(position, lowest_step=min(lowest, last.manifest.step) if last else lowest)
            self._restored = None
            self._stand_at(self._newest)

    def open(self) -> None:
        """Lock the directory if it is not locked yet, and bring what is known of the places up to date."""
        self.lock.check_open()
        if is_new := not self.lock.is_held():
            self.lock.take()
            self.home.start_anew()
        self.home.refresh()
        self.home.prepare()
        if self.lock.keeps_everyone_out:
            self.home.tidy(is_alone=True)
        self.places.look_once()
        if is_new:  # the last writer may have been killed before it had moved its folders
            arrange(self.home, self.places.order())

    def check(self, step: int) -> Position:
        """Raise DirectoryInUseError unless this step may be saved now."""
        try:
            self.open()
            path, order, home = self.run.path, self.places.order(), self.home.inventory.records
            if (position := self._restored or self._newest) is None:
                position = self._newest = position_without_restore(path, order, home, step)
            check_save(path, order, home, position, step)
        except DirectoryInUseError:
            if not self.places.has_saved:
                self.lock.release()  # a job that was started by mistake must not keep the right one out
            raise
        return position

    def previous_checkpoint(self) -> Committed | None:
        """The full checkpoint that the next save follows; if there is none, the newest of any kind."""
        if self._last_full is None:
            usable = filter(is_usable, self.places.order().in_place(self.home.inventory.records))
            return max(usable, key=lambda record: not record.checkpoint.weights_only, default=None)
        return self._last_full

    def reserve(self, step: int, size: int, meter: Meter, naming: Naming = Naming.OWN) -> Claim:
        """Check that a save of `size` bytes may go ahead, and choose its directory."""
        position, places = self.check(step), self.places
        slot, self._lineage = place_save(places.order(), self.home.inventory.records, position, step, places.writer)
        self._make_room(size, meter)
        if naming is Naming.TRAINER:
            slot = Slot(0, step, naming)
            while (there := self.run.inspect(slot)).has_place or trainer_names.is_closed(there):
                if isinstance(there.error, OSError):  # a disk that fails every look has no free name
                    raise there.error
                slot = slot.alternative
        while slot in places.taken:
            slot = slot.alternative
        return self._claim(self.run.path_of(slot))

    def reserve_shared_copy(self, name: str, size: int, meter: Meter) -> Claim:
        """The same for the shared copy of frozen tensors, in place of a damaged or unfinished one."""
        path = self.run.storage.join(self.run.path, name)
        if (earlier := inspect(self.run.storage, path)).error is not None:
            raise earlier.error
        if earlier.status is not Status.ABSENT:
            shared_copy.remove(earlier, "it is written again")
        self._make_room(size, meter)
        return self._claim(path)

    def commit(self, claim: Claim, manifest: Manifest, meter: Meter, *, is_pinned: bool = False) -> Committed:
        """Commit a save whose files are written, and then prune."""
        storage, slot = self.run.storage, names.parse_slot(self.run.storage.split(claim.path)[1])
        assert slot is not None and self._lineage is not None
        best = tuple((rule.metric, rule.mode) for rule in self.home.rules or () if isinstance(rule, Best))
        lineage = replace(self._lineage, round=max(self._lineage.round, slot.round))
        notes = {names.PINNED_NOTE: Entry(0)} if is_pinned else {}
        self.home.note_commit(lineage)
        for name in notes:
            storage.create_exclusive(storage.join(claim.path, name), b"")
        manifest = claim.commit(dump(replace(manifest, best=best, lineage=lineage)))
        slot = names.split_slot(storage, claim.path)[1] or slot
        record = Committed(storage, claim.path, slot, Status.COMMITTED, notes, manifest=manifest)
        seen = Seen(slot) if slot.naming is Naming.OWN else Seen.of({**self.home.inventory.records, slot: record})
        self._newest, self._restored = Position(record, seen, slot.step, is_verified=True), None
        self._last_full = self._last_full if record.checkpoint.weights_only else record
        if is_good(record.checkpoint):
            self.home.anchor = record
        self.home.inventory.look_at(slot)
        if slot.naming is not Naming.OWN:  # another save of the step may have made way
            self.home.inventory.refresh()
        self.places.last_save = record
        self.home.tidy(below=slot)
        self.prune(meter)
        return record

    def prune(self, meter: Meter, *ended: Hold) -> None:
        # Without the lock a second writer may have got in, which the next save finds out.
        if self._prunes and self.lock.is_held():
            self.places.prune(self.home, meter, ended)

    @contextmanager
    def freeing_room_if_full(self) -> Iterator[None]:
        """A mount may tell that it is full only by failing a save, so the next one gets what room there is."""
        try:
            yield
        except OSError as error:
            with suppress(OSError):  # the first error is the one that names the cause
                if error.errno in (errno.ENOSPC, errno.EDQUOT) and self.run.storage.upload_delay(self.run.path):
                    self.home.anchor = self.home.anchor or self._verify_way_back(Meter())
                    self.prune(Meter(), Hold.UPLOADED)
            raise

    def metrics_never_saved(self) -> list[str]:
        """The metrics that a Best rule of this writer goes by and no checkpoint has. Only the first call looks."""
        expected, self._metrics_to_expect = self._metrics_to_expect, set()
        records = self.places.order().committed if expected else []
        lacking = sorted(name for name in expected if not any(name in each.checkpoint.metrics for each in records))
        return [] if lacking and self.places.has_had_follower() else lacking

    def _stand_at(self, position: Position) -> None:
        self.home.anchor = position.base if position.is_verified else None
        self._last_full = None if position.is_elsewhere else position.base

    def _claim(self, path: str) -> Claim:
        return Claim(self.run.storage, path, is_alone=self.lock.keeps_everyone_out)

    def free_room(self, size: int, meter: Meter) -> None:
        """If the disk is short of room, remove what the rules have given up, and then what was held for a while."""
        storage, path = self.run.storage, self.run.path

        def lacks_room(*, or_guess: bool = False) -> bool:
            return (free := storage.free_space(path, or_guess=or_guess)) is not None and free < size

        if not lacks_room(or_guess=True):
            return
        if self._prunes:
            self.home.anchor = self.home.anchor or self._verify_way_back(meter)
        for count in range(len(GIVING_WAY) + 1):
            if lacks_room(or_guess=count <= 1):
                self.prune(meter, *GIVING_WAY[:count])
            if count == 1 and lacks_room():
                self.home.tidy()

    def _make_room(self, size: int, meter: Meter) -> None:
        storage, path = self.run.storage, self.run.path
        self.free_room(size, meter)
        if (free := storage.free_space(path)) is not None and free < size:
            message = (
                f"No space left on device: the checkpoint needs {size:,} bytes and {free:,} are free. Older "
                "checkpoints go only after a save, so keep fewer: `ckptkit prune DIRECTORY --last N` makes room"
            )
            raise OSError(errno.ENOSPC, message, path)

    def _verify_way_back(self, meter: Meter) -> Committed | None:
        """The newest good checkpoint, checked in full. A restore on several ranks has read only parts of it."""
        for record in filter(is_good_record, self.places.order().in_place(self.home.inventory.records)):
            try:
                check_files(record, meter)
                return record
            except DamageError as damage:
                self.home.note_damaged(record, damage)
        return None
