"""Reading and writing one open local file, past the page cache where that is faster."""

import errno
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ckptkit.storage import system
from ckptkit.storage.base import BLOCK_SIZE
from ckptkit.storage.parallel import THREADS


@contextmanager
def naming(path: str) -> Iterator[None]:
    """Put the path into errors from calls that take a descriptor."""
    try:
        yield
    except OSError as error:
        if error.filename is None and error.errno is not None:
            error.filename = path
        raise


class OpenFile:
    """The caller's descriptor, and with `direct_flags` a second one for direct I/O. `close` closes only the second."""

    threads = THREADS

    def __init__(self, fd: int, path: str, direct_flags: int | None) -> None:
        self.fd = fd
        self.path = path
        self._direct_fd = None if direct_flags is None else system.reopen_direct(fd, direct_flags)
        self._direct_works = True
        self._users: set[threading.Thread] = set()
        self._is_closed = False

    def close(self) -> None:
        """It waits for transfers and refuses later ones, which would reach the next file that gets this descriptor.

        A ThreadGroup has usually waited already, but Ctrl-C can strike at the very start of its exit.
        """
        self._is_closed = True
        while any(each.is_alive() for each in self._users - {threading.current_thread()}):
            time.sleep(0.001)
        if self._direct_fd is not None:
            os.close(self._direct_fd)

    @contextmanager
    def _transfer(self) -> Iterator[None]:
        thread = threading.current_thread()
        try:
            self._users.add(thread)
            if self._is_closed:
                raise ValueError(f"{self.path} is closed")
            with naming(self.path):
                yield
        finally:
            self._users.discard(thread)

    def _direct_fd_for(self, buffer: memoryview, offset: int) -> int | None:
        usable = self._direct_fd is not None and self._direct_works and system.is_aligned(buffer, offset)
        return self._direct_fd if usable else None


class FileReader(OpenFile):
    def __init__(self, fd: int, path: str, *, once: bool = False) -> None:
        status = os.fstat(fd)
        self.size = status.st_size
        # A mounted bucket streams each open file, and starts a new request at every jump.
        is_streamed = system.is_fuse(status.st_dev)
        self.threads = 1 if is_streamed else THREADS
        if once and self.size >= BLOCK_SIZE and system.is_cached(fd, 0, self.size, if_unknown=False):
            # No thread will wait for the disk, so more threads than cores would only evict each other's blocks.
            self.threads = min(self.threads, os.cpu_count() or THREADS)
        super().__init__(fd, path, os.O_RDONLY if once and self.size >= BLOCK_SIZE and not is_streamed else None)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        done = 0
        with self._transfer():
            direct = self._direct_fd_for(buffer, offset)
            if direct is not None and not system.is_cached(self.fd, offset, len(buffer)):
                try:
                    done = system.read_at(direct, buffer, offset)
                except OSError:  # the buffered read below meets a real fault again
                    self._direct_works = False
            while done < len(buffer) and (count := system.read_at(self.fd, buffer[done:], offset + done)):
                done += count
        return done


class FileWriter(OpenFile):
    """Writes blocks from several threads, in any order.

    When a direct write fails, `can_write_directly(path)` tells a fault from a file system without direct I/O.
    """

    def __init__(self, fd: int, path: str, size: int | None, can_write_directly: Callable[[str], bool]) -> None:
        self._can_write_directly = can_write_directly
        if size is not None and size >= BLOCK_SIZE:
            with naming(path):
                system.preallocate(fd, size)
        super().__init__(fd, path, os.O_WRONLY if size is None or size >= BLOCK_SIZE else None)

    def write_block(self, offset: int, data: memoryview) -> None:
        done = 0
        with self._transfer():
            if (direct := self._direct_fd_for(data, offset)) is not None:
                try:
                    done = system.write_at(direct, data, offset)
                except OSError as error:
                    refuses_this_buffer = error.errno in (errno.EINVAL, errno.EFAULT)
                    if not refuses_this_buffer and self._can_write_directly(self.path):
                        raise
                    self._direct_works = False
            if done == len(data):
                return
            while done < len(data):
                done += system.write_at(self.fd, data[done:], offset + done)
            if len(data) == BLOCK_SIZE:
                system.start_writeback(self.fd, offset, len(data))


class SequentialWriter(OpenFile):
    """Writes as torch.save does: from the start to the end, through one descriptor."""

    threads = 1

    def __init__(self, fd: int, path: str) -> None:
        super().__init__(fd, path, None)
        self._end = 0
        self._takes_offsets = True

    def write_block(self, offset: int, data: memoryview) -> None:
        if offset != self._end:
            raise ValueError(f"{self.path} must be written in order: offset {self._end:,} is next, not {offset:,}")
        with self._transfer():
            while (done := self._end - offset) < len(data):
                self._end += self._write(data[done:])

    def _write(self, data: memoryview) -> int:
        if self._takes_offsets:
            try:
                return system.write_at(self.fd, data, self._end)
            except OSError as error:
                if error.errno != errno.ESPIPE or self._end:
                    raise
                self._takes_offsets = False
        return os.write(self.fd, data)
