"""Putting together the trees of ranks that held different parts of a model, as pipeline stages and experts do.

A module becomes the union of the ranks' keys, and an optimizer the union of their parameters, by name. Where several
ranks have the same key, the preferred one's value is taken.
"""

from collections.abc import Sequence
from itertools import count
from typing import Any

from ckptkit.run.formats.tree import Node


def merge(nodes: Sequence[Node], preferred: Node, *, is_model: bool) -> Node | None:
    """The union of one entry's nodes, which are in the order of their ranks. None if no rank adds anything.

    is_model: whether a plain dict is a state dict too.
    """
    if kind_of(preferred) == "optimizer":
        return _merge_optimizers([node for node in nodes if kind_of(node) == "optimizer"], preferred)
    if kind_of(preferred) == "module":
        states = [node["state"] for node in nodes if kind_of(node) == "module"]
        state = _merge_maps(states, preferred["state"])
        return state and {**preferred, "state": state}
    maps = [node for node in nodes if type(node) is dict and "map" in node]
    if type(preferred) is not dict or "map" not in preferred:
        return None
    if not any(holds_model(child) for node in maps for child in node["map"].values()):
        return _merge_maps(maps, preferred) if is_model else None
    union = _merge_maps(maps, preferred) or preferred
    inner = {
        key: merge([node["map"][key] for node in maps if key in node["map"]], child, is_model=False) or child
        for key, child in union["map"].items()
    }
    return None if inner == preferred["map"] else {**union, "map": inner}


def kind_of(node: Node) -> str | None:
    """ "module" or "optimizer" for the node of one."""
    return node["about"].get("kind") if type(node) is dict and node.get("type") == "object" else None


def holds_model(node: Node, kinds: Sequence[str] = ("module", "optimizer")) -> bool:
    """Whether the node is a module or an optimizer, or a dict with one in it."""
    children = node["map"].values() if type(node) is dict and "map" in node else ()
    return kind_of(node) in kinds or any(holds_model(child, kinds) for child in children)


def _merge_maps(nodes: Sequence[Node], preferred: Node) -> Node | None:
    union: dict[str, Node] = {}
    for node in nodes:
        union |= {key: child for key, child in node["map"].items() if key not in union}
    if union.keys() <= preferred["map"].keys():
        return None
    merged = {**preferred, "map": union | preferred["map"]}
    metadata = [node["attributes"]["map"]["_metadata"] for node in nodes if "attributes" in node]
    if metadata and (versions := _merge_maps(metadata, metadata[0])):
        merged["attributes"] = {"type": "dict", "map": {"_metadata": versions}}
    return merged


def _merge_optimizers(nodes: Sequence[Node], preferred: Node) -> Node | None:
    names = [[name for name, _, _ in node["about"].get("parameters", [[None] * 3])] for node in (preferred, *nodes)]
    if not all(map(all, names)) or set().union(*names) == set(names[0]):
        return None
    # Groups are the same where they have the same number and the same settings.
    groups: list[tuple[int, dict[str, Node], dict[str, Any]]] = []
    taken, frozen, gradients = set(), set(), {}
    for node in (preferred, *nodes):
        parts = node["state"]["map"]
        states, noted = dict(parts["state"].get("pairs", ())), iter(node["about"]["parameters"])
        waiting, positions = dict(node.get("gradients", {}).get("pairs", ())), count()
        frozen.update(node["about"].get("frozen", ()))
        for number, group in enumerate(parts["param_groups"]):
            settings = {key: value for key, value in group["map"].items() if key not in ("params", "param_names")}
            if not any(each[:2] == (number, settings) for each in groups):
                groups.append((number, settings, {}))
            members = next(each[2] for each in groups if each[:2] == (number, settings))
            for index, about in zip(group["map"]["params"], noted, strict=False):
                gradient = waiting.get(next(positions))
                if about[0] not in taken:
                    gradients[about[0]] = gradient
                    taken.add(about[0])
                    members[about[0]] = about, states.get(index)
    parameters: list[Any] = []
    pairs, group_nodes = [], []
    for _, settings, members in groups:
        indices = list(range(len(parameters), len(parameters) + len(members)))
        parameters += [about for about, _ in members.values()]
        pairs += [[index, state] for index, (_, state) in zip(indices, members.values(), strict=True) if state]
        group_nodes.append({"type": "dict", "map": {**settings, "params": indices}})
    parts = {**preferred["state"]["map"], "state": {"type": "dict", "pairs": pairs}, "param_groups": group_nodes}
    about = {**preferred["about"], "parameters": parameters, "frozen": sorted(frozen), "merged": True}
    merged = {**preferred, "about": about, "state": {"type": "dict", "map": parts}}
    if found := [[position, gradients[name]] for position, (name, _, _) in enumerate(parameters) if gradients[name]]:
        merged["gradients"] = {"type": "dict", "pairs": found}
    return merged
