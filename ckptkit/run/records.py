"""What one checkpoint directory holds, as far as its listing and its manifest can tell."""

import errno
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import Enum
from typing import Any, TypeGuard, TypeVar

from ckptkit.errors import CheckpointError, DamageError, FormatError, NoCheckpointError, Problem
from ckptkit.run import metric_files, names, parts, subfolders
from ckptkit.run.formats import bounded_json, lineage, manifest, seal
from ckptkit.run.formats.manifest import FileRecord, Manifest, NewerFormatError
from ckptkit.run.names import Naming, Slot
from ckptkit.run.parts import Part
from ckptkit.storage import Entry, Storage
from ckptkit.storage.base import read_bytes
from ckptkit.storage.thread_locks import cached_property

T = TypeVar("T")

EDITED = "it differs from what was saved: if it was edited on purpose, run `ckptkit seal --force` on its folder"

_MAX_LOOKS = 5


@dataclass(frozen=True)
class Checkpoint:
    """One saved checkpoint. `path` is its directory, `created` is in UTC and `size` in bytes.

    `info` is what the manager was given to record. Neither it nor `pinned` takes part in comparisons.
    """

    step: int
    path: str
    metrics: dict[str, float] = field(hash=False)
    created: datetime
    size: int
    weights_only: bool
    has_nan: bool
    info: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    pinned: bool = field(default=False, compare=False)


class Status(Enum):
    COMMITTED = "committed"
    DAMAGED = "damaged"
    INCOMPLETE = "incomplete"
    UNREADABLE = "unreadable"
    ABSENT = "absent"


_COMMITTED = Status.COMMITTED
"""For `is_usable`, which a save calls on each checkpoint. An enum's members are slow to look up."""


class VanishedError(CheckpointError):
    """A writer pruned the checkpoint while it was being read."""


class DanglingLinkError(OSError):
    """A checkpoint or a run is a link to something that is not there, such as a volume that is not mounted."""


@dataclass(frozen=True)
class Record:
    """What was found in one checkpoint's directory. If its manifest could be read, it is a `Committed`."""

    storage: Storage = field(compare=False, repr=False)
    path: str
    slot: Slot | None
    status: Status
    entries: dict[str, Entry] = field(default_factory=dict)
    problems: tuple[Problem, ...] = ()
    error: Exception | None = field(default=None, compare=False)

    @property
    def has_place(self) -> bool:
        """Whether it was ever committed, as far as anyone can tell, and so takes part in the run's order."""
        return self.status not in (Status.INCOMPLETE, Status.ABSENT)


@dataclass(frozen=True, kw_only=True)
class Committed(Record):
    """A checkpoint with an intact manifest. Its other files may still be damaged."""

    manifest: Manifest
    added: metric_files.Added = field(default_factory=dict)
    """The metrics that were added after the save."""
    twin: "Committed | None" = field(default=None, compare=False, repr=False)
    """The copy of the same manifest in another place of the run, from which damage here is made good."""
    part: Part = field(default_factory=Part)
    """Which of its files lie on other nodes."""

    @cached_property
    def id(self) -> str:
        """The same for all copies of one save, whatever their place and name."""
        return self.manifest.checksum[:16]

    @cached_property
    def clock(self) -> int:
        """When it was written. Whatever its writer knew of has a lower clock."""
        recorded = self.manifest.lineage and self.manifest.lineage.clock
        return recorded or lineage.clock_at(self.manifest.created)

    @cached_property
    def has_clock(self) -> bool:
        return self.manifest.lineage is not None and self.manifest.lineage.clock is not None

    @cached_property
    def progress(self) -> tuple[int, int]:
        """Its step and its clock, by which the checkpoints that were not abandoned are ordered."""
        return self.manifest.step, self.clock

    @cached_property
    def own_slot(self) -> Slot:
        """The slot that its writer gave it. A copy may lie under another name."""
        if self.manifest.lineage is None:
            return self.slot or Slot(0, self.manifest.step)
        return Slot(self.manifest.lineage.round, self.manifest.step)

    @cached_property
    def run_id(self) -> str:
        """A run that began in format 1 has the id of one of those checkpoints."""
        return self.manifest.lineage.run if self.manifest.lineage else self.id

    @cached_property
    def files(self) -> list[FileRecord]:
        """The files that must be there, or for a part on other nodes."""
        thinned = names.THINNED_NOTE in self.entries and self.can_be_thinned
        return self.manifest.files_of("weights") if thinned else list(self.manifest.files)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(
            step=self.manifest.step,
            path=self.path,
            metrics=self.manifest.metrics | metric_files.merged(self.added),
            created=self.manifest.created,
            size=sum(file.size for file in (*self.files, *self.manifest.extras)),
            weights_only=all(file.role == "weights" for file in self.files),
            has_nan=self.manifest.has_nan,
            info=self.manifest.info,
            pinned=names.PINNED_NOTE in self.entries,
        )

    @property
    def can_be_thinned(self) -> bool:
        return self.manifest.weights_entry is not None

    @property
    def lacks_only_state(self) -> bool:
        """Whether its listing shows damage, but none to its weights."""
        weights = {file.name for file in self.manifest.files_of("weights")}
        return bool(weights and self.problems) and weights.isdisjoint(each.file for each in self.problems)

    @property
    def has_weights(self) -> bool:
        return any(file.role == "weights" for file in self.files)

    @cached_property
    def tool_entries(self) -> list[str]:
        """The entries that other tools wrote, without those that thinning has taken."""
        present = {file.entry for file in self.files}
        return [entry for entry in self.manifest.tool_entries if entry in present]

    def path_of(self, file: FileRecord) -> str:
        return subfolders.path_in(self.storage, self.path, file.name)

    def require_weights(self) -> None:
        if not self.has_weights:
            raise NoCheckpointError(f"{self.path} was saved without a weights entry")


def is_usable(record: Record) -> TypeGuard[Committed]:
    """Whether a checkpoint is committed, and not known to be damaged."""
    return record.status is _COMMITTED and names.DAMAGED_NOTE not in record.entries


def dangling_link(storage: Storage, path: str) -> DanglingLinkError | None:
    """The error to report if a path where nothing was found is a link that leads nowhere."""
    parent, name = storage.split(path)
    if (target := storage.resolve(path)) == storage.join(storage.resolve(parent), name):
        return None
    # Not ENOENT, which a script would take for a first run.
    return DanglingLinkError(
        errno.ENXIO, f"It links to {target}, where there is nothing: is that volume mounted?", path
    )


def inspect(storage: Storage, path: str) -> Record:
    """Look at a directory. A listing is not atomic, so damage counts only when seen twice alike."""
    record = _look(storage, path)
    for _ in range(_MAX_LOOKS):
        if record.status is not Status.DAMAGED:
            break
        earlier, record = record, _look(storage, path)
        if record == earlier:
            break
    return record


def read_record(record: Committed, read: Callable[[Committed], T]) -> T:
    """Call `read` on a checkpoint, and tell damage from its having been deleted or thinned meanwhile."""
    try:
        return read(record)
    except DamageError:
        if has_vanished(record):
            raise VanishedError(f"{record.path} was pruned while it was being read") from None
        raise


def has_vanished(record: Committed) -> bool:
    now = inspect(record.storage, record.path)
    return not now.has_place or (isinstance(now, Committed) and now.files != record.files)


def unchanged_manifest(record: Committed) -> bytes:
    """The manifest's own bytes, so that a copy has the same checksum whichever format wrote it."""
    with suppress(FileNotFoundError, FormatError):
        data = read_manifest_bytes(record.storage, record.path)
        if manifest.parse(data).checksum == record.manifest.checksum:
            return data
    raise VanishedError(f"{record.path} was pruned while it was being read")


def read_manifest(storage: Storage, directory: str) -> Manifest:
    return manifest.parse(read_manifest_bytes(storage, directory))


def read_manifest_bytes(storage: Storage, directory: str) -> bytes:
    with storage.open(storage.join(directory, names.MANIFEST)) as reader:
        return bounded_json.read_within(reader, manifest.MAX_SIZE)


def has_manifest(storage: Storage, directory: str) -> bool:
    """Whether a folder has a manifest that begins like ckptkit's. Other tools use that name too."""
    path = storage.join(directory, names.MANIFEST)
    with suppress(FileNotFoundError, NotADirectoryError):
        if storage.stat(path).size is not None:  # opening a FIFO would hang
            with storage.open(path) as reader:
                return read_bytes(reader, 0, len(manifest.OPENING)) == manifest.OPENING
    return False


def is_trainers_own(storage: Storage, path: str, slot: Slot, listing: Container[str]) -> bool:
    """Whether a folder with Trainer's name was written by Trainer itself, and so is no checkpoint of the run."""
    if slot.naming is not Naming.TRAINER or names.MARKER in listing:
        return False
    if names.FILES_NOTE in listing and seal.NAME not in listing:
        return False
    return names.MANIFEST not in listing or not has_manifest(storage, path)


def size_problem(file: FileRecord, size: int | None) -> Problem | None:
    if size is None:
        return Problem(file.name, "the file is missing")
    if size and size != file.size and file.is_editable:
        return Problem(file.name, EDITED)
    if size < file.size:
        return Problem(file.name, f"cut short: {size:,} of {file.size:,} bytes")
    if size > file.size:
        return Problem(file.name, f"too long: {size:,} bytes where {file.size:,} were written")
    return None


def _look(storage: Storage, path: str) -> Record:
    slot = names.split_slot(storage, path)[1]
    try:
        entries = storage.entries(path)
    except (FileNotFoundError, NotADirectoryError):
        entries = {}
    except OSError as error:
        return Record(storage, path, slot, Status.UNREADABLE, error=error)
    if not entries and slot is not None and (dangling := dangling_link(storage, path)):
        return Record(storage, path, slot, Status.UNREADABLE, error=dangling)

    if slot is not None and is_trainers_own(storage, path, slot, entries):
        return Record(storage, path, slot, Status.ABSENT, entries)

    def damaged(message: str) -> Record:
        return Record(storage, path, slot, Status.DAMAGED, entries, problems=(Problem(names.MANIFEST, message),))

    # Where files cannot be renamed, a writer that is killed can leave its manifest empty.
    if names.MARKER in entries and entries.get(names.MANIFEST, Entry(0)).size == 0:
        return Record(storage, path, slot, Status.INCOMPLETE, entries)
    if names.MANIFEST not in entries:
        if any(map(names.is_content, entries)) or names.FILES_NOTE in entries:
            return damaged("the file is missing, as after a copy that did not finish")
        return Record(storage, path, slot, Status.ABSENT, entries)
    if entries[names.MANIFEST].size is None:
        return damaged("not a regular file")
    try:
        parsed = read_manifest(storage, path)
        entries |= subfolders.entries_of(storage, path, parsed.files)
        part = parts.read_note(storage, path, parsed) if names.PART_NOTE in entries else Part()
    except FileNotFoundError:
        return damaged("the file is missing")
    except FormatError as error:
        return damaged(str(error))
    except NewerFormatError as error:
        return Record(storage, path, slot, Status.UNREADABLE, entries, error=NewerFormatError(f"{path}: {error}"))
    except OSError as error:
        return Record(storage, path, slot, Status.UNREADABLE, entries, error=error)
    if slot is not None and slot.step != parsed.step:
        return damaged(f"it records step {parsed.step}, and the directory's name says {slot.step}")
    record = Committed(storage, path, slot, Status.COMMITTED, entries, manifest=parsed, part=part)
    if added := metric_files.read_all(storage, path, record.id, entries):
        record = replace(record, added=added)
    sizes = {name: entry.size for name, entry in entries.items()}
    here = (file for file in record.files if file.name not in part.absent)
    problems = tuple(filter(None, (size_problem(file, sizes.get(file.name)) for file in here)))
    return replace(record, status=Status.DAMAGED, problems=problems) if problems else record
