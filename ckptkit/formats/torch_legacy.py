"""torch.save's format before zip: five pickles, then each storage's length and bytes."""

import io
from typing import Any

from ckptkit.errors import FormatError
from ckptkit.formats import pickles
from ckptkit.formats.torch_pickle import as_storage
from ckptkit.storage.base import Reader
from ckptkit.storage.streams import ReadStream

_MAGIC = 0x1950A86A20F9469CFC6C
_PICKLED_MAGIC = (b"\x8a\x0a" + _MAGIC.to_bytes(10, "little"), b"L%d" % _MAGIC)


def starts_with_magic(opening: bytes) -> bool:
    return any(magic in opening[:48] for magic in _PICKLED_MAGIC)


def is_legacy(opening: bytes) -> bool:
    """From the first 512 bytes. The oldest files of all are tar archives."""
    return starts_with_magic(opening) or opening[257:262] == b"ustar"


def read_pickle(reader: Reader) -> Any:
    stream = io.BufferedReader(ReadStream(reader))
    return [pickles.trace(stream) for _ in range(4)][-1]


def check_length(reader: Reader) -> None:
    """Raise if the file ends too soon. What can't be followed gets the benefit of the doubt."""
    stream, persistent = io.BufferedReader(ReadStream(reader)), list[pickles.PickleNode]()
    try:
        for _ in range(5):
            pickles.trace(stream, persistent)
    except pickles.NONSENSE:
        if stream.tell() >= reader.size:
            raise FormatError("cut short before its tensors begin") from None
        return
    sizes = {storage.key: 8 + storage.size for storage in map(as_storage, persistent) if storage}
    if (missing := stream.tell() + sum(sizes.values()) - reader.size) > 0:
        raise FormatError(f"cut short by {missing:,} bytes")
