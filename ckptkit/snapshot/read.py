"""Reading and checking one checkpoint's files into memory."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ckptkit.catalog import names
from ckptkit.catalog.checked import CheckedFile, damage_in, open_files
from ckptkit.catalog.records import Record
from ckptkit.errors import DamageError, Problem, some
from ckptkit.formats import tree
from ckptkit.formats.tree import Node
from ckptkit.state.decode import Decoder
from ckptkit.storage import Storage
from ckptkit.tensors.read import read_tensors


@dataclass
class Contents:
    entries: dict[str, Node]
    passed_over: list[str]
    rng: Node | None
    tensors: dict[str, Tensor]

    def decode(self, decoder: Decoder) -> dict[str, Any]:
        return {name: decoder.decode(node, (name,)) for name, node in self.entries.items()}


def read_checkpoint(
    storage: Storage, record: Record, *, wanted: Container[str] | None = None, weights_only: bool = False
) -> Contents:
    """Check every block, and keep the entries that are `wanted`. Raises DamageError.

    With `weights_only`, the other files are neither read nor needed.
    """
    listed = [file for file in record.files if file.role == "weights" or not weights_only]
    with open_files(storage, record, listed) as files:
        entries, rng = _read_trees(files)
        kept = {name: node for name, node in entries.items() if wanted is None or name in wanted}
        with damage_in(names.STATE_TREE):
            strides = tensor_strides([*kept.values(), rng])
        tensors = read_tensors(files, strides)
    if absent := sorted(strides.keys() - tensors.keys()):
        raise DamageError(Problem(names.MANIFEST, f"no file holds {some(absent)}", tuple(absent)))
    return Contents(kept, [name for name in entries if name not in kept], rng, tensors)


def tensor_strides(root: Node) -> dict[str, list[int] | None]:
    return {node["name"]: node.get("stride") for node in tree.tensor_nodes(root)}


def weights_tree(metadata: Mapping[str, str]) -> dict[str, Node]:
    entries: dict[str, Node] = tree.parse(metadata.get(tree.WEIGHTS_TREE_KEY, "").encode(errors="replace"))["entries"]
    return entries


def _read_trees(files: list[CheckedFile]) -> tuple[dict[str, Node], Node | None]:
    weights: dict[str, Node] = {}
    if first := next((file for file in files if file.record.role == "weights" and file.record.holds_tensors), None):
        with damage_in(first.name):
            weights = weights_tree(first.header.metadata)
    rest = next((file for file in files if file.name == names.STATE_TREE), None)
    if rest is None:
        return weights, None
    document = rest.read_tree()
    return {**document["entries"], **weights}, document.get("rng")
