"""Telling an overflow from the infinities of a healthy model, such as masks and pruned logits."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from ckptkit.run.formats import infinities
from ckptkit.run.formats.infinities import Infinities
from ckptkit.run.formats.manifest import Manifest
from ckptkit.state.capture import Captured


def optimizer_tensors(captured: Captured) -> set[str]:
    """The names of the tensors in this rank's optimizers."""
    names = set()
    pending: list[tuple[Any, bool]] = [(node, False) for node in captured.entries.values()]
    pending += [(partition.pairs, True) for partition in captured.partitions.values()]
    while pending:
        node, is_inside = pending.pop()
        if isinstance(node, dict):
            if is_inside and node.get("type") == "tensor":
                names.add(str(node.get("name")))
            is_inside = is_inside or (node.get("type") == "object" and _is_optimizer(node.get("about")))
            node = list(node.values())
        pending += (
            [(child, is_inside) for child in node if isinstance(child, dict | list)] if type(node) is list else []
        )
    return names


def record_infinities(counts_by_rank: Iterable[Mapping[str, int]], previous: Manifest | None) -> Infinities:
    """The record for a save that follows `previous`. What a run's first save has is no gain."""
    total = Counter[str]()
    for counts in counts_by_rank:
        total.update(counts)
    if previous is None:
        return Infinities(dict(total))
    return infinities.following(previous.step, previous.infinities, dict(total))


def _is_optimizer(about: Any) -> bool:
    return isinstance(about, dict) and about.get("kind") == "optimizer"
