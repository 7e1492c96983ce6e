"""The `.metadata` of torch.distributed.checkpoint: its items, and where each lies in the `.distcp` files."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckptkit.errors import FormatError
from ckptkit.readers.tools import impostors, pickles
from ckptkit.readers.tools.lazy_tree import TreeKeys
from ckptkit.readers.tools.listing import File
from ckptkit.readers.tools.pickles import contents
from ckptkit.readers.tools.torch_pickle import as_shape
from ckptkit.run.formats.bounded_json import LimitError, is_count
from ckptkit.run.formats.seal import is_inside
from ckptkit.run.formats.shards import Box
from ckptkit.run.formats.tree import MAX_DEPTH

MAX_SIZE = 1 << 30


class Range(NamedTuple):
    """The bytes of a value, or of one chunk of a tensor. As a rule they are a whole file of torch.save's."""

    item: str
    file: str
    start: int
    size: int
    is_transformed: bool


@dataclass
class DcpItem:
    """One leaf of the saved state. A tensor has a `dtype`; any other value has a single range, with no box."""

    keys: TreeKeys
    dtype: str | None = None
    shape: tuple[int, ...] = ()
    ranges: dict[Box | None, Range] = field(default_factory=dict)


class Metadata(NamedTuple):
    entries: dict[str, DcpItem]
    ranges: list[Range]


def read(file: File) -> Metadata:
    if file.reader.size > MAX_SIZE:
        raise pickles.size_error(MAX_SIZE)
    try:
        return _parse(contents(pickles.trace(file.reader, 0, MAX_SIZE).value))
    except LimitError:
        raise
    except (FormatError, *pickles.NONSENSE):
        raise FormatError(impostors.failed_copy(file) or "cut short or altered") from None


def _parse(metadata: dict[str, Any]) -> Metadata:
    ranges, by_offset = [], {}
    for key, place in dict.items(metadata["storage_data"]):
        index, place = contents(key.value), contents(place)
        name, where = _as_text(index["fqn"]), (place["relative_path"], place["offset"], place["length"])
        if not (is_inside(where[0]) and is_count(where[1]) and is_count(where[2])):
            raise ValueError
        ranges.append(Range(name, *where, bool(place.get("transform_descriptors"))))
        by_offset[name, None if index.get("offset") is None else as_shape(index["offset"])] = ranges[-1]
    paths, entries = contents(metadata.get("planner_data")), {}
    for name, described in dict.items(metadata["state_dict_metadata"]):
        entry = entries[_as_text(name)] = DcpItem(_as_keys(paths.get(name)) or (name,))
        if "chunks" not in (fields := contents(described)):
            entry.ranges = {None: by_offset[name, None]} if (name, None) in by_offset else {}
            continue
        properties = fields["properties"]
        dtype = properties.state[0] if type(properties.state) is tuple else contents(properties)["dtype"]
        entry.dtype, entry.shape = _as_text(dtype).removeprefix("torch.")[:64], as_shape(fields["size"])
        for chunk in map(contents, fields["chunks"]):
            box = Box(as_shape(chunk["offsets"]), as_shape(chunk["sizes"]))
            if all(box.size) and (name, box.offset) in by_offset:
                entry.ranges[box] = by_offset[name, box.offset]
    return Metadata(entries, ranges)


def _as_text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return str(value)


def _as_keys(path: Any) -> TreeKeys:
    """The keys that lead to an item in the state as it was before it was flattened. A planner may record none."""
    is_path = type(path) is tuple and len(path) < MAX_DEPTH and all(type(key) is str or is_count(key) for key in path)
    return path if is_path else ()
