"""What a checkpoint of ckptkit's holds, as one row for each node. No tensor is read."""

import math
from typing import Any

from ckptkit.catalog import names
from ckptkit.catalog.checked import damage_in
from ckptkit.catalog.contents import Contents
from ckptkit.catalog.records import Committed
from ckptkit.foreign.outline import Children, Row, as_json, rows_of
from ckptkit.foreign.safetensors_file import torch_dtype_name
from ckptkit.formats import safetensors


def outline_checkpoint(record: Committed) -> list[Row]:
    """The rows of the checkpoint as one process would restore it: sharded tensors and split models are shown whole."""
    with Contents(record) as contents, damage_in(names.state_tree(0)):
        tensors = {name: (each.dtype, each.shape) for name, each in contents.tensors.items()}
        return rows_of({"type": "dict", "map": contents.entries}, lambda node, row: _describe_node(node, row, tensors))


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
    elif row.type == "own_shard":
        return [("rank 0's shard", node["local"])]
    elif row.type in ("instance", "subclass"):
        inner = node[next((key for key in ("attributes", "inner") if key in node), "state")]
        children = _describe_node(inner, row, tensors) if isinstance(inner, dict | list) else [("state", inner)]
        row.type = str(node["class"])
        return children
    elif "map" in node or "pairs" in node:
        return node["map"].items() if "map" in node else node["pairs"]  # type: ignore[no-any-return]
    elif "attributes" in node:
        return node["attributes"]["map"].items()  # type: ignore[no-any-return]
    return enumerate(node.get("items", ()))
