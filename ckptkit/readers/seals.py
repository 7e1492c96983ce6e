"""Recording the checksums of another tool's folder, and holding the folder to them."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timezone

from ckptkit.errors import CheckpointError, DamageError, FormatError, Problem, warn
from ckptkit.readers.scope import Scope
from ckptkit.readers.tools import json_files
from ckptkit.readers.tools.interface import FolderFormat, identify
from ckptkit.readers.tools.items import WEIGHTS_ONLY, Item
from ckptkit.readers.tools.listing import File, Folder
from ckptkit.readers.tools.trainer_parts import only_for_resume
from ckptkit.run import commit, names
from ckptkit.run.checked import CheckedFile
from ckptkit.run.formats import bounded_json, checksums, manifest, safetensors, seal
from ckptkit.run.formats.manifest import FileRecord, NewerFormatError
from ckptkit.run.formats.seal import Seal
from ckptkit.run.records import size_problem
from ckptkit.run.verification import check_blocks
from ckptkit.storage import BLOCK_SIZE, Storage
from ckptkit.storage.parallel import for_each
from ckptkit.storage.temporary import is_temporary

_LEVELS_SEARCHED = 3
_TEXT_ENDINGS = (".json", ".txt", ".md", ".yaml", ".yml", ".jinja", ".py")


def make_seal(scope: Scope, path: str, *, has_nan: bool = False) -> Seal:
    """Make the folder durable, and then record its checksums, in place of any earlier seal."""
    storage = scope.storage
    storage.remove_abandoned(path)
    with scope.session() as session:
        files = {
            name: file
            for name, file in sorted(_files_below(Folder(session, path)), key=lambda each: each[0].split("/"))
            if name not in (seal.NAME, names.DAMAGED_NOTE, names.THINNED_NOTE) and not is_temporary(name)
        }
        if odd := [name for name in files if not seal.is_inside(name)]:
            raise CheckpointError(f"cannot seal {path}: the name {odd[0]!r} would mean another file on Windows")
        scope.meter.expect(sum(file.entry.size or 0 for file in files.values()))
        records = tuple(describe_file(file, name) for name, file in files.items())
    for directory in {name[:end] for name in files for end, character in enumerate(name) if character == "/"}:
        storage.sync_dir(scope.below(path, directory))  # the folder's own names are synced with the seal's
    made = Seal(datetime.now(timezone.utc), records, has_nan)
    write_seal(storage, path, made)
    commit.note_damage(storage, path, None)
    commit.sync_ancestors(storage, path)
    return made


def write_seal(storage: Storage, path: str, made: Seal) -> None:
    storage.write_bytes(storage.join(path, seal.NAME), seal.dump(made))
    storage.sync_dir(path)  # the caller may delete other files on the strength of this seal


def read_seal(storage: Storage, path: str) -> Seal:
    """The seal of a folder, without the files that thinning has taken since."""
    with storage.open(storage.join(path, seal.NAME)) as reader:
        sealed = seal.parse(bounded_json.read_within(reader, manifest.MAX_SIZE))
    if names.THINNED_NOTE not in storage.names(path):
        return sealed
    gone = only_for_resume([file.name for file in sealed.files])
    return replace(sealed, files=tuple(file for file in sealed.files if file.name not in gone), weights_only=True)


def sealed_names(scope: Scope, folder: Folder) -> set[str]:
    """The entries of a sealed folder that its seal covers. All of them, if the seal cannot be read."""
    try:
        return {file.name.partition("/")[0] for file in read_seal(scope.storage, folder.path).files}
    except (FormatError, NewerFormatError):
        return set(folder.entries)


def check_sealed(scope: Scope, found: FolderFormat) -> Item:
    """Check a sealed folder.

    The seal alone decides whether it is intact, and its format whether a resume can use it.
    """
    path = found.place.path
    try:
        sealed = read_seal(scope.storage, path)
    except FormatError as error:
        return found.item("damaged", (Problem(seal.NAME, str(error)),))
    except NewerFormatError as error:
        return found.item("unreadable", note=str(error))
    if problems := tuple(problem for file in sealed.files for problem in _check(scope, path, file, sealed.block_size)):
        return found.item("damaged", problems)
    with replace(scope, quick=True).session() as session:
        unsealed = identify(Folder(session, path))
        facts = unsealed.check() if unsealed.is_checkpoint else found.item("ok")
    is_weights_only = sealed.weights_only or (facts.lacks_state and facts.is_sound)
    was_damaged = bool(facts.problems) and not is_weights_only
    notes = {WEIGHTS_ONLY: is_weights_only, "has NaN": sealed.has_nan, "but was damaged already": was_damaged}
    return replace(
        facts,
        status="unchecked" if scope.quick else "ok",
        problems=(),
        note=", ".join(["sealed", *(note for note, applies in notes.items() if applies)]),
        lacks_state=is_weights_only or was_damaged,
        has_nan=sealed.has_nan,
    )


def hold_to_seals(scope: Scope, files: Iterable[File]) -> None:
    """Raise DamageError if a seal, in a file's folder or shortly above it, has other checksums for the file."""
    seals: dict[str, tuple[dict[str, FileRecord], int]] = {}
    problems = []
    for file in files:
        folder, name = file.parent, file.name
        for _ in range(_LEVELS_SEARCHED):
            if folder.path not in seals:
                seals[folder.path] = _records_of_seal(scope.storage, folder.path)
            records, block_size = seals[folder.path]
            if name in records:
                problems += _check(scope, folder.path, records[name], block_size)
                break
            folder, name = folder.parent, f"{folder.name}/{name}"
    if problems:
        raise DamageError(*problems)


def _records_of_seal(storage: Storage, path: str) -> tuple[dict[str, FileRecord], int]:
    """The files that the folder's seal lists, if it has one, and the size of its blocks."""
    try:
        has_seal = storage.stat(storage.join(path, seal.NAME)).size is not None
    except OSError:  # the folder may be above all that this user may read
        has_seal = False
    if not has_seal:
        return {}, BLOCK_SIZE
    try:
        sealed = read_seal(storage, path)
    except (FormatError, NewerFormatError) as error:  # that says nothing against the files that it lists
        warn(f"the seal in {path} cannot be read ({error}), so its files are not held to it")
        return {}, BLOCK_SIZE
    return {file.name: file for file in sealed.files}, sealed.block_size


def _files_below(top: Folder) -> Iterator[tuple[str, File]]:
    """The regular files by relative path. Hidden folders, such as .git, and links to folders are left out."""
    pending = [("", top)]
    while pending:
        prefix, folder = pending.pop()
        yield from ((prefix + name, folder.file(name)) for name in folder.entries if folder.has_file(name))
        real_folders = (name for name in folder.folder_names if not folder.entries[name].is_link)
        pending += ((f"{prefix}{name}/", folder.folder(name)) for name in real_folders)


def describe_file(file: File, name: str) -> FileRecord:
    def describe(start: int, buffer: memoryview) -> None:
        block = buffer[: reader.size - start]
        if reader.read_into(start, block) != len(block):
            raise CheckpointError(f"{file.path} is still being written")
        blocks[start] = checksums.describe(block, list(header.pieces(start, start + len(block))) if header else ())
        file.session.meter.advance(len(block))

    blocks: dict[int, str] = {}
    storage = file.session.storage
    storage.sync_file(file.path)
    with storage.open(file.path, once=True) as reader:
        header, starts = None, range(0, reader.size, BLOCK_SIZE)
        with suppress(FormatError):
            header = safetensors.read_header(reader) if safetensors.is_safetensors(reader) else None
        for_each(starts, describe, min(BLOCK_SIZE, reader.size), reader.threads)
        return FileRecord(name, "weights", reader.size, tuple(map(blocks.__getitem__, starts)))


def _check(scope: Scope, folder: str, file: FileRecord, block_size: int) -> list[Problem]:
    path = scope.below(folder, file.name)
    try:
        if problem := size_problem(file, size := scope.storage.stat(path).size):
            return [
                _as_edit(scope, folder, problem, is_resized=True)
                if size and file.name.endswith(_TEXT_ENDINGS)
                else problem
            ]
        with scope.storage.open(path, once=True) as reader:
            problems = [] if scope.quick else check_blocks(CheckedFile(reader, file, block_size), scope.meter)
    except (FileNotFoundError, NotADirectoryError):
        return [Problem(file.name, "the file is missing")]
    if problems and file.name.endswith(_TEXT_ENDINGS):
        return [_as_edit(scope, folder, problems[0], is_resized=False)]
    if problems and not problems[-1].tensors:  # a torch file's own CRCs can name the tensor
        with scope.session() as session:
            found = identify(session.place(path))
            named = found.check().problems if found.kind in ("torch", "lightning") else ()
        return [replace(problem, file=file.name) for problem in named] or problems
    return problems


def _as_edit(scope: Scope, folder: str, problem: Problem, *, is_resized: bool) -> Problem:
    """The problem of a text file that differs from its seal, in words that allow for a person's having edited it."""
    cause = f"if it was edited on purpose, run `ckptkit seal --force {folder}`"
    try:
        with scope.session() as session:
            if problem.file.endswith(".json"):
                json_files.read_object(Folder(session, folder).file(problem.file))
    except FormatError as error:
        if not is_resized:
            return problem  # broken JSON of the same length is no edit
        cause = str(error)
    return replace(problem, message=f"it differs from what was sealed: {cause}")
