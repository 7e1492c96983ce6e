"""The JSON trees of a checkpoint of ckptkit's as a tree like any other tool's, and the modules in them."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from ckptkit.errors import FormatError
from ckptkit.readers.tools.lazy_tree import (
    SCALARS,
    Encoded,
    Labelled,
    OpaqueTensor,
    OwnTensor,
    PackedList,
    Tree,
    UnsavedTensor,
    item_size,
)
from ckptkit.readers.tools.safetensors_file import torch_dtype_name
from ckptkit.readers.tools.saved_weights import is_extra_state
from ckptkit.run import names
from ckptkit.run.checked import damage_in
from ckptkit.run.contents import Contents
from ckptkit.run.formats import tree
from ckptkit.run.formats.tree import Node

_SMALL_UNLESS_STORED = ("bytes", "bytearray", "numpy.scalar", "numpy.dtype")
_NOT_CONTENTS = (
    "type",
    "class",
    "about",
    "device",
    "stride",
    "parameter",
    "requires_grad",
    "factory",
    "coalesced",
    "gradients",
)


class _EncodedKey(str):
    """The JSON of a dict's key that is no scalar."""


def tree_of(contents: Contents) -> Tree:
    """The entries of an open checkpoint. Sharded tensors are whole."""
    return Tree(converted({"type": "dict", "map": contents.entries}, contents), contents=contents)


def converted(node: Node, contents: Contents) -> Any:
    """A node of the JSON as a value of `tools/lazy_tree.py`. It raises DamageError if the node is malformed."""
    with damage_in(names.state_tree(0)):
        try:
            return _convert(node, contents)
        except (ValueError, LookupError, AttributeError, TypeError) as error:
            raise FormatError(f"its tree cannot be followed: {error!r}") from None


def flat_state(node: Node, contents: Contents, name: str = "") -> Iterator[tuple[str, Any]]:
    """The values of a module, or of nested modules and dicts, by their dotted names."""
    kind = node.get("type") if type(node) is dict else None
    if kind == "object":
        yield from flat_state(node["state"], contents, name)
    elif kind and "map" in node:
        for key, child in node["map"].items():
            yield from flat_state(child, contents, f"{name}.{key}" if name else key)
    elif kind == "tensor":
        yield name or node["name"], _tensor(node["name"], contents)
    elif any(tree.tensor_nodes(node)) and not any(map(is_extra_state, name.split("."))):
        yield name, OpaqueTensor(str(kind or "list"))
    else:
        yield name, Encoded(node) if kind else node


def descend(node: Node, dotted: str) -> Node:
    """The node that a dotted name leads to, or the part of a module whose keys start with it, or None."""
    if not dotted:
        return node
    keys = keys_of(node)
    if first := max((key for key in keys if f"{dotted}.".startswith(f"{key}.")), key=len, default=None):
        return descend(keys[first], dotted[len(first) + 1 :])
    part = {key[len(dotted) + 1 :]: child for key, child in keys.items() if key.startswith(f"{dotted}.")}
    return with_keys(node, part) if part else None


def keys_of(node: Node) -> Mapping[str, Node]:
    """The children of the node of a module, a dict, an instance or a list."""
    if type(node) is list:
        return {str(index): child for index, child in enumerate(node)}
    if type(node) is not dict:
        return {}
    inner = node.get({"object": "state", "instance": "attributes"}.get(str(node.get("type")), ""))
    return keys_of(inner) if inner is not None else node["map"] if type(node.get("map")) is dict else {}


def with_keys(node: Node, keys: Mapping[str, Node]) -> Node:
    """A module's node with other keys.

    It has no `_metadata`, whose prefixes would no longer fit. A load then takes the live module's.
    """
    state: Any = {"type": "OrderedDict", "map": dict(keys)}
    is_object = about(node) is not None
    return {"type": "object", "about": {"kind": node["about"].get("kind")}, "state": state} if is_object else state


def about(node: Node) -> Mapping[str, Any] | None:
    """What a checkpoint records about a live object, such as a module. None for the node of plain data."""
    return node["about"] if type(node) is dict and node.get("type") == "object" else None


def holds_weights(node: Node) -> bool:
    keys = keys_of(node)
    return "param_groups" not in keys and any(tree.tensor_nodes(list(keys.values())))


def _convert(node: Node, contents: Contents) -> Any:
    if type(node) is list:
        return [each if type(each) in SCALARS else _convert(each, contents) for each in node]
    if type(node) is not dict:
        return node
    if (kind := str(node["type"])) == "tensor":
        return _tensor(node["name"], contents)
    if "value" in node or (kind in _SMALL_UNLESS_STORED and not any(tree.tensor_nodes(node))):
        return Encoded(node)
    if "map" in node or "pairs" in node:
        pairs = node["map"].items() if "map" in node else node["pairs"]
        keyed = ((key if type(key) in SCALARS else _EncodedKey(key), child) for key, child in pairs)
        return Labelled(kind, {key: _convert(child, contents) for key, child in keyed})
    if kind == "packed":
        return PackedList(str(node["container"]), _convert(node["items"], contents))
    if inner := next((key for key in ("of", "items") if key in node), None):
        return Labelled("tensor" if kind == "view" else kind, _convert(node[inner], contents), node.get("dtype"))
    parts = {key: _convert(child, contents) for key, child in node.items() if key not in _NOT_CONTENTS}
    if kind == "instance" and len(parts) != 1:
        raise ValueError("an instance has either attributes or a state")
    if kind == "own_shard":
        parts["local"] = Labelled("rank 0's shard", parts["local"])
    labels = node.get("about", node)
    label = labels.get("class") or labels.get("algorithm") or (labels.get("kind") if kind == "object" else kind)
    value = next(iter(parts.values())) if len(parts) == 1 else parts
    return Labelled(str(label), value, gradients=_convert(node.get("gradients"), contents))


def _tensor(name: str, contents: Contents) -> OwnTensor | UnsavedTensor:
    stored, frozen = contents.tensor(name), contents.left_out.get(name)
    dtype, shape = torch_dtype_name(stored.dtype), stored.shape
    if frozen is not None and not frozen.is_copied:
        text = f"a frozen tensor with the checksum {' '.join(frozen.checksums.values())}"
        return UnsavedTensor(text, dtype=dtype, shape=shape)
    return OwnTensor(name=name, dtype=dtype, shape=shape, nbytes=math.prod(shape) * item_size(dtype), identity=name)
