"""A block's entry in the manifest: its checksum, then short marks that tell its tensors apart.

The checksum alone decides whether a block is intact. The marks only name the damaged tensor.
"""

from collections.abc import Sequence

import xxhash

from ckptkit.run.formats.safetensors import Span

Pieces = Sequence[tuple[Span | None, int, int]]

_CHECKSUM_DIGITS = 16
_MARK_DIGITS = 4


def describe(block: memoryview, pieces: Pieces = ()) -> str:
    checksum = xxhash.xxh3_64_hexdigest(block)
    return checksum if len(pieces) < 2 else f"{checksum}:{''.join(_marks(block, pieces))}"


def matches(block: memoryview, description: str) -> bool:
    return xxhash.xxh3_64_hexdigest(block) == description[:_CHECKSUM_DIGITS]


def altered_pieces(block: memoryview, description: str, pieces: Pieces) -> list[Span | None]:
    """The pieces of a damaged block whose marks differ; all of them if the marks can't tell."""
    recorded = description[_CHECKSUM_DIGITS + 1 :]
    altered = [
        piece[0]
        for index, (piece, mark) in enumerate(zip(pieces, _marks(block, pieces), strict=True))
        if not recorded.startswith(mark, index * _MARK_DIGITS)
    ]
    return altered or [piece[0] for piece in pieces]


def _marks(block: memoryview, pieces: Pieces) -> list[str]:
    base = pieces[0][1]
    return [xxhash.xxh3_64_hexdigest(block[start - base : end - base])[:_MARK_DIGITS] for _, start, end in pieces]
