"""One entry's files in a checkpoint as a read-only place, so that any format's reader gets only checked bytes."""

import errno
import posixpath
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from ckptkit.errors import DamageError
from ckptkit.run.checked import CheckedFile, open_file
from ckptkit.run.formats import tool_paths
from ckptkit.run.formats.manifest import FileRecord
from ckptkit.run.records import Committed
from ckptkit.storage import Entry, Reader, Storage
from ckptkit.storage.system import aligned_buffer


class CheckedView(Storage):
    """The folder `root` has the files under the names that the tool gave them, as the manifest lists them."""

    def __init__(self, record: Committed, entry: str) -> None:
        self.root = f"{record.path}/{tool_paths.folder_of(entry)}"
        self.files: dict[str, FileRecord] = {}
        """By their paths in this view."""
        self.damage: DamageError | None = None
        """The damage that a read has met. A format's reader may take it for a fault of the file's own."""
        self._record = record
        self._folders: dict[str, dict[str, Entry]] = {}
        for file in record.files:
            if file.entry == entry:
                path, parts = self.root, tool_paths.original_parts(file.name)
                for depth, name in enumerate(parts, 1):
                    found = Entry(file.size) if depth == len(parts) else Entry(None, is_dir=True)
                    self._folders.setdefault(path, {})[name] = found
                    path = self.join(path, name)
                self.files[path] = file

    def join(self, directory: str, name: str) -> str:
        return f"{directory}/{name}"

    def split(self, path: str) -> tuple[str, str]:
        return posixpath.split(path)

    def resolve(self, path: str) -> str:
        return path

    def stat(self, path: str) -> Entry:
        return Entry(None, is_dir=True) if path in self._folders else Entry(self._file(path).size)

    def names(self, directory: str) -> list[str]:
        return list(self.entries(directory))

    def entries(self, directory: str) -> dict[str, Entry]:
        return dict(self._folders.get(directory, {}))

    @contextmanager
    def open(self, path: str, *, once: bool = False) -> Iterator[Reader]:
        with self.noting_damage(), open_file(self._record, self._file(path)) as checked:
            yield _CheckedReader(checked, self)

    @contextmanager
    def noting_damage(self) -> Iterator[None]:
        try:
            yield
        except DamageError as damage:
            self.damage = damage
            raise

    def _file(self, path: str) -> FileRecord:
        if path not in self.files:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", path)
        return self.files[path]

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise OSError(errno.EROFS, "A checkpoint cannot be changed", self.root)

    create = create_exclusive = duplicate = rename = remove = make_dir = remove_dir = _refuse
    sync_dir = remove_abandoned = free_space = lock = _refuse


class _CheckedReader:
    """Reads any range of a file. It keeps the latest block, since formats make many small reads."""

    threads = 1

    def __init__(self, file: CheckedFile, view: CheckedView) -> None:
        self.size = file.record.size
        self._file, self._view, self._turn = file, view, threading.Lock()
        self._buffer: memoryview | None = None
        self._latest: tuple[int, memoryview] | None = None

    def read_into(self, offset: int, buffer: memoryview) -> int:
        done, wanted = 0, max(0, min(len(buffer), self.size - offset))
        with self._turn, self._view.noting_damage():
            while done < wanted:
                index, start = divmod(offset + done, self._file.block_size)
                piece = self._block(index)[start : start + wanted - done]
                buffer[done : done + len(piece)] = piece
                done += len(piece)
        return done

    def _block(self, index: int) -> memoryview:
        if self._latest is None or self._latest[0] != index:
            self._buffer, self._latest = self._buffer or aligned_buffer(self._file.buffer_size), None
            self._latest = index, self._file.read_block(index, self._buffer)
        return self._latest[1]
