"""The members of an uncompressed tar archive, which has no checksums for their bytes."""

import io
import tarfile
from typing import NamedTuple

from ckptkit.errors import FormatError
from ckptkit.run.formats.bounded_json import LimitError
from ckptkit.storage.base import Reader, read_bytes
from ckptkit.storage.streams import ReadStream

MAX_MEMBERS = 10_000

_END_MARKER = bytes(2 * tarfile.BLOCKSIZE)
_LONGEST_HEADER = 1 << 16
_ALTERED = (tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError)


class Member(NamedTuple):
    start: int
    size: int


def is_tar(opening: bytes) -> bool:
    return opening[257:262] == b"ustar"


def first_name(opening: bytes) -> str | None:
    """The name of the first member, from the first few blocks of the file."""
    try:
        with tarfile.TarFile(fileobj=_HeaderStream(io.BytesIO(opening))) as archive:
            member = archive.next()
            return member.name if member else None
    except (*_ALTERED, FormatError):
        return None


def read_members(reader: Reader) -> dict[str, Member]:
    """The members by name. It raises FormatError unless the archive is whole up to its end marker."""
    members: dict[str, Member] = {}
    end = 0
    try:
        with tarfile.TarFile(fileobj=_HeaderStream(ReadStream(reader))) as archive:
            for count, member in enumerate(archive, 1):
                if count > MAX_MEMBERS:
                    raise LimitError(f"it is a tar archive with more members than the limit of {MAX_MEMBERS:,}")
                if (end := archive.offset) > reader.size:
                    raise FormatError(f"cut short by at least {end + len(_END_MARKER) - reader.size:,} bytes")
                members[member.name] = Member(member.offset_data, max(0, min(member.size, end - member.offset_data)))
    except _ALTERED:
        raise FormatError("cut short or altered in the header of a member") from None
    # tarfile takes a header that is cut or garbled for the end of the archive.
    if read_bytes(reader, end, len(_END_MARKER)) != _END_MARKER or reader.size % tarfile.BLOCKSIZE:
        raise FormatError("cut short or altered: the archive does not end as a tar archive does")
    return members


class _HeaderStream(io.BufferedReader):
    """Keeps tarfile from allocating whatever size a garbled header claims."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= _LONGEST_HEADER:
            raise FormatError("the header of a member is altered")
        return super().read(size)
