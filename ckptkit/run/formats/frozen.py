"""The manifest's record of the frozen tensors that a checkpoint leaves out."""

import json
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import xxhash

from ckptkit.errors import FormatError
from ckptkit.run.formats import bounded_json
from ckptkit.run.formats.bounded_json import field, is_count
from ckptkit.run.formats.safetensors import ITEM_SIZES, is_shape
from ckptkit.run.formats.shards import Box, tiles

COPY_NAME = re.compile(r"frozen-[0-9a-f]{16}")


class FrozenTensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    checksums: dict[Box, str]
    """The XXH3-64 of each part's bytes, as the ranks held them. A plain tensor has one part."""
    is_copied: bool
    """Whether the shared copy has it."""


@dataclass(frozen=True)
class LeftOut:
    tensors: dict[str, FrozenTensor]
    copy: str | None
    """The name of the shared copy's directory, which lies beside the checkpoint."""


def name_for(tensors: dict[str, FrozenTensor]) -> str:
    """The name of a shared copy of these tensors. Equal contents give equal names."""
    return f"frozen-{xxhash.xxh3_64_hexdigest(bounded_json.dump(dump(LeftOut(tensors, None))))}"


def dump(left_out: LeftOut) -> dict[str, Any]:
    tensors = {
        name: {
            "dtype": each.dtype,
            "shape": each.shape,
            "parts": [[*box, checksum] for box, checksum in each.checksums.items()],
            "copied": each.is_copied,
        }
        for name, each in left_out.tensors.items()
    }
    return {"copy": left_out.copy, "tensors": tensors}


def parse(entry: Any) -> LeftOut:
    tensors = dict(_parse_tensors(json.dumps(field(entry, "tensors", dict))))
    copy = None if entry.get("copy") is None else field(entry, "copy", str)
    if copy is not None and not COPY_NAME.fullmatch(copy):
        raise FormatError("it names an impossible shared copy")
    return LeftOut(tensors, copy)


@lru_cache(maxsize=1)
def _parse_tensors(text: str) -> dict[str, FrozenTensor]:
    """Every manifest of a run has the same ones, and a small save reads five manifests."""
    return {name: _parse_tensor(each) for name, each in json.loads(text).items()}


def _parse_tensor(entry: Any) -> FrozenTensor:
    dtype, shape, checksums = field(entry, "dtype", str), field(entry, "shape", list), {}
    for part in field(entry, "parts", list):
        sides = part[:2] if type(part) is list and len(part) == 3 else [None]
        if not all(type(side) is list and len(side) == len(shape) and all(map(is_count, side)) for side in sides):
            raise FormatError("a frozen tensor has an invalid part")
        checksums[Box(tuple(part[0]), tuple(part[1]))] = str(part[2])
    if dtype not in ITEM_SIZES or not is_shape(shape) or not tiles(checksums, shape):
        raise FormatError("a frozen tensor has an invalid type or shape")
    return FrozenTensor(dtype, tuple(shape), checksums, field(entry, "copied", bool))
