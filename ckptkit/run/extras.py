"""A checkpoint's `extras/`: files of the user's that are checksummed, copied and deleted with it."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import reduce

from ckptkit.run import names
from ckptkit.run.formats.manifest import EXTRAS, is_inside
from ckptkit.storage import Storage
from ckptkit.storage.base import read_bytes
from ckptkit.storage.temporary import is_temporary


def path_in(storage: Storage, directory: str, relative_path: str) -> str:
    return reduce(storage.join, relative_path.split("/"), directory)


@contextmanager
def writing(storage: Storage, directory: str, paths: list[str]) -> Iterator[None]:
    """A block in which these files are written. It first notes that they are ckptkit's to delete."""
    if paths:
        storage.write_bytes(storage.join(directory, names.EXTRAS_NOTE), json.dumps(paths).encode())
        # Files that survived a power cut without this note would pass for the user's own, and stay for ever.
        storage.sync_dir(directory)
    for folder in _folders(storage, directory, paths):
        storage.make_dir(folder)
    yield
    for folder in _folders(storage, directory, paths):
        # The manifest must not survive a power cut that these files' names do not.
        storage.sync_dir(folder)


def remove(storage: Storage, directory: str) -> None:
    """Remove the files that `writing` noted. Anything else in `extras/` stays."""
    paths: list[str] = []
    with (
        suppress(FileNotFoundError, ValueError, TypeError),
        storage.open(storage.join(directory, names.EXTRAS_NOTE)) as reader,
    ):
        listed = json.loads(read_bytes(reader, 0, reader.size))
        paths = [path for path in listed if is_inside(path) and path.startswith(EXTRAS)]
    for path in paths:
        storage.remove(path_in(storage, directory, path))
    for folder in reversed(_folders(storage, directory, paths)):
        with suppress(FileNotFoundError):
            for name in filter(is_temporary, storage.names(folder)):
                storage.remove(storage.join(folder, name))
            storage.remove_dir(folder)
    if paths:
        # The note goes next, and files that came back after a power cut without it would stay for ever.
        storage.sync_dir(directory)


def _folders(storage: Storage, directory: str, paths: Iterable[str]) -> list[str]:
    """Every folder on the way to the files, outermost first."""
    relative = {tuple(path.split("/")[:end]) for path in paths for end in range(1, path.count("/") + 1)}
    return [reduce(storage.join, parts, directory) for parts in sorted(relative)]
