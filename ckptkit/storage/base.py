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
    """The number of threads that read this file at full speed."""

    def read_into(self, offset: int, buffer: memoryview) -> int:
        """Fill `buffer` from `offset`, and return the count: short only at the end of the file.

        On a store, where nothing holds a file open, FileNotFoundError says that it was removed or replaced.
        """


class Writer(Protocol):
    """One file that is being written."""

    threads: int
    """The number of threads that may write blocks. With 1, the blocks must come in order."""

    def write_block(self, offset: int, data: memoryview) -> None:
        """Write one block, at a multiple of BLOCK_SIZE. Only the file's last block may be short."""


class Lock(Protocol):
    def is_held(self) -> bool:
        """Whether the lock still keeps others out.

        False once the lock's file has been removed or replaced, since another process can then lock the new one.
        """

    def release(self) -> None: ...


class Storage(ABC):
    """Files and directories. A change to a directory is durable once `sync_dir` has returned."""

    has_local_paths = False
    """Whether `open`, `mmap` and the rest of `os` accept these paths, which may then also name pipes and devices."""
    has_links = False
    """Whether there are symbolic links. `names` lists a broken one, and `entries` does not."""
    has_costly_reads = False
    """Whether each read is a request, so that many small ones need the cache that `once=True` turns off."""
    may_act_after_failure = False
    """Whether a call that has raised may have taken effect, or may do so later."""
    requests_at_once = 1
    """The number of threads worth using for many small calls, such as listings."""

    def can_rename(self, directory: str) -> bool:
        """Whether `create` can replace files in this existing directory, and hide them until they are whole."""
        return True

    def can_remove(self, directory: str) -> bool:
        """Whether files in this existing directory may be removed."""
        return True

    def can_write_in_background(self, directory: str) -> bool:
        """Whether a file that is being written survives the program's child processes. It may make the directory."""
        return True

    def locks_reach_everyone(self, directory: str) -> bool:
        """Whether a lock that `lock` gave in this existing directory also keeps out writers on other machines."""
        return True

    def upload_delay(self, directory: str) -> float:
        """The seconds for which a synced file in this existing directory may still be on this machine alone."""
        return 0.0

    def seconds_since_written(self, path: str) -> float:
        """The age of a file. Only a place with an `upload_delay` needs to know it."""
        raise NotImplementedError

    def seconds_of_outage(self) -> float:
        """For how long requests have been failing and being retried. Zero once one has been answered."""
        return 0.0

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
        """Write a file that appears at `path`, whole, when the block ends; or never, if it raises.

        Without `can_rename`, a new file of a given `size` is written under its own name, so the caller has to record
        when it is whole, as a manifest does. A replacement, or a file of unknown size, raises OSError there.
        """

    @abstractmethod
    def create_exclusive(self, path: str, data: bytes) -> bool:
        """Create a small marker, or raise FileExistsError. `sync_dir` makes its name durable, but not its contents.

        A store takes a marker that already holds `data` for its own first attempt, so make it a random token.
        Returns whether that happened, in which case another writer with the same data may have created it.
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
    def free_space(self, directory: str, *, or_guess: bool = False) -> int | None:
        """Bytes that may still be written, or None if nobody knows. `or_guess` accepts a figure that may be made up."""

    @abstractmethod
    def lock(self, path: str) -> Lock | None:
        """Take a lock that dies with this process, or raise BlockingIOError. None if nothing can lock."""

    def identity(self, path: str) -> str:
        """A key that is equal for all paths of one directory, and differs between directories."""
        return self.resolve(path)

    def sync_file(self, path: str) -> None:  # noqa: B027
        """Make the contents of a file durable, after another program has written it."""

    def abort_uploads(self, directory: str, likely_names: list[str]) -> None:  # noqa: B027
        """Abort a dead writer's unfinished uploads, which take room in a store and appear in no listing of files."""

    def write_bytes(self, path: str, data: bytes) -> None:
        view = memoryview(data)
        with self.create(path, len(data)) as writer:
            for offset in range(0, len(data), BLOCK_SIZE):
                writer.write_block(offset, view[offset : offset + BLOCK_SIZE])


def read_bytes(reader: Reader, offset: int, count: int) -> bytes:
    """Up to `count` bytes from `offset`."""
    view = memoryview(bytearray(max(0, min(count, reader.size - offset))))
    return bytes(view[: reader.read_into(offset, view)]) if view else b""
