"""ckptkit.seal.json: checksums for a folder that another tool wrote."""

from dataclasses import dataclass
from datetime import datetime

from ckptkit.errors import FormatError
from ckptkit.run.formats import bounded_json, manifest
from ckptkit.run.formats.bounded_json import field
from ckptkit.run.formats.manifest import FileRecord
from ckptkit.run.formats.manifest import is_inside as is_inside
from ckptkit.storage import BLOCK_SIZE

NAME = "ckptkit.seal.json"


@dataclass(frozen=True)
class Seal:
    """Files go by their paths within the folder, with "/"."""

    created: datetime
    files: tuple[FileRecord, ...]
    has_nan: bool = False
    weights_only: bool = False
    block_size: int = BLOCK_SIZE


def dump(seal: Seal) -> bytes:
    body = {
        "format": 1,
        "created": seal.created.isoformat(),
        "has_nan": seal.has_nan,
        "weights_only": seal.weights_only,
        "hash": manifest.HASH,
        "block_size": seal.block_size,
        "files": {file.name: {"size": file.size, "blocks": file.blocks} for file in seal.files},
    }
    return manifest.seal(bounded_json.dump(body))


def parse(data: bytes) -> Seal:
    body, block_size = manifest.open_envelope(data)
    listed = field(body, "files", dict)
    if not all(map(is_inside, listed)):
        raise FormatError("it names a file outside its folder")
    files = (
        FileRecord(name, "weights", *manifest.parse_blocks(name, each, block_size)) for name, each in listed.items()
    )
    created = manifest.parse_time(field(body, "created", str))
    return Seal(created, tuple(files), field(body, "has_nan", bool), field(body, "weights_only", bool), block_size)
