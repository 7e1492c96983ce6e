"""Files and folders as the formats see them: listed once, opened on demand, and never in a way that can hang."""

import errno
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from ckptkit.errors import FormatError
from ckptkit.readers.tools import file_names
from ckptkit.readers.tools.open_files import OpenFiles
from ckptkit.storage import Entry, Reader, Storage
from ckptkit.storage.base import read_bytes
from ckptkit.storage.progress import Meter
from ckptkit.storage.thread_locks import cached_property

_OPENING_SIZE = 4096
_NEIGHBOURS = 3
_BROKEN_LINK = Entry(None, is_link=True)


class Formats(NamedTuple):
    """The subclasses of FileFormat and of FolderFormat, in the order in which `identify` tries them."""

    files: Sequence[type[Any]]
    folders: Sequence[type[Any]]


class Session:
    """The open files and the settings of one command or call. Tensors can be read until it is closed.

    quick: checks compare sizes and structure, and no checksums.
    loading: tensors will be read after the check, so a file that changes in between must raise.
    """

    def __init__(self, storage: Storage, formats: Formats, *, quick: bool, meter: Meter, loading: bool) -> None:
        self.storage, self.formats, self.quick, self.meter = storage, formats, quick, meter
        self.files = OpenFiles(storage, loading=loading)
        self.opened = ExitStack()
        """What a format has opened by other means than `files`."""

    def place(self, path: str) -> "File | Folder":
        """The file or folder that the user named. It raises FileNotFoundError if there is none."""
        entry = self.storage.stat(path)
        return Folder(self, path) if entry.is_dir else File(self, path, entry, is_expected=True)

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *exception: object) -> None:
        self.opened.close()
        self.files.close()


class FileOrFolder:
    """A file or a folder."""

    def __init__(self, session: Session, path: str, parent: "Folder | None" = None) -> None:
        self.session, self.path, self._parent = session, path, parent
        self.name = session.storage.split(path)[1]
        self.detection_error: Exception | None = None
        """What kept `identify` from telling the format. The last format raises it, even if it would not recur."""

    @property
    def parent(self) -> "Folder":
        """The folder that holds it. Nothing holds a bucket or the root, so their parents have their own paths."""
        if self._parent is None:
            directory = self.session.storage.split(self.path)[0]
            self._parent = Folder(self.session, self.path if directory.endswith("://") else directory)
        return self._parent


class File(FileOrFolder):
    """A file. It `is_expected` to be a checkpoint if the user or an index named it, or by its own name."""

    def __init__(
        self, session: Session, path: str, entry: Entry, parent: "Folder | None" = None, *, is_expected: bool = False
    ) -> None:
        super().__init__(session, path, parent)
        self.entry = entry
        self.is_expected = is_expected or file_names.is_checkpoint_file(self.name)

    @classmethod
    def from_reader(cls, session: Session, path: str, reader: Reader) -> "File":
        """A file that the caller has already opened."""
        file = cls(session, path, Entry(reader.size), is_expected=True)
        file.reader = reader
        return file

    @cached_property
    def reader(self) -> Reader:
        if self.entry is _BROKEN_LINK:
            raise FormatError("it links to nothing")
        if self.entry.size is None:  # opening a FIFO would wait for a writer for ever
            raise FormatError("it is not a regular file")
        return self.session.files.reader(self.path)

    @cached_property
    def opening(self) -> bytes:
        """The file's first few thousand bytes."""
        return read_bytes(self.reader, 0, _OPENING_SIZE)


class Folder(FileOrFolder):
    @cached_property
    def entries(self) -> dict[str, Entry]:
        """The listing, in order of name. It includes links that lead nowhere, and no single entry can make it fail."""
        storage = self.session.storage
        try:
            listed = storage.entries(self.path)
            unlisted = set(storage.names(self.path)).difference(listed) if storage.has_links else set()
        except OSError as error:
            if error.filename in (None, self.path):
                raise
            listed, unlisted = {}, set(storage.names(self.path))
        return dict(sorted((listed | {name: self._look_at(name) for name in unlisted}).items()))

    @cached_property
    def file_names(self) -> list[str]:
        """The regular files and the broken links, without hidden ones."""
        entries = self.entries.items()
        return [name for name, each in entries if (each.size is not None or each is _BROKEN_LINK) and name[:1] != "."]

    @cached_property
    def folder_names(self) -> list[str]:
        """The subfolders and the links to folders, without hidden ones."""
        return [name for name, entry in self.entries.items() if entry.is_dir and name[:1] != "."]

    @cached_property
    def subfolders(self) -> list["Folder"]:
        """The subfolders that can be listed, without hidden ones."""
        return self.listable(self.folder_names)

    def has_file(self, name: str) -> bool:
        return name in self.entries and self.entries[name].size is not None

    def file(self, relative_path: str, *, is_expected: bool = False) -> File:
        """The file at a path with "/" below this folder. It raises FileNotFoundError if there is none."""
        *folders, name = relative_path.split("/")
        folder = self
        for each in folders:
            folder = folder.folder(each)
        path = self.session.storage.join(folder.path, name)
        with suppress(NotADirectoryError, KeyError):
            # A folder is not listed just for this, since some places can be read but not listed.
            entry = folder.entries[name] if "entries" in vars(folder) else folder._look_for(name)
            return File(self.session, path, entry, folder, is_expected=is_expected)
        raise FileNotFoundError(errno.ENOENT, "No such file or directory", path)

    def folder(self, name: str) -> "Folder":
        return Folder(self.session, self.session.storage.join(self.path, name), self)

    @cached_property
    def neighbours(self) -> tuple[list["Folder"], list["Folder"]]:
        """The few earlier and the few later folders of this one's numbered series, each list with the nearest first."""
        if not file_names.is_numbered_checkpoint(self.name) or self.parent.path == self.path:
            return [], []
        try:
            series = self.parent.numbered_series.get(file_names.series_pattern(self.name), [])
        except OSError:  # a folder may be readable when its parent is not
            return [], []
        index = bisect_left(series, _sort_key(self.name), key=_sort_key)
        earlier, later = series[max(0, index - _NEIGHBOURS) : index], series[index + 1 : index + 1 + _NEIGHBOURS]
        return self.parent.listable(earlier[::-1]), self.parent.listable(later)

    @cached_property
    def numbered_series(self) -> dict[str, list[str]]:
        """The names of the numbered subfolders, oldest first, by the pattern that they share."""
        series: dict[str, list[str]] = {}
        for name in sorted(filter(file_names.is_numbered_checkpoint, self.folder_names), key=_sort_key):
            series.setdefault(file_names.series_pattern(name), []).append(name)
        return series

    def listable(self, names: Sequence[str]) -> list["Folder"]:
        """The subfolders of these names, without those that have gone or may not be read."""
        folders = []
        for folder in map(self.folder, names):
            with suppress(OSError):
                _ = folder.entries
                folders.append(folder)
        return folders

    def _look_for(self, name: str) -> Entry:
        try:
            return self.session.storage.stat(self.session.storage.join(self.path, name))
        except OSError as error:
            if error.errno != errno.ELOOP:
                raise
            return _BROKEN_LINK

    def _look_at(self, name: str) -> Entry:
        """The entry for a name that is in the listing. If it cannot be looked at, opening it will report why."""
        try:
            return self._look_for(name)
        except (FileNotFoundError, NotADirectoryError):
            return _BROKEN_LINK
        except OSError as error:
            return Entry(None, is_dir=True) if error.errno == errno.ENAMETOOLONG else Entry(0)


def _sort_key(name: str) -> tuple[tuple[int, ...], str]:
    position = file_names.position_in(name)
    return position.key or file_names.counters_in(name), name
