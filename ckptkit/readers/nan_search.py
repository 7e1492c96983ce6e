"""Looking for NaN in the weights of another tool's checkpoint, without torch or NumPy."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ckptkit.errors import CheckpointError
from ckptkit.readers import opening, tool_entries
from ckptkit.readers.scope import Scope
from ckptkit.readers.tools import file_names
from ckptkit.readers.tools.composite import CompositeFolder
from ckptkit.readers.tools.deepspeed import DeepSpeedFolder
from ckptkit.readers.tools.interface import Format, Wanted, identify
from ckptkit.readers.tools.items import Item
from ckptkit.readers.tools.lazy_tree import (
    ChunkedTensor,
    LazyTensor,
    StridedTensor,
    check_expansion,
    children_of,
    extent,
    item_size,
    tensors_in,
)
from ckptkit.readers.tools.listing import File, Folder
from ckptkit.readers.tools.saved_weights import USUAL_KEYS
from ckptkit.run.formats import seal
from ckptkit.storage.base import read_bytes
from ckptkit.storage.progress import Meter

_PIECE_SIZE = 1 << 20
_DEEPEST_OPTIMIZER = 4
_LARGEST_NUMBER = {
    "float64": 0x7FF0 << 48,
    "float32": 0x7F80 << 16,
    "bfloat16": 0x7F80,
    "float16": 0x7C00,
    "float8_e5m2": 0x7C,
    "float8_e4m3fn": 0x7E,
}
"""The bit pattern of the largest magnitude that is not NaN."""
_INTEGERS = {1: "bB", 2: "hH", 4: "iI", 8: "qQ"}


def with_nan_noted(scope: Scope, item: Item) -> Item:
    """The item of a checkpoint that a resume might take, marked if its weights have NaN.

    A seal or a manifest has recorded that already, and a quick check reads no weights.
    """
    if scope.quick or item.checkpoint or not (item.is_sound and item.can_resume):
        return item
    with suppress(FileNotFoundError), scope.session() as session:  # it may be rotated away meanwhile
        place = session.place(item.path)
        if not (isinstance(place, Folder) and place.has_file(seal.NAME)) and has_nan(scope, item.path):
            return replace(item, has_nan=True, note="; ".join(filter(None, ("has NaN", item.note))))
    return item


def has_nan(scope: Scope, path: str) -> bool:
    """Whether any model that can be opened in a checkpoint has NaN. Infinities don't count."""
    seen: set[str] = set()
    with replace(scope, quick=True).session() as session:  # the caller has compared the checksums
        for place in _holders_of_models(session.place(path)):
            with suppress(CheckpointError):
                selection = opening.select(place, Wanted(weights=True))

                def search(found: Format, key: str | None = selection.wanted.key) -> bool:
                    seen.add(found.place.path)
                    return any(_tensor_has_nan(each, scope.meter) for each in _stored_tensors(found, key))

                if selection.found.place.path not in seen and selection.read(search):
                    return True
    return False


def part_with_nan(scope: Scope, path: str) -> str | None:
    """The name of a part of a tool's folder with NaN in weights or in an optimizer's state, as far as they open."""
    with replace(scope, quick=True).session() as session:
        folder, model, key = Folder(session, path), None, None
        with suppress(CheckpointError):
            model, key = tool_entries.select_model(folder, None)
        for name, part in tool_entries.parts_of(folder):
            with suppress(CheckpointError):
                part.check_for_reading()
                check_expansion(root := part.open().root)
                learned = list(_learned_parts(root, part.place.name))
                if model is not None and model.place.path == part.place.path:
                    with suppress(CheckpointError):
                        learned.append(dict(part.open_weights(key).state))
                tensors = {each.identity: each for each in tensors_in(learned) if isinstance(each, LazyTensor)}
                if any(_tensor_has_nan(each, scope.meter) for each in _pieces(tensors.values())):
                    return name
    return None


def _learned_parts(root: Any, file_name: str) -> Iterator[Any]:
    """The parts of a tree that are known to be weights or an optimizer's state. Elsewhere NaN may mean no harm."""
    if file_names.model_name(file_name) or file_name.endswith("_optim_states.pt"):
        yield root
    yield from (value for key, value in children_of(root).items() if key in (*USUAL_KEYS, "module"))
    level = [root]
    for _ in range(_DEEPEST_OPTIMIZER):
        mappings = list(map(children_of, level))
        yield from (each["state"] for each in mappings if "state" in each and "param_groups" in each)
        level = [child for each in mappings for child in each.values() if isinstance(child, dict | list | tuple)]


def _holders_of_models(place: File | Folder) -> Iterator[File | Folder]:
    yield place
    found = identify(place)
    if isinstance(found, CompositeFolder) and found.is_checkpoint and not isinstance(found, DeepSpeedFolder):
        yield from (part.format.place for part in found.models)


def _stored_tensors(found: Format, key: str | None) -> Iterator[StridedTensor]:
    return _pieces(tensors_in(dict(found.open_weights(key).state)))


def _pieces(tensors: Iterable[Any]) -> Iterator[StridedTensor]:
    for tensor in tensors:
        if tensor.dtype in _LARGEST_NUMBER and isinstance(tensor, ChunkedTensor):
            yield from (chunk.open() for chunk in tensor.chunks)
        elif tensor.dtype in _LARGEST_NUMBER and isinstance(tensor, StridedTensor):
            yield tensor


def _tensor_has_nan(tensor: StridedTensor, meter: Meter) -> bool:
    size = extent(tensor.shape, tensor.strides) * item_size(tensor.dtype)
    if size > tensor.nbytes:
        return False  # a view with gaps, whose bytes are not all its own
    size = min(size, max(0, tensor.reader.size - tensor.start))
    meter.expect(size)
    for offset in range(0, size, _PIECE_SIZE):
        piece = read_bytes(tensor.reader, tensor.start + offset, min(_PIECE_SIZE, size - offset))
        meter.advance(len(piece))
        if _bytes_have_nan(piece, tensor.dtype):
            return True
    return False


def _bytes_have_nan(data: bytes, dtype: str) -> bool:
    width, largest = item_size(dtype), _LARGEST_NUMBER[dtype]
    # Each element's highest byte rules out all but huge values, at a fraction of the cost of looking at elements.
    high_bytes, shift = data[width - 1 :: width], 8 * (width - 1)
    if not any(byte in high_bytes or byte | 0x80 in high_bytes for byte in range(largest >> shift, 0x80)):
        return False
    view = memoryview(data)[: len(high_bytes) * width]
    signed, unsigned = (max(view.cast(code)) for code in _INTEGERS[width])  # type: ignore[call-overload]
    return bool(signed > largest or unsigned > 0x80 << shift | largest)
