"""Pins: a `.pinned` file keeps a checkpoint whatever the rules say. Setting one needs no lock.

A writer that is about to remove or thin a checkpoint first puts its marker there, and then looks for a pin. Whoever
pins first makes the file, and then looks for that marker. So at least one of them sees the other.
"""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from ckptkit.errors import NoCheckpointError, abbreviate
from ckptkit.run import metric_files, names
from ckptkit.run.records import Committed, Record, is_usable
from ckptkit.storage import Entry

_SECONDS_TO_WAIT = 5.0
_FOLLOWING = b"This pin goes when the one in the run's directory does.\n"


def of_step(path: str, records: Iterable[Record], step: int) -> list[Committed]:
    """Every save of one step, the preferred intact one last. `records` are in the run's order. Raises if none is."""
    committed = [record for record in records if isinstance(record, Committed)]
    if not (found := [record for record in committed if record.manifest.step == step]):
        steps = abbreviate(sorted({record.manifest.step for record in committed}, reverse=True)) or "none"
        raise NoCheckpointError(f"{path} has no checkpoint of step {step} (it has: {steps})")
    found.reverse()
    return sorted(found, key=is_usable)


def is_following(record: Record) -> bool:
    """Whether a mirror's copy is pinned only because the directory's is. A pin that was set in its place is empty."""
    return bool(record.entries.get(names.PINNED_NOTE, Entry(0)).size)


def contents(*, following: bool) -> bytes:
    return _FOLLOWING if following else b""


def pin(record: Committed, *, following: bool = False) -> None:
    """Raise NoCheckpointError if a writer has removed or thinned the checkpoint first."""
    storage, note = record.storage, record.storage.join(record.path, names.PINNED_NOTE)
    listing: list[str] = []
    with suppress(FileNotFoundError):
        if is_following(record) and not following:
            storage.write_bytes(note, b"") if storage.can_rename(record.path) else storage.remove(note)
        with suppress(FileExistsError):
            storage.create_exclusive(note, contents(following=following))
        # The pin is acknowledged next, so it must last.
        storage.sync_dir(record.path)
        listing = await_pruner(record)
    was_thinned = names.THINNED_NOTE in listing and names.THINNED_NOTE not in record.entries
    if names.MANIFEST in listing and names.MARKER not in listing and not was_thinned:
        return
    if names.PINNED_NOTE not in record.entries:
        storage.remove(note)
        storage.remove_dir(record.path)
    fate = "thinned" if was_thinned else "removed"
    raise NoCheckpointError(f"it was too late to pin {record.path}: a writer has {fate} it, or is about to")


def await_pruner(record: Record) -> list[str]:
    """Wait while a writer decides whether to remove a checkpoint, and return the names that its folder then has."""
    storage, deadline = record.storage, time.monotonic() + _SECONDS_TO_WAIT
    with suppress(FileNotFoundError):
        while {names.MARKER, names.MANIFEST} <= set(listing := storage.names(record.path)):
            if not storage.can_remove(record.path):  # the marker has stayed since the save
                return [name for name in listing if name != names.MARKER]
            if time.monotonic() >= deadline:
                break
            time.sleep(0.02)
        return listing
    return []


def unpin(record: Record) -> None:
    record.storage.remove(record.storage.join(record.path, names.PINNED_NOTE))


@contextmanager
def unless_pinned(record: Record) -> Iterator[bool]:
    """A writer's block that gives whether a checkpoint may be removed or thinned. No later pin can contest it.

    Metrics that have come since the record was made keep it too, until the rules have been asked again.
    """
    storage, marker = record.storage, record.storage.join(record.path, names.MARKER)
    if names.MANIFEST not in record.entries:  # too damaged to be pinned, and a marker would commit its deletion
        yield True
        return
    with suppress(FileExistsError):
        storage.create_exclusive(marker, os.urandom(16).hex().encode())
    try:
        listing = storage.names(record.path)
        is_scored = any(metric_files.owner(name) for name in listing if name not in record.entries)
        yield names.PINNED_NOTE not in listing and not is_scored
    finally:
        with suppress(OSError):  # a marker beside a manifest does no harm, and the next writer removes it
            if names.MANIFEST in storage.names(record.path):
                storage.remove(marker)
