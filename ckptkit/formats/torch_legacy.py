"""torch.save's format before zip: five pickles, then each storage's length and bytes."""

import io
from contextlib import suppress

from ckptkit.errors import FormatError
from ckptkit.formats import torch_pickle
from ckptkit.storage.base import Reader, read_bytes
from ckptkit.storage.streams import ReadStream

_MAGIC = 0x1950A86A20F9469CFC6C
_PICKLED_MAGIC = (b"\x8a\x0a" + _MAGIC.to_bytes(10, "little"), b"L%d" % _MAGIC)
_ITEM_SIZES = {
    "ComplexDouble": 16,
    **dict.fromkeys(("Double", "Long", "ComplexFloat"), 8),
    **dict.fromkeys(("Float", "Int", "QInt32"), 4),
    **dict.fromkeys(("Half", "BFloat16", "Short"), 2),
    **dict.fromkeys(("Byte", "Char", "Bool", "QInt8", "QUInt8", "Untyped"), 1),
}


def is_legacy(opening: bytes) -> bool:
    """From the first 512 bytes. The oldest files of all are tar archives."""
    return any(magic in opening[:48] for magic in _PICKLED_MAGIC) or opening[257:262] == b"ustar"


def check_length(reader: Reader) -> None:
    """Raise if the file ends too soon. What can't be followed gets the benefit of the doubt."""
    stream = io.BufferedReader(ReadStream(reader))
    try:
        *_, contents, keys = (torch_pickle.trace(stream) for _ in range(5))
    except torch_pickle.NONSENSE:
        if stream.tell() >= reader.size:
            raise FormatError("cut short before its tensors begin") from None
        return
    end = stream.tell()
    with suppress(*torch_pickle.NONSENSE):
        for key in keys.elements:
            kind = contents.storage_types[key].rpartition(" ")[2].removesuffix("Storage")
            end += 8 + int.from_bytes(read_bytes(reader, end, 8), "little") * _ITEM_SIZES[kind]
            if end > reader.size:
                raise FormatError(f"cut short by at least {end - reader.size:,} bytes")
