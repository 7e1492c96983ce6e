"""Reading and writing one open local file, past the page cache where that is faster."""

import errno
import os
from collections.abc import Iterator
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
    """A descriptor, and if `direct_flags` are given a second one for direct I/O. It closes only that one."""

    threads = THREADS

    def __init__(self, fd: int, path: str, direct_flags: int | None) -> None:
        self.fd = fd
        self.path = path
        self._direct_fd = None if direct_flags is None else system.reopen_direct(fd, direct_flags)
        self._direct_works = True

    def close(self) -> None:
        if self._direct_fd is not None:
            os.close(self._direct_fd)

    def _direct_fd_for(self, buffer: memoryview, offset: int) -> int | None:
        usable = self._direct_fd is not None and self._direct_works and system.is_aligned(buffer, offset)
        return self._direct_fd if usable else None

    @contextmanager
    def _trying_direct(self) -> Iterator[None]:
        """Some file systems accept O_DIRECT at the open and refuse it at the first transfer."""
        try:
            yield
        except OSError as error:
            if error.errno not in system.NOT_SUPPORTED and error.errno != errno.EFAULT:
                raise
            self._direct_works = False


class FileReader(OpenFile):
    def __init__(self, fd: int, path: str, *, once: bool = False) -> None:
        self.size = os.fstat(fd).st_size
        super().__init__(fd, path, os.O_RDONLY if once and self.size >= BLOCK_SIZE else None)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        done = 0
        with naming(self.path):
            direct = self._direct_fd_for(buffer, offset)
            if direct is not None and not system.is_cached(self.fd, offset, len(buffer)):
                with self._trying_direct():
                    done = system.read_at(direct, buffer, offset)
            while done < len(buffer) and (count := system.read_at(self.fd, buffer[done:], offset + done)):
                done += count
        return done


class FileWriter(OpenFile):
    def __init__(self, fd: int, path: str, size: int | None) -> None:
        if size is not None and size >= BLOCK_SIZE:
            with naming(path):
                system.preallocate(fd, size)
        super().__init__(fd, path, os.O_WRONLY if size is None or size >= BLOCK_SIZE else None)

    def write_block(self, offset: int, data: memoryview) -> None:
        done = 0
        with naming(self.path):
            if (direct := self._direct_fd_for(data, offset)) is not None:
                with self._trying_direct():
                    done = system.write_at(direct, data, offset)
            if done == len(data):
                return
            while done < len(data):
                done += system.write_at(self.fd, data[done:], offset + done)
            if len(data) == BLOCK_SIZE:
                system.start_writeback(self.fd, offset, len(data))
