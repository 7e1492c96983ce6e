"""A mounted file system: the one place that writes, syncs and renames."""

import errno
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from ckptkit.storage import system, temporary
from ckptkit.storage.base import BLOCK_SIZE, Entry, Lock, Storage, read_bytes
from ckptkit.storage.files import FileReader, FileWriter, naming

_NO_HARD_LINKS = system.NOT_SUPPORTED | {errno.EPERM, errno.EMLINK, errno.EXDEV}


class LocalStorage(Storage):
    @contextmanager
    def create(self, path: str, size: int | None = None) -> Iterator[FileWriter]:
        with temporary.UnfinishedFile(path) as file:
            file.open(lock=True)
            _inherit_permissions(file.fd, path)
            with closing(FileWriter(file.fd, path, size)) as writer:
                yield writer
            with naming(path):
                # Without this, a power cut could keep the rename and lose the contents.
                system.fsync(file.fd)
            if not file.is_locked:
                file.close()  # Windows cannot rename an open file
            os.replace(file.path, path)

    def sync_dir(self, path: str) -> None:
        try:
            fd = os.open(path, os.O_RDONLY)
        except PermissionError:
            return  # Windows, or a directory that we may enter but not list
        try:
            with naming(path):
                system.fsync(fd)
        finally:
            os.close(fd)

    def sync_file(self, path: str) -> None:
        with naming(path), open(path, "r+b" if sys.platform == "win32" else "rb", buffering=0) as file:
            system.fsync(file.fileno())

    def create_exclusive(self, path: str, data: bytes) -> None:
        with naming(path), open(path, "xb") as file:
            file.write(data)

    @contextmanager
    def open(self, path: str, *, once: bool = False) -> Iterator[FileReader]:
        with open(path, "rb", buffering=0) as file, closing(FileReader(file.fileno(), path, once=once)) as reader:
            yield reader

    def duplicate(self, source: str, target: str) -> None:
        try:
            os.link(source, target)
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            with self.open(source) as reader, self.create(target, reader.size) as writer:
                _inherit_permissions(writer.fd, source)
                for offset in range(0, reader.size, BLOCK_SIZE):
                    writer.write_block(offset, memoryview(read_bytes(reader, offset, BLOCK_SIZE)))

    def join(self, directory: str, name: str) -> str:
        return os.path.join(directory, name)

    def split(self, path: str) -> tuple[str, str]:
        return os.path.split(path)

    def resolve(self, path: str) -> str:
        return os.path.realpath(path)

    def stat(self, path: str) -> Entry:
        return _entry(os.stat(path), os.path.islink(path))

    def names(self, directory: str) -> list[str]:
        return os.listdir(directory)

    def entries(self, directory: str) -> dict[str, Entry]:
        entries = {}
        with os.scandir(directory) as listing:
            for item in listing:
                with suppress(FileNotFoundError):  # removed since it was listed, or a broken link
                    entries[item.name] = _entry(item.stat(), item.is_symlink())
        return entries

    def rename(self, source: str, target: str) -> None:
        os.replace(source, target)

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            os.remove(path)

    def make_dir(self, path: str) -> None:
        os.makedirs(path, exist_ok=True)

    def remove_dir(self, path: str) -> None:
        try:
            os.rmdir(path)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                raise

    def remove_abandoned(self, directory: str) -> None:
        with suppress(PermissionError):
            temporary.remove_abandoned(directory)

    def free_space(self, directory: str) -> int | None:
        try:
            usage = shutil.disk_usage(directory)
        except OSError as error:
            if error.errno not in system.NOT_SUPPORTED:
                raise
            return None
        if usage.total == 0:  # how some FUSE mounts say that they don't know
            return None
        may_use_reserve = hasattr(os, "geteuid") and os.geteuid() == 0
        return usage.total - usage.used if may_use_reserve else usage.free

    def lock(self, path: str) -> Lock | None:
        import filelock  # here, since it would double the start-up time of `ckptkit verify`

        # No soft lock: one would outlive a killed process and block the resume.
        lock = filelock.FileLock(path, thread_local=False, fallback_to_soft=False)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise BlockingIOError(errno.EAGAIN, "locked by another process", path) from None
        except OSError as error:
            if error.errno not in system.NOT_SUPPORTED | {errno.ENOLCK}:
                raise
            return None
        return _FileLock(path, lock.release)


class _FileLock:
    """A lock that was just taken on the file at `path`. The open file keeps its inode from being reused."""

    def __init__(self, path: str, release: Callable[[], None]) -> None:
        self._path, self._release, self._locked_file = path, release, os.stat(path)

    def is_held(self) -> bool:
        try:
            return os.path.samestat(os.stat(self._path), self._locked_file)
        except FileNotFoundError:
            return False

    def release(self) -> None:
        self._release()


def _entry(status: os.stat_result, is_link: bool) -> Entry:
    size = status.st_size if stat.S_ISREG(status.st_mode) else None
    return Entry(size, stat.S_ISDIR(status.st_mode), is_link)


def _inherit_permissions(fd: int, path: str) -> None:
    """Give a new file the mode and, where allowed, the owner of the one that it replaces."""
    if sys.platform == "win32":
        return
    try:
        old = os.stat(path)
    except FileNotFoundError:
        return
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(OSError):
            os.fchown(fd, owner, group)
    try:
        os.fchmod(fd, stat.S_IMODE(old.st_mode))
    except OSError as error:
        if error.errno not in system.NOT_SUPPORTED | {errno.EPERM}:  # file systems without modes
            raise
