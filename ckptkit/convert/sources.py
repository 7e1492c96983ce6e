"""Weights that `export` reads a few tensors at a time, and a checkpoint of ckptkit's as a source of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ckptkit.catalog.checked import damage_in, open_files
from ckptkit.catalog.records import Record
from ckptkit.errors import FormatError, UnsupportedStateError, abbreviate
from ckptkit.formats import tree
from ckptkit.progress import Meter
from ckptkit.state.wrappers import guess_plain_keys
from ckptkit.storage import Storage
from ckptkit.tensors.memory import DTYPES
from ckptkit.tensors.read import TensorReader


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

    def unwrap(self) -> None:
        plain = guess_plain_keys(list(self.tensors))
        self.tensors = {plain[name]: stored for name, stored in self.tensors.items()}


@contextmanager
def from_checkpoint(storage: Storage, record: Record) -> Iterator[Weights]:
    manifest = record.manifest
    assert manifest is not None

    def read(names: list[str]) -> list[Tensor]:
        reader = TensorReader(dict.fromkeys(names), {}, manifest.shards, None)
        reader.read(
            [file for file in files if file.record.rank is None or reader.needs(file.record)],
            every_block=False,
            meter=Meter(),
        )
        if lacking := reader.lacking():
            raise FormatError(f"no file of {record.path} holds {abbreviate(lacking)}")
        return [reader.tensors[name] for name in names]

    def add(name: str, node: Any) -> None:
        kind = node.get("type") if isinstance(node, dict) else None
        if kind == "tensor":
            dtype, shape = layouts[node["name"]]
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

    with open_files(storage, record, (file for file in manifest.files_of("weights") if file.holds_tensors)) as files:
        shared, found = [file for file in files if file.record.rank is None], Weights(read)
        layouts = {span.name: (span.dtype, span.shape) for file in shared for span in file.header.spans}
        layouts |= {name: (group.dtype, group.shape) for group in manifest.shards for name in group.names}
        with damage_in(shared[0].name):
            (root,) = tree.weights_tree(shared[0].header.metadata).values()
        add("", root)
        if root.get("type") != "object":  # a module's own names were unwrapped by type
            found.unwrap()
        yield found


def not_plain(name: Any) -> UnsupportedStateError:
    return UnsupportedStateError(f"{name} is sparse, quantized or otherwise no plain tensor, so it cannot be exported")
