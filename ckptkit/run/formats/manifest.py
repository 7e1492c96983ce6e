"""manifest.json: the commit record of a checkpoint."""

import dataclasses
import math
import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

import xxhash

from ckptkit.errors import CheckpointError, FormatError, abbreviate
from ckptkit.run.formats import bounded_json, frozen, infinities, lineage, shards, tool_paths
from ckptkit.run.formats.bounded_json import count, field
from ckptkit.run.formats.frozen import LeftOut
from ckptkit.run.formats.infinities import Infinities
from ckptkit.run.formats.lineage import Lineage
from ckptkit.run.formats.shards import ShardGroup
from ckptkit.storage import BLOCK_SIZE

FORMAT_VERSION = 2
FEATURES = frozenset({"files", "framework", "frozen", "gradients", "instances", "packed-lists", "tensor-subclasses"})
"""What a manifest may list under `requires`."""
MAX_SIZE = 128 << 20
HASH = "xxh3-64"
EXTRAS = "extras/"

Role = Literal["weights", "state", "extras"]

# The envelope is the same in every version, so damage is never mistaken for a newer format.
OPENING, _MIDDLE, _CLOSING = b'{"ckptkit":"', b'","manifest":', b"}\n"
_BODY_START = len(OPENING) + 32 + len(_MIDDLE)
_PLAIN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,199}")
_BLOCKS = re.compile(r"(?:[0-9a-f]{16}(?::[0-9a-f]+)? )*")
_LARGEST_BLOCK = 64 << 20


class NewerFormatError(CheckpointError):
    """An intact checkpoint that a later release wrote."""


@dataclass(frozen=True)
class FileRecord:
    name: str
    role: Role
    size: int
    blocks: tuple[str, ...]
    rank: int | None = None
    """Whose shards and own state it holds. None for a file that serves all ranks."""
    entry: str | None = None
    """The entry of the state for which another tool wrote it. Its name is then a path within the checkpoint."""

    @property
    def holds_tensors(self) -> bool:
        return self.role != "extras" and self.entry is None and self.name.endswith((".safetensors", ".tensors"))

    @property
    def is_editable(self) -> bool:
        """Whether it is one of a framework's settings, which a person may change and `seal --force` then accepts."""
        return self.entry in tool_paths.FRAMEWORKS and self.name.endswith(".json") and "/" not in self.name


@dataclass(frozen=True)
class Manifest:
    step: int
    created: datetime
    metrics: dict[str, float]
    has_nan: bool
    """Also true of an overflow: a parameter has gained an infinity, and the optimizer's state has one too."""
    weights_entry: str | None
    world_size: int
    versions: dict[str, str]
    files: tuple[FileRecord, ...]
    block_size: int = BLOCK_SIZE
    shards: tuple[ShardGroup, ...] = ()
    per_rank: tuple[str, ...] = ()
    """The entries that differed between ranks."""
    best: tuple[tuple[str, str], ...] = ()
    """The metric and mode of each of the writer's Best rules."""
    rank_specific: tuple[str, ...] | None = None
    """Those of `per_rank` whose ranks can't be put together as one model. Format 1 does not say."""
    has_common_generator: bool | None = None
    """Whether all ranks' accelerators had the same random state. None if there was nothing to compare."""
    requires: tuple[str, ...] = ()
    """The features that a reader must know."""
    lineage: Lineage | None = None
    """None in format 1."""
    info: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    extras: tuple[FileRecord, ...] = ()
    """The user's own files, by their paths within the checkpoint. No restore needs them."""
    tool_entries: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    """The entries that other tools wrote, each with the paths of its empty folders. `files` has their files."""
    left_out: LeftOut | None = None
    infinities: Infinities | None = None
    """None if the writer did not count them."""
    checksum: str = ""
    """Of the manifest's own bytes, once it has been read. Copies of one checkpoint have the same."""

    def files_of(self, role: Role) -> list[FileRecord]:
        return [file for file in self.files if file.role == role]


def metrics_to_json(metrics: dict[str, float]) -> dict[str, float | str]:
    return {name: value if math.isfinite(value) else str(value) for name, value in metrics.items()}


def dump(manifest: Manifest) -> bytes:
    body = {
        "format": FORMAT_VERSION,
        "requires": manifest.requires,
        "lineage": manifest.lineage and lineage.dump(manifest.lineage),
        "step": manifest.step,
        "created": manifest.created.isoformat(),
        "metrics": metrics_to_json(manifest.metrics),
        "has_nan": manifest.has_nan,
        "infinities": manifest.infinities and infinities.dump(manifest.infinities),
        "weights_entry": manifest.weights_entry,
        "world_size": manifest.world_size,
        "versions": manifest.versions,
        "hash": HASH,
        "block_size": manifest.block_size,
        "files": {file.name: _dump_file(file) for file in manifest.files},
        "shards": list(map(shards.dump, manifest.shards)),
        "per_rank": manifest.per_rank,
        "rank_specific": manifest.rank_specific or (),
        "has_common_generator": manifest.has_common_generator,
        "info": manifest.info,
        "extras": {
            file.name.removeprefix(EXTRAS): {"size": file.size, "blocks": file.blocks} for file in manifest.extras
        },
        "frozen": manifest.left_out and frozen.dump(manifest.left_out),
        "best": dict(manifest.best),
    }
    if manifest.tool_entries:
        body["tool_entries"] = {entry: {"empty_folders": paths} for entry, paths in manifest.tool_entries.items()}
    return seal(bounded_json.dump(body))


def seal(body: bytes) -> bytes:
    return OPENING + xxhash.xxh3_128_hexdigest(body).encode() + _MIDDLE + body + _CLOSING


def unseal(data: bytes) -> bytes:
    """The body that `seal` was given, once its checksum is known to be right."""
    bounded_json.check_size(len(data), MAX_SIZE)
    raw = data[_BODY_START : -len(_CLOSING)]
    if data != seal(raw):
        if not data.startswith(OPENING):
            raise FormatError("not a ckptkit manifest" if data else "the file is empty")
        raise FormatError("its checksum does not match: the file is cut short or altered")
    return raw


def open_envelope(data: bytes) -> tuple[dict[str, Any], int]:
    """The body and its block size, once its checksum, version and hash are known to be right."""
    body = bounded_json.parse_object(unseal(data), MAX_SIZE)
    version = count(body, "format")
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"it has format version {version}, and this ckptkit reads up to {FORMAT_VERSION}: upgrade ckptkit"
        )
    if unknown := sorted(set(map(str, _optional(body, "requires", list))) - FEATURES):
        raise NewerFormatError(f"it needs features that this ckptkit lacks ({abbreviate(unknown)}): upgrade ckptkit")
    block_size = count(body, "block_size")
    if version < 1 or body.get("hash") != HASH or block_size % 4096 or not 0 < block_size <= _LARGEST_BLOCK:
        raise FormatError("unknown format version, hash or block size")
    return body, block_size


def parse(data: bytes) -> Manifest:
    body, block_size = open_envelope(data)
    manifest = Manifest(
        step=count(body, "step"),
        created=parse_time(field(body, "created", str)),
        metrics=parse_metrics(body),
        has_nan=field(body, "has_nan", bool),
        weights_entry=None if body.get("weights_entry") is None else field(body, "weights_entry", str),
        world_size=count(body, "world_size"),
        versions=field(body, "versions", dict),
        files=tuple(_parse_file(name, file, block_size) for name, file in field(body, "files", dict).items()),
        block_size=block_size,
        shards=tuple(map(shards.parse, field(body, "shards", list))),
        per_rank=tuple(map(str, field(body, "per_rank", list))),
        best=tuple(each for each in _optional(body, "best", dict).items() if each[1] in ("min", "max")),
        rank_specific=tuple(map(str, field(body, "rank_specific", list))) if "rank_specific" in body else None,
        has_common_generator=None if (common := body.get("has_common_generator")) is None else bool(common),
        requires=tuple(_optional(body, "requires", list)),
        lineage=None if body.get("lineage") is None else lineage.parse(body["lineage"]),
        info=_optional(body, "info", dict),
        extras=tuple(_parse_extra(name, file, block_size) for name, file in _optional(body, "extras", dict).items()),
        tool_entries={
            entry: _parse_folders(entry, record) for entry, record in _optional(body, "tool_entries", dict).items()
        },
        left_out=None if body.get("frozen") is None else frozen.parse(body["frozen"]),
        infinities=None if body.get("infinities") is None else infinities.parse(body["infinities"]),
        checksum=data[len(OPENING) : len(OPENING) + 32].decode(),
    )
    has_weights = any(file.holds_tensors or file.entry is not None for file in manifest.files_of("weights"))
    state_files = manifest.files_of("state")
    lacks_tree = state_files and all(file.holds_tensors or file.entry is not None for file in state_files)
    has_tools_files = {file.entry for file in manifest.files} - {None} == manifest.tool_entries.keys()
    if not (manifest.files and has_tools_files) or lacks_tree or has_weights != (manifest.weights_entry is not None):
        raise FormatError("it does not list the files that it should")
    if sum(group.size for group in manifest.shards) > sum(file.size for file in manifest.files):
        raise FormatError("its shards are larger than its files")  # a reader allocates for them before it reads
    return manifest


def _optional(body: dict[str, Any], key: str, kind: type) -> Any:
    return field(body, key, kind) if key in body else kind()


def _dump_file(file: FileRecord) -> dict[str, Any]:
    owner = {key: value for key, value in {"rank": file.rank, "entry": file.entry}.items() if value is not None}
    return {"role": file.role, **owner, "size": file.size, "blocks": file.blocks}


def _parse_file(name: str, record: Any, block_size: int) -> FileRecord:
    entry = field(record, "entry", str) if type(record) is dict and "entry" in record else None
    if not (_PLAIN_NAME.fullmatch(name) if entry is None else tool_paths.is_within(entry, name)):
        raise FormatError(f"{name[:200]!r} is not a plain file name")
    role, (size, blocks) = field(record, "role", str), parse_blocks(name, record, block_size)
    if role not in ("weights", "state") or (entry is None and not size):
        raise FormatError(f"{name} has an unknown role, or is empty")
    return FileRecord(name, role, size, blocks, count(record, "rank") if "rank" in record else None, entry)


def _parse_folders(entry: str, record: Any) -> tuple[str, ...]:
    paths = tuple(field(record, "empty_folders", list))
    if not all(tool_paths.is_within(entry, path) for path in paths):
        raise FormatError("it names a folder outside its directory")
    return paths


def is_inside(path: Any) -> bool:
    """Whether it is a relative path that cannot lead out of its folder."""
    parts = path.split("/") if type(path) is str else [""]
    return not any(part in ("", ".", "..") or "\\" in part or "\0" in part or part[1:] == ":" for part in parts)


def _parse_extra(name: str, record: Any, block_size: int) -> FileRecord:
    if not is_inside(name):
        raise FormatError("it names an extra file outside its directory")
    return FileRecord(EXTRAS + name, "extras", *parse_blocks(name, record, block_size))


def parse_blocks(name: str, record: Any, block_size: int) -> tuple[int, tuple[str, ...]]:
    size, blocks = count(record, "size"), field(record, "blocks", list)
    # One match for all, since a thousand ranks have a few hundred thousand blocks.
    joined = " ".join([*blocks, ""]) if set(map(type, blocks)) <= {str} else "?"
    well_formed = joined.count(" ") == len(blocks) and _BLOCKS.fullmatch(joined)
    if not well_formed or len(blocks) != -(-size // block_size):
        raise FormatError(f"the checksums of {name} do not cover it")
    return size, tuple(blocks)


def parse_time(text: str) -> datetime:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        time = None
    if time is None or time.tzinfo is None:
        raise FormatError("'created' is not a time with a zone")
    return time


def parse_metrics(body: Any) -> dict[str, float]:
    return {name: _parse_metric(name, value) for name, value in field(body, "metrics", dict).items()}


def _parse_metric(name: str, value: Any) -> float:
    if type(value) is float or (type(value) is int and abs(value) < 2**1023):
        return value
    if value in ("nan", "inf", "-inf"):
        return float(value)
    raise FormatError(f"metric {name[:200]!r} is not a number")
