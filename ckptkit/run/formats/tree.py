"""The JSON tree around a state's tensors. docs/format.md lists the kinds of node."""

from collections.abc import Iterator, Mapping
from typing import Any

from ckptkit.errors import FormatError
from ckptkit.run.formats import bounded_json

MAX_SIZE = 256 << 20
MAX_DEPTH = 64
"""Levels of containers in a state. Each takes at most three of JSON's."""

WEIGHTS_TREE_KEY = "ckptkit.tree"
"""The weights' own tree lies in their file's metadata, so that the file stands alone."""

WEIGHTS_NODE = {"type": "weights"}
"""Holds the weights entry's place among the others in state.json."""
SHARED_NODE = {"type": "shared"}
"""In a rank's own tree: the same as rank 0's."""

_MAPPINGS = ("dict", "OrderedDict", "Counter", "defaultdict")
_CONTAINERS = {
    **dict.fromkeys(("tuple", "deque"), "items"),
    **dict.fromkeys(("Namespace", "SimpleNamespace", "instance"), "attributes"),
    "numpy.array": "of",
}

Node = Any
Document = dict[str, Any]


def dump(document: Document) -> bytes:
    data = bounded_json.dump(document)
    bounded_json.check_size(len(data), MAX_SIZE)
    return data


def parse(data: bytes) -> Document:
    document = bounded_json.parse_object(data, MAX_SIZE)
    bounded_json.field(document, "entries", dict)
    return document


def weights_tree(metadata: Mapping[str, str]) -> dict[str, Node]:
    entries: dict[str, Node] = parse(metadata.get(WEIGHTS_TREE_KEY, "").encode(errors="replace"))["entries"]
    return entries


def tensor_nodes(root: Node) -> Iterator[dict[str, Any]]:
    """Every node below `root` that refers to a stored tensor."""
    return (node for node in _checked_nodes(root) if node.get("type") == "tensor")


def check(root: Node) -> None:
    """Raise FormatError if a tensor, object or mapping lacks a field that it takes to follow the tree undecoded."""
    for _ in _checked_nodes(root):
        pass


def _checked_nodes(root: Node) -> Iterator[dict[str, Any]]:
    pending = [root]
    while pending:
        node = pending.pop()
        if type(node) is list:
            pending.extend(node)
        elif type(node) is dict:
            if (kind := node.get("type")) == "tensor":
                bounded_json.field(node, "name", str)
            else:
                if kind == "object":
                    bounded_json.field(node, "about", dict)
                    if "state" not in node:
                        raise FormatError("an object has no 'state'")
                for key, child in node.items():
                    # A "map" holds the user's own keys, so it is not a node, whatever it looks like.
                    pending.extend(bounded_json.field(node, key, dict).values() if key == "map" else [child])
            yield node


def packed_numbers(root: Node) -> set[str]:
    """The names of the tensors below `root` that hold the numbers of packed lists."""
    lists = (node for node in _checked_nodes(root) if node.get("type") == "packed")
    parts = (part for node in lists for part in bounded_json.field(node, "items", list))
    return {bounded_json.field(part, "name", str) for part in parts if type(part) is dict}


def needed_to_decode(root: Node) -> Iterator[dict[str, Any]]:
    """The tensor nodes whose values it takes to rebuild the tree: those inside bytes, generators, keys and the like.

    Any other tensor can be matched by its name, shape and dtype, and read afterwards. `packed_numbers` are left out.
    """
    pending = [root]
    while pending:
        node = pending.pop()
        if type(node) is list:
            pending.extend(node)
        elif type(node) is not dict or (kind := node.get("type")) == "tensor":
            continue
        elif kind in _MAPPINGS and type(node.get("map")) is dict:
            pending.extend(node["map"].values())
            yield from tensor_nodes(node.get("attributes"))
        elif (
            kind in _MAPPINGS and type(pairs := node.get("pairs")) is list and all(type(each) is list for each in pairs)
        ):
            pending.extend(pair[1:] for pair in pairs)
            yield from tensor_nodes([node.get("attributes"), *(pair[:1] for pair in pairs)])
        elif kind == "packed":
            pending.append(node.get("items"))
        elif kind == "object":
            pending += [node.get("state"), node.get("gradients")]
        elif type(kind) is str and _CONTAINERS.get(kind) in node:
            pending.append(node[_CONTAINERS[kind]])
        else:
            yield from tensor_nodes(node)


def drop_keys(node: Node, tensor_names: set[str]) -> list[str]:
    """Remove from the modules in and below a node each key that refers to one of these tensors. Returns the keys."""
    if type(node) is list:
        return [key for child in node for key in drop_keys(child, tensor_names)]
    if type(node) is not dict:
        return []
    if node.get("type") != "object":
        children = node["map"].values() if type(node.get("map")) is dict else node.values()
        return drop_keys(list(children), tensor_names)
    keys = node["state"].get("map", {}) if type(node.get("state")) is dict else {}
    dropped = [key for key, child in keys.items() if any(each["name"] in tensor_names for each in tensor_nodes(child))]
    for key in dropped:
        del keys[key]
    return dropped
