"""Earlier versions of a single file, kept beside it as `.NAME.backup-N`. The highest N is the newest.

Numbers only grow, so a save renames no backup and a crash can't leave a rotation half done.
"""

import re
from contextlib import suppress

from ckptkit.storage import Storage
from ckptkit.storage.temporary import stem


def newest_first(storage: Storage, path: str) -> list[str]:
    return [_path_of(storage, path, number) for number in _numbers(storage, path)]


def add(storage: Storage, path: str) -> str | None:
    """Keep the file's present contents as the newest backup. None if there is no such file."""
    number = max(_numbers(storage, path), default=0)
    while True:
        number += 1
        backup = _path_of(storage, path, number)
        try:
            with suppress(FileExistsError):  # another process took that number
                storage.duplicate(path, backup)
                return backup
        except FileNotFoundError:
            return None


def _prefix(name: str) -> str:
    return f".{stem(name)}.backup-"


def _path_of(storage: Storage, path: str, number: int) -> str:
    directory, name = storage.split(path)
    return storage.join(directory, f"{_prefix(name)}{number}")


def _numbers(storage: Storage, path: str) -> list[int]:
    directory, name = storage.split(path)
    pattern = re.compile(re.escape(_prefix(name)) + r"([1-9][0-9]{0,17})")
    return sorted((int(match[1]) for match in map(pattern.fullmatch, storage.names(directory)) if match), reverse=True)
