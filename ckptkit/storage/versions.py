"""Noticing that another process has written into a file that is being read."""

import os

from ckptkit.storage import system
from ckptkit.storage.base import Reader, read_bytes

_ENDING_SIZE = 64 << 10


class FileVersion:
    """A file as it was when this was made. A store's reader has no descriptor, and notices a new object by itself."""

    def __init__(self, reader: Reader) -> None:
        self._size, status = reader.size, _status(reader)
        self._stamp = status and _stamp(status)
        # Until rclone's cache has uploaded a file, each reader that closes it gives it a new time. So on such a mount
        # a new time counts only with a new ending, which in a torch file lists the checksums of its records.
        self._ending = _ending(reader) if status and system.is_fuse(status.st_dev) else None

    def is_current(self, reader: Reader) -> bool:
        """Whether the file that a reader has open is still this version."""
        if (status := _status(reader)) is None or self._stamp is None:
            return reader.size == self._size
        stamp = _stamp(status)
        if stamp != self._stamp and stamp[:2] == self._stamp[:2] and self._ending and _ending(reader) == self._ending:
            self._stamp = stamp
        return stamp == self._stamp


def _status(reader: Reader) -> os.stat_result | None:
    descriptor = getattr(reader, "fd", None)
    return None if descriptor is None else os.fstat(descriptor)


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _ending(reader: Reader) -> bytes:
    length = min(reader.size, _ENDING_SIZE)
    return read_bytes(reader, reader.size - length, length)
