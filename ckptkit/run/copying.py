"""Copying one checkpoint to another place: every block checked, and committed there like a save."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from ckptkit.errors import DamageError, warn
from ckptkit.run import added_metrics, commit, names, pins, repair, shared_copy, subfolders
from ckptkit.run.checked import copy_file
from ckptkit.run.directory import Run
from ckptkit.run.formats import tool_paths
from ckptkit.run.formats.manifest import FileRecord
from ckptkit.run.names import Naming, Slot
from ckptkit.run.parts import OnAnotherNodeError
from ckptkit.run.records import (
    Committed,
    Record,
    Status,
    VanishedError,
    inspect,
    is_usable,
    read_record,
    unchanged_manifest,
)
from ckptkit.run.trainer_names import is_closed
from ckptkit.run.verification import check_files, problems_in
from ckptkit.storage import Storage
from ckptkit.storage.progress import Meter

CopyFiles = Callable[[Committed, list[FileRecord], Storage, str, Meter], None]


def copy_files(source: Committed, files: Iterable[FileRecord], storage: Storage, directory: str, meter: Meter) -> None:
    """Copy some of a checkpoint's files. Damage raises before the file that has it appears."""
    for file in files:
        copy_file(source, file, storage, subfolders.path_in(storage, directory, file.name), meter)


def is_copy_of(there: Record | None, source: Committed, *, weights_only: bool = False) -> bool:
    """Whether a checkpoint is a copy of `source` that has all that is wanted of it, and no known damage."""
    if there is None or not is_usable(there) or there.manifest.checksum != source.manifest.checksum:
        return False
    return weights_only or len(there.files) >= len(source.files)


def copy_checkpoint(
    source: Committed,
    run: Run,
    meter: Meter,
    *,
    present: Committed | None = None,
    weights_only: bool = False,
    pins_follow: bool = False,
    copy: CopyFiles = copy_files,
) -> tuple[Slot, int]:
    """Copy what `run` lacks of a checkpoint and of its frozen tensors. Returns the copy's slot and the bytes copied.

    It needs no lock. It raises DamageError for damage in the source, and VanishedError if that was pruned meanwhile.
    present: the copy that `run` is known to have, under whichever name.
    pins_follow: whether a pin goes along as one that follows the source's.
    """
    size = 0
    if (frozen := shared_copy.find(source)) is not None:
        try:
            size = copy_shared(frozen, run, meter, copy)
        except (DamageError, VanishedError) as error:  # a resume onto the same base does not need it
            if inspect(source.storage, source.path).has_place:
                warn(f"{source.path} is copied without its frozen tensors: {error}")
    slot = source.slot or source.own_slot
    if tool_paths.TRAINER in source.manifest.tool_entries:
        slot = Slot(0, slot.step, Naming.TRAINER)
    slot = (present and present.slot) or slot
    is_thinned = source.can_be_thinned and (weights_only or names.THINNED_NOTE in source.entries)

    def copy_into(there: Record) -> tuple[str, int]:
        return read_record(source, lambda _: _copy(source, there, meter, is_thinned, pins_follow, copy))

    while True:  # another line of the run may have taken the name
        there = run.inspect(slot)
        if not is_closed(there) and (not there.has_place or repair.may_be_copy_of(there, source, meter)):
            with suppress(commit.NameTakenError):
                path, copied = copy_into(there)
                return names.split_slot(run.storage, path)[1] or slot, size + copied
        slot = slot.alternative


def copy_shared(frozen: Record, run: Run, meter: Meter, copy: CopyFiles = copy_files) -> int:
    """Copy a run's frozen tensors unless `run` has them, and return the bytes copied."""
    there = inspect(run.storage, run.storage.join(run.path, frozen.storage.split(frozen.path)[1]))
    if is_usable(there):
        return 0
    if not isinstance(frozen, Committed) or frozen.problems:
        raise VanishedError(shared_copy.why_unusable(frozen))
    if there.has_place and not repair.may_be_copy_of(there, frozen, meter):
        read_record(frozen, lambda _: check_files(frozen, meter))  # a damaged copy gives way only to a good one
        commit.delete(run.storage, there.path)
        there = inspect(run.storage, there.path)
    return read_record(frozen, lambda _: _copy(frozen, there, meter, False, False, copy))[1]


def _copy(
    source: Committed, there: Record, meter: Meter, is_thinned: bool, pins_follow: bool, copy: CopyFiles
) -> tuple[str, int]:
    storage = there.storage
    if there.has_place:
        size = 0 if is_usable(there) else _mend(there, source, meter, copy)
        if isinstance(there := inspect(storage, there.path), Committed) and there.status is Status.COMMITTED:
            added_metrics.pass_on(source, there)
            is_enough = is_copy_of(there, source, weights_only=is_thinned)
            return there.path, size + (0 if is_enough else _make_whole(source, there, meter, copy))
        raise there.error or VanishedError(f"{there.path} was pruned while it was being completed")
    if source.problems:
        raise DamageError(*source.problems)

    files = source.manifest.files_of("weights") if is_thinned else source.files
    notes = {names.THINNED_NOTE: b""} if is_thinned else {}
    if names.PINNED_NOTE in source.entries:
        notes[names.PINNED_NOTE] = pins.contents(following=pins_follow)
    data = unchanged_manifest(source)
    claim = commit.Claim(storage, there.path, is_alone=False, copy_of=source.manifest.checksum)
    meter.expect(sum(file.size for file in files))
    try:
        claim.take()
        # All are noted, since a weights-only copy may be given the rest later.
        subfolders.note(storage, claim.path, [file.name for file in (*source.manifest.files, *source.manifest.extras)])
        with subfolders.writing(storage, claim.path, [file.name for file in files]):
            copy(source, files, storage, claim.path, meter)
        _copy_extras(source, storage, claim.path, meter, copy)
        added_metrics.copy_into(source, storage, claim.path)
        for name in {names.THINNED_NOTE, names.PINNED_NOTE}.intersection(there.entries).difference(notes):
            storage.remove(storage.join(claim.path, name))  # from a copy that did not finish
        for name, contents in notes.items():
            with suppress(FileExistsError):
                storage.create_exclusive(storage.join(claim.path, name), contents)
        claim.commit(data)
    except commit.NameTakenError:
        raise
    except BaseException:
        claim.abandon()
        raise
    return claim.path, sum(file.size for file in (*files, *source.manifest.extras))


def _mend(damaged: Record, source: Committed, meter: Meter, copy: CopyFiles) -> int:
    """Mend a copy. Where the source is one node's part, the other nodes replace the files that they have."""
    if isinstance(damaged, Committed):
        elsewhere = (file for file in damaged.files if file.name in source.part.absent)
        if files := [file for file in elsewhere if problems_in(damaged, [file], meter)]:
            repair.reserve_name(damaged)
            copy(source, files, damaged.storage, damaged.path, meter)
    return repair.mend_both(damaged, source, meter)


def _make_whole(source: Committed, thinned: Committed, meter: Meter, copy: CopyFiles) -> int:
    """Give a weights-only copy the rest of its files. Until its note goes, they count for nothing.

    Another job may take them for the remains of a thinning. It removes them and then makes sure of the note, and this
    removes the note and then makes sure of them. So at least one of the two sees the other.
    """
    storage, files = thinned.storage, source.manifest.files_of("state")

    def require_files() -> None:
        entries = subfolders.listing_for(storage, thinned.path, files)
        if any(file.name not in entries for file in files):
            commit.thin(storage, thinned)
            raise VanishedError(f"{thinned.path} was thinned while it was being completed")

    repair.reserve_name(thinned)
    meter.expect(sum(file.size for file in files))
    with subfolders.writing(storage, thinned.path, [file.name for file in files]):
        copy(source, files, storage, thinned.path, meter)
    # Without the note, files that a power cut took would look like damage.
    storage.sync_dir(thinned.path)
    require_files()
    storage.remove(storage.join(thinned.path, names.THINNED_NOTE))
    require_files()
    # The copy is reported next, so the note must not come back.
    storage.sync_dir(thinned.path)
    return sum(file.size for file in files)


def _copy_extras(source: Committed, storage: Storage, directory: str, meter: Meter, copy: CopyFiles) -> None:
    with subfolders.writing(storage, directory, [file.name for file in source.manifest.extras]):
        for file in source.manifest.extras:
            try:
                (copy if file.name in source.part.absent else copy_files)(source, [file], storage, directory, meter)
            except (DamageError, VanishedError, OnAnotherNodeError) as damage:
                if not inspect(source.storage, source.path).has_place:
                    raise
                warn(f"{source.path} is copied without a damaged one of its extras ({damage})")
