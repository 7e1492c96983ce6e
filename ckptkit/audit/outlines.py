"""What a checkpoint of ckptkit's holds, as one row for each node. No tensor is read."""

import math
from typing import Any

from ckptkit.catalog import names
from ckptkit.catalog.checked import damage_in, open_files
from ckptkit.catalog.records import Record
from ckptkit.foreign.outline import Children, Row, as_json, rows_of
from ckptkit.foreign.safetensors_file import torch_dtype_name
from ckptkit.formats import safetensors, tree
from ckptkit.storage import Storage


def outline_checkpoint(storage: Storage, record: Record) -> list[Row]:
    """The rows of the checkpoint as rank 0 saved it, with each sharded tensor shown whole."""
    assert record.manifest is not None
    tensors = {name: (group.dtype, group.shape) for group in record.manifest.shards for name in group.names}
    entries: dict[str, tree.Node] = {}
    weights: dict[str, tree.Node] = {}
    for listed in (file for file in record.files if file.rank is None):
        with open_files(storage, record, [listed]) as (file,), damage_in(listed.name):
            if listed.holds_tensors:
                tensors |= {span.name: (span.dtype, span.shape) for span in file.header.spans}
                if tree.WEIGHTS_TREE_KEY in file.header.metadata:
                    weights = tree.weights_tree(file.header.metadata)
            elif listed.name == names.state_tree(0):
                entries = file.read_tree()["entries"]
    with damage_in(names.state_tree(0)):
        return rows_of({"type": "dict", "map": entries | weights}, lambda node, row: _describe_node(node, row, tensors))


def _describe_node(node: Any, row: Row, tensors: dict[str, tuple[str, tuple[int, ...]]]) -> Children:
    if isinstance(node, list):
        row.type = "list"
        return enumerate(node)
    row.type = str(node["type"])
    if row.type == "object":
        children = _describe_node(node["state"], row, tensors) if isinstance(node["state"], dict | list) else ()
        row.type = str(node["about"].get("class") or node["about"].get("algorithm") or node["about"].get("kind"))
        return children
    if row.type in ("tensor", "view", "numpy.array"):
        stored = node
        while "of" in stored:
            stored = stored["of"]
        dtype, row.shape = tensors[stored["name"]]
        row.size = math.prod(row.shape) * safetensors.ITEM_SIZES.get(dtype, 1)
        row.type, row.dtype = row.type.replace("view", "tensor"), str(node.get("dtype", torch_dtype_name(dtype)))
    elif "value" in node:
        row.type, row.value = "value", as_json(int(node["value"], 16)) if row.type == "int" else node["value"]
    elif row.type == "sparse":
        return ((key, node[key]) for key in ("shape", "indices", "values"))
    elif row.type == "restricted":
        row.type = str(node["class"])
    elif "map" in node or "pairs" in node:
        return node["map"].items() if "map" in node else node["pairs"]  # type: ignore[no-any-return]
    elif "attributes" in node:
        return node["attributes"]["map"].items()  # type: ignore[no-any-return]
    return enumerate(node.get("items", ()))
