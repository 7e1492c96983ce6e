"""A checkpoint's files, read so that no byte gets out unchecked."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property

from ckptkit.catalog.records import Committed, size_problem
from ckptkit.errors import DamageError, FormatError, Problem, abbreviate
from ckptkit.formats import bounded_json, checksums, safetensors, tree
from ckptkit.formats.manifest import FileRecord
from ckptkit.formats.safetensors import Header
from ckptkit.storage import Reader, Storage
from ckptkit.storage.system import aligned_buffer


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
def open_file(storage: Storage, record: Committed, file: FileRecord) -> Iterator["CheckedFile"]:
    """One of a checkpoint's files. On a disk, an open file outlives its pruning."""
    with ExitStack() as stack:
        reader = None
        if (entry := record.entries.get(file.name)) is None or entry.size is not None:
            with suppress(FileNotFoundError):
                reader = stack.enter_context(storage.open(storage.join(record.path, file.name), once=True))
        if problem := size_problem(file, reader.size if reader else None):
            raise IncompleteFileError(problem)
        assert reader is not None
        yield CheckedFile(reader, file, record.manifest.block_size)


class CheckedFile:
    def __init__(self, reader: Reader, record: FileRecord, block_size: int) -> None:
        self.record = record
        self.name = record.name
        self.block_size = block_size
        self.buffer_size = min(block_size, record.size)
        self.threads = reader.threads
        self._reader = reader

    def read_block(self, index: int, buffer: memoryview) -> memoryview:
        """The block, in the front of `buffer`. Raises DamageError unless it matches its checksum."""
        start = index * self.block_size
        block = buffer[: min(self.block_size, self.record.size - start)]
        for _ in range(2):  # a bit that flipped on the way here is no damage
            if self._read_into(start, block) != len(block):
                raise DamageError(Problem(self.name, "cut short while it was being read"))
            if checksums.matches(block, self.record.blocks[index]):
                return block
        raise DamageError(self._describe_damage(index, block))

    def read_tree(self) -> tree.Document:
        with damage_in(self.name):
            bounded_json.check_size(self.record.size, tree.MAX_SIZE)
            return tree.parse(self._read_opening(self.record.size))

    def check_structure(self) -> None:
        """Parse what a restore would parse. For a file whose every block has just been checked."""
        if self.record.holds_tensors:
            with damage_in(self.name), suppress(FileNotFoundError):  # pruned since its blocks were read
                _ = self._unchecked_header
        elif self.record.role == "state":
            self.read_tree()

    @cached_property
    def header(self) -> Header:
        with damage_in(self.name):
            return safetensors.parse(self._read_opening(self._claimed_header_size()), self.record.size)

    def _claimed_header_size(self) -> int:
        opening = memoryview(bytearray(8))
        self._read_into(0, opening)
        return safetensors.data_start(bytes(opening), self.record.size)

    def _read_into(self, start: int, buffer: memoryview) -> int:
        try:
            return self._reader.read_into(start, buffer)
        except FileNotFoundError:  # on a store, where nothing holds a file open
            raise IncompleteFileError(Problem(self.name, "the file is missing")) from None

    def _read_opening(self, size: int) -> bytes:
        buffer = aligned_buffer(self.buffer_size)
        starts = range(0, size, self.block_size)
        return b"".join(bytes(self.read_block(index, buffer)[: size - start]) for index, start in enumerate(starts))

    def _describe_damage(self, index: int, block: memoryview) -> Problem:
        if not self.record.holds_tensors:
            return Problem(self.name, "checksum mismatch")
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


def damaged_tensors(file: str, tensors: list[str]) -> Problem:
    plural = "s" if len(tensors) > 1 else ""
    return Problem(file, f"checksum mismatch in tensor{plural} {abbreviate(tensors)}", tuple(tensors))
