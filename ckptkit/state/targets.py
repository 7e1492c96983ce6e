"""Which box of each saved tensor this rank needs, found before anything large is read.

This only saves reading and memory. A tensor that it misses is read whole, and cut when it is matched.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ckptkit.formats import tree
from ckptkit.formats.shards import Box
from ckptkit.formats.tree import Node
from ckptkit.state import parallelism
from ckptkit.state.optimizers import ParameterNames
from ckptkit.state.walk import Path, is_stateful, leaves
from ckptkit.state.wrappers import Unwrapped
from ckptkit.tensors.sharded import is_dtensor, local_box

_Claim = tuple[Node, Box | None]


def needed_boxes(state: Mapping[str, Any], entries: dict[str, Node]) -> dict[str, Box | None]:
    """By tensor name. None means that nothing of it is needed."""
    if not parallelism.is_possible():
        return {}
    names, boxes = ParameterNames(state), dict[str, list[Box | None]]()
    for path, leaf in leaves(state):
        for node, box in _claims(leaf, _find({"map": entries}, path), path, names):
            if type(node) is dict and node.get("type") == "tensor":
                boxes.setdefault(node["name"], []).append(box)
    uses = Counter(node["name"] for node in tree.tensor_nodes(list(entries.values()))) if boxes else {}
    # A tied tensor can be read in part only if all its users want the same part.
    return {name: found[0] for name, found in boxes.items() if len(found) == uses[name] and len(set(found)) == 1}


def _claims(live: Any, node: Node, path: Path, names: ParameterNames) -> Iterator[_Claim]:
    if is_dtensor(live):
        yield node, local_box(live)
    elif is_stateful(live) and node is not None:
        parallelism.refuse_unsupported(live, path)
        if isinstance(live, Optimizer):
            yield from _optimizer_claims(live, node, names)
        elif isinstance(live, nn.Module):
            unwrapped = Unwrapped(live)
            for (key, *inner), leaf in leaves(live.state_dict()):
                if is_dtensor(leaf) and not inner:
                    yield _find(node, (unwrapped.key(key),)), local_box(leaf)


def _optimizer_claims(optimizer: Optimizer, node: Node, names: ParameterNames) -> Iterator[_Claim]:
    with suppress(KeyError, TypeError, ValueError):  # not an optimizer's node; matching will say so
        noted = {name: index for index, (name, _, _) in enumerate(node["about"]["parameters"])}
        states = dict(_find(node, ("state",))["pairs"])
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for parameter, is_held in zip(parameters, parallelism.held_here(optimizer), strict=True):
            index = next((noted[name] for name in names.of(parameter) if name in noted), None)
            for tensor in tree.tensor_nodes(states.get(index)):
                if not is_held:
                    yield tensor, None
                elif is_dtensor(parameter) and tensor.get("like_parameter"):
                    yield tensor, local_box(parameter)


def _find(node: Node, path: Path) -> Node:
    """The node at a key path, or None."""
    for key in path:
        while type(node) is dict and node.get("type") == "object":
            node = node.get("state")
        if type(node) is dict:
            node = node["attributes"] if "attributes" in node and "map" not in node and "pairs" not in node else node
            node = node.get("map", node.get("items"))
        try:
            node = node[key]
        except (LookupError, TypeError):
            return None
    return node
