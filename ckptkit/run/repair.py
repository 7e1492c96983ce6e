"""Mending one copy of a checkpoint from another. Each file is put together from good blocks, and replaced whole."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ckptkit.errors import DamageError, FormatError, Problem
from ckptkit.run import commit, names, parts, reservations, subfolders
from ckptkit.run.checked import copy_file
from ckptkit.run.formats.manifest import FileRecord
from ckptkit.run.records import (
    Committed,
    Record,
    Status,
    VanishedError,
    inspect,
    read_manifest_bytes,
    unchanged_manifest,
)
from ckptkit.run.verification import problems_in
from ckptkit.storage.progress import Meter


class Repair(NamedTuple):
    """What became of one copy's damage."""

    mended: list[str]
    """The names of the files that were rewritten."""
    problems: list[Problem]
    """What is still wrong."""
    size: int = 0


def may_be_copy_of(record: Record, source: Committed, meter: Meter) -> bool:
    """Whether a folder holds this very save. Without a manifest that takes proof: another line may use the name."""
    if record.error is not None:
        raise record.error
    if isinstance(record, Committed):
        return record.manifest.checksum == source.manifest.checksum
    with suppress(OSError, FormatError):
        if source.manifest.checksum.encode() in read_manifest_bytes(record.storage, record.path)[:64]:
            return True
    entries = record.entries | subfolders.entries_of(record.storage, record.path, source.manifest.files)
    present = [file for file in source.manifest.files if file.name in entries]
    return not problems_in(_under_manifest_of(source, record), present, meter)


def mend(record: Record, source: Committed | None, meter: Meter, suspects: Iterable[str] | None = None) -> Repair:
    """Check a checkpoint, and rewrite what is damaged from `source`, which is another copy of the same save.

    suspects: the names of the only files to look at. By default it reads all, and then renews the `.damaged` note.
    """
    if not isinstance(record, Committed) and source is None:
        return Repair([], list(record.problems))
    target = record if isinstance(record, Committed) or source is None else _under_manifest_of(source, record)
    assert isinstance(target, Committed)
    target, wanted = replace(target, twin=None), None if suspects is None else set(suspects)
    mended, problems, size = list[str](), list[Problem](), 0
    for file in (*target.files, *target.manifest.extras):
        if (wanted is None or file.name in wanted) and (found := problems_in(target, [file], meter)):
            try:
                _rewrite(target, file, source, meter, found)
                mended.append(file.name)
                size += file.size
            except DamageError as damage:
                problems += damage.problems
    if source is not None and not isinstance(record, Committed):
        reserve_name(target)
        _replace_manifest(record, unchanged_manifest(source))
        mended.append(names.MANIFEST)
    if mended or problems:
        _require_still_there(target, mended)
    for folder in (*subfolders.folders(target.storage, target.path, mended), target.path) if mended else ():
        # The repair is reported next, so the damaged files must not come back.
        target.storage.sync_dir(folder)
    if not problems and (wanted is None or mended) and names.DAMAGED_NOTE in record.entries:
        commit.note_damage(target.storage, target.path, None)
    return Repair(mended, problems, size)


def mend_both(damaged: Record, source: Committed, meter: Meter) -> int:
    """Mend a copy that is known to be damaged, and its source if that proves to be too. Returns the bytes written."""
    repair = mend(damaged, source, meter)
    own_files = {file.name for file in source.manifest.files}
    if problems := [each for each in repair.problems if each.file in own_files]:  # no resume needs the extras
        raise DamageError(*problems)
    if isinstance(mended := inspect(damaged.storage, damaged.path), Committed):
        with suppress(OSError):  # the source may be read-only
            mend(source, mended, meter, repair.mended)
    return repair.size or len(repair.mended)


def reserve_name(target: Committed) -> None:
    """Before writing into a committed folder: keep its name for this checkpoint, and raise if that has already gone."""
    checksum = target.manifest.checksum
    reservations.reserve(target.storage, target.path, checksum.encode())
    now = inspect(target.storage, target.path)
    if now.error is not None:
        raise now.error
    if not now.has_place or (isinstance(now, Committed) and now.manifest.checksum != checksum):
        raise VanishedError(f"{target.path} was pruned before it could be mended")


def _rewrite(target: Committed, file: FileRecord, source: Committed | None, meter: Meter, found: list[Problem]) -> None:
    if source is None or file.name in source.part.absent or not (file.role == "extras" or file in source.files):
        raise DamageError(*found)
    reserve_name(target)
    storage, path = target.storage, target.path_of(file)
    folder = storage.split(path)[0]
    storage.make_dir(folder)
    if not storage.can_rename(folder):  # so the damaged file goes first, and its good blocks are no help
        if problems_in(replace(source, twin=None), [file], meter):
            raise DamageError(*found)
        storage.remove(path)
        target = replace(source, twin=None)
    meter.expect(file.size)
    copy_file(replace(target, twin=source), file, storage, path, meter)


def _replace_manifest(record: Record, data: bytes) -> None:
    storage, path = record.storage, record.storage.join(record.path, names.MANIFEST)
    if not storage.can_rename(record.path):
        storage.remove(path)
    storage.write_bytes(path, data)


def _require_still_there(target: Committed, mended: list[str]) -> None:
    """A writer may have pruned the checkpoint meanwhile, and a file that came after that would look like damage."""
    now = inspect(target.storage, target.path)
    if names.MANIFEST not in now.entries:
        commit.withdraw(target.storage, target.path, mended)
    if names.MANIFEST not in now.entries or (isinstance(now, Committed) and now.files != target.files):
        raise VanishedError(f"{target.path} was pruned while it was being mended")


def _under_manifest_of(source: Committed, record: Record) -> Committed:
    """A folder whose own manifest is damaged, as it would be with that of `source`."""
    storage, manifest = record.storage, source.manifest
    part = parts.read_note(storage, record.path, manifest) if names.PART_NOTE in record.entries else parts.Part()
    return Committed(storage, record.path, record.slot, Status.COMMITTED, record.entries, manifest=manifest, part=part)
