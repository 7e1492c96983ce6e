"""The one copy of a run's frozen tensors, which lies beside its checkpoints as a weights-only checkpoint."""

from collections.abc import Iterable
from dataclasses import replace

from ckptkit.errors import DamageError, logger
from ckptkit.run import commit, names
from ckptkit.run.directory import Run
from ckptkit.run.formats.frozen import COPY_NAME
from ckptkit.run.records import Committed, Record, Status, inspect


def name_of(record: Record) -> str | None:
    """The shared copy that a checkpoint needs, if any."""
    left_out = record.manifest.left_out if isinstance(record, Committed) else None
    return left_out.copy if left_out else None


def find(record: Committed) -> Record | None:
    """The shared copy beside a checkpoint, with the one beside the checkpoint's twin as its own twin."""
    if (name := name_of(record)) is None:
        return None
    parents = (
        (each.storage, each.storage.split(each.storage.resolve(each.path))[0]) for each in (record, record.twin) if each
    )
    copies = [inspect(storage, storage.join(parent, name)) for storage, parent in parents]
    first, *others = [each for each in copies if isinstance(each, Committed)] or copies[:1]
    if isinstance(first, Committed) and others and isinstance(other := others[0], Committed):
        if other.manifest.checksum == first.manifest.checksum:
            return replace(first, twin=other, status=Status.COMMITTED, problems=())
        return other if first.problems or first.part.absent else first
    return first


def why_unusable(copy: Record) -> str | None:
    """Why a shared copy cannot be read, as far as its listing tells. None if it can."""
    if copy.error is not None:
        raise copy.error
    if not copy.has_place:
        return f"the shared copy {copy.path} is gone"
    return f"the shared copy {copy.path} is damaged ({DamageError(*copy.problems)})" if copy.problems else None


def unused(run: Run, listing: Iterable[str], records: Iterable[Record]) -> list[str]:
    """The shared copies that no checkpoint needs. A checkpoint that can't be read might need any."""
    if not (copies := set(filter(COPY_NAME.fullmatch, listing))):
        return []
    for record in records:
        if not isinstance(record, Committed):
            return []
        copies.discard(name_of(record) or "")
    return [run.storage.join(run.path, name) for name in sorted(copies)]


def remove(copy: Record, reason: str = "no checkpoint needs it") -> None:
    if copy.error is None and not copy.storage.stat(copy.path).is_link:
        if copy.has_place:
            commit.delete(copy.storage, copy.path)
        else:
            (commit.evict if names.MARKER in copy.entries else commit.sweep)(copy.storage, copy.path)
        logger.info("deleted %s: %s", copy.path, reason)
