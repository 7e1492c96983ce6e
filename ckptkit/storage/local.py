"""A mounted file system: the one place that writes, syncs and renames."""

import errno
import os
import shutil
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from ckptkit.storage import locks, system, temporary
from ckptkit.storage.abilities import USE_THE_URL, Abilities, can_write_directly, find_abilities
from ckptkit.storage.base import BLOCK_SIZE, Entry, Lock, Storage, read_bytes
from ckptkit.storage.files import FileReader, FileWriter, SequentialWriter, naming

_SECONDS_TO_UPLOAD = 30 * 60.0
_UPLOADING_AT_THE_CLOSE = {"s3fs", "gcsfuse", "goofys", "mountpoint-s3", "sshfs"}


class LocalStorage(Storage):
    has_local_paths = True
    has_links = True

    def __init__(self) -> None:
        self._abilities_by_device: dict[int, Abilities] = {}

    @contextmanager
    def create(self, path: str, size: int | None = None) -> Iterator[FileWriter | SequentialWriter]:
        abilities = self._abilities(os.path.dirname(path), shown_as=path)
        with temporary.UnfinishedFile(path) as file:
            if abilities.renames:
                file.open(lock=abilities.keeps_lock)
            elif size is not None and not os.path.lexists(path):
                file.open_in_place()
            else:
                reason = "This file system cannot rename or cannot remove files, so it cannot replace one atomically"
                raise OSError(errno.ENOTSUP, f"{reason}. {USE_THE_URL}", path)
            _inherit_permissions(file.fd, path)
            with _writing(file, size, abilities) as writer:
                yield writer
            with naming(path):
                # Without this, a power cut could keep the rename and lose the contents.
                system.fsync(file.fd)
                if not file.is_locked:  # a lock has to last until the rename, or a sweep could take the file
                    file.close()  # a mounted bucket uploads now, and reports here if that fails
            if abilities.renames:
                system.replace(file.path, path)

    def can_rename(self, directory: str) -> bool:
        return self._abilities(directory).renames

    def can_remove(self, directory: str) -> bool:
        return self._abilities(directory).removes

    def can_write_in_background(self, directory: str) -> bool:
        self.make_dir(directory)
        # Only a FUSE program hears of each close, so nothing else needs the trial.
        return not system.is_fuse(os.stat(directory).st_dev) or self._abilities(directory).survives_forks

    def locks_reach_everyone(self, directory: str) -> bool:
        return not system.is_fuse(os.stat(directory).st_dev)

    def upload_delay(self, directory: str) -> float:
        program = system.fuse_program(os.stat(directory).st_dev)
        # A mount that ends a file at the first close of any descriptor, as rclone's without a cache, has sent it then.
        if program is None or program in _UPLOADING_AT_THE_CLOSE or not self._abilities(directory).survives_forks:
            return 0.0
        return _SECONDS_TO_UPLOAD

    def seconds_since_written(self, path: str) -> float:
        return time.time() - os.stat(path).st_mtime

    def sync_dir(self, path: str) -> None:
        if sys.platform == "win32":
            return  # it has no documented way to do so, and each rename is written through instead
        try:
            fd = os.open(path, os.O_RDONLY)
        except PermissionError:
            return  # a directory that we may enter but not list
        try:
            # A refusal means that this file system syncs no directories.
            with naming(path), suppress(PermissionError):
                system.fsync(fd)
        finally:
            os.close(fd)

    def sync_file(self, path: str) -> None:
        with naming(path), open(path, "r+b" if sys.platform == "win32" else "rb", buffering=0) as file:
            system.fsync(file.fileno())

    def create_exclusive(self, path: str, data: bytes) -> bool:
        with naming(path), open(path, "xb") as file:
            file.write(data)
        return False

    @contextmanager
    def open(self, path: str, *, once: bool = False) -> Iterator[FileReader]:
        if sys.platform == "win32" and os.path.isdir(path):  # Windows would call it a denied permission
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        file = system.retry_reading(lambda: open(path, "rb", buffering=0))  # noqa: SIM115
        with file, closing(FileReader(file.fileno(), path, once=once)) as reader:
            yield reader

    def duplicate(self, source: str, target: str) -> None:
        try:
            os.link(source, target)
        except FileExistsError:
            raise
        except OSError:  # each file system has its own way to refuse, and the copy meets a real fault again
            self._copy(source, target)

    def join(self, directory: str, name: str) -> str:
        return system.join(directory, name)

    def split(self, path: str) -> tuple[str, str]:
        return os.path.split(path)

    def resolve(self, path: str) -> str:
        try:
            return system.real_path(path)
        except OSError:  # Windows cannot resolve paths on some mounted drives and RAM disks
            return os.path.abspath(path)

    def stat(self, path: str) -> Entry:
        return _entry(os.stat(path), os.path.islink(path))

    def names(self, directory: str) -> list[str]:
        return system.retry_reading(lambda: os.listdir(directory))

    def entries(self, directory: str) -> dict[str, Entry]:
        entries = {}
        with system.retry_reading(lambda: os.scandir(directory)) as listing:
            for item in listing:
                try:
                    entries[item.name] = _entry(item.stat(), item.is_symlink())
                except OSError as error:  # removed since it was listed, or a link that is broken or loops
                    if error.errno not in (errno.ENOENT, errno.ELOOP):
                        raise
        return entries

    def rename(self, source: str, target: str) -> None:
        try:
            system.replace(source, target)
        except OSError as error:
            directory = os.path.dirname(source)
            if not (system.is_refusal(error) and os.path.isfile(source)) or self.can_rename(directory):
                raise
            self.remove(target)
            self._copy(source, target)
            self.remove(source)

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            system.remove(path)

    def make_dir(self, path: str) -> None:
        os.makedirs(path, exist_ok=True)

    def remove_dir(self, path: str) -> None:
        try:
            system.remove_dir(path)
        except OSError as error:
            # A mounted bucket may deny it, and lets an empty directory vanish by itself.
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR, errno.EPERM):
                raise

    def remove_abandoned(self, directory: str) -> None:
        with suppress(PermissionError):
            temporary.remove_abandoned(directory)

    def free_space(self, directory: str, *, or_guess: bool = False) -> int | None:
        if not or_guess and system.is_fuse(
            os.stat(directory).st_dev
        ):  # its figure may be made up, or that of its cache
            return None
        try:
            usage = shutil.disk_usage(directory)
        except OSError:  # a save does not need the figure
            return None
        if usage.total == 0:  # how some file systems say that they do not know
            return None
        may_use_reserve = hasattr(os, "geteuid") and os.geteuid() == 0
        return usage.total - usage.used if may_use_reserve else usage.free

    def lock(self, path: str) -> Lock | None:
        return locks.take_lock(path)

    def _abilities(self, directory: str, shown_as: str | None = None) -> Abilities:
        """The trials run once for a manager, though each checkpoint has a new directory."""
        try:
            device = os.stat(directory).st_dev
            if device not in self._abilities_by_device:
                self._abilities_by_device[device] = find_abilities(directory, device)
        except OSError as error:
            error.filename = shown_as or directory
            raise
        return self._abilities_by_device[device]

    def _copy(self, source: str, target: str) -> None:
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target)
        with self.open(source) as reader, self.create(target, reader.size) as writer:
            _inherit_permissions(writer.fd, source)
            for offset in range(0, reader.size, BLOCK_SIZE):
                writer.write_block(offset, memoryview(read_bytes(reader, offset, BLOCK_SIZE)))


@contextmanager
def _writing(
    file: temporary.UnfinishedFile, size: int | None, abilities: Abilities
) -> Iterator[FileWriter | SequentialWriter]:
    if abilities.writes_in_parallel:
        with closing(FileWriter(file.fd, file.target, size, can_write_directly)) as writer:
            yield writer
        return
    try:
        with closing(SequentialWriter(file.fd, file.target)) as in_order:
            yield in_order
    except OSError as error:
        if error.errno == errno.EBADF and not abilities.survives_forks:
            error.strerror = (
                f"{error.strerror}. This mount closes a file when a child process starts or ends during the write: "
                "save in the foreground, or give the mount a cache, as with rclone's --vfs-cache-mode writes"
            )
        raise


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
    new = os.fstat(fd)
    if (new.st_mode, new.st_uid, new.st_gid) == (old.st_mode, old.st_uid, old.st_gid):
        return  # on a mounted bucket, each of the calls below may copy the object
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(OSError):
            os.fchown(fd, owner, group)
    try:
        os.fchmod(fd, stat.S_IMODE(old.st_mode))
    except OSError as error:
        if not system.is_refusal(error):  # file systems without modes
            raise
