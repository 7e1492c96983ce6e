"""Recording the checksums of another tool's folder, and holding the folder to them."""

from contextlib import suppress
from datetime import datetime, timezone

from ckptkit.audit.files import verify_file
from ckptkit.audit.report import Item, Kind
from ckptkit.audit.scope import Scope
from ckptkit.audit.torch_files import is_safetensors
from ckptkit.catalog import commit, names
from ckptkit.catalog.checked import CheckedFile
from ckptkit.catalog.records import size_problem
from ckptkit.catalog.verification import check_blocks
from ckptkit.errors import CheckpointError, FormatError, Problem
from ckptkit.formats import bounded_json, checksums, manifest, safetensors, seal
from ckptkit.formats.manifest import FileRecord, NewerFormatError
from ckptkit.formats.seal import Seal
from ckptkit.storage import BLOCK_SIZE, Storage
from ckptkit.storage.parallel import for_each
from ckptkit.storage.temporary import is_temporary


def make_seal(scope: Scope, path: str, *, has_nan: bool = False) -> Seal:
    """Make the folder durable, and then record it, in place of any earlier seal."""
    storage = scope.storage
    storage.remove_abandoned(path)
    sizes = {
        name: entry.size or 0
        for name, entry in scope.files_below(path)
        if name not in (seal.NAME, names.DAMAGED_NOTE) and not is_temporary(name)
    }
    if odd := [name for name in sizes if not seal.is_inside(name)]:
        raise CheckpointError(f"cannot seal {path}: the name {odd[0]!r} would mean another file on Windows")
    scope.meter.expect(sum(sizes.values()))
    files = tuple(_describe(scope, scope.below(path, name), name) for name in sizes)
    for directory in {name[:end] for name in sizes for end, character in enumerate(name) if character == "/"}:
        storage.sync_dir(scope.below(path, directory))  # the folder's own names are synced with the seal's
    made = Seal(datetime.now(timezone.utc), files, has_nan)
    write_seal(storage, path, made)
    commit.note_damage(storage, path, None)
    commit.sync_ancestors(storage, path)
    return made


def write_seal(storage: Storage, path: str, made: Seal) -> None:
    storage.write_bytes(storage.join(path, seal.NAME), seal.dump(made))
    storage.sync_dir(path)  # its caller deletes other files on the strength of it


def read_seal(storage: Storage, path: str) -> Seal:
    with storage.open(storage.join(path, seal.NAME)) as reader:
        return seal.parse(bounded_json.read_within(reader, manifest.MAX_SIZE))


def verify_sealed(scope: Scope, path: str, kind: Kind) -> tuple[Item, Seal | None]:
    try:
        sealed = read_seal(scope.storage, path)
    except FormatError as error:
        return Item(path, "damaged", problems=(Problem(seal.NAME, str(error)),), kind=kind), None
    except NewerFormatError as error:
        return Item(path, "unreadable", note=str(error), kind=kind), None
    if problems := tuple(problem for file in sealed.files for problem in _check(scope, path, file, sealed.block_size)):
        return Item(path, "damaged", problems=problems, kind=kind), sealed
    note = "sealed" + ", weights only" * sealed.weights_only + ", has NaN" * sealed.has_nan
    can_resume = not (sealed.weights_only or sealed.has_nan)
    return Item(path, "unchecked" if scope.quick else "ok", note=note, kind=kind, can_resume=can_resume), sealed


def _describe(scope: Scope, path: str, name: str) -> FileRecord:
    def describe(start: int, buffer: memoryview) -> None:
        block = buffer[: reader.size - start]
        if reader.read_into(start, block) != len(block):
            raise CheckpointError(f"{path} is still being written")
        blocks[start] = checksums.describe(block, list(header.pieces(start, start + len(block))) if header else ())
        scope.meter.advance(len(block))

    blocks: dict[int, str] = {}
    scope.storage.sync_file(path)
    with scope.storage.open(path, once=True) as reader:
        header, starts = None, range(0, reader.size, BLOCK_SIZE)
        with suppress(FormatError):
            header = safetensors.read_header(reader) if is_safetensors(reader) else None
        for_each(starts, describe, min(BLOCK_SIZE, reader.size), reader.threads)
        return FileRecord(name, "weights", reader.size, tuple(map(blocks.__getitem__, starts)))


def _check(scope: Scope, folder: str, file: FileRecord, block_size: int) -> list[Problem]:
    path = scope.below(folder, file.name)
    try:
        if problem := size_problem(file, scope.storage.stat(path).size):
            return [problem]
        with scope.storage.open(path, once=True) as reader:
            problems = [] if scope.quick else check_blocks(CheckedFile(reader, file, block_size), scope.meter)
    except (FileNotFoundError, NotADirectoryError):
        return [Problem(file.name, "the file is missing")]
    # A torch file's own CRCs can name the tensor.
    named = verify_file(scope, path, file.name, expected=False)[0] if problems and not problems[-1].tensors else None
    return list(named.problems) if named and named.problems else problems
