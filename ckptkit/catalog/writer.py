"""The one writer of a run directory: its lock, where the next save goes, and pruning."""

import errno
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace

from ckptkit.catalog import commit, names, retention
from ckptkit.catalog.names import Slot
from ckptkit.catalog.records import Checkpoint, Record, Status
from ckptkit.catalog.rules import Best, Rule, best_of
from ckptkit.catalog.run import Run, has_place
from ckptkit.errors import CheckpointError, DirectoryInUseError, logger, warn
from ckptkit.formats.manifest import Manifest
from ckptkit.storage import Lock

_NEWEST_TO_RECHECK = 5

_writers: "weakref.WeakValueDictionary[tuple[int, str], RunWriter]" = weakref.WeakValueDictionary()


class RunWriter:
    """It remembers what it has seen of each checkpoint, so that a save costs no more in a long run."""

    def __init__(self, run: Run, rules: Sequence[Rule] | None) -> None:
        self.turn = threading.RLock()
        """Held through a save or a restore."""
        self._run = run
        self._rules = rules
        self._lock: Lock | None = None
        self._lock_owner: int | None = None
        self._closed_because: str | None = None
        self._ancestors_synced = False
        self._listing: set[str] = set()
        self._records: dict[Slot, Record] = {}
        self._usable: dict[Slot, Checkpoint | None] = {}
        self._proven_damaged: set[Slot] = set()
        self._lowest_step: int | None = None
        self._anchor: Slot | None = None
        self._metrics_to_expect = {rule.metric for rule in rules or () if isinstance(rule, Best)}

    def check_open(self) -> None:
        if self._closed_because:
            raise CheckpointError(f"the manager of {self._run.path} cannot save: {self._closed_because}")

    def close(self, reason: str = "it is closed") -> None:
        with self.turn:
            self._closed_because = self._closed_because or reason
            self._unlock()

    def note_restored(self, record: Record, *, fully_verified: bool) -> None:
        """The run goes on from its step."""
        self._lowest_step, self._anchor = record.checkpoint.step, None
        if not fully_verified:
            return
        if record.slot is not None:
            self._proven_damaged.discard(record.slot)
            self._forget(record.slot)
            self._anchor = record.slot if retention.is_good(record.checkpoint) else None
        if names.DAMAGED_NOTE in record.entries:
            commit.note_damage(self._run.storage, record.path, None)

    def note_damaged(self, record: Record, damage: Exception) -> None:
        if record.slot is not None:
            self._proven_damaged.add(record.slot)
            self._forget(record.slot)
        commit.note_damage(self._run.storage, record.path, str(damage))

    def prepare(self, step: int, size: int) -> commit.Claim:
        """Check that a save of `size` bytes may go ahead, and choose its directory."""
        self.check_open()
        self._take_lock()
        self._refresh()
        try:
            self._check_step(step)
        except DirectoryInUseError:
            if self._lowest_step is None:
                self._unlock()  # a job started by mistake must not keep the right one out
            raise
        if not self._ancestors_synced:
            commit.sync_ancestors(self._run.storage, self._run.path)
            self._ancestors_synced = True
        free = self._run.storage.free_space(self._run.path)
        if free is not None and free < size:
            message = f"No space left on device: the checkpoint needs {size:,} bytes and {free:,} are free"
            raise OSError(errno.ENOSPC, message, self._run.path)
        slot = self._next_slot(step)
        self._forget(slot)
        return commit.Claim(self._run.storage, self._run.path_of(slot))

    def commit(self, claim: commit.Claim, manifest: Manifest) -> Checkpoint:
        best = tuple((rule.metric, rule.mode) for rule in self._rules or () if isinstance(rule, Best))
        claim.commit(replace(manifest, best=best))
        slot = names.parse_slot(self._run.storage.split(claim.path)[1])
        assert slot is not None
        checkpoint = Record(claim.path, slot, Status.COMMITTED, manifest=manifest).checkpoint
        self._lowest_step = manifest.step
        self._proven_damaged.discard(slot)
        if retention.is_good(checkpoint):
            self._anchor = slot
        self._look_at(slot)
        return checkpoint

    def prune(self, progress: Callable[[], None]) -> None:
        """A failure only warns: the save that came before it is safe."""
        removals = self._decide()
        # What we remember may be stale, and these are the ones that justify a deletion.
        remembered = self._load_bearing() if removals else {}
        for slot in remembered:
            self._look_at(slot)
        if any(self._usable.get(slot) != checkpoint for slot, checkpoint in remembered.items()):
            removals = self._decide()
        for removal in removals:
            self._remove(removal)
            progress()

    def metrics_never_given(self) -> list[str]:
        """Those that a Best rule goes by and no checkpoint has. Only the first call looks."""
        expected, self._metrics_to_expect = self._metrics_to_expect, set()
        checkpoints = list(filter(None, self._usable.values())) if expected else []
        return sorted(name for name in expected if not any(name in each.metrics for each in checkpoints))

    def _take_lock(self) -> None:
        storage, path = self._run.storage, self._run.path
        lock_path = storage.join(path, names.LOCK)
        if self._lock_owner == os.getpid() and (self._lock is None or self._lock.is_held()):
            return
        # The first write, a forked child, or a lock file that was removed or replaced while we held it.
        self._unlock()
        storage.make_dir(path)
        key = (os.getpid(), storage.identity(path))
        if (older := _writers.get(key)) not in (None, self):
            assert older is not None
            older.close("a newer manager in this process has taken the directory over")
        try:
            self._lock = storage.lock(lock_path)
        except BlockingIOError:
            raise DirectoryInUseError(
                f"another process is saving checkpoints to {path}: stop it, or use another directory"
            ) from None
        self._lock_owner, _writers[key] = os.getpid(), self
        self._ancestors_synced = False
        self._listing, self._records, self._usable = set(), {}, {}

    def _unlock(self) -> None:
        if self._lock is not None and self._lock_owner == os.getpid():
            self._lock.release()
        self._lock = self._lock_owner = None
        for key in [key for key, writer in _writers.items() if writer is self]:
            del _writers[key]

    def _refresh(self) -> None:
        listing = set(self._run.storage.names(self._run.path))
        changed = sorted(filter(None, map(names.parse_slot, listing ^ self._listing)))
        for slot in changed:
            self._forget(slot)
        for slot, record in self._run.inspect_all([slot for slot in changed if slot.name in listing]).items():
            self._tidy(self._remember(slot, record))
            if slot not in self._usable or record.status is Status.UNREADABLE:
                listing.discard(slot.name)
        self._listing = listing

    def _tidy(self, record: Record) -> None:
        """Finish what a writer that died left half done."""
        storage = self._run.storage
        half_thinned = record.manifest is not None and any(
            file.name in record.entries and file not in record.files for file in record.manifest.files
        )
        try:
            if record.status is Status.ABSENT:
                storage.remove_dir(record.path)
            elif record.status is Status.INCOMPLETE and not storage.stat(record.path).is_link:
                storage.abort_uploads(record.path, [names.tensor_file(role, 0, 1) for role in ("weights", "state")])
                commit.sweep(storage, record.path)
            elif record.status is Status.COMMITTED:
                if names.MARKER in record.entries:
                    commit.drop_stale_marker(storage, record.path)
                if half_thinned:
                    commit.thin(storage, record)
        except OSError as error:
            warn(f"could not clear what an interrupted run left in {record.path}: {error}")

    def _look_at(self, slot: Slot) -> Record:
        return self._remember(slot, self._run.inspect(slot))

    def _remember(self, slot: Slot, record: Record) -> Record:
        self._forget(slot)
        if has_place(record):
            self._records[slot] = record
            self._usable[slot] = record.checkpoint if record.is_usable and slot not in self._proven_damaged else None
            if record.status is not Status.UNREADABLE:  # that may pass, so look again next time
                self._listing.add(slot.name)
        return record

    def _forget(self, slot: Slot) -> None:
        """The next save looks at it afresh."""
        self._listing.discard(slot.name)
        self._records.pop(slot, None)
        self._usable.pop(slot, None)

    def _check_step(self, step: int) -> None:
        path = self._run.path
        if self._lowest_step is None:
            unread = [slot for slot, record in self._records.items() if record.status is Status.UNREADABLE]
            newest = max([slot for slot, checkpoint in self._usable.items() if checkpoint] + unread, default=None)
            if newest is not None and step <= newest.step:
                raise DirectoryInUseError(
                    f"{path} already holds a run that reached step {newest.step}, and saving step {step} could "
                    "rotate it away. Call restore() first to go on with it, restore(state, step) to roll it "
                    "back, or use another directory."
                )
            self._lowest_step = 0 if newest is None else newest.step + 1
        elif step < self._lowest_step:
            raise DirectoryInUseError(
                f"cannot save step {step}: the run in {path} has already reached step {self._lowest_step}. "
                "Count on from the restored step, call restore(state, step) to roll back, or use another directory."
            )

    def _next_slot(self, step: int) -> Slot:
        newest = max(self._records, default=Slot(0, -1))
        return Slot(newest.round + (step <= newest.step), step)

    def _decide(self) -> list[retention.Removal]:
        anchor = self._usable.get(self._anchor) if self._anchor else None
        return retention.decide(
            self._usable, self._rules, self._anchor if anchor and retention.is_good(anchor) else None
        )

    def _load_bearing(self) -> dict[Slot, Checkpoint]:
        usable = {slot: checkpoint for slot, checkpoint in self._usable.items() if checkpoint}
        winners = [slot for rule in self._rules or () if isinstance(rule, Best) for slot in best_of(usable, rule)]
        slots = (*sorted(usable)[-_NEWEST_TO_RECHECK:], *winners, self._anchor)
        return {slot: usable[slot] for slot in slots if slot in usable}

    def _remove(self, removal: retention.Removal) -> None:
        storage, record = self._run.storage, self._look_at(removal.slot)
        try:
            # A link leads into some other run, and a damaged checkpoint is left for a person.
            if not record.is_usable or storage.stat(record.path).is_link:
                return
            if removal.action == "thin" and not record.can_be_thinned:
                return
            logger.debug("%s %s: %s", removal.action, record.path, removal.reason)
            self._forget(removal.slot)
            if removal.action == "delete":
                commit.delete(storage, record.path)
            else:
                commit.thin(storage, record)
        except OSError as error:
            warn(f"could not {removal.action} the old checkpoint {record.path}: {error}")
