"""Copying one checkpoint to another place: every block checked, and committed there like a save."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from ckptkit.catalog import commit, extras, names, shared_copy
from ckptkit.catalog.checked import open_file
from ckptkit.catalog.choice import VanishedError, read_record
from ckptkit.catalog.inventory import tidy
from ckptkit.catalog.records import Committed, Record, inspect, is_usable, read_manifest_bytes
from ckptkit.catalog.run import Run
from ckptkit.catalog.verification import check_files
from ckptkit.errors import DamageError, DirectoryInUseError, FormatError, warn
from ckptkit.formats import manifest
from ckptkit.formats.manifest import FileRecord
from ckptkit.progress import Meter
from ckptkit.storage import BLOCK_SIZE, Storage
from ckptkit.storage.parallel import for_each

_MOST_THREADS = 12

CopyFiles = Callable[[Committed, list[FileRecord], Storage, str, Meter], None]


def copy_files(source: Committed, files: Iterable[FileRecord], storage: Storage, directory: str, meter: Meter) -> None:
    """Copy some of a checkpoint's files. Damage raises before the file that has it appears."""
    if source.manifest.block_size != BLOCK_SIZE:
        raise FormatError(f"{source.path} has blocks of {source.manifest.block_size:,} bytes, which can't be copied")
    for file in files:
        copy_file(source, file, storage, extras.path_in(storage, directory, file.name), meter)


def is_copy_of(there: Record | None, source: Committed, *, weights_only: bool = False) -> bool:
    """Whether a checkpoint is a copy of `source` that has all that is wanted of it, and no known damage."""
    if there is None or not is_usable(there) or there.manifest.checksum != source.manifest.checksum:
        return False
    return weights_only or len(there.files) >= len(source.files)


def copy_checkpoint(
    source: Committed, run: Run, name: str, meter: Meter, *, weights_only: bool = False, copy: CopyFiles = copy_files
) -> int:
    """Copy what `run` lacks of a checkpoint and of its frozen tensors, and return the bytes copied.

    The caller holds that run's lock. It raises DamageError for damage in the source, and VanishedError if that was
    pruned meanwhile.
    """
    size = 0
    if (frozen := shared_copy.find(source)) is not None:
        name_of_copy = source.storage.split(frozen.path)[1]
        if not is_usable(inspect(run.storage, run.storage.join(run.path, name_of_copy))):
            try:
                if not isinstance(frozen, Committed) or frozen.problems:
                    raise VanishedError(shared_copy.why_unusable(frozen))
                size += read_record(frozen, lambda record: _copy(record, run, name_of_copy, meter, False, copy))
            except (DamageError, VanishedError) as error:  # a resume onto the same base does not need it
                if inspect(source.storage, source.path).has_place:
                    warn(f"{source.path} is copied without its frozen tensors: {error}")
    return size + read_record(source, lambda record: _copy(record, run, name, meter, weights_only, copy))


def _copy(source: Committed, run: Run, name: str, meter: Meter, weights_only: bool, copy: CopyFiles) -> int:
    storage, path = run.storage, run.storage.join(run.path, name)
    if source.problems:
        raise DamageError(*source.problems)
    is_thinned = source.can_be_thinned and (weights_only or names.THINNED_NOTE in source.entries)
    files = source.manifest.files_of("weights") if is_thinned else source.files
    tidy(there := inspect(storage, path))
    if there.error is not None:
        raise there.error
    if is_copy_of(there, source, weights_only=is_thinned):
        return 0
    if is_usable(there):
        if there.manifest.checksum != source.manifest.checksum:
            raise DirectoryInUseError(f"{path} is another checkpoint than {source.path}, under the same name")
        return _make_whole(source, there, meter, copy)
    if there.has_place:
        check_files(source, meter)  # two damaged copies may still make a good one, so one gives way only to a good one
        commit.delete(storage, path)

    data, claim = _manifest_bytes(source), commit.Claim(storage, path)
    meter.expect(sum(file.size for file in files))
    try:
        claim.take(for_a_copy=True)
        copy(source, files, storage, claim.path, meter)
        _copy_extras(source, storage, claim.path, meter)
        is_pinned = names.PINNED_NOTE in source.entries
        for note in [names.THINNED_NOTE] * is_thinned + [names.PINNED_NOTE] * is_pinned:
            with suppress(FileExistsError):
                storage.create_exclusive(storage.join(claim.path, note), b"")
        claim.commit(data)
    except BaseException:
        claim.abandon()
        raise
    return sum(file.size for file in (*files, *source.manifest.extras))


def _make_whole(source: Committed, thinned: Committed, meter: Meter, copy: CopyFiles) -> int:
    """Give a weights-only copy the rest of its files. Until its note goes, they count for nothing."""
    storage, files = thinned.storage, source.manifest.files_of("state")
    meter.expect(sum(file.size for file in files))
    copy(source, files, storage, thinned.path, meter)
    # Without the note, files that a power cut took would look like damage.
    storage.sync_dir(thinned.path)
    storage.remove(storage.join(thinned.path, names.THINNED_NOTE))
    # The copy is reported next, so the note must not come back.
    storage.sync_dir(thinned.path)
    return sum(file.size for file in files)


def _copy_extras(source: Committed, storage: Storage, directory: str, meter: Meter) -> None:
    with extras.writing(storage, directory, [file.name for file in source.manifest.extras]):
        for file in source.manifest.extras:
            try:
                copy_file(source, file, storage, extras.path_in(storage, directory, file.name), meter)
            except DamageError as damage:
                if not inspect(source.storage, source.path).has_place:
                    raise
                warn(f"{source.path} is copied without a damaged one of its extras ({damage})")


def copy_file(source: Committed, file: FileRecord, storage: Storage, path: str, meter: Meter) -> None:
    """Copy one of a checkpoint's files. Damage raises before the copy appears."""

    def copy_block(index: int, buffer: memoryview) -> None:
        block = checked.read_block(index, buffer)
        writer.write_block(index * BLOCK_SIZE, block)
        meter.advance(len(block))

    with (
        open_file(source, file) as checked,
        storage.create(path, file.size) as writer,
    ):
        # A sequential writer takes one thread. Any other is kept as busy as the slower side needs.
        threads = writer.threads if writer.threads == 1 else max(writer.threads, min(checked.threads, _MOST_THREADS))
        for_each(range(len(file.blocks)), copy_block, checked.buffer_size, threads)


def _manifest_bytes(source: Committed) -> bytes:
    """The manifest's bytes, unchanged, so that both copies have one checksum whichever format wrote them."""
    with suppress(FileNotFoundError, FormatError):
        data = read_manifest_bytes(source.storage, source.path)
        if manifest.parse(data).checksum == source.manifest.checksum:
            return data
    raise VanishedError(f"{source.path} was pruned while it was being read")
