"""One pass over a mirror: look at it, copy what it lacks, prune it, and look again."""

import errno
import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from ckptkit.errors import CorruptCheckpointError, DamageError, DirectoryInUseError, NoCheckpointError, logger
from ckptkit.run import added_metrics, copying, names, pins, selection
from ckptkit.run.names import Naming
from ckptkit.run.notes import MirrorRecord, error_text
from ckptkit.run.order import Order, is_good_record
from ckptkit.run.place import Place
from ckptkit.run.places import Places
from ckptkit.run.pruning import Hold
from ckptkit.run.records import Committed, VanishedError, is_usable
from ckptkit.run.selection import Transfer
from ckptkit.storage.progress import Meter, size_text

_RETRIES_AFTER_A_SWEEP = 2


class CatchUp:
    """The work of a mirror's thread. It takes no lock there, so any number of jobs may copy to one mirror.

    between_blocks: called by the threads that copy. It may hold them up, or stop them by raising.
    has_news: whether the directory has changed since the pass began.
    on_newest: called once the mirror has been seen to hold the newest checkpoint.
    """

    def __init__(
        self,
        places: Places,
        mirror: Place,
        between_blocks: Callable[[], None],
        has_news: Callable[[], bool],
        on_newest: Callable[[], None],
    ) -> None:
        self.copy_files: copying.CopyFiles = copying.copy_files
        self.is_writer = True
        """False for a manager that has only restored. It copies the newest checkpoint, and changes nothing else."""
        self.meter = Meter()
        """Of the latest copy."""
        self.warnings: deque[str] = deque()
        self._places, self._home, self._mirror = places, places.home, mirror
        self._between_blocks, self._has_news, self._on_newest = between_blocks, has_news, on_newest
        self._durations: deque[float] = deque(maxlen=5)
        self._copy_began: float | None = None
        self._has_listed = self._has_copied = self._needs_pruning = self._has_warned_of_other_run = False

    def try_writing(self) -> None:
        """Raise if the mirror can't be written, or holds another run."""
        run = self._mirror.run
        self._mirror.refresh()
        self._places.admit(self._mirror)
        run.refuse_checkpoint_directory()
        run.storage.make_dir(run.path)
        probe = run.storage.join(run.path, names.PROBE_PREFIX + os.urandom(8).hex())
        run.storage.create_exclusive(probe, os.urandom(16).hex().encode())
        with suppress(PermissionError):  # a key that may not delete can still mirror
            run.storage.remove(probe)

    def seconds_per_copy(self) -> float:
        """The longest of the latest copies, or what the one in progress is heading for."""
        meter, began = self.meter, self._copy_began
        elapsed = 0.0 if began is None else time.monotonic() - began
        return max([*self._durations, elapsed * max(1.0, meter.total / (meter.done or meter.total or 1))])

    def run(self) -> bool:
        """Bring the mirror up to date, or raise. False if it gave way to a newer checkpoint, and must run again."""
        last_save = self._places.last_save
        self._look()
        if self.is_writer:
            with suppress(OSError):  # it must not keep the newest checkpoint back, and `_prune` raises it
                added_metrics.exchange(self._home, self._mirror)
        order = self._places.order()
        self._warn_of_other_run(order)
        transfers = [each for each in self._places.wanted(self._mirror, order) if self.is_writer or each.is_urgent]
        if transfers or self._has_copied or self._mirror.job:
            self._write_notes(order, transfers)
        known = [*self._urgent(order)[:1], *filter(None, [last_save])]
        newest, lost = max(known, key=lambda each: each.clock, default=None), None
        if self._home.notes.mirror is None:  # in case the first copy hangs
            self.note_outcome(None)
        for transfer in (each for each in transfers if each.is_urgent):
            lost = self._copy(transfer) or lost
        # That there was nothing to copy is no evidence.
        if newest is not None and newest.id not in self._mirror.inventory.index.file_counts:
            self._prune()
            if self._places.last_save is not last_save:
                return False
            raise lost or CorruptCheckpointError(f"{newest.path} is damaged or gone, so the mirror cannot get it")
        self.note_outcome(None)
        self._on_newest()
        for transfer in (each for each in transfers if not each.is_urgent):
            if self._has_news():
                self._prune()
                return False
            self._copy(transfer)
        self._prune()
        return True

    def note_outcome(self, failure: BaseException | None) -> None:
        """Record in the directory where the mirror stands, for `ckptkit status`."""
        if not self.is_writer:
            return
        mirror, before = self._mirror, self._home.notes.mirror
        there = mirror.inventory.index.by_id
        copies = (there[each.id] for each in self._places.order().committed if each.id in there)
        newest = next(filter(is_good_record, copies), None)
        record = MirrorRecord(mirror.run.path)
        if newest is not None:
            record = record._replace(step=newest.manifest.step, created=newest.manifest.created.isoformat())
        elif before is not None and before.place == record.place and not self._has_listed:
            record = before
        with suppress(OSError):  # a directory that can't be written fails the next save
            self._home.note_mirror(record._replace(error=error_text(failure)))

    def _look(self) -> None:
        """Learn what may have changed in either place since the last pass."""
        home, mirror = self._home, self._mirror
        mirror.refresh()
        self._places.admit(mirror)
        self._has_listed = True
        # A checkpoint that could not be read just after its save must not pass for one that needs no copy.
        for slot in home.inventory.unreadable():
            if (error := home.inventory.look_at(slot).error) and slot == max(home.inventory.records):
                raise error
        here, there = home.inventory.index, mirror.inventory.index
        for each in self._urgent(self._places.order()):
            if (copy := there.by_id.get(each.id)) and copy.slot:
                mirror.inventory.look_at(copy.slot)
        for key in here.pinned | there.pinned if self.is_writer else ():
            if key in here.by_id and key in there.by_id:
                self._follow_pin(here.by_id[key], there.by_id[key])

    def _follow_pin(self, source: Committed, copy: Committed) -> None:
        assert source.slot is not None and copy.slot is not None
        if not isinstance(now := self._home.inventory.look_at(source.slot), Committed):
            return
        if now.checkpoint.pinned == copy.checkpoint.pinned:
            return
        if is_usable(there := self._mirror.inventory.look_at(copy.slot)):
            if now.checkpoint.pinned and not there.checkpoint.pinned:
                with suppress(NoCheckpointError):  # it is copied again
                    pins.pin(there, following=True)
            elif not now.checkpoint.pinned and pins.is_following(there):
                with suppress(PermissionError):  # where nothing may be removed, a pin makes no difference
                    pins.unpin(there)
                    self._needs_pruning = True
            self._mirror.inventory.look_at(copy.slot)

    def _urgent(self, order: Order) -> list[Committed]:
        return selection.urgent(order, self._home.inventory.index, self._places.writer)

    def _write_notes(self, order: Order, transfers: list[Transfer]) -> None:
        mirror = self._mirror
        mirror.prepare()
        changes = self._places.summary(mirror, order)
        if transfers and self.is_writer:
            mirror.note_commit(transfers[0].source.manifest.lineage, **changes)
        else:
            mirror.update_notes(**changes)

    def _copy(self, transfer: Transfer) -> Exception | None:
        """Returns why a checkpoint had to be given up, since trying again would not help."""
        source = transfer.source
        assert source.slot is not None
        self.meter, self._copy_began = Meter(on_advance=self._between_blocks), time.monotonic()
        self._home.in_use.add(source.id)
        try:
            if (now := self._home.inventory.look_at(source.slot)).error is not None:
                raise now.error
            if not isinstance(now, Committed):
                raise DamageError(*now.problems) if now.has_place else VanishedError(f"{source.path} is gone")
            if now.id != source.id:
                raise VanishedError(f"{source.path} has been saved again")
            self._note_copied(*self._transfer(transfer._replace(source=now)))
        except VanishedError as error:
            return error
        except DamageError as damage:
            self._home.note_damaged(source, damage)
            self.warnings.append(f"{source.path} is damaged ({damage}), so it is not copied to the mirror")
            return CorruptCheckpointError(f"{source.path} is damaged ({damage}), so the mirror cannot get it")
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT) and self.is_writer:
                self._mirror.tidy()
                self._mirror.followers.has_given_way = True
                self._places.prune(self._mirror, Meter(), [Hold.UPLOADED, Hold.UNFINISHED])
            raise
        finally:
            self._home.in_use.discard(source.id)
            self._copy_began = None
        return None

    def _transfer(self, transfer: Transfer) -> tuple[Committed, int]:
        """Copy one checkpoint. Another job that commits beyond it may sweep it meanwhile, and then it starts again."""

        def copy() -> tuple[Committed, int]:
            slot, size = copying.copy_checkpoint(
                transfer.source,
                self._mirror.run,
                self.meter,
                present=transfer.present,
                weights_only=transfer.weights_only,
                pins_follow=True,
                copy=self.copy_files,
            )
            if slot.naming is Naming.TRAINER:  # another save of the step may have made way
                self._mirror.inventory.refresh()
            if not isinstance(found := self._mirror.inventory.look_at(slot), Committed):
                raise found.error or VanishedError(f"{found.path} was removed as soon as it had been copied")
            return found, size

        for _ in range(_RETRIES_AFTER_A_SWEEP):
            with suppress(DirectoryInUseError, FileNotFoundError, VanishedError):
                return copy()
        return copy()

    def _note_copied(self, copy: Committed, size: int) -> None:
        mirror, slot = self._mirror, copy.slot or copy.own_slot
        self._durations.append(seconds := time.monotonic() - (self._copy_began or 0))
        if not is_usable(copy) and not copy.problems:  # it has been mended
            mirror.note_intact(copy)
        if is_good_record(copy) and (mirror.anchor is None or copy.clock > mirror.anchor.clock):
            mirror.anchor = copy
        self._has_copied = self._needs_pruning = True
        behind = (self._places.last_save or copy).manifest.step - (mirror.anchor or copy).manifest.step
        lag = f"{behind} steps behind" if behind > 0 else "at the newest step"
        figures = {"event": "mirrored", "step": slot.step, "bytes": size, "seconds": seconds, "lag": max(behind, 0)}
        message = "mirrored step %d: %s in %.2f s, and the mirror is %s"
        logger.info(message, slot.step, size_text(size), seconds, lag, extra=figures)
        if self.is_writer:
            mirror.tidy(below=slot)

    def _prune(self) -> None:
        if self.is_writer:  # a score may have come during the copy
            added_metrics.exchange(self._home, self._mirror)
        if self._has_copied and self._needs_pruning and self.is_writer:
            self._needs_pruning = False
            self._places.prune(self._mirror, Meter())

    def _warn_of_other_run(self, order: Order) -> None:
        there = self._mirror.inventory.index.by_id
        if not self._has_warned_of_other_run and not there.keys() <= order.copies.keys():
            other = next(each for key, each in there.items() if key not in order.copies)
            self._has_warned_of_other_run = True
            self.warnings.append(
                f"{other.path} belongs to another run that began beside this one. It is neither restored nor pruned "
                "here. Give each run a mirror of its own."
            )
