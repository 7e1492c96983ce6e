"""Rank 0's side of a mirror: a thread that copies, commits and prunes there, and tries again after a failure."""

import errno
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager, suppress

from ckptkit.catalog import commit, copying, names, pins, places
from ckptkit.catalog.choice import VanishedError
from ckptkit.catalog.names import Slot
from ckptkit.catalog.order import is_good
from ckptkit.catalog.records import Committed, Record, is_usable
from ckptkit.catalog.writer import RunWriter
from ckptkit.errors import CheckpointError, CorruptCheckpointError, DamageError, DirectoryInUseError, logger
from ckptkit.mirror import selection
from ckptkit.progress import Meter, size_text

FIRST_RETRY, LONGEST_RETRY = 1.0, 60.0
_SECONDS_OF_SILENCE = 2.0


class MirrorKeeper:
    """The thread that keeps a mirror up to date. `writer` is the mirror's own, and `local` the directory's."""

    def __init__(self, local: RunWriter, writer: RunWriter) -> None:
        self.records: Mapping[Slot, Record] = {}
        """The mirror's checkpoints, as last seen. It is replaced and never changed, so any thread may read it."""
        self.is_listed = False
        self.copy_files: copying.CopyFiles = copying.copy_files
        self.warnings: deque[str] = deque()
        """For the training thread to give."""
        self._local, self._writer = local, writer
        self._here: Mapping[Slot, Record] = {}
        self._earlier: Container[Slot] | None = None
        self._in_hand: Slot | None = None
        self._anchor: Slot | None = None
        self._pins: set[Slot] = set()
        self._durations: deque[float] = deque(maxlen=5)
        self._meter, self._copy_began = Meter(), 0.0
        self._changed = threading.Condition()
        self._asked = self._answered = 0
        self._lacks_newest = False
        self._failure: BaseException | None = None
        self._thread: threading.Thread | None = None
        self._is_stopping = False
        self._may_copy = threading.Event()
        self._may_copy.set()

    def look(self) -> Mapping[Slot, Record]:
        """Look at the mirror now."""
        listed = {slot: record for slot, record in self._writer.run.records().items() if record.has_place}
        self.records, self.is_listed = listed, True
        return listed

    def open(self) -> None:
        """Lock the mirror, and raise if it can't be written or holds another run."""
        run = self._writer.run
        with self._writer.lock.turn:
            self._refresh()
            probe = run.storage.join(run.path, names.PROBE_PREFIX + os.urandom(8).hex())
            run.storage.create_exclusive(probe, os.urandom(16).hex().encode())
            with suppress(PermissionError):  # a key that may not delete can still mirror
                run.storage.remove(probe)

    def awaited(self, here: Mapping[Slot, Record]) -> Container[Slot]:
        return {
            *filter(None, [self._in_hand]),
            *selection.wanted(
                here, self.records, self._writer.pruner.rules, here if self._earlier is None else self._earlier
            ),
        }

    def catch_up(self, here: Mapping[Slot, Record], just_saved: Slot | None = None) -> None:
        """Have the thread copy what the mirror lacks of these checkpoints. It does not wait."""
        with self._changed:
            self._here, self._asked = dict(here), self._asked + 1
            self._earlier = set(here) - {just_saved} if self._earlier is None else self._earlier
            self._lacks_newest = True
            if self._thread is None:
                # A daemon, so that a store that hangs can't hold the process. The exit hook waits for its copies.
                self._thread = threading.Thread(target=self._work, name="ckptkit-mirror", daemon=True)
                self._thread.start()
            self._changed.notify_all()

    @contextmanager
    def standing_back(self) -> Iterator[None]:
        """A block in which the copy starts on no further block, so that a save's stall has the processors."""
        try:
            self._may_copy.clear()
            yield
        finally:
            self._may_copy.set()

    def pin_later(self, slot: Slot, *, undo: bool = False) -> None:
        (self._pins.discard if undo else self._pins.add)(slot)

    def wait(self, meter: Meter, *, newest_only: bool = False, is_late: Callable[[], bool] = bool) -> None:
        """Wait until the mirror has all that it should, after one more try if it is failing. Raises that failure.

        Once `is_late` says so, it waits only for as long as the copy makes progress.
        """
        with self._changed:
            if self._thread is None:
                return
            self._asked = ticket = self._asked + 1
            self._changed.notify_all()
            progress, moved_at = None, time.monotonic()
            while self._answered < ticket and (self._lacks_newest or not newest_only):
                if progress != (progress := (self._meter, self._meter.done)):
                    moved_at = time.monotonic()
                elif time.monotonic() > moved_at + _SECONDS_OF_SILENCE and is_late():
                    raise TimeoutError(errno.ETIMEDOUT, "The copy stands still, and the deadline has come")
                self._changed.wait(0.1)
                meter.follow(self._meter)
            if self._failure is not None and (self._lacks_newest or not newest_only):
                raise self._failure

    def seconds_per_copy(self) -> float:
        """The longest of the latest copies, or what the one in progress is heading for."""
        meter, elapsed = self._meter, time.monotonic() - self._copy_began
        in_progress = elapsed * max(1.0, meter.total / (meter.done or meter.total or 1)) if self._in_hand else 0.0
        return max([*self._durations, in_progress])

    def close(self) -> None:
        with self._changed:
            self._is_stopping = True
            self._changed.notify_all()
            is_idle = self._answered == self._asked
        if is_idle:
            self._writer.lock.close()

    def _work(self) -> None:
        pause = None
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_stopping or self._asked > self._answered, pause)
                if self._is_stopping:
                    return
                ticket, failure = self._asked, None
            try:
                with self._writer.lock.turn:
                    self._copy_all()
            except BaseException as error:  # whoever waits must get an answer
                failure = error
            with self._changed:
                # A checkpoint that has vanished was pruned for a newer one, of which this thread is about to hear.
                is_news = failure is not None and self._failure is None and not isinstance(failure, VanishedError)
                if is_news and not self._is_stopping:
                    message = f"the mirror {self._writer.run.path} is failing, and will be tried again: {failure}"
                    self.warnings.append(message)
                self._answered, self._failure = ticket, failure
                self._changed.notify_all()
            pause = None if failure is None else min(2 * (pause or FIRST_RETRY / 2), LONGEST_RETRY)

    def _copy_all(self) -> None:
        given_up: dict[Slot, Exception] = {}
        while not self._is_stopping:
            with self._changed:
                here = self._here
            self._refresh()
            readable = self._with_second_look(here)
            places.require_one_run(readable, self.records)
            if places.is_ahead(self.records, readable):
                if not self._local.has_saved:
                    break  # a stale directory has nothing to give, and must prune nothing
                raise DirectoryInUseError(f"another writer has saved to {self._writer.run.path}")
            self._set_pins()
            wanted = selection.wanted(readable, self.records, self._writer.pruner.rules, self._earlier or ())
            with self._changed:
                if here is self._here:
                    self._lacks_newest = max(here, default=None) in wanted
                    self._changed.notify_all()
            if (slot := next((slot for slot in wanted if slot not in given_up), None)) is None:
                if here is self._here:
                    break
                continue
            if (source := self._local.run.inspect(slot)).error is not None:
                raise source.error
            try:
                if not isinstance(source, Committed):
                    raise VanishedError(f"{source.path} is gone")
                self._copy(source, slot, wanted[slot], max(here))
            except (DamageError, VanishedError) as error:
                given_up[slot] = self._give_up(source, error)
        if given_up and self._lacks_newest and (cause := given_up.get(max(self._here))) is not None:
            raise cause

    def _with_second_look(self, here: Mapping[Slot, Record]) -> Mapping[Slot, Record]:
        """A checkpoint that could not be read just after its save must not pass for one that needs no copy."""
        records = {slot: self._local.run.inspect(slot) if each.error else each for slot, each in here.items()}
        if records and (error := records[max(records)].error) is not None:
            raise error
        return records

    def _copy(self, source: Committed, slot: Slot, weights_only: bool, newest: Slot) -> None:
        writer, roll_backs = self._writer, source.manifest.roll_backs
        self._meter, self._copy_began, self._in_hand = Meter(on_advance=self._between_blocks), time.monotonic(), slot
        try:
            if slot == newest:
                writer.pruner.write_notes(slot.round, roll_backs)
            size = copying.copy_checkpoint(
                source, writer.run, slot.name, self._meter, weights_only=weights_only, copy=self.copy_files
            )
        finally:
            self._in_hand = None
            writer.inventory.forget(slot)
        self._durations.append(seconds := time.monotonic() - self._copy_began)
        writer.inventory.look_at(slot)
        self.records = dict(writer.inventory.records)
        behind = max(self._here).step - max(self.records).step
        lag = f"{behind} steps behind" if behind > 0 else "up to date"
        logger.info("mirrored step %d: %s in %.2f s, and the mirror is %s", slot.step, size_text(size), seconds, lag)
        if is_good(writer.inventory.usable.get(slot)) and (self._anchor is None or slot > self._anchor):
            self._anchor = slot
        if latest := places.newest_committed(self.records):
            writer.pruner.prune(self._anchor, latest.manifest.roll_backs, Meter())
            writer.pruner.remove_unused_copies()

    def _set_pins(self) -> None:
        for slot in list(self._pins):
            if is_usable(record := self._writer.inventory.look_at(slot)):
                pins.pin(record)
            self._pins.discard(slot)

    def _give_up(self, source: Record, error: Exception) -> Exception:
        """Pass over a checkpoint that is gone or damaged, since trying again would not help."""
        if isinstance(error, VanishedError):
            return error
        commit.note_damage(source.storage, source.path, str(error))
        if source.slot is not None:
            self._local.inventory.proven_damaged.add(source.slot)
        self.warnings.append(f"{source.path} is damaged ({error}), so it is not copied to the mirror")
        return CorruptCheckpointError(f"{source.path} is damaged ({error}), so the mirror cannot get it")

    def _refresh(self) -> None:
        self._writer.pruner.fallback = self._local.pruner.explicit_rules
        self._writer.open()
        self.records, self.is_listed = dict(self._writer.inventory.records), True

    def _between_blocks(self) -> None:
        self._may_copy.wait()
        if self._is_stopping:
            raise CheckpointError("the manager was closed")
