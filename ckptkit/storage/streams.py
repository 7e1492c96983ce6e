"""File objects on top of `Reader` and `Writer`, and the reverse, for code that speaks only one."""

import io
import os
import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from ckptkit.storage.base import BLOCK_SIZE, Reader, Writer
from ckptkit.storage.parallel import THREADS, ThreadGroup, for_each
from ckptkit.storage.system import HUGE_PAGE, aligned_buffer


@contextmanager
def write_stream(writer: Writer) -> Iterator["_BlockStream"]:
    """A file object whose blocks go to `writer` on threads while the caller makes the next ones."""
    with ThreadGroup() as group:
        stream = _BlockStream(writer, group)
        try:
            yield stream
            stream.finish()
        except Exception as error:
            # torch's zip writer replaces an error from write(), even Ctrl-C, with one of its own.
            if isinstance(error, RuntimeError) and isinstance(error.__context__, KeyboardInterrupt):
                group.fail(error.__context__)
            if group.error is None:
                raise
        finally:
            stream.dismiss_threads()


class _BlockStream(io.RawIOBase):
    def __init__(self, writer: Writer, group: ThreadGroup) -> None:
        self._writer, self._group = writer, group
        self._full: queue.SimpleQueue[tuple[int, memoryview] | None] = queue.SimpleQueue()
        self._free: queue.SimpleQueue[memoryview] = queue.SimpleQueue()
        self._buffer = aligned_buffer(BLOCK_SIZE)
        self._offset = self._filled = self._threads = 0
        self._has_raised = False

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._offset + self._filled

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Move forward by writing zeros, which is how torch skips data."""
        gap = offset if whence == os.SEEK_CUR else offset - self.tell()
        if gap < 0 or whence == os.SEEK_END:
            raise io.UnsupportedOperation("this stream only moves forward")
        for done in range(0, gap, BLOCK_SIZE):
            self.write(bytes(min(BLOCK_SIZE, gap - done)))
        return self.tell()

    def write(self, data: Any) -> int:
        view = memoryview(data)
        # Raise only once: an error from inside the destructor of torch's writer aborts the process.
        if self._has_raised or not view.nbytes:
            return view.nbytes
        try:
            self._append(view.cast("B"))
        except BaseException as error:
            self._has_raised = True
            self._group.fail(error)
            raise
        return view.nbytes

    def finish(self) -> None:
        # Wait for every buffer to come back: a thread that has not yet started must not be left out.
        for _ in range(self._threads):
            self._free.get()
        if self._filled and not self._group.stopping:
            self._writer.write_block(self._offset, self._buffer[: self._filled])

    def dismiss_threads(self) -> None:
        for _ in range(self._writer.threads):
            self._full.put(None)

    def _append(self, view: memoryview) -> None:
        while view:
            count = min(len(view), BLOCK_SIZE - self._filled)
            self._buffer[self._filled : self._filled + count] = view[:count]
            self._filled += count
            view = view[count:]
            if self._filled == BLOCK_SIZE:
                self._send_block()

    def _send_block(self) -> None:
        if self._threads < self._writer.threads and self._group.start(self._write_blocks):
            self._threads += 1
            self._free.put(aligned_buffer(BLOCK_SIZE))
        if self._threads:
            self._full.put((self._offset, self._buffer))
            self._buffer = self._free.get()
        else:
            self._writer.write_block(self._offset, self._buffer)
        self._offset, self._filled = self._offset + BLOCK_SIZE, 0
        if self._group.error is not None:
            raise self._group.error

    def _write_blocks(self) -> None:
        while (block := self._next_block()) is not None:
            try:
                if not self._group.stopping:
                    self._writer.write_block(*block)
            except BaseException as error:
                self._group.fail(error)
            self._free.put(block[1])

    def _next_block(self) -> tuple[int, memoryview] | None:
        while not self._group.is_closed:  # Ctrl-C may have cut the dismissal short
            with suppress(queue.Empty):
                return self._full.get(timeout=0.1)
        return None


class ReadStream(io.RawIOBase):
    """A `Reader` as a seekable file object."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._position = 0
        self.failure: BaseException | None = None
        """What a read raised. torch's zip reader replaces it with an error of its own."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._reader.size)[whence]
        if position < 0:
            raise ValueError("an offset points before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._reader.size:
            return 0
        view = memoryview(buffer).cast("B")[: self._reader.size - self._position]
        try:
            count = self._read_large(view) if len(view) >= HUGE_PAGE else self._reader.read_into(self._position, view)
        except BaseException as error:
            self.failure = error
            raise
        self._position += count
        return count

    def _read_large(self, view: memoryview) -> int:
        """Read on several threads, since faulting in a fresh buffer takes longer than the read itself."""
        counts = []

        def read(start: int, _: memoryview) -> None:
            counts.append(self._reader.read_into(self._position + start, view[start : start + 2 * HUGE_PAGE]))

        for_each(range(0, len(view), 2 * HUGE_PAGE), read, 0, self._reader.threads)
        return sum(counts)


class StreamReader:
    """The rest of a seekable file object as a `Reader`. It leaves the position where it was."""

    threads = THREADS

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._turn = threading.Lock()
        self._start = file.tell()
        file.seek(0, os.SEEK_END)
        self.size = file.tell() - self._start
        file.seek(self._start)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        done = 0
        with self._turn:
            self._file.seek(self._start + offset)
            while done < len(buffer) and (data := self._file.read(len(buffer) - done)):
                buffer[done : done + len(data)] = data
                done += len(data)
            self._file.seek(self._start)
        return done


class SliceReader:
    """A range of a `Reader` as a file of its own."""

    def __init__(self, reader: Reader, start: int, size: int) -> None:
        self.size, self.threads = size, reader.threads
        self._reader, self._start = reader, start

    def read_into(self, offset: int, buffer: memoryview) -> int:
        return self._reader.read_into(self._start + offset, buffer[: max(0, self.size - offset)])
