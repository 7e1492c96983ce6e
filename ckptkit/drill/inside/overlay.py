"""The file system as a drilled script sees it: the real one, under a layer that takes every change.

The upper layer is a tree in the scratch directory that repeats the real paths. A file there hides the real one, and a
directory adds to it. A *note*, in a folder beside the upper entries, says that a name now stands for another real
path, or for none. So neither a removal nor a rename copies anything. All of it is on disk, where every process sees it.
"""

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress

from . import real
from .scratch import Scratch

NOTES = ".ckptkit-drill"

_MOST_LINKS = 40
_CHUNK = 8 << 20
_KERNEL_FOLDERS = ("/proc", "/sys", "/dev/fd")


def failure(code: int) -> OSError:
    return OSError(code, os.strerror(code))


class Node:
    """One name in the script's view, which need not exist."""

    __slots__ = ("is_direct", "lower", "mode", "parent", "path", "upper")

    def __init__(self, path: str, parent: "Node | None", *, is_direct: bool = False) -> None:
        self.path, self.parent = path, parent
        self.is_direct = is_direct
        """Whether it lies where changes are made for real, as in the scratch directory itself."""
        self.upper: str | None = None
        self.lower: str | None = None
        self.mode = 0
        """The `st_mode` of what the script sees, or 0 if nothing is there."""

    @property
    def is_dir(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_special(self) -> bool:
        """Whether it is a device, a pipe or a socket, where a write changes no file."""
        return bool(self.mode) and not (self.is_dir or stat.S_ISREG(self.mode) or stat.S_ISLNK(self.mode))

    @property
    def visible(self) -> str:
        """The path to read. A real directory keeps its identity, which `shutil.rmtree` checks while it works."""
        if self.is_direct:
            return self.path
        if (found := (self.lower or self.upper) if self.is_dir else (self.upper or self.lower)) is None:
            raise failure(errno.ENOENT)
        return found


class Overlay:
    def __init__(self, scratch: Scratch, shared_caches: Sequence[str]) -> None:
        self.scratch = scratch
        self.direct = frozenset((scratch.path, *shared_caches, *_KERNEL_FOLDERS))

    def working_directory(self) -> str:
        path = real.getcwd()
        return path_in_view(self.scratch, path) if path.startswith(self.scratch.files + os.sep) else path

    def find(self, path: str, *, follow: bool = True) -> Node:
        """Resolve a path as the system would. Only its last name may be missing."""
        if not path:
            raise failure(errno.ENOENT)
        node, names = self._start(path if os.path.isabs(path) else os.path.join(self.working_directory(), path))
        links, follow = 0, follow or path.endswith(os.sep)
        while names:
            if node.path in _KERNEL_FOLDERS:  # their links name open files, not paths
                return Node(os.path.join(node.path, *reversed(names)), node, is_direct=True)
            if not node.is_dir:
                raise failure(errno.ENOTDIR if node.mode else errno.ENOENT)
            if (name := names.pop()) in (os.curdir, os.pardir):
                node = (node.parent or node) if name == os.pardir else node
                continue
            child = self._child(node, name)
            if not stat.S_ISLNK(child.mode) or not (names or follow or self._stands_for_temporary(child)):
                node = child
            elif (links := links + 1) > _MOST_LINKS:
                raise failure(errno.ELOOP)
            elif os.path.isabs(target := real.readlink(child.visible)):
                node, further = self._start(target)
                names += further
            else:
                names += _names_last_first(target)
        return node

    def entries(self, directory: Node) -> "dict[str, os.DirEntry[str] | None]":
        """A directory's names, each with the system's own entry unless it was renamed."""
        found: dict[str, os.DirEntry[str] | None] = {}
        if directory.is_direct or not directory.is_dir or directory.lower:
            found.update((each.name, each) for each in real.scandir(directory.visible))
        if directory.upper:
            for name, target in _notes_in(directory.upper):
                found[name] = None
                if not target:
                    del found[name]
            found.update((each.name, each) for each in real.scandir(directory.upper) if each.name != NOTES)
        return found

    def to_create(self, node: Node) -> str:
        """The path at which to make something new."""
        if node.is_direct:
            return node.path
        if node.mode:
            raise failure(errno.EEXIST)
        return self._slot(node)

    def to_write(self, node: Node, *, keeps_contents: bool) -> str:
        """The path at which to write a file, which may be new."""
        if node.is_direct or node.is_special:
            return node.visible
        if node.is_dir:
            raise failure(errno.EISDIR)
        if not node.mode:
            return self._slot(node)
        if not node.upper and not real.access(node.visible, os.W_OK):
            raise failure(errno.EACCES)
        return self.to_change(node, keeps_contents=keeps_contents)

    def to_change(self, node: Node, *, keeps_contents: bool = True) -> str:
        """The path of the script's own copy of something that exists."""
        if node.is_direct or node.upper:
            return node.upper or node.path
        source, copy = node.visible, self._upper_path(node.path)
        assert node.parent is not None
        self.to_change(node.parent)
        with suppress(FileExistsError):  # another process was quicker
            if node.is_dir:
                real.mkdir(copy)
            elif stat.S_ISREG(node.mode):
                self._copy(source, copy, keeps_contents)
            elif stat.S_ISLNK(node.mode):
                os.symlink(real.readlink(source), copy)
            else:
                raise failure(errno.EPERM)
        node.upper = copy
        return copy

    def remove(self, node: Node, *, is_dir: bool) -> None:
        if node.is_direct:
            (real.rmdir if is_dir else real.unlink)(node.path)
            return
        self._require_removable(node, is_dir=is_dir)
        if node.lower:
            self._note(node, "")
        self._drop_upper(node)

    def rename(self, source: Node, target: Node) -> None:
        if source.is_direct and target.is_direct:
            real.replace(source.path, target.path)
            return
        if not source.mode:
            raise failure(errno.ENOENT)
        if source.path == target.path:
            return
        if target.path.startswith(source.path + os.sep):
            raise failure(errno.EINVAL)
        if target.mode:
            self._require_removable(target, is_dir=source.is_dir)
        if target.is_direct and source.is_dir and source.lower:
            raise failure(errno.EXDEV)  # shutil.move then copies it
        moved = self.to_change(source) if source.is_direct or target.is_direct else source.upper
        slot = target.path if target.is_direct else self._slot(target)
        if not source.is_direct and source.lower:
            self._note(source, "")
        if not target.is_direct and (source.is_dir or not moved):
            if (lower := None if source.is_direct else source.lower) or target.lower:
                self._note(target, lower or "")
            self._drop_upper(target)
        if moved:
            real.replace(moved, slot)

    def link(self, source: Node, target: Node) -> None:
        slot = self.to_create(target)
        if source.is_dir:
            raise failure(errno.EPERM)
        if source.is_direct or source.upper or target.is_direct:
            real.link(self.to_change(source), slot)
        else:  # a true link would let a later write reach the real file
            self._note(target, source.visible)

    def _start(self, absolute: str) -> tuple[Node, list[str]]:
        drive, rest = os.path.splitdrive(absolute)
        root = Node(drive + os.sep, None)
        root.lower, root.upper, root.mode = root.path, self._upper_path(root.path), stat.S_IFDIR
        if drive:
            with suppress(FileExistsError):
                real.mkdir(root.upper)
        return root, _names_last_first(rest)

    def _child(self, parent: Node, name: str) -> Node:
        path = _join(parent.path, name)
        node = Node(path, parent, is_direct=parent.is_direct or path in self.direct)
        if node.is_direct:
            node.mode = _mode_of(path)
            return node
        lower = parent.lower and _join(parent.lower, name)
        if parent.upper:
            if mode := _mode_of(upper := _join(parent.upper, name)):
                node.upper, node.mode = upper, mode
            if real.access(note := _join(_join(parent.upper, NOTES), name), os.F_OK):
                lower = _read(note)
        if lower and (mode := _mode_of(lower)):
            node.lower, node.mode = lower, node.mode or mode
        return node

    def _stands_for_temporary(self, link: Node) -> bool:
        """Whether a link in the script's TMPDIR only stands for an entry of the real one."""
        folder, name = os.path.split(link.path)
        original = os.path.join(os.path.dirname(self.scratch.path), name)
        return folder == self.scratch.temporary and real.readlink(link.path) == original

    def _upper_path(self, path: str) -> str:
        drive, rest = os.path.splitdrive(path)
        folder = os.sep + drive.replace(":", "=").replace(os.sep, "+") if drive else ""
        return (self.scratch.files + folder + rest).rstrip(os.sep)

    def _slot(self, node: Node) -> str:
        """The upper path of a name that is about to change, if the real directory would allow that."""
        if (parent := node.parent) is None or (parent.lower and not real.access(parent.lower, os.W_OK)):
            raise failure(errno.EACCES)
        self.to_change(parent)
        return self._upper_path(node.path)

    def _require_removable(self, node: Node, *, is_dir: bool) -> None:
        if not node.mode:
            raise failure(errno.ENOENT)
        if node.is_dir != is_dir:
            raise failure(errno.ENOTDIR if is_dir else errno.EISDIR)
        if is_dir and self.entries(node):
            raise failure(errno.ENOTEMPTY)

    def _note(self, node: Node, target: str) -> None:
        folder, name = os.path.split(self._slot(node))
        with suppress(FileExistsError):
            real.mkdir(_join(folder, NOTES))
        with real.open_file(unfinished := self._unfinished(), "xb") as file:
            file.write(os.fsencode(target))
        real.replace(unfinished, os.path.join(folder, NOTES, name))

    def _drop_upper(self, node: Node) -> None:
        if node.upper and node.is_dir:
            real.replace(node.upper, self._unfinished())  # it still holds notes, and goes with the scratch directory
        elif node.upper:
            real.unlink(node.upper)

    def _copy(self, source: str, target: str, keeps_contents: bool) -> None:
        status = real.stat(source)
        with real.open_file(unfinished := self._unfinished(), "xb") as copy:
            if keeps_contents:
                self._require_room(source, status.st_size)
                with real.open_file(source, "rb") as original:
                    while chunk := original.read(_CHUNK):
                        copy.write(chunk)
        real.chmod(unfinished, stat.S_IMODE(status.st_mode))
        real.utime(unfinished, ns=(status.st_atime_ns, status.st_mtime_ns))
        try:
            real.link(unfinished, target)  # a rename would replace the copy that another rank already appends to
        except OSError:
            if not _mode_of(target):  # this file system has no links
                real.replace(unfinished, target)
                return
        real.unlink(unfinished)

    def _require_room(self, source: str, size: int) -> None:
        import shutil

        if size > _CHUNK and 2 * size > shutil.disk_usage(self.scratch.path).free:  # it is copied again at halfway
            self.scratch.stop(
                f"it opens {source} for writing, and the scratch directory has no room for copies of it. Open it for "
                "reading only, as with np.memmap(mode='r'), or set TMPDIR to a larger disk"
            )

    def _unfinished(self) -> str:
        return _join(self.scratch.path, f"unfinished-{os.urandom(8).hex()}")


def path_in_view(scratch: Scratch, upper: str) -> str:
    """The path under which the script knows an entry of the upper layer."""
    path = upper[len(scratch.files) :]
    if os.name != "nt":
        return path
    drive, _, rest = path[1:].partition(os.sep)
    return drive.replace("=", ":").replace("+", os.sep) + os.sep + rest


def changes_in(scratch: Scratch) -> Iterator[tuple[str, str]]:
    """Each path that the script changed, with what it did: "written" or "removed"."""
    for folder, folders, files in os.walk(scratch.files):
        notes = dict(_notes_in(folder))
        folders[:] = [name for name in folders if name != NOTES]
        links = [name for name in folders if os.path.islink(_join(folder, name))]
        written = {*files, *links, *(name for name, target in notes.items() if target)}
        for name in sorted(written | (notes.keys() - folders)):
            path = path_in_view(scratch, _join(folder, name))
            if name not in written and os.path.lexists(path):
                yield path, "removed"
            elif name in written and not _is_untouched_copy(_join(folder, name), path):
                yield path, "written"


def _is_untouched_copy(copy: str, original: str) -> bool:
    """Whether a file was only opened for writing, as `np.memmap` does by default."""
    try:
        return len({(each.st_mode, each.st_size, each.st_mtime_ns) for each in map(real.lstat, (copy, original))}) == 1
    except OSError:
        return False


def _notes_in(upper: str) -> list[tuple[str, str]]:
    try:
        return [(each.name, _read(each.path)) for each in real.scandir(_join(upper, NOTES))]
    except FileNotFoundError:
        return []


def _read(note: str) -> str:
    with real.open_file(note, "rb", buffering=0) as file:
        return os.fsdecode(file.read())


def _mode_of(path: str) -> int:
    try:
        return real.lstat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _join(folder: str, name: str) -> str:
    """`os.path.join` for a plain name, and several times quicker: each call of the script needs a dozen."""
    return folder + name if folder[-1] == os.sep else folder + os.sep + name


def _names_last_first(path: str) -> list[str]:
    return [name for name in reversed(path.replace("/", os.sep).split(os.sep)) if name]
