"""System calls that differ between platforms. A missing fast path is never an error."""

import ctypes
import errno
import mmap
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

from ckptkit.storage.thread_locks import ForkSafeLock

if sys.platform == "win32":
    from ckptkit.storage import windows
else:
    import fcntl
    import resource

T = TypeVar("T")

_KERNEL_ENOTSUPP = 524  # meant to stay inside Linux, but NFS and Cray's DVS let it out

NOT_SUPPORTED = frozenset({errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, _KERNEL_ENOTSUPP})
DIRECT_ALIGNMENT = 4096
HUGE_PAGE = 2 << 20

_SYNC_FILE_RANGE_WRITE = 2
_MADV_WIPEONFORK = 18
_INT, _LONG, _POINTER = ctypes.c_int, ctypes.c_int64, ctypes.c_void_p
_libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" and sys.maxsize > 2**32 else None
_seek_lock = ForkSafeLock()


def _linux_call(name: str, result: Any, *arguments: Any) -> Callable[..., Any] | None:
    function = getattr(_libc, name, None)
    if function is not None:
        function.restype, function.argtypes = result, arguments
    return function


# Not os.posix_fallocate: where the call is missing, glibc emulates it by writing to every block.
_fallocate = _linux_call("fallocate", _INT, _INT, _INT, _LONG, _LONG)
_sync_file_range = _linux_call("sync_file_range", _INT, _INT, _LONG, _LONG, _INT)
_madvise = _linux_call("madvise", _INT, _POINTER, _LONG, _INT)
_mmap = _linux_call("mmap", _LONG, _POINTER, _LONG, _INT, _INT, _INT, _LONG)
_mincore = _linux_call("mincore", _INT, _POINTER, _LONG, _POINTER)
_munmap = _linux_call("munmap", _INT, _POINTER, _LONG)


def is_refusal(error: OSError) -> bool:
    """Whether a file system has declined a call, as opposed to having tried it and failed."""
    return error.errno in NOT_SUPPORTED | {errno.EPERM, errno.EACCES, errno.EEXIST, errno.EXDEV}


def is_fuse(device: int) -> bool:
    """Whether a program serves this device's files from something other than a disk, such as a bucket."""
    return fuse_program(device) is not None


@cache
def fuse_program(device: int) -> str | None:
    """The name that a FUSE mount gives itself, as its subtype or else its source. None for any other device."""
    if sys.platform == "linux" and os.major(device) == 0:
        with suppress(OSError), open("/proc/self/mountinfo", errors="replace") as mounts:
            for fields in map(str.split, mounts):
                if fields[2] == f"0:{os.minor(device)}":
                    kind, source = fields[fields.index("-") + 1 :][:2]
                    family, _, subtype = kind.partition(".")
                    return subtype or source if family == "fuse" else None
    return None


def retry_reading(call: Callable[[], T]) -> T:
    """Open or list something, which Windows denies for the moment in which it is being renamed or removed."""
    if sys.platform == "win32":
        return windows.retry_while_denied(call, windows.SECONDS_TO_WAIT_FOR_A_WRITER)
    return call()


def replace(source: str, target: str) -> None:
    if sys.platform == "win32":
        windows.wait_until_closed(lambda: windows.replace(source, target))
    else:
        os.replace(source, target)


def remove(path: str) -> None:
    if sys.platform == "win32":
        windows.wait_until_closed(lambda: os.remove(path))
    else:
        os.remove(path)


def remove_dir(path: str) -> None:
    if sys.platform == "win32":
        windows.wait_until_closed(lambda: os.rmdir(path))
    else:
        os.rmdir(path)


def join(directory: str, name: str) -> str:
    """Join a name to an absolute path. ckptkit's own names must not push a path over the limit of Windows."""
    if sys.platform == "win32":
        return windows.without_length_limit(os.path.join(directory, name))
    return os.path.join(directory, name)


def real_path(path: str) -> str:
    """A path with its links followed. Windows gives another name to a file that is removed during the lookup."""
    real = os.path.realpath(path)
    return os.path.realpath(path) if sys.platform == "win32" and not os.path.lexists(path) else real


def is_running(pid: int) -> bool:
    if sys.platform == "win32":
        return windows.is_running(pid)
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


def fsync(fd: int) -> None:
    """Flush to the medium. Never retried: after a failure the kernel may have dropped the data."""
    if sys.platform == "darwin":
        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)  # a plain fsync stops at the drive's cache
            return
        except OSError as error:
            if error.errno not in NOT_SUPPORTED:
                raise
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in NOT_SUPPORTED:
            raise


def preallocate(fd: int, size: int) -> None:
    """Reserve the blocks, so that threads can write side by side and a full disk shows at once."""
    if _fallocate and _fallocate(fd, 0, 0, size) != 0:
        code = ctypes.get_errno()
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO):
            raise OSError(code, os.strerror(code))


def start_writeback(fd: int, offset: int, size: int) -> None:
    """Start writing a range to the disk now. It waits for nothing, so the fsync still reports any error."""
    if _sync_file_range:
        _sync_file_range(fd, offset, size, _SYNC_FILE_RANGE_WRITE)


def path_of_open_file(fd: int) -> str | None:
    """A path that leads to this very file even if its name has since been given to another."""
    path = f"/proc/self/fd/{fd}"
    return path if sys.platform == "linux" and os.path.exists(path) else None


def reopen_direct(fd: int, flags: int) -> int | None:
    """A second descriptor for the same file that bypasses the page cache."""
    path = path_of_open_file(fd)
    if path and hasattr(os, "O_DIRECT"):
        with suppress(OSError):
            return os.open(path, flags | os.O_DIRECT)
    return None


def is_cached(fd: int, offset: int, size: int, *, if_unknown: bool = True) -> bool:
    """Whether a range is in the page cache, going by a few pages in its middle."""
    if not (_mmap and _mincore and _munmap):
        return if_unknown
    # Asking about every page takes almost as long as reading them.
    offset, size = (offset + size // 2) // mmap.PAGESIZE * mmap.PAGESIZE, min(size // 2, 16 * mmap.PAGESIZE)
    address = _mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, fd, offset)
    if address == -1:
        return if_unknown
    try:
        pages = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
        return if_unknown if _mincore(address, size, pages) else pages.raw.count(0) * 2 < len(pages)
    finally:
        _munmap(address, size)


def prefer_huge_pages(address: int, size: int) -> None:
    """Ask for huge pages in this range. With small ones, page faults take most of a restore's time."""
    if _madvise and hasattr(mmap, "MADV_HUGEPAGE"):
        start = address - address % mmap.PAGESIZE
        _madvise(start, address + size - start, mmap.MADV_HUGEPAGE)


def keep_from_children(buffer: memoryview) -> None:
    """Keep a buffer out of forked loader workers, since refilling a shared one would copy every page of it."""
    if _madvise:
        _madvise(address_of(buffer), len(buffer), _MADV_WIPEONFORK)


def address_of(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def is_aligned(buffer: memoryview, offset: int) -> bool:
    """Whether direct I/O can use this buffer at this offset."""
    if buffer.readonly or not buffer:
        return False
    return (address_of(buffer) | len(buffer) | offset) % DIRECT_ALIGNMENT == 0


def aligned_buffer(size: int) -> memoryview:
    if size < HUGE_PAGE:
        return memoryview(bytearray(size))
    private: dict[str, Any] = {} if sys.platform == "win32" else {"flags": mmap.MAP_PRIVATE}
    buffer = memoryview(mmap.mmap(-1, size, **private))
    prefer_huge_pages(address_of(buffer), size)
    return buffer


def write_at(fd: int, data: memoryview, offset: int) -> int:
    if hasattr(os, "pwrite"):
        return os.pwrite(fd, data, offset)
    with _seek_lock:
        os.lseek(fd, offset, os.SEEK_SET)
        return os.write(fd, data)


def read_at(fd: int, buffer: memoryview, offset: int) -> int:
    if hasattr(os, "preadv"):
        return os.preadv(fd, [buffer], offset)
    with _seek_lock:
        position = os.lseek(fd, 0, os.SEEK_CUR)  # a file object may share the descriptor
        try:
            os.lseek(fd, offset, os.SEEK_SET)
            data = os.read(fd, len(buffer))
        finally:
            os.lseek(fd, position, os.SEEK_SET)
    buffer[: len(data)] = data
    return len(data)


def allow_many_open_files() -> None:
    if sys.platform != "win32":
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def try_flock(fd: int) -> bool | None:
    """Try to lock a file.

    True if this descriptor now holds the file's lock, False if another does, None if none can.
    """
    if sys.platform == "win32":
        return None
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True
