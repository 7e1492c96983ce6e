"""Readers for any number of files, of which only a few are open at a time."""

import threading
from contextlib import ExitStack
from dataclasses import dataclass

from ckptkit.errors import CheckpointError
from ckptkit.storage import Reader, Storage
from ckptkit.storage.versions import FileVersion

_MAX_OPEN_FILES = 32


class FileChangedError(CheckpointError):
    """Another process wrote into a file between its check and the end of its reading."""


@dataclass
class _Handle:
    reader: Reader
    closer: ExitStack
    users: int = 0


class OpenFiles:
    """Keeps the most recently read files open, so that a file is as a rule checked and loaded through one descriptor.

    With `loading`, the bytes are cached for a second pass, and a read raises FileChangedError if its file has changed.
    """

    def __init__(self, storage: Storage, *, loading: bool) -> None:
        self._storage, self._loading = storage, loading
        self._handles: dict[str, _Handle] = {}
        self._lock = threading.Lock()

    def reader(self, path: str) -> Reader:
        return _PooledReader(self, path, self._loading)

    def acquire(self, path: str) -> _Handle:
        """The open file, which stays open until `release`."""
        with self._lock:
            handle = self._handles[path] = self._handles.pop(path) if path in self._handles else self._open(path)
            handle.users += 1
            return handle

    def release(self, handle: _Handle) -> None:
        with self._lock:
            handle.users -= 1

    def close(self) -> None:
        while self._handles:
            self._handles.popitem()[1].closer.close()

    def _open(self, path: str) -> _Handle:
        if len(self._handles) >= _MAX_OPEN_FILES:
            for idle in [name for name, handle in self._handles.items() if not handle.users][:1]:
                self._handles.pop(idle).closer.close()
        # On a store, the cache also joins the many small reads of a header into a few requests.
        once = not (self._loading or self._storage.has_costly_reads)
        closer = ExitStack()
        return _Handle(closer.enter_context(self._storage.open(path, once=once)), closer)


class _PooledReader:
    def __init__(self, files: OpenFiles, path: str, watches_for_change: bool) -> None:
        self._files, self._path = files, path
        handle = files.acquire(path)
        try:
            self.size, self.threads = handle.reader.size, handle.reader.threads
            self._version = FileVersion(handle.reader) if watches_for_change else None
        finally:
            files.release(handle)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        handle = self._files.acquire(self._path)
        try:
            count = handle.reader.read_into(offset, buffer)
            if self._version is None or self._version.is_current(handle.reader):
                return count
        except FileNotFoundError:  # this is how a store reports an object that was replaced
            if self._version is None:
                raise
        finally:
            self._files.release(handle)
        raise FileChangedError(f"{self._path} changed while it was read: another process is writing to it")
