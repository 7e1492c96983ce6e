"""Writing a safetensors file: each thread gathers a block, scans it, hashes it and writes it."""

from collections.abc import Container, Mapping
from itertools import groupby

from torch import Tensor

from ckptkit.engine.tensors.nan import count_infinities, has_nan, is_finite
from ckptkit.run.formats import checksums, safetensors
from ckptkit.state.devices.memory import DTYPE_NAMES, gather_bytes
from ckptkit.state.devices.transfers import Pair, Transfers
from ckptkit.storage import BLOCK_SIZE, Storage
from ckptkit.storage.parallel import for_each
from ckptkit.storage.progress import Meter


class TensorFile:
    """A file that is laid out and ready to be written. `to_scan` tensors are scanned for NaN and infinities."""

    def __init__(self, tensors: Mapping[str, Tensor], to_scan: Container[str], metadata: dict[str, str]) -> None:
        self.tensors = tensors
        self.with_nan: set[str] = set()
        self.infinities: list[tuple[str, int]] = []
        """A tensor's name and its number of infinite elements, for each block in which it has any."""
        self._to_scan = to_scan
        described = ((name, DTYPE_NAMES[tensor.dtype], tuple(tensor.shape)) for name, tensor in tensors.items())
        self._opening, self._header = safetensors.lay_out(described, metadata)
        self.size = self._header.file_size

    def write(self, storage: Storage, path: str, meter: Meter) -> tuple[str, ...]:
        """Write the file, and return its blocks' checksums."""
        starts = range(0, self.size, BLOCK_SIZE)
        described: dict[int, str] = {}

        def write_block(start: int, buffer: memoryview) -> None:
            block = buffer[: self.size - start]
            pieces = list(self._header.pieces(start, start + len(block)))
            # Hash the copy, not the tensor: the checksum then fits the file even if a thread changes it.
            transfers.copy(self._gather(block, start, pieces))
            self._scan(block, start, pieces)
            described[start] = checksums.describe(block, pieces)
            writer.write_block(start, block)
            meter.advance(len(block))

        with Transfers(self.tensors.values(), "from") as transfers, storage.create(path, self.size) as writer:
            for_each(
                starts, write_block, min(BLOCK_SIZE, self.size), transfers.threads(writer.threads), transfers.new_buffer
            )
        return tuple(described[start] for start in starts)

    def _gather(self, block: memoryview, base: int, pieces: checksums.Pieces) -> list[Pair]:
        remaining = []
        for span, start, end in pieces:
            if span is None:
                block[start - base : end - base] = self._opening[start:end]
            else:
                remaining += gather_bytes(self.tensors[span.name], start - span.start, block[start - base : end - base])
        return remaining

    def _scan(self, block: memoryview, base: int, pieces: checksums.Pieces) -> None:
        """One pass over each run of like tensors; only a run that is not finite is looked at tensor by tensor."""
        runs = groupby(pieces, lambda piece: piece[0] and piece[0].name in self._to_scan and piece[0].dtype)
        for dtype, group in runs:
            run = list(group)
            if not dtype or is_finite(block[run[0][1] - base : run[-1][2] - base], dtype):
                continue
            for span, start, end in run:
                assert span is not None
                if has_nan(piece := block[start - base : end - base], dtype):
                    self.with_nan.add(span.name)
                if count := count_infinities(piece, dtype):
                    self.infinities.append((span.name, count))
