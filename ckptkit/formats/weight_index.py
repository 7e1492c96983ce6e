"""The Hugging Face index that says which shard holds each tensor."""

import json
import re

from ckptkit.errors import FormatError
from ckptkit.formats import bounded_json
from ckptkit.formats.seal import is_inside
from ckptkit.storage.base import Reader

SUFFIX = ".index.json"
SHARD = re.compile(r"(?P<stem>.+)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})(?P<suffix>\.[a-z]+)")

_MAX_SIZE = 128 << 20


def is_index(opening: bytes) -> bool:
    return opening.lstrip().startswith(b"{") and b'"weight_map"' in opening


def dump(weight_map: dict[str, str], total_size: int) -> bytes:
    return json.dumps({"metadata": {"total_size": total_size}, "weight_map": weight_map}, indent=2).encode()


def read(reader: Reader) -> dict[str, str]:
    document = bounded_json.parse_object(bounded_json.read_within(reader, _MAX_SIZE), _MAX_SIZE)
    weight_map: dict[str, str] = bounded_json.field(document, "weight_map", dict)
    if not all(map(is_inside, weight_map.values())):
        raise FormatError("it names a shard outside its directory")
    return weight_map
