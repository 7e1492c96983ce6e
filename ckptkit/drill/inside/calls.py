"""Python's own calls on files, carried out in the overlay. `pathlib`, `shutil` and NumPy are built on them."""

import _thread
import errno
import os
import stat
from collections.abc import Callable
from typing import Any

from . import real
from .listing import Entry, Listing
from .overlay import Node, Overlay, failure

Call = Callable[..., Any]

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND

_NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0)
_NAMELESS = getattr(os, "O_TMPFILE", 0)


class Calls:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        self._directories: dict[tuple[int, int], str] = {}
        """The paths of the directories that were opened, by device and inode."""
        self.opening = _thread._local()
        """Its `file` is what this thread's `open` is about to pass to an opener."""

    def of_os(self) -> dict[str, Call]:
        """What replaces each function of `os`, by name."""
        kinds: dict[Callable[[Call], Call], tuple[str, ...]] = {
            self._reading: ("stat", "getxattr", "listxattr", "statvfs", "pathconf"),
            self._reading_the_link: ("lstat", "readlink"),
            self._changing: ("chmod", "chown", "utime", "truncate", "setxattr", "removexattr", "chflags"),
            self._changing_the_link: ("lchmod", "lchown", "lchflags"),
            self._creating: ("mkdir", "mkfifo", "mknod"),
            self._linking: ("symlink",),
        }
        made = {name: wrap(getattr(os, name)) for wrap, names in kinds.items() for name in names if hasattr(os, name)}
        own = ("open", "access", "listdir", "scandir", "remove", "rmdir", "rename", "link", "chdir", "getcwdb")
        aliases: dict[str, Call] = {
            "unlink": self.remove,
            "replace": self.rename,
            "getcwd": self._overlay.working_directory,
        }
        return made | {name: getattr(self, name) for name in own} | aliases

    def with_opener(self, call: Call, file: Any, *arguments: Any, **options: Any) -> Any:
        """Open a file object through `os.open`, so that its `name` stays the script's own."""
        self.opening.file = file
        try:
            return call(file, *arguments, **options)
        finally:
            self.opening.file = None

    def opener(self, path: Any, flags: int) -> int:
        return os.open(path, flags, 0o666)

    def open_file(
        self,
        file: Any,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        closefd: bool = True,
        opener: Call | None = None,
    ) -> Any:
        arguments = (mode, buffering, encoding, errors, newline, closefd, opener or self.opener)
        return self.with_opener(real.open_file, file, *arguments)

    def open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        node = self._find(path, dir_fd, follow=not (is_exclusive or flags & _NO_FOLLOW))
        if _NAMELESS and flags & _NAMELESS == _NAMELESS:
            return real.open(self._overlay.to_change(node), flags, mode)
        if is_exclusive:
            return real.open(self._overlay.to_create(node), flags, mode)
        if flags & WRITING and (node.mode or flags & os.O_CREAT):
            return real.open(self._overlay.to_write(node, keeps_contents=not flags & os.O_TRUNC), flags, mode)
        fd = real.open(node.visible, flags, mode)
        if node.is_dir:
            status = os.fstat(fd)
            self._directories[status.st_dev, status.st_ino] = node.path
        return fd

    def access(self, path: Any, mode: int, *, dir_fd: int | None = None, **options: Any) -> bool:
        try:
            node = self._find(path, dir_fd, follow=options.get("follow_symlinks", True))
            return real.access(node.visible, mode, **options)
        except OSError:
            return False

    def listdir(self, path: Any = None) -> list[Any]:
        return [each.name for each in self.scandir(path)]

    def scandir(self, path: Any = None) -> Listing:
        is_open = isinstance(path, int)
        node = self._find(os.curdir, path) if is_open else self._find(os.curdir if path is None else path)
        given = "" if is_open else os.curdir if path is None else os.fspath(path)
        spell: Call = os.fsencode if isinstance(given, bytes) else str
        return Listing(
            Entry(spell(name), os.path.join(given, spell(name)), os.path.join(node.path, name), native)
            for name, native in self._overlay.entries(node).items()
        )

    def remove(self, path: Any, *, dir_fd: int | None = None) -> None:
        self._overlay.remove(self._find(path, dir_fd, follow=False), is_dir=False)

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        self._overlay.remove(self._find(path, dir_fd, follow=False), is_dir=True)

    def rename(self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
        self._overlay.rename(self._find(src, src_dir_fd, follow=False), self._find(dst, dst_dir_fd, follow=False))

    def link(
        self,
        src: Any,
        dst: Any,
        *,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
        follow_symlinks: bool = True,
    ) -> None:
        source = self._find(src, src_dir_fd, follow=follow_symlinks)
        self._overlay.link(source, self._find(dst, dst_dir_fd, follow=False))

    def chdir(self, path: Any) -> None:
        real.chdir(self.to_enter(path))

    def getcwdb(self) -> bytes:
        return os.fsencode(self._overlay.working_directory())

    def to_enter(self, path: Any) -> str:
        """The real directory that serves as this working directory."""
        node = self._find(os.curdir, path) if isinstance(path, int) else self._find(path)
        return self._overlay.to_change(node) if node.is_dir and node.visible != node.path else node.visible

    def _reading(self, call: Call, *, follow: bool = True) -> Call:
        return self._on_path(call, lambda node: node.visible, follow)

    def _reading_the_link(self, call: Call) -> Call:
        return self._reading(call, follow=False)

    def _changing(self, call: Call, *, follow: bool = True) -> Call:
        return self._on_path(call, self._overlay.to_change, follow)

    def _changing_the_link(self, call: Call) -> Call:
        return self._changing(call, follow=False)

    def _creating(self, call: Call) -> Call:
        return self._on_path(call, self._overlay.to_create, False)

    def _linking(self, call: Call) -> Call:
        def symlink(src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None) -> None:
            call(src, self._overlay.to_create(self._find(dst, dir_fd, follow=False)), target_is_directory)

        return symlink

    def _on_path(self, call: Call, place: Callable[[Node], str], follow: bool) -> Call:
        def redirected(path: Any, *arguments: Any, dir_fd: int | None = None, **options: Any) -> Any:
            if isinstance(path, int):
                return call(path, *arguments, **options)
            found = place(self._find(path, dir_fd, follow=follow and options.get("follow_symlinks", True)))
            return call(os.fsencode(found) if isinstance(path, bytes) else found, *arguments, **options)

        return redirected

    def _find(self, path: Any, dir_fd: int | None = None, *, follow: bool = True) -> Node:
        name = os.fsdecode(path)
        if dir_fd is not None and not os.path.isabs(name):
            status = os.fstat(dir_fd)
            if not stat.S_ISDIR(status.st_mode):
                raise failure(errno.ENOTDIR)
            known = self._directories.get((status.st_dev, status.st_ino))
            name = os.path.join(known or real.readlink(f"/proc/self/fd/{dir_fd}"), name)
        return self._overlay.find(name, follow=follow)
