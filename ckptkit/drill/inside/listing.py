"""What `os.scandir` gives a drilled script."""

import os
import stat
from collections.abc import Callable, Iterable
from typing import Any


class Entry:
    """An `os.DirEntry` under the path that the script knows. The system's own entry answers, unless it is a link."""

    def __init__(self, name: Any, path: Any, in_view: str, native: "os.DirEntry[str] | None") -> None:
        self.name, self.path, self._in_view = name, path, in_view
        self._native = None if native is None or native.is_symlink() else native

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._in_view, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._native.is_dir() if self._native else self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._native.is_file() if self._native else self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._native is None and self._is(stat.S_ISLNK, False)

    def is_junction(self) -> bool:
        return False

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def _is(self, has_kind: Callable[[int], bool], follow_symlinks: bool) -> bool:
        try:
            return has_kind(self.stat(follow_symlinks=follow_symlinks).st_mode)
        except FileNotFoundError:
            return False


class Listing:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "Listing":
        return self

    def __next__(self) -> Entry:
        return next(self._entries)

    def __enter__(self) -> "Listing":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
