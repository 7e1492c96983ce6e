"""Weights that `export` reads a few tensors at a time, and a checkpoint of ckptkit's as a source of them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ckptkit.catalog.records import Committed
from ckptkit.errors import UnsupportedStateError
from ckptkit.formats import tree
from ckptkit.state.wrappers import guess_plain_keys, without_average
from ckptkit.tensors.memory import DTYPES
from ckptkit.weights.from_checkpoint import open_module


@dataclass(frozen=True)
class Stored:
    """A tensor that has not been read. Tied tensors have the same `identity`."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    identity: Any


@dataclass
class Weights:
    """A model's tensors by name. `read` takes their identities. `left_out` has the keys of the other values."""

    read: Callable[[list[Any]], list[Tensor]]
    tensors: dict[str, Stored] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    checkpoint: Committed | None = None
    """The one whose extras go with the weights."""

    def unwrap(self) -> None:
        """Remove wrappers' names from a bare state dict, where they can only be guessed from the keys."""
        self.tensors = dict(without_average(self.tensors))
        plain = guess_plain_keys(list(self.tensors))
        self.tensors = {plain[name]: stored for name, stored in self.tensors.items()}


@contextmanager
def from_checkpoint(record: Committed, entry: str | None) -> Iterator[Weights]:
    def add(name: str, node: Any) -> None:
        kind = node.get("type") if isinstance(node, dict) else None
        if kind == "tensor":
            _, dtype, shape, _ = source.contents.tensor(node["name"])
            found.tensors[name or node["name"]] = Stored(DTYPES[dtype], shape, node["name"])
        elif kind == "object":
            add(name, node["state"])
        elif kind and "map" in node:
            for key, child in node["map"].items():
                add(f"{name}.{key}" if name else key, child)
        elif any(tree.tensor_nodes(node)) and "_extra_state" not in name:
            raise not_plain(name)
        else:
            found.left_out.append(name)

    with ExitStack() as opened:
        root, source, _, warnings, is_rank_specific = open_module(record, entry, opened)
        if is_rank_specific:
            raise UnsupportedStateError(
                f"the ranks that saved {record.path} had different weights under the same names, as with PerRank, so "
                "there is no one model to export. Restore it on as many ranks, and let each save its own."
            )
        found = Weights(source.read, warnings=warnings, checkpoint=record)
        add("", root)
        if isinstance(root, dict) and root.get("type") == "object":  # a module's own names were unwrapped by type
            found.tensors = dict(without_average(found.tensors, root["about"].get("averages")))
        else:
            found.unwrap()
        yield found


def not_plain(name: Any) -> UnsupportedStateError:
    return UnsupportedStateError(f"{name} is sparse, quantized or otherwise no plain tensor, so it cannot be exported")
