"""Reading and checking what one rank needs of one checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ckptkit.catalog import names
from ckptkit.catalog.checked import CheckedFile, damage_in, open_files
from ckptkit.catalog.records import Record
from ckptkit.errors import DamageError, Problem, abbreviate
from ckptkit.formats import tree
from ckptkit.formats.manifest import FileRecord
from ckptkit.formats.tree import Node
from ckptkit.progress import Meter
from ckptkit.ranks import Collective
from ckptkit.state.decode import Decoder
from ckptkit.state.targets import needed_boxes
from ckptkit.storage import Storage
from ckptkit.tensors.read import Parts, TensorReader

_MAX_OPEN_FILES = 64


@dataclass
class Contents:
    entries: dict[str, Node]
    tensors: dict[str, Tensor]
    rng: Node | None = None
    passed_over: list[str] = field(default_factory=list)
    parts: Parts = field(default_factory=Parts)

    def decode(self, decoder: Decoder) -> dict[str, Any]:
        return {name: decoder.decode(node, (name,)) for name, node in self.entries.items()}


def read_checkpoint(
    storage: Storage,
    record: Record,
    call: Collective,
    meter: Meter,
    *,
    target: Mapping[str, Any] | None = None,
    weights_only: bool = False,
) -> Contents:
    """The entries that `target` has, or all. Raises DamageError.

    A process on its own checks every block; one of several ranks only those that it needs. With
    `weights_only`, the other files are neither read nor needed.
    """
    manifest = record.manifest
    assert manifest is not None
    # On another number of ranks the generators are made anew, so a rank may have nothing of its own.
    has_own = 0 < call.rank < manifest.world_size and (manifest.world_size == call.size or manifest.per_rank)
    own_rank = call.rank if has_own else None
    listed = [file for file in record.files if file.role == "weights" or not weights_only]
    own = [file for file in listed if has_own and file.rank == own_rank]
    shared = [file for file in listed if file.rank is None]
    with_trees = own + [file for file in shared if file is _first_weights(shared) or file.name == names.state_tree(0)]
    remaining = [file for file in shared if file not in with_trees]
    first_batch = with_trees + remaining[:_MAX_OPEN_FILES]

    def read(files: list[CheckedFile]) -> None:
        reader.read(files, every_block=call.size == 1, meter=meter)

    with open_files(storage, record, first_batch) as files:
        entries, rng = _read_trees(files, own_rank)
        kept = {name: node for name, node in entries.items() if target is None or name in target}
        with damage_in(names.state_tree(0)):
            strides = tensor_strides([*kept.values(), rng])
        reader = TensorReader(strides, needed_boxes(target or {}, kept), manifest.shards, own_rank)
        read(files)
    others = (file for file in listed if file.rank not in (None, own_rank))
    remaining = remaining[_MAX_OPEN_FILES:] + [file for file in others if call.size == 1 or reader.needs(file)]
    for start in range(0, len(remaining), _MAX_OPEN_FILES):
        with open_files(storage, record, remaining[start : start + _MAX_OPEN_FILES]) as files:
            read(files)
    if lacking := reader.lacking():
        raise DamageError(Problem(names.MANIFEST, f"no file holds {abbreviate(lacking)}", tuple(lacking)))
    return Contents(kept, reader.tensors, rng, [name for name in entries if name not in kept], reader.parts)


def tensor_strides(root: Node) -> dict[str, list[int] | None]:
    return {node["name"]: node.get("stride") for node in tree.tensor_nodes(root)}


def _first_weights(files: list[FileRecord]) -> FileRecord | None:
    return next((file for file in files if file.role == "weights" and file.holds_tensors), None)


def _read_trees(files: list[CheckedFile], own_rank: int | None) -> tuple[dict[str, Node], Node | None]:
    """Rank 0's trees, overlaid with this rank's."""
    entries: dict[str, Node] = {}
    rng = None
    for rank in dict.fromkeys((None, own_rank)):
        theirs = {file.name: file for file in files if file.record.rank == rank}
        found: dict[str, Node] = dict.fromkeys(entries, tree.SHARED_NODE)
        if (text := theirs.get(names.state_tree(rank or 0))) is not None:
            document = text.read_tree()
            found, rng = document["entries"], document.get("rng")
        if (first := _first_weights([file.record for file in theirs.values()])) is not None:
            metadata = theirs[first.name].header.metadata
            if rank is None or tree.WEIGHTS_TREE_KEY in metadata:
                with damage_in(first.name):
                    found |= tree.weights_tree(metadata)
        stand_ins = (tree.SHARED_NODE, tree.WEIGHTS_NODE)
        entries = {name: entries.get(name, node) if node in stand_ins else node for name, node in found.items()}
    return entries, rng
