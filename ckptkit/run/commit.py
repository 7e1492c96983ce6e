"""The order of writes that adds, deletes or thins one checkpoint, safely at every instant."""

import errno
import os
from collections.abc import Callable, Collection
from contextlib import suppress

from ckptkit.errors import DirectoryInUseError, warn
from ckptkit.run import names, reservations, subfolders, trainer_names
from ckptkit.run.formats import manifest
from ckptkit.run.formats.manifest import Manifest
from ckptkit.run.records import Committed
from ckptkit.storage import Entry, Storage
from ckptkit.storage.temporary import is_temporary


class NameTakenError(DirectoryInUseError):
    """The folder that a copy was to go into is another writer's, and has been left as it was."""


class Claim:
    """One save's hold on a checkpoint directory: `take`, write the files, then `commit` or `abandon`.

    is_alone: whether a lock keeps other writers out. If not, a marker's writer may be dead or alive.
    copy_of: for a copy, the manifest's checksum. All who copy one checkpoint write the same bytes, and share the claim.
    """

    def __init__(self, storage: Storage, path: str, *, is_alone: bool = True, copy_of: str | None = None) -> None:
        self.path = path
        self.before_commit: Callable[[bytes], None] = lambda data: None
        """Called with the manifest. It is the last chance to add a file, or to fail the save."""
        self._storage, self._is_alone, self._is_shared = storage, is_alone, copy_of is not None
        self._token = _new_token() if copy_of is None else copy_of.encode()
        self._renames = True
        self._may_yet_commit = self._has_joined = False

    @property
    def _marker(self) -> str:
        return self._storage.join(self.path, names.MARKER)

    def take(self) -> None:
        """Claim the directory, and raise if it cannot hold a checkpoint. This may move a save to a later round."""
        while not (self._create_marker() and self._keep_name()):
            run, slot = names.split_slot(self._storage, self.path)
            # Where nothing may be removed, an unfinished save holds its directory for good.
            if self._is_alone and self._storage.can_remove(self.path):
                raise DirectoryInUseError(f"another process is writing {self.path}")
            if slot is not None and self._is_shared:
                raise NameTakenError(f"{self.path} is another writer's")
            if slot is not None:
                self.path = names.slot_path(self._storage, run, slot.alternative)
            elif not (self._storage.can_remove(self.path) and evict(self._storage, self.path)):
                self._storage.write_bytes(self._marker, self._token)  # a shared copy must keep its name
                break
        if names.MANIFEST in self._storage.names(self.path):  # where nothing can lock
            _remove_marker(self._storage, self.path)
            raise DirectoryInUseError(f"another process has just saved {self.path}")
        # Files that survived a power cut without their marker would look like damage, and stay for ever.
        self._storage.sync_dir(self.path)
        # Asking runs the file system's trials, so one that cannot be used raises before training starts.
        self._renames = self._storage.can_rename(self.path)

    def commit(self, data: bytes) -> Manifest:
        """Commit the directory with this manifest. A Trainer's then gets its proper name, which changes `path`."""
        storage = self._storage
        parsed = manifest.parse(data)  # never commit what a reader would refuse
        self.before_commit(data)
        # The manifest must not survive a power cut that the files' names do not.
        storage.sync_dir(self.path)
        if self._read_marker() != self._token:
            raise self._taken_over()
        self._may_yet_commit = storage.may_act_after_failure or not self._renames
        storage.write_bytes(storage.join(self.path, names.MANIFEST), data)
        self._confirm(parsed)
        # The save is acknowledged next: the manifest's name must last, and so must its directory's.
        storage.sync_dir(self.path)
        storage.sync_dir(storage.split(self.path)[0])
        if self._has_joined:  # what the other copier had not finished
            abort_uploads(storage, self.path)
            for name in filter(is_temporary, storage.names(self.path)):
                storage.remove(storage.join(self.path, name))
        _remove_marker(storage, self.path)
        try:
            self.path = trainer_names.bring_forward(storage, self.path)
        except OSError as error:
            warn(f"{self.path} is saved, but could not be given Trainer's name for it: {error}")
        return parsed

    def abandon(self) -> None:
        """Clear up after a failure, unless the commit got through. The next writer sweeps what is left."""
        if self._may_yet_commit:  # a manifest that arrived late, after its files were gone, would be damage
            return
        with suppress(OSError):
            marker = self._read_marker()
            if marker is None:
                withdraw(self._storage, self.path)
            elif marker == self._token and self._is_shared:
                evict(self._storage, self.path)
            # An empty marker is ours too: the disk had room for its name and none for the token.
            elif marker in (self._token, b"") and names.MANIFEST not in self._storage.names(self.path):
                sweep(self._storage, self.path)

    def _confirm(self, written: Manifest) -> None:
        """Raise if the token was revoked before the manifest arrived. See `evict`."""
        if (marker := self._read_marker()) == self._token:
            return
        entries = self._storage.entries(self.path)
        needed = written.files_of("weights") if names.THINNED_NOTE in entries else written.files
        entries |= subfolders.entries_of(self._storage, self.path, needed)
        if any(file.name not in entries for file in needed):
            delete(self._storage, self.path)
        elif marker is None:  # whoever revoked it has seen the manifest, and removed nothing
            return
        raise self._taken_over()

    def _taken_over(self) -> DirectoryInUseError:
        return DirectoryInUseError(f"another process took over {self.path} during the save")

    def _create_marker(self) -> bool:
        self._storage.make_dir(self.path)
        try:
            was_there = self._storage.create_exclusive(self._marker, self._token)
        except FileExistsError:
            return self._is_shared and self._read_marker() == self._token and self._join()
        return self._join() if was_there and self._is_shared else True

    def _join(self) -> bool:
        """Share the claim of another who copies this checkpoint. Either may still write when the other has finished."""
        reservations.reserve(self._storage, self.path, self._token)
        # The name may have changed hands before it was reserved.
        self._has_joined = self._read_marker() == self._token and self._storage.can_rename(self.path)
        return self._has_joined

    def _keep_name(self) -> bool:
        """With the marker in place: give the folder up again if its name is reserved for another writer."""
        if self._is_alone or reservations.allows(self._storage, self.path, self._token):
            return True
        _remove_marker(self._storage, self.path)
        self._storage.remove_dir(self.path)
        return False

    def _read_marker(self) -> bytes | None:
        return reservations.read_token(self._storage, self._marker)


def withdraw(storage: Storage, path: str, written: Collection[str] = ()) -> None:
    """Remove the files that a rank finished writing after its save had been abandoned and swept.

    written: those that it wrote in subfolders, whose note has been swept too.
    """
    with suppress(OSError):
        listing = storage.names(path)
        if names.MARKER not in listing and names.MANIFEST not in storage.names(path):
            subfolders.remove(storage, path, written)
            sweep(storage, path)


def evict(storage: Storage, path: str) -> bool:
    """Sweep an unfinished save whose writer may be alive. False if that writer has committed it first.

    This revokes the token and then looks for a manifest, and a writer writes its manifest and then looks at its token.
    So at least one of them sees the other, and no save returns whose files are being removed.
    """
    marker = storage.join(path, names.MARKER)
    try:
        storage.make_dir(path)
        if not storage.can_rename(path):
            storage.remove(marker)
        storage.write_bytes(marker, _new_token())
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # a full disk fails that writer too
            raise
    if _has_manifest(storage, path):
        return False
    _remove_files(storage, path)
    if _has_manifest(storage, path):  # it came meanwhile, and its writer raises
        storage.remove(storage.join(path, names.MANIFEST))
    _remove_directory(storage, path)
    return True


def abort_uploads(storage: Storage, path: str) -> None:
    storage.abort_uploads(path, [names.tensor_file(role, 0, 1) for role in ("weights", "state")])


def _has_manifest(storage: Storage, path: str) -> bool:
    return bool(storage.entries(path).get(names.MANIFEST, Entry(0)).size)


def _new_token() -> bytes:
    return os.urandom(16).hex().encode()


def sync_ancestors(storage: Storage, path: str) -> None:
    """Sync every directory above `path`, which is only as durable as the chain of names that leads to it."""
    for child in {path, storage.resolve(path)}:
        while (parent := storage.split(child)[0]) != child:
            storage.sync_dir(parent)
            child = parent


def delete(storage: Storage, path: str) -> None:
    """Delete a checkpoint: first its manifest, so that what remains after a crash is an unfinished save."""
    path = trainer_names.hide(storage, path)
    try:
        storage.rename(storage.join(path, names.MANIFEST), storage.join(path, names.MARKER))
    except FileNotFoundError:  # a damaged one
        storage.create_exclusive(storage.join(path, names.MARKER), _new_token())
    except PermissionError as error:
        with suppress(OSError):
            if not storage.can_remove(path):
                error.strerror = f"{error.strerror}. Nothing may be deleted there: allow it, or pass keep=None"
        raise
    # A manifest that came back after a power cut, without its files, would look like damage.
    storage.sync_dir(path)
    sweep(storage, path)


def delete_foreign(storage: Storage, path: str, files: Collection[str]) -> None:
    """Delete a folder that another tool wrote, which has these files and no manifest."""
    storage.write_bytes(storage.join(path, names.MARKER), _new_token())
    # Without the marker, a folder that a power cut left half deleted would look like damage.
    storage.sync_dir(path)
    subfolders.note(storage, path, files)
    sweep(storage, trainer_names.hide(storage, path))


def sweep(storage: Storage, path: str) -> None:
    """Remove an uncommitted directory's files, and the directory unless the user put something in it."""
    _remove_files(storage, path)
    _remove_directory(storage, path)


def _remove_files(storage: Storage, path: str) -> None:
    listing = storage.names(path)
    for prefix, note in subfolders.NOTES.items():
        if note in listing:
            subfolders.remove_noted(storage, path, prefix)
    # Where files cannot be renamed, a writer can be killed between creating its manifest and writing it.
    if names.MANIFEST in listing and storage.stat(storage.join(path, names.MANIFEST)).size == 0:
        storage.remove(storage.join(path, names.MANIFEST))
    for name in filter(names.is_removable, listing):
        try:
            storage.remove(storage.join(path, name))
        except PermissionError:
            # Where nothing may be removed, the scratch file of the trial that found this out is no loss.
            if not is_temporary(name) or storage.can_remove(path):
                raise


def _remove_directory(storage: Storage, path: str) -> None:
    # Files that came back after a power cut, without their marker, would look like damage.
    storage.sync_dir(path)
    _remove_marker(storage, path)
    storage.remove_dir(path)


def thin(storage: Storage, record: Committed) -> None:
    """Remove all of a checkpoint but its weights. It is safe to repeat."""
    note = storage.join(record.path, names.THINNED_NOTE)
    with suppress(FileExistsError):
        storage.create_exclusive(note, b"")
    # Missing state files without the note would look like damage.
    storage.sync_dir(record.path)
    files = record.manifest.files_of("state")
    ours = [file.name for file in files if names.is_content(file.name) or file.entry is not None]
    subfolders.remove(storage, record.path, ours)
    listing = storage.names(record.path)
    if names.MANIFEST in listing and names.THINNED_NOTE not in listing:  # a copy that was completing it took the note
        with suppress(FileExistsError):
            storage.create_exclusive(note, b"")


def drop_stale_marker(storage: Storage, path: str) -> None:
    """Remove the marker that a writer left beside a committed manifest."""
    # The writer may have died before it synced the manifest's name.
    storage.sync_dir(path)
    _remove_marker(storage, path)


def _remove_marker(storage: Storage, path: str) -> None:
    # A key that may not delete leaves the marker, which does no harm: a manifest beside it still counts.
    with suppress(PermissionError):
        storage.remove(storage.join(path, names.MARKER))


def note_damage(storage: Storage, path: str, reason: str | None) -> None:
    """Leave a note that retention should not count this checkpoint, or remove the note if `reason` is None."""
    note = storage.join(path, names.DAMAGED_NOTE)
    with suppress(OSError):  # readers work on read-only directories
        if reason is None:
            storage.remove(note)
        else:
            storage.create_exclusive(note, f"{reason}\n".encode(errors="backslashreplace"))
