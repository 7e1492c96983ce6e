"""Folders that are one checkpoint: torch.distributed.checkpoint's, and any other that is taken as a whole."""

from ckptkit.audit.files import missing_shards, verify_file
from ckptkit.audit.report import Item, combined
from ckptkit.audit.scope import Scope
from ckptkit.audit.torch_files import check_torch_file, is_zip
from ckptkit.catalog.checked import damaged_tensors
from ckptkit.errors import DamageError, FormatError, Problem
from ckptkit.formats import bounded_json, dcp
from ckptkit.storage import Entry
from ckptkit.storage.base import Reader, read_bytes
from ckptkit.storage.streams import SliceReader


def is_dcp(scope: Scope, path: str, entries: dict[str, Entry]) -> bool:
    if any(name.endswith(".distcp") for name in entries):
        return True
    if not entries.get(dcp.METADATA, Entry(None)).size:
        return False
    with scope.storage.open(scope.storage.join(path, dcp.METADATA)) as reader:  # other tools use that name too
        return b"torch.distributed" in read_bytes(reader, 0, 64)


def verify_parts(scope: Scope, path: str, prefix: str = "") -> list[Item]:
    """An item for each checkpoint file in and below a folder. Problems go by paths that start with `prefix`."""
    entries = scope.storage.entries(path)
    if is_dcp(scope, path, entries):
        return [verify_dcp(scope, path, entries, prefix)]
    parts = verify_files(scope, path, [name for name, entry in entries.items() if entry.size is not None], prefix)
    for name, entry in sorted(entries.items()):
        if entry.is_dir and not entry.is_link and not name.startswith("."):
            parts += verify_parts(scope, scope.storage.join(path, name), f"{prefix}{name}/")
    return parts


def verify_files(scope: Scope, directory: str, names: list[str], prefix: str = "") -> list[Item]:
    """An index and its shards make one item."""
    items: list[Item] = []
    covered: set[str] = set()
    for name in sorted(names, key=lambda name: (not name.endswith(".json"), name)):
        if name not in covered and not name.startswith("."):
            item, shards = verify_file(scope, scope.storage.join(directory, name), prefix + name, expected=False)
            items += filter(None, [item])
            covered |= shards
    for problem in missing_shards(sorted(covered.union(names))):
        shown = Problem(prefix + problem.file, problem.message)
        items.append(Item(scope.storage.join(directory, problem.file), "damaged", problems=(shown,), kind="sharded"))
    return items


def verify_dcp(scope: Scope, path: str, entries: dict[str, Entry], prefix: str = "") -> Item:
    # Saved without collectives, each rank has a metadata file of its own.
    indexes = [name for name in entries if name.endswith(dcp.METADATA)]
    problems = [] if indexes else [Problem(dcp.METADATA, "the file is missing, so the save never finished")]
    by_file: dict[str, list[dcp.Range]] = {}
    for name in indexes:
        try:
            with scope.storage.open(scope.storage.join(path, name)) as reader:
                for each in dcp.parse(bounded_json.read_within(reader, dcp.MAX_SIZE)):
                    by_file.setdefault(each.file, []).append(each)
        except FormatError as error:
            problems.append(Problem(name, str(error)))
    parts = []
    for name, ranges in sorted(by_file.items()):
        try:
            with scope.storage.open(scope.below(path, name)) as reader:
                note = _check_ranges(scope, reader, name, ranges)
            parts.append(Item(path, "unchecked" if note else "ok", note=note or ""))
        except FileNotFoundError:
            problems.append(Problem(name, "the file is missing"))
        except DamageError as damage:
            problems += damage.problems
    return combined(path, "dcp", parts, (Problem(prefix + each.file, each.message, each.tensors) for each in problems))


def _check_ranges(scope: Scope, reader: Reader, name: str, ranges: list[dcp.Range]) -> str | None:
    """Each is a file of torch.save's, with CRCs of its own."""
    if (missing := max(each.start + each.size for each in ranges) - reader.size) > 0:
        raise DamageError(Problem(name, f"cut short by {missing:,} bytes"))
    if scope.quick:
        return "only its sizes were checked"
    if any(each.is_transformed for each in ranges) or read_bytes(reader, 8, 1) == b"{":
        return "it is compressed, or holds safetensors, and so has no checksums"
    note, damaged = None, []
    for each in ranges:
        piece = SliceReader(reader, each.start, each.size)
        try:
            note = check_torch_file(piece, name, meter=scope.meter) or note
        except DamageError:
            # A planner of the user's may store bytes of its own.
            if is_zip(piece) or read_bytes(piece, piece.size - min(22, piece.size), 2) in (b"PK", b"\0\0"):
                damaged.append(each.name)
            note = "some of its items have no checksums"
    if damaged:
        raise DamageError(damaged_tensors(name, list(dict.fromkeys(damaged))))
    return note
