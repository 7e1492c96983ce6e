"""What a writer knows of its run directory. It remembers each checkpoint, so a save costs no more in a long run."""

from ckptkit.catalog import commit, names
from ckptkit.catalog.names import Slot
from ckptkit.catalog.records import Checkpoint, Committed, Record, Status, is_usable
from ckptkit.catalog.run import Run
from ckptkit.errors import warn


class Inventory:
    """What a writer remembers of a run's checkpoints.

    Only the holder of the directory's lock may `refresh` it, since that also clears what dead writers left.
    """

    def __init__(self, run: Run) -> None:
        self.records: dict[Slot, Record] = {}
        """Every checkpoint that has a place in the order."""
        self.usable: dict[Slot, Checkpoint | None] = {}
        """The same slots, with None for a checkpoint that is damaged or unreadable."""
        self.proven_damaged: set[Slot] = set()
        self._run = run
        self.listing: set[str] = set()
        """The names in the directory that need no second look."""

    def refresh(self) -> None:
        """List the directory, and look at the checkpoints that have come or gone."""
        listing = set(self._run.storage.names(self._run.path))
        changed = sorted(filter(None, map(names.parse_slot, listing ^ self.listing)))
        for slot in changed:
            self.forget(slot)
        for slot, record in self._run.inspect_all([slot for slot in changed if slot.name in listing]).items():
            tidy(self._remember(slot, record))
            if slot not in self.usable or record.status is Status.UNREADABLE:
                listing.discard(slot.name)
        self.listing = listing

    def look_at(self, slot: Slot) -> Record:
        return self._remember(slot, self._run.inspect(slot))

    def forget(self, slot: Slot) -> None:
        """Make the next `refresh` look at this checkpoint afresh."""
        self.listing.discard(slot.name)
        self.records.pop(slot, None)
        self.usable.pop(slot, None)

    def forget_all(self) -> None:
        self.listing, self.records, self.usable = set(), {}, {}

    def _remember(self, slot: Slot, record: Record) -> Record:
        self.forget(slot)
        if record.has_place:
            self.records[slot] = record
            self.usable[slot] = record.checkpoint if is_usable(record) and slot not in self.proven_damaged else None
            if record.status is not Status.UNREADABLE:  # that may pass, so look again next time
                self.listing.add(slot.name)
        return record


def tidy(record: Record) -> None:
    """Finish what a writer that died left half done in one checkpoint's directory."""
    storage = record.storage
    try:
        if record.status is Status.ABSENT:
            storage.remove_dir(record.path)
        elif record.status is Status.INCOMPLETE and not storage.stat(record.path).is_link:
            storage.abort_uploads(record.path, [names.tensor_file(role, 0, 1) for role in ("weights", "state")])
            commit.sweep(storage, record.path)
        elif isinstance(record, Committed) and record.status is Status.COMMITTED:
            if names.MARKER in record.entries:
                commit.drop_stale_marker(storage, record.path)
            if any(file.name in record.entries and file not in record.files for file in record.manifest.files):
                commit.thin(storage, record)
    except OSError as error:
        warn(f"could not clear what an interrupted run left in {record.path}: {error}")
