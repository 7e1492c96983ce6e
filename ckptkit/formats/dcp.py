"""torch.distributed.checkpoint's `.metadata`: where each item lies in the `.distcp` files."""

from typing import NamedTuple

from ckptkit.errors import FormatError
from ckptkit.formats import pickles
from ckptkit.formats.bounded_json import is_count
from ckptkit.formats.seal import is_inside

METADATA = ".metadata"
MAX_SIZE = 1 << 30


class Range(NamedTuple):
    name: str
    file: str
    start: int
    size: int
    is_transformed: bool


def parse(data: bytes) -> list[Range]:
    try:
        ranges = []
        for index, place in pickles.contents(pickles.trace(data))["storage_data"].items:
            info = pickles.contents(place)
            where = info["relative_path"], info["offset"], info["length"]
            if not (is_inside(where[0]) and is_count(where[1]) and is_count(where[2])):
                raise ValueError
            ranges.append(Range(pickles.contents(index)["fqn"][:], *where, "transform_descriptors" in info))
    except pickles.NONSENSE:
        raise FormatError("cut short or altered" if data else "the file is empty") from None
    return ranges
