"""File systems that cannot be mounted in a test, as rules laid over the system calls of a real disk.

Each rule takes pytest's monkeypatch.
"""

import errno
import os
import sys
import threading

from ckptkit.storage import system

if sys.platform != "win32":
    import fcntl


def refusing(number):
    def call(*arguments, **options):
        raise OSError(number, os.strerror(number))

    return call


def guard(patch, name, check):
    """Let `check`, which gets the same arguments, raise before each call of `os.<name>`."""
    real = getattr(os, name)
    patch.setattr(os, name, lambda *arguments, **options: (check(*arguments), real(*arguments, **options))[1])


def descriptors_of(status):
    """This process's open descriptors for the file with this status."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        try:
            if os.path.samestat(os.fstat(fd), status):
                yield fd
        except OSError:  # closed since it was listed
            continue


def without_locks(patch):
    """Cray's DVS."""
    patch.setattr(fcntl, "flock", refusing(524))


def with_mandatory_locks(patch):
    """SMB: a locked file can be written only through the descriptor that locked it."""

    def holds_a_lock(fd):
        try:
            with open(f"/proc/self/fdinfo/{fd}") as info:
                return "FLOCK" in info.read()
        except FileNotFoundError:
            return False

    def check(fd, data, offset):
        if not holds_a_lock(fd) and any(map(holds_a_lock, descriptors_of(os.fstat(fd)))):
            refusing(errno.EACCES)()

    guard(patch, "pwrite", check)


def renaming_only_closed_files(patch):
    guard(patch, "replace", lambda source, target: any(descriptors_of(os.stat(source))) and refusing(errno.EBUSY)())


def writing_only_in_order(patch, number=errno.EIO):
    """Any block out of order, or any second writer at the same time, is refused."""
    pwrite, writing = os.pwrite, threading.Lock()

    def append(fd, data, offset):
        if offset != os.fstat(fd).st_size or not writing.acquire(blocking=False):
            refusing(number)()
        try:
            return pwrite(fd, data, offset)
        finally:
            writing.release()

    patch.setattr(os, "pwrite", append)


def without_offsets(patch):
    patch.setattr(os, "pwrite", refusing(errno.ESPIPE))


def failing_direct_transfers(patch, number=errno.EIO):
    for name in ("pwrite", "preadv"):
        guard(patch, name, lambda fd, *_: fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT and refusing(number)())
    patch.setattr(system, "is_cached", lambda *arguments, **options: False)


def without_links_modes_and_free_space(patch):
    for name, number in (("link", errno.EIO), ("fchmod", errno.EACCES), ("statvfs", errno.EIO)):
        patch.setattr(os, name, refusing(number))


def without_syncing_directories(patch):
    guard(patch, "fsync", lambda fd: os.path.isdir(fd) and refusing(errno.EACCES)())


def without_renames(patch):
    """Mountpoint for S3, with --allow-delete."""
    writing_only_in_order(patch, errno.EINVAL)
    patch.setattr(os, "replace", refusing(errno.ENOSYS))
    patch.setattr(os, "link", refusing(errno.EPERM))


def without_removals(patch):
    """Mountpoint for S3, with its default settings."""
    without_renames(patch)
    guard(patch, "remove", lambda path: os.path.lexists(path) and refusing(errno.EPERM)())
