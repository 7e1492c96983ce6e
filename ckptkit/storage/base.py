"""The interface that a place to keep checkpoints must offer."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

BLOCK_SIZE = 8 << 20
"""The unit of writing, reading and checksums."""


class Entry(NamedTuple):
    """What a name in a directory is. `size` is None for anything but a regular file."""

    size: int | None
    is_dir: bool = False
    is_link: bool = False


class Reader(Protocol):
    """One open file. Threads may share it."""

    size: int
    threads: int
    """How many it takes to read at full speed."""

    def read_into(self, offset: int, buffer: memoryview) -> int:
        """Fill `buffer` from `offset`, and return the count: short only at the end of the file.

        On a store, where nothing holds a file open, FileNotFoundError says that it was removed or replaced.
        """


class Writer(Protocol):
    """One file that nobody can see yet. As many threads as it says may share it."""

    threads: int

    def write_block(self, offset: int, data: memoryview) -> None:
        """Write at a multiple of BLOCK_SIZE, in any order if it allows threads. Only the last block may be short."""


class Lock(Protocol):
    def is_held(self) -> bool:
        """False once the lock's file has been removed or replaced, since another process can then lock the new one."""

    def release(self) -> None: ...


class Storage(ABC):
    """Files and directories. A change to a directory is durable once `sync_dir` has returned."""

    is_remote = False
    """Each call is a request: slow, and perhaps carried out after it has raised."""

    @abstractmethod
    def join(self, directory: str, name: str) -> str: ...

    @abstractmethod
    def split(self, path: str) -> tuple[str, str]:
        """The parent and the last name."""

    @abstractmethod
    def resolve(self, path: str) -> str:
        """The path with every link followed."""

    @abstractmethod
    def stat(self, path: str) -> Entry: ...

    @abstractmethod
    def names(self, directory: str) -> list[str]: ...

    @abstractmethod
    def entries(self, directory: str) -> dict[str, Entry]: ...

    @abstractmethod
    def open(self, path: str, *, once: bool = False) -> AbstractContextManager[Reader]:
        """Open for reading. `once` says that the bytes are not worth caching."""

    @abstractmethod
    def create(self, path: str, size: int | None = None) -> AbstractContextManager[Writer]:
        """Write a file that appears at `path`, whole, when the block ends; or never, if it raises."""

    @abstractmethod
    def create_exclusive(self, path: str, data: bytes) -> None:
        """Create a small marker, or raise FileExistsError. Only its name is made to last.

        A store takes a marker that already holds `data` for its own first attempt, so make it a random token.
        """

    @abstractmethod
    def duplicate(self, source: str, target: str) -> None:
        """Give a file's present contents a second, unused name."""

    @abstractmethod
    def rename(self, source: str, target: str) -> None: ...

    @abstractmethod
    def remove(self, path: str) -> None:
        """Remove a file if it is there."""

    @abstractmethod
    def make_dir(self, path: str) -> None:
        """Make a directory and its parents if they are missing."""

    @abstractmethod
    def remove_dir(self, path: str) -> None:
        """Remove a directory if it is there and empty."""

    @abstractmethod
    def sync_dir(self, path: str) -> None: ...

    @abstractmethod
    def remove_abandoned(self, directory: str) -> None:
        """Remove what `create` left unfinished in processes that are provably dead."""

    @abstractmethod
    def free_space(self, directory: str) -> int | None:
        """Bytes that may still be written, or None if nobody knows."""

    @abstractmethod
    def lock(self, path: str) -> Lock | None:
        """Take a lock that dies with this process, or raise BlockingIOError. None if nothing can lock."""

    def identity(self, path: str) -> str:
        """The same for all names of one directory, and for no other."""
        return self.resolve(path)

    def sync_file(self, path: str) -> None:  # noqa: B027
        """Make the contents last of a file that another program wrote."""

    def abort_uploads(self, directory: str, likely_names: list[str]) -> None:  # noqa: B027
        """Free what a dead writer's uploads hold in a store, where no listing of files shows it."""

    def write_bytes(self, path: str, data: bytes) -> None:
        view = memoryview(data)
        with self.create(path, len(data)) as writer:
            for offset in range(0, len(data), BLOCK_SIZE):
                writer.write_block(offset, view[offset : offset + BLOCK_SIZE])


def read_bytes(reader: Reader, offset: int, count: int) -> bytes:
    """Up to `count` bytes from `offset`."""
    view = memoryview(bytearray(max(0, min(count, reader.size - offset))))
    return bytes(view[: reader.read_into(offset, view)]) if view else b""
