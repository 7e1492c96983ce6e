"""A safetensors file."""

from dataclasses import replace
from functools import lru_cache

from ckptkit.readers.tools.interface import FileFormat
from ckptkit.readers.tools.items import Item, ItemKind
from ckptkit.readers.tools.lazy_tree import StridedTensor, Tree, row_major_strides
from ckptkit.readers.tools.listing import File
from ckptkit.readers.tools.outline import Row, outline_tree
from ckptkit.readers.tools.saved_weights import SavedWeights
from ckptkit.run.formats import safetensors
from ckptkit.run.formats.safetensors import Span
from ckptkit.run.formats.tree import WEIGHTS_TREE_KEY, weights_tree
from ckptkit.storage.thread_locks import cached_property

_DTYPE_WORDS = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex", "BOOL": "bool"}
_IRREGULAR_DTYPES = {"F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"}


class SafetensorsFile(FileFormat):
    @classmethod
    def detect(cls, file: File) -> bool:
        return safetensors.is_safetensors(file.reader)

    @property
    def kind(self) -> ItemKind:
        return "safetensors"

    def examine(self) -> Item:
        _ = self._header
        return self.item("unchecked", note="a safetensors file has no checksums")

    def open(self) -> Tree:
        """The tensors by name. safetensors' save_model and `ckptkit export` store a tied name in the metadata."""
        tensors, metadata = self.stored_tensors(), self._header.metadata
        ties = {name: kept for name, kept in metadata.items() if name not in tensors and name != "format"}
        tensors |= {name: tensors[kept] for name, kept in ties.items() if kept in tensors}
        return Tree(tensors, weights=tensors)

    def open_weights(self, key: str | None, rank: int = 0, world_size: int = 1) -> SavedWeights:
        """A weights file that was copied out of a checkpoint of ckptkit's has the model's tree in its metadata."""
        weights, metadata = super().open_weights(key), self._header.metadata
        if WEIGHTS_TREE_KEY not in metadata:
            return weights
        return replace(weights, node=next(iter(weights_tree(metadata).values()), None))

    def outline(self) -> list[Row]:
        notes = {f"{safetensors.METADATA_KEY}.{key}": text for key, text in self._header.metadata.items()}
        notes.pop(f"{safetensors.METADATA_KEY}.{WEIGHTS_TREE_KEY}", None)
        return outline_tree(self.stored_tensors() | notes)

    def stored_tensors(self) -> dict[str, StridedTensor]:
        """The tensors by the names under which they are stored, without their tied names."""
        return {span.name: self._as_tensor(span) for span in self._header.spans}

    @cached_property
    def _header(self) -> safetensors.Header:
        return safetensors.read_header(self.place.reader)

    def _as_tensor(self, span: Span) -> StridedTensor:
        dtype, shape = torch_dtype_name(span.dtype), span.shape
        if span.dtype == "F4" and shape and shape[-1] % 2 == 0:  # torch has a dtype for pairs of these only
            dtype, shape = "float4_e2m1fn_x2", (*shape[:-1], shape[-1] // 2)
        return StridedTensor(
            name=span.name,
            dtype=dtype,
            shape=shape,
            nbytes=span.end - span.start,
            identity=(self.place.reader, span.name),
            reader=self.place.reader,
            start=span.start,
            strides=row_major_strides(shape),
        )


@lru_cache
def torch_dtype_name(name: str) -> str:
    """A dtype of safetensors as torch spells it: "BF16" is "bfloat16"."""
    letters = name.partition("_")[0].rstrip("0123456789")
    return _IRREGULAR_DTYPES.get(name) or _DTYPE_WORDS.get(letters, letters) + name[len(letters) :].lower()
