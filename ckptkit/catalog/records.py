"""What one checkpoint directory holds, as far as its listing and its manifest can tell."""

from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum
from functools import cached_property

from ckptkit.catalog import names
from ckptkit.catalog.names import Slot
from ckptkit.errors import FormatError, NoCheckpointError, Problem
from ckptkit.formats import bounded_json, manifest
from ckptkit.formats.manifest import FileRecord, Manifest, NewerFormatError
from ckptkit.storage import Entry, Storage

_MAX_LOOKS = 5


@dataclass(frozen=True)
class Checkpoint:
    """One saved checkpoint. `path` is its directory, `created` is in UTC and `size` in bytes."""

    step: int
    path: str
    metrics: dict[str, float] = field(hash=False)
    created: datetime
    size: int
    weights_only: bool
    has_nan: bool


class Status(Enum):
    COMMITTED = "committed"
    DAMAGED = "damaged"
    INCOMPLETE = "incomplete"
    UNREADABLE = "unreadable"
    ABSENT = "absent"


@dataclass(frozen=True)
class Record:
    path: str
    slot: Slot | None
    status: Status
    entries: dict[str, Entry] = field(default_factory=dict)
    manifest: Manifest | None = None
    problems: tuple[Problem, ...] = ()
    error: Exception | None = field(default=None, compare=False)

    @cached_property
    def files(self) -> list[FileRecord]:
        """The files that must be there."""
        if self.manifest is None:
            return []
        thinned = names.THINNED_NOTE in self.entries and self.can_be_thinned
        return self.manifest.files_of("weights") if thinned else list(self.manifest.files)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        assert self.manifest is not None
        return Checkpoint(
            step=self.manifest.step,
            path=self.path,
            metrics=dict(self.manifest.metrics),
            created=self.manifest.created,
            size=sum(file.size for file in self.files),
            weights_only=all(file.role == "weights" for file in self.files),
            has_nan=self.manifest.has_nan,
        )

    @property
    def is_usable(self) -> bool:
        """Committed, and not known to be damaged."""
        return self.status is Status.COMMITTED and names.DAMAGED_NOTE not in self.entries

    @property
    def can_be_thinned(self) -> bool:
        return self.manifest is not None and self.manifest.weights_entry is not None

    @property
    def has_weights(self) -> bool:
        return any(file.role == "weights" for file in self.files)

    def require_weights(self) -> None:
        if not self.has_weights:
            raise NoCheckpointError(f"{self.path} was saved without a weights entry")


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


def read_manifest(storage: Storage, directory: str) -> Manifest:
    with storage.open(storage.join(directory, names.MANIFEST)) as reader:
        return manifest.parse(bounded_json.read_within(reader, manifest.MAX_SIZE))


def size_problem(file: FileRecord, size: int | None) -> Problem | None:
    if size is None:
        return Problem(file.name, "the file is missing")
    if size < file.size:
        return Problem(file.name, f"cut short: {size:,} of {file.size:,} bytes")
    if size > file.size:
        return Problem(file.name, f"too long: {size:,} bytes where {file.size:,} were written")
    return None


def _look(storage: Storage, path: str) -> Record:
    slot = names.parse_slot(storage.split(path)[1])
    try:
        entries = storage.entries(path)
    except (FileNotFoundError, NotADirectoryError):
        return Record(path, slot, Status.ABSENT)
    except OSError as error:
        return Record(path, slot, Status.UNREADABLE, error=error)

    def damaged(message: str) -> Record:
        return Record(path, slot, Status.DAMAGED, entries, problems=(Problem(names.MANIFEST, message),))

    if names.MANIFEST not in entries:
        if names.MARKER in entries:
            return Record(path, slot, Status.INCOMPLETE, entries)
        if any(map(names.is_content, entries)):
            return damaged("the file is missing, as after a copy that did not finish")
        return Record(path, slot, Status.ABSENT, entries)
    if entries[names.MANIFEST].size is None:
        return damaged("not a regular file")
    try:
        parsed = read_manifest(storage, path)
    except FileNotFoundError:
        return damaged("the file is missing")
    except FormatError as error:
        return damaged(str(error))
    except NewerFormatError as error:
        return Record(path, slot, Status.UNREADABLE, entries, error=NewerFormatError(f"{path}: {error}"))
    except OSError as error:
        return Record(path, slot, Status.UNREADABLE, entries, error=error)
    if slot is not None and slot.step != parsed.step:
        return damaged(f"it records step {parsed.step}, and the directory's name says {slot.step}")
    record = Record(path, slot, Status.COMMITTED, entries, parsed)
    sizes = {name: entry.size for name, entry in entries.items()}
    problems = tuple(filter(None, (size_problem(file, sizes.get(file.name)) for file in record.files)))
    return Record(path, slot, Status.DAMAGED, entries, parsed, problems) if problems else record
