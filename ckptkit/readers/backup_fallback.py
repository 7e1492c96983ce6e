"""Falling back from a damaged file to the backups that `ckptkit.save` keeps beside it."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from ckptkit.errors import CorruptCheckpointError, DamageError, abbreviate, warn
from ckptkit.readers.tools.interface import identify
from ckptkit.readers.tools.items import Item
from ckptkit.readers.tools.listing import File
from ckptkit.run import backups
from ckptkit.storage import Storage

T = TypeVar("T")

ADVICE = "Use an earlier checkpoint, or copy or download this one again."


def read_intact(
    storage: Storage, path: str, read: Callable[[str], T], hint: Callable[[DamageError], str] = lambda damage: ""
) -> T:
    """Call `read` on a file's path. If it raises DamageError, the newest intact backup is read, with a warning.

    hint: gives a sentence on the file's own damage, for the warning or the error.
    """
    try:
        return read(path)
    except DamageError as damage:
        failures, hints = [f"{path} is damaged ({_causes(storage, path, damage)})"], list(filter(None, [hint(damage)]))
    for backup in _backups_of(storage, path):
        try:
            result = read(backup)
        except DamageError as damage:
            failures.append(f"so is {backup} ({_causes(storage, backup, damage)})")
        except FileNotFoundError:
            continue  # a save has rotated it away since it was listed
        else:
            warn(". ".join([f"{'; '.join(failures)}; loaded the earlier version {backup} instead", *hints]))
            return result
    raise CorruptCheckpointError(" ".join([f"{'; '.join(failures)}.", ADVICE, *hints]))


def damaged(storage: Storage, path: str, damage: DamageError) -> CorruptCheckpointError:
    """The error for a damaged file or folder where no backup may stand in."""
    return CorruptCheckpointError(f"{path} is damaged ({_causes(storage, path, damage)}). {ADVICE}")


def with_backups(file: File, item: Item) -> list[Item]:
    """A file's item, after those of the backups that `read_intact` would try, oldest first."""
    items = [item]
    with suppress(OSError):
        for path in _backups_of(file.session.storage, file.path) if item.status == "damaged" else ():
            items.insert(0, identify(file.session.place(path)).check())
            if items[0].is_sound:
                break
    return items


def _backups_of(storage: Storage, path: str) -> list[str]:
    return backups.newest_first(storage, storage.resolve(path))


def _causes(storage: Storage, path: str, damage: DamageError) -> str:
    name = storage.split(path)[1]
    return abbreviate([each.message if each.file == name else each for each in damage.problems], 3, "; ")
