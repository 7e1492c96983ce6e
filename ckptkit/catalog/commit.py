"""The order of writes that adds, deletes or thins one checkpoint, safely at every instant."""

import os
from contextlib import suppress

from ckptkit.catalog import extras, names
from ckptkit.catalog.records import Committed
from ckptkit.errors import DirectoryInUseError
from ckptkit.formats import manifest
from ckptkit.formats.manifest import Manifest
from ckptkit.storage import Storage
from ckptkit.storage.base import read_bytes


class Claim:
    """One save's hold on a checkpoint directory: `take`, write the files, then `commit` or `abandon`."""

    def __init__(self, storage: Storage, path: str) -> None:
        self.path = path
        self._storage = storage
        self._marker = storage.join(path, names.MARKER)
        self._token = os.urandom(16).hex().encode()
        self._may_yet_commit = False

    def take(self) -> None:
        self._storage.make_dir(self.path)
        try:
            self._storage.create_exclusive(self._marker, self._token)
        except FileExistsError:
            raise DirectoryInUseError(f"another process is writing {self.path}") from None
        if names.MANIFEST in self._storage.names(self.path):  # where nothing can lock
            self._storage.remove(self._marker)
            raise DirectoryInUseError(f"another process has just saved {self.path}")
        # Files that survived a power cut without their marker would look like damage, and stay for ever.
        self._storage.sync_dir(self.path)

    def commit(self, data: bytes) -> Manifest:
        """Commit the directory with this manifest."""
        storage = self._storage
        parsed = manifest.parse(data)  # never commit what a reader would refuse
        # The manifest must not survive a power cut that the files' names do not.
        storage.sync_dir(self.path)
        if self._read_marker() != self._token:
            raise DirectoryInUseError(f"another process took over {self.path} during the save")
        self._may_yet_commit = storage.is_remote
        storage.write_bytes(storage.join(self.path, names.MANIFEST), data)
        # The save is acknowledged next: the manifest's name must last, and so must its directory's.
        storage.sync_dir(self.path)
        storage.sync_dir(storage.split(self.path)[0])
        storage.remove(self._marker)
        return parsed

    def abandon(self) -> None:
        """Clear up after a failure, unless the commit got through. The next writer sweeps what is left."""
        if self._may_yet_commit:  # a manifest that arrived late, after its files were gone, would be damage
            return
        with suppress(OSError):
            marker = self._read_marker()
            if marker is None:
                self._storage.remove_dir(self.path)
            # An empty marker is ours too: the disk had room for its name and none for the token.
            elif marker in (self._token, b"") and names.MANIFEST not in self._storage.names(self.path):
                sweep(self._storage, self.path)

    def _read_marker(self) -> bytes | None:
        try:
            with self._storage.open(self._marker) as reader:
                return read_bytes(reader, 0, len(self._token) + 1)
        except FileNotFoundError:
            return None


def withdraw(storage: Storage, path: str) -> None:
    """For a rank that was still writing when its save was abandoned: remove what landed after the sweep."""
    with suppress(OSError):
        listing = storage.names(path)
        if names.MARKER not in listing and names.MANIFEST not in storage.names(path):
            sweep(storage, path)


def sync_ancestors(storage: Storage, path: str) -> None:
    """A new run directory is only as durable as the chain of names that leads to it."""
    for child in {path, storage.resolve(path)}:
        while (parent := storage.split(child)[0]) != child:
            storage.sync_dir(parent)
            child = parent


def delete(storage: Storage, path: str) -> None:
    try:
        storage.rename(storage.join(path, names.MANIFEST), storage.join(path, names.MARKER))
    except FileNotFoundError:  # a damaged one
        storage.create_exclusive(storage.join(path, names.MARKER), os.urandom(16).hex().encode())
    # A manifest that came back after a power cut, without its files, would look like damage.
    storage.sync_dir(path)
    sweep(storage, path)


def sweep(storage: Storage, path: str) -> None:
    """Remove an uncommitted directory's files, and the directory unless the user put something in it."""
    listing = storage.names(path)
    if names.EXTRAS_NOTE in listing:
        extras.remove(storage, path)
    for name in filter(names.is_removable, listing):
        storage.remove(storage.join(path, name))
    # Files that came back after a power cut, without their marker, would look like damage.
    storage.sync_dir(path)
    storage.remove(storage.join(path, names.MARKER))
    storage.remove_dir(path)


def thin(storage: Storage, record: Committed) -> None:
    """Keep only the weights. Safe to repeat."""
    with suppress(FileExistsError):
        storage.create_exclusive(storage.join(record.path, names.THINNED_NOTE), b"")
    # Missing state files without the note would look like damage.
    storage.sync_dir(record.path)
    for file in record.manifest.files_of("state"):
        if names.is_content(file.name):
            storage.remove(storage.join(record.path, file.name))


def drop_stale_marker(storage: Storage, path: str) -> None:
    # Its writer died after renaming the manifest, perhaps before syncing it.
    storage.sync_dir(path)
    storage.remove(storage.join(path, names.MARKER))


def note_damage(storage: Storage, path: str, reason: str | None) -> None:
    """Leave, or with None withdraw, the hint that retention should not count this checkpoint."""
    note = storage.join(path, names.DAMAGED_NOTE)
    with suppress(OSError):  # readers work on read-only directories
        if reason is None:
            storage.remove(note)
        else:
            storage.create_exclusive(note, f"{reason}\n".encode(errors="backslashreplace"))
