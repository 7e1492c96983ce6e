"""One place of a run, for those who write there: its rules, its notes, and what writers left unfinished."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from ckptkit.errors import warn
from ckptkit.run import commit, names, reservations
from ckptkit.run.directory import Run
from ckptkit.run.followers import Followers
from ckptkit.run.formats.lineage import History, Lineage
from ckptkit.run.inventory import Inventory
from ckptkit.run.names import Slot
from ckptkit.run.notes import JobRecord, MirrorRecord, RunNotes, read_notes, write_notes
from ckptkit.run.order import Listing
from ckptkit.run.records import Committed, Record, Status, is_usable
from ckptkit.run.rules import DEFAULT_RULE, Rules, union
from ckptkit.storage.temporary import is_temporary
from ckptkit.storage.thread_locks import ForkSafeLock

NEWEST_TO_RECHECK = 5


class Place:
    """A directory that holds checkpoints of a run.

    given: rules that replace the recorded ones. With none, the recorded ones go on.
    gains_from: a place whose rules are added to the recorded ones, if none are given.
    """

    def __init__(self, run: Run, given: Rules = (), gains_from: "Place | None" = None) -> None:
        self.run, self.given = run, given
        self.inventory = Inventory(run)
        self.followers = Followers(run, self.inventory)
        self.anchor: Committed | None = None
        """The latest good checkpoint that this process has written or verified here. Only earlier ones may go."""
        self.in_use: set[str] = set()
        """The ids of the checkpoints that this process is reading for a copy."""
        self.told_of: set[str] = set()
        """The metrics without which a checkpoint was pruned, once that has been said."""
        self.job: JobRecord | None = None
        """Where this process's loop stands. It goes into every update of the notes."""
        self._gains_from = gains_from
        self._recorded: RunNotes | None = None
        self._unrecorded: RunNotes | None = None
        self._writing_notes = ForkSafeLock()
        self._untidy: set[Slot] = set()
        self._has_synced = False

    @property
    def listing(self) -> Listing:
        return Listing(self.inventory.records, self._recorded)

    @property
    def notes(self) -> RunNotes:
        """The recorded notes. Without any, nobody knows which rules have kept the place's history, so that stays."""
        return self._recorded or self._unrecorded or RunNotes()

    @property
    def explicit_rules(self) -> Rules:
        if self.given != ():
            return self.given
        recorded, gained = self.notes.keep, self._gains_from.explicit_rules if self._gains_from else ()
        return union(recorded, gained)

    @property
    def rules(self) -> Rules:
        rules, is_given = self.explicit_rules, self.given != () or (self._gains_from or self).given != ()
        return rules if is_given or rules is None else (*rules, DEFAULT_RULE)

    @property
    def protected(self) -> Slot | None:
        return self.notes.protected if self.given == () else None

    def read_all(self) -> None:
        """Look at the whole place afresh. It changes nothing there."""
        self.inventory.read_all()
        self._read_notes()
        self.followers.refresh()

    def refresh(self) -> None:
        self.inventory.refresh()
        self._read_notes()
        if names.FOLLOWERS in self.inventory.other_names or self.followers.by_key:
            self.followers.refresh()

    def prepare(self) -> None:
        """Get a place that has just been looked at ready for a new step folder."""
        storage, path = self.run.storage, self.run.path
        if self.notes.has_committed and not (self.inventory.records or self.inventory.leftovers):
            reservations.clear(storage, path)
            self._write_notes(RunNotes(self.notes.keep))
            # A folder that survived a power cut beside the old notes would look like a run that lost its checkpoints.
            storage.sync_dir(path)
        if not self._has_synced:
            storage.make_dir(path)
            commit.sync_ancestors(storage, path)
            self._has_synced, self._untidy = True, set(self.inventory.records)

    def start_anew(self) -> None:
        """Trust no earlier look at the newest checkpoints, since another writer may have been here."""
        self._has_synced = False
        for slot in sorted(self.inventory.records)[-NEWEST_TO_RECHECK:]:
            self.inventory.forget(slot)

    def update_notes(self, **changes: Any) -> None:
        with self._writing_notes:
            self._write_notes(replace(self.notes, job=self.job or self.notes.job, **changes))

    def note_mirror(self, mirror: MirrorRecord) -> None:
        """Record where the mirror stands. A copy may outlast the lock, so all else stays as it is found."""
        with self._writing_notes:
            if self._recorded is not None and self._recorded.mirror != mirror:
                self._read_notes()
                if self._recorded is not None:
                    self._write_notes(replace(self._recorded, mirror=mirror))

    def note_commit(self, lineage: Lineage | None, **changes: Any) -> None:
        """Record the rules, and the roll-backs that led to the checkpoint that is about to be committed."""
        if lineage is not None and (lineage.history.roll_backs or lineage.round_changes):
            history = History(lineage.history.roll_backs)
            changes |= {"round": lineage.round, "history": history, "round_changes": lineage.round_changes}
        self.update_notes(keep=self.explicit_rules, protected=self.protected, **changes)

    def note_damaged(self, record: Committed, damage: object) -> None:
        commit.note_damage(record.storage, record.path, str(damage))
        self.inventory.set_damaged(record, True)

    def note_intact(self, record: Committed) -> None:
        """Every block of this checkpoint has been found intact, or has been mended."""
        if record.slot and names.DAMAGED_NOTE in self.inventory.records.get(record.slot, record).entries:
            commit.note_damage(record.storage, record.path, None)
        self.inventory.set_damaged(record, False)

    def tidy(self, *, below: Slot | None = None, is_alone: bool = False) -> None:
        """Finish what writers left half done, in the folders of a step `below` a slot's, or in all.

        is_alone: whether a lock proves that those writers are dead.
        """
        inventory, storage = self.inventory, self.run.storage
        for slot in sorted({*inventory.leftovers, *self._untidy}):
            if below is not None and (slot.step, slot.round) >= (below.step, below.round):
                continue
            self._untidy.discard(slot)
            if (record := inventory.leftovers.get(slot) or inventory.records.get(slot)) and _is_untidy(record):
                with warning_on_failure(f"clear what an interrupted run left in {record.path}"):
                    _tidy(self.run.inspect(slot), is_alone)
                    inventory.look_at(slot)
        if below is not None and self.anchor is not None:
            self._remove_outdated_parts(self.anchor)
        for name in inventory.other_names if is_alone or below else ():
            if is_temporary(name) and name.startswith(f".{names.RUN_NOTES}"):  # from a writer that died
                with self._writing_notes, suppress(OSError):
                    storage.remove(storage.join(self.run.path, name))

    def _remove_outdated_parts(self, anchor: Committed) -> None:
        """Remove the parts that were put aside, once their run has a good checkpoint that goes as far."""
        for slot, part in self.inventory.leftovers.items():
            if isinstance(part, Committed) and names.PINNED_NOTE not in part.entries:
                is_passed = part.run_id == anchor.run_id and part.manifest.step <= anchor.manifest.step
                if is_passed or self.inventory.aside.get(part.id):
                    with warning_on_failure(f"remove {part.path}, which is part of no whole checkpoint"):
                        commit.delete(part.storage, part.path)
                        self.inventory.look_at(slot)

    def _read_notes(self) -> None:
        with self._writing_notes:
            self._recorded = read_notes(self.run, warns=self._unrecorded is None)
            if self._recorded is None:
                history = sorted(slot for slot, each in self.inventory.records.items() if is_usable(each))
                self._unrecorded = RunNotes(protected=max(history[: -DEFAULT_RULE.n], default=None))

    def _write_notes(self, notes: RunNotes) -> None:
        with self._writing_notes:
            if notes != self._recorded:
                write_notes(self.run, notes)
                self._recorded = notes


@contextmanager
def warning_on_failure(action: str) -> Iterator[None]:
    """For housekeeping that must not fail a save which is already safe."""
    try:
        yield
    except OSError as error:
        warn(f"could not {action}: {error}")


def _is_untidy(record: Record) -> bool:
    if not isinstance(record, Committed):
        is_trainers = record.status is Status.ABSENT and record.slot and record.slot.naming is names.Naming.TRAINER
        return not (record.has_place or is_trainers)
    return record.status is Status.COMMITTED and (names.MARKER in record.entries or _is_half_thinned(record))


def _is_half_thinned(record: Committed) -> bool:
    return names.THINNED_NOTE in record.entries and any(
        file.name in record.entries and file not in record.files for file in record.manifest.files
    )


def _tidy(record: Record, is_alone: bool) -> None:
    storage, path = record.storage, record.path
    if record.status is Status.ABSENT:
        storage.remove_dir(path)
    elif record.status is Status.INCOMPLETE and not storage.stat(path).is_link:
        if is_alone:
            commit.sweep(storage, path)
        elif storage.can_remove(path):
            reservations.reserve(storage, path)
            commit.abort_uploads(storage, path)
            commit.evict(storage, path)
    elif isinstance(record, Committed) and record.status is Status.COMMITTED:
        if names.MARKER in record.entries:
            commit.drop_stale_marker(storage, path)
        if _is_half_thinned(record):
            commit.thin(storage, record)
