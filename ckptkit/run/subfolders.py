"""A checkpoint's extras and other tools' files. A note for each kind lists those that are ckptkit's to delete."""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import reduce

from ckptkit.run import names
from ckptkit.run.formats.manifest import EXTRAS, FileRecord, is_inside
from ckptkit.run.formats.tool_paths import FILES, is_reserved
from ckptkit.storage import Entry, Storage
from ckptkit.storage.base import read_bytes
from ckptkit.storage.temporary import is_temporary

NOTES = {EXTRAS: names.EXTRAS_NOTE, FILES: names.FILES_NOTE}


def path_in(storage: Storage, directory: str, relative_path: str) -> str:
    return reduce(storage.join, relative_path.split("/"), directory)


def note(storage: Storage, directory: str, paths: Collection[str]) -> None:
    """Before writing these files: record that the extras and other tools' among them are ckptkit's to delete."""
    for prefix, name in NOTES.items():
        if listed := [path for path in paths if _kind_of(path) == prefix]:
            storage.write_bytes(storage.join(directory, name), json.dumps(listed).encode())
            # Files that survived a power cut without this note would pass for the user's own, and stay for ever.
            storage.sync_dir(directory)


@contextmanager
def writing(storage: Storage, directory: str, paths: Collection[str]) -> Iterator[None]:
    """Make the folders of these files, and sync them once the `with` block has written the files."""
    for folder in folders(storage, directory, paths):
        storage.make_dir(folder)
    yield
    for folder in folders(storage, directory, paths):
        # The manifest must not survive a power cut that these files' names do not.
        storage.sync_dir(folder)


def remove_noted(storage: Storage, directory: str, prefix: str) -> None:
    """Remove the files that were noted for one subfolder. Anything else in it stays."""
    paths: list[str] = []
    with (
        suppress(FileNotFoundError, ValueError, TypeError),
        storage.open(storage.join(directory, NOTES[prefix])) as reader,
    ):
        listed = json.loads(read_bytes(reader, 0, reader.size))
        paths = [path for path in listed if is_inside(path) and _kind_of(path) == prefix]
    remove(storage, directory, paths)
    if paths:
        # The note goes next, and files that came back after a power cut without it would stay for ever.
        storage.sync_dir(directory)


def remove(storage: Storage, directory: str, paths: Collection[str]) -> None:
    """Remove files, and the subfolders that this leaves empty."""
    for path in paths:
        storage.remove(path_in(storage, directory, path))
    for folder in reversed(folders(storage, directory, paths)):
        with suppress(FileNotFoundError):
            for name in filter(is_temporary, storage.names(folder)):
                storage.remove(storage.join(folder, name))
            storage.remove_dir(folder)


def entries_of(storage: Storage, directory: str, files: Iterable[FileRecord]) -> dict[str, Entry]:
    """The listings of the subfolders in which these files should lie, by paths within the checkpoint."""
    found: dict[str, Entry] = {}
    for folder in sorted({file.name.rpartition("/")[0] for file in files} - {""}):
        with suppress(FileNotFoundError, NotADirectoryError):
            listing = storage.entries(path_in(storage, directory, folder))
            found |= {f"{folder}/{name}": entry for name, entry in listing.items()}
    return found


def listing_for(storage: Storage, directory: str, files: Iterable[FileRecord]) -> dict[str, Entry]:
    """A checkpoint's own listing, with those of the subfolders in which these files should lie."""
    return storage.entries(directory) | entries_of(storage, directory, files)


def folders(storage: Storage, directory: str, paths: Iterable[str]) -> list[str]:
    """Every subfolder on the way to the files, outermost first."""
    relative = {tuple(path.split("/")[:end]) for path in paths for end in range(1, path.count("/") + 1)}
    return [reduce(storage.join, parts, directory) for parts in sorted(relative)]


def _kind_of(path: str) -> str | None:
    """The key in NOTES for a path. None for a file that is known by its name."""
    if path.startswith(EXTRAS):
        return EXTRAS
    return None if names.is_content(path) or is_reserved(path) else FILES
