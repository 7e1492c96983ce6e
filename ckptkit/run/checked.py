"""A checkpoint's files, read so that no byte gets out unchecked."""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

from ckptkit.errors import DamageError, FormatError, Problem, abbreviate
from ckptkit.run.formats import bounded_json, checksums, safetensors, tree
from ckptkit.run.formats.manifest import FileRecord
from ckptkit.run.formats.safetensors import Header
from ckptkit.run.parts import OnAnotherNodeError
from ckptkit.run.records import EDITED, Committed, size_problem
from ckptkit.storage import BLOCK_SIZE, Reader, Storage
from ckptkit.storage.parallel import for_each
from ckptkit.storage.progress import Meter
from ckptkit.storage.system import aligned_buffer
from ckptkit.storage.thread_locks import cached_property

_SECTOR, _MOST_SPLICES = 512, 6

_MOST_THREADS = 12


class IncompleteFileError(DamageError):
    """A file is missing, or not of the size that was written."""


@contextmanager
def damage_in(file: str) -> Iterator[None]:
    """Report a parser's refusal as damage to this file."""
    try:
        yield
    except FormatError as error:
        raise DamageError(Problem(file, str(error))) from None


@contextmanager
def open_file(record: Committed, file: FileRecord) -> Iterator["CheckedFile"]:
    """One of a checkpoint's files. On a disk, an open file outlives its pruning.

    If the checkpoint has a twin, what is damaged, cut off or missing in this copy is read from that one.
    """
    if file.name in record.part.absent and record.twin is not None:
        record = record.twin
    if file.name in record.part.absent:
        raise OnAnotherNodeError(record.path, file.name, record.part.mirror)
    with ExitStack() as stack:

        def open_in(copy: Committed) -> Reader | None:
            if (entry := copy.entries.get(file.name)) is None or entry.size is not None:
                with suppress(FileNotFoundError, NotADirectoryError):
                    return stack.enter_context(copy.storage.open(copy.path_of(file), once=True))
            return None

        reader, twin = open_in(record), record.twin
        spare = None if twin is None else _once(lambda: open_in(twin))
        problem = size_problem(file, reader.size if reader else None)
        if problem and not (spare and spare()):
            raise IncompleteFileError(problem)
        if reader is None and spare is not None:
            reader, spare = spare(), None
        assert reader is not None
        checked = CheckedFile(reader, file, record.manifest.block_size, spare)
        checked.made_good = problem
        yield checked


def copy_file(source: Committed, file: FileRecord, storage: Storage, path: str, meter: Meter) -> None:
    """Copy one of a checkpoint's files. Damage raises before the copy appears."""

    def copy_block(index: int, buffer: memoryview) -> None:
        block = checked.read_block(index, buffer)
        writer.write_block(index * BLOCK_SIZE, block)
        meter.advance(len(block))

    if source.manifest.block_size != BLOCK_SIZE:
        raise FormatError(f"{source.path} has blocks of {source.manifest.block_size:,} bytes, which can't be copied")
    # The source closes first, since it may be the very file that is replaced, which Windows refuses while it is open.
    with storage.create(path, file.size) as writer, open_file(source, file) as checked:
        # A sequential writer takes one thread. Any other is kept as busy as the slower side needs.
        threads = writer.threads if writer.threads == 1 else max(writer.threads, min(checked.threads, _MOST_THREADS))
        for_each(range(len(file.blocks)), copy_block, checked.buffer_size, threads)


def _once(open_reader: Callable[[], Reader | None]) -> Callable[[], Reader | None]:
    """Threads may ask for the reader at the same time, and it is opened once."""
    turn, cached = threading.Lock(), cache(open_reader)

    def get() -> Reader | None:
        with turn:
            return cached()

    return get


class CheckedFile:
    """One open file of a checkpoint. `spare` opens another copy of it."""

    def __init__(
        self, reader: Reader, record: FileRecord, block_size: int, spare: Callable[[], Reader | None] | None = None
    ) -> None:
        self.record = record
        self.name = record.name
        self.block_size = block_size
        self.buffer_size = min(block_size, record.size)
        self.threads = reader.threads
        self.made_good: Problem | None = None
        """Damage that the other copy has made up for."""
        self._reader, self._spare = reader, spare

    def read_block(self, index: int, buffer: memoryview) -> memoryview:
        """The block, in the front of `buffer`. Raises DamageError unless it matches its checksum."""
        block = buffer[: min(self.block_size, self.record.size - index * self.block_size)]
        try:
            self._fill(self._reader, index, block)
        except DamageError as damage:
            if self._spare is None or (spare := self._spare()) is None:
                raise
            own = bytes(block)
            try:
                self._fill(spare, index, block)
            except DamageError:
                if not _splice(block, own, self.record.blocks[index]):
                    raise damage from None
            self.made_good = self.made_good or damage.problems[0]
        return block

    def _fill(self, reader: Reader, index: int, block: memoryview) -> None:
        for _ in range(2):  # a bit that flipped on the way here is no damage
            try:
                if reader.read_into(index * self.block_size, block) != len(block):
                    raise DamageError(Problem(self.name, "cut short while it was being read"))
            except FileNotFoundError:  # on a store, where nothing holds a file open
                raise IncompleteFileError(Problem(self.name, "the file is missing")) from None
            if checksums.matches(block, self.record.blocks[index]):
                return
        raise DamageError(self._describe_damage(index, block))

    def read_tree(self) -> tree.Document:
        with damage_in(self.name):
            bounded_json.check_size(self.record.size, tree.MAX_SIZE)
            return tree.parse(self._read_opening(lambda first: self.record.size))

    def check_structure(self) -> None:
        """Parse what a restore would parse. For a file whose every block has just been checked."""
        if self.record.holds_tensors:
            with damage_in(self.name), suppress(FileNotFoundError):  # pruned since its blocks were read
                _ = self._unchecked_header
        elif self.record.role == "state" and self.record.entry is None:
            self.read_tree()

    @cached_property
    def header(self) -> Header:
        with damage_in(self.name):
            opening = self._read_opening(lambda first: safetensors.data_start(first, self.record.size))
            return safetensors.parse(opening, self.record.size)

    def _read_opening(self, size_from: Callable[[bytes], int]) -> bytes:
        """The file's first bytes. `size_from` tells how many from the first eight."""
        buffer = aligned_buffer(self.buffer_size)
        first = self.read_block(0, buffer)
        size = size_from(bytes(first[:8]))
        blocks = (
            first if start == 0 else self.read_block(start // self.block_size, buffer)
            for start in range(0, size, self.block_size)
        )
        return b"".join(bytes(block[: size - index * self.block_size]) for index, block in enumerate(blocks))

    def _describe_damage(self, index: int, block: memoryview) -> Problem:
        if not self.record.holds_tensors:
            return Problem(self.name, EDITED if self.record.is_editable else "checksum mismatch")
        in_header = Problem(self.name, "checksum mismatch in the header")
        try:
            header = self._unchecked_header
        except (FormatError, FileNotFoundError):
            return in_header
        start = index * self.block_size
        pieces = list(header.pieces(start, start + len(block)))
        altered = checksums.altered_pieces(block, self.record.blocks[index], pieces)
        if None in altered:
            return in_header
        return damaged_tensors(self.name, [span.name for span in altered if span])

    @cached_property
    def _unchecked_header(self) -> Header:
        """Never for loading: the unchecked header only names damage that lies in the header's own block."""
        return safetensors.read_header(self._reader)


def _splice(block: memoryview, other: bytes, checksum: str) -> bool:
    """Make a good block of two damaged versions, by trying each place where they differ from either. True if it did."""
    sectors = (slice(start, start + _SECTOR) for start in range(0, len(block), _SECTOR))
    own, places = bytes(block), list[slice]()
    for differs, group in itertools.groupby(sectors, lambda sector: own[sector] != other[sector]):
        if differs:
            adjacent = list(group)
            places.append(slice(adjacent[0].start, adjacent[-1].stop))
    for sources in itertools.product((own, other), repeat=len(places)) if len(places) <= _MOST_SPLICES else ():
        for place, source in zip(places, sources, strict=True):
            block[place] = source[place]
        if checksums.matches(block, checksum):
            return True
    return False


def damaged_tensors(file: str, tensors: list[str]) -> Problem:
    plural = "s" if len(tensors) > 1 else ""
    return Problem(file, f"checksum mismatch in tensor{plural} {abbreviate(tensors)}", tuple(tensors))
