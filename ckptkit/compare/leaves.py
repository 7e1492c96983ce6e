"""Any checkpoint as a flat mapping from key paths to plain values and unread tensors."""

import base64
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckptkit.audit import opening
from ckptkit.catalog import names
from ckptkit.catalog.checked import damage_in
from ckptkit.catalog.contents import Contents
from ckptkit.catalog.records import Committed
from ckptkit.errors import FormatError, UnsupportedStateError
from ckptkit.foreign import numpy_values, tree
from ckptkit.foreign.interface import Format
from ckptkit.formats.tree import Node
from ckptkit.progress import Meter
from ckptkit.restore.frozen import drop_unsaved, open_source
from ckptkit.state import values
from ckptkit.state.wrappers import guess_plain_keys
from ckptkit.tensors.lazy import check_growth, read_tensor, torch_dtype
from ckptkit.tensors.memory import DTYPES

Keys = tuple[str, ...]

GENERATORS = "global random numbers"
"""The name that stands for the global generators among the entries."""

_BUILT_FROM_ONE_CONTAINER = ("Counter", "set", "frozenset", "torch.Size")
_NOT_CONTENTS = ("type", "class", "about", "device", "stride", "parameter", "requires_grad", "factory", "coalesced")


@dataclass(frozen=True)
class Unread:
    """A tensor that has not been read. `read` takes the `source` of any number of those that have the same one."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    source: Any
    read: Callable[[list[Any]], list[Tensor]] = field(compare=False)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Text:
    """A value that is known by its text, such as a dtype or an empty container."""

    text: str

    def __repr__(self) -> str:
        return self.text


@dataclass
class Flat:
    """One checkpoint. `leaves` has it as one process would restore it, without the global generators."""

    path: str
    leaves: dict[Keys, Any]
    weights_entry: str | None = None
    is_bare: bool = False
    """Whether it is only a state dict, with no entry around it."""
    world_size: int | None = None
    generators: dict[Keys, Any] = field(default_factory=dict)
    merged: set[str] = field(default_factory=set)
    """The entries that were put together from several ranks."""
    per_rank: tuple[str, ...] = ()
    of_rank: Callable[[int, ExitStack], "Flat"] | None = None


def flatten_checkpoint(record: Committed, opened: ExitStack, rank: int = 0) -> Flat:
    """A checkpoint of ckptkit's, or as a later rank saw it. Its files stay open in `opened`."""
    manifest = record.manifest
    contents = opened.enter_context(Contents(record, rank, manifest.world_size if rank else 1))
    drop_unsaved(contents)
    read = open_source(contents, Meter(), opened)[0].read

    def walk(node: Node, keys: Keys) -> Iterator[tuple[Keys, Any]]:
        if type(node) is list:
            yield from _each(enumerate(node), keys, walk)
        elif type(node) is not dict:
            yield keys, node
        elif (kind := node.get("type")) == "tensor":
            _, dtype, shape, _ = contents.tensor(node["name"])
            yield keys, Unread(DTYPES[dtype], shape, node["name"], read)
        elif kind in values.DECODERS:
            value = values.DECODERS[kind](node["value"])
            yield from walk(list(value), keys) if kind == "Size" else [(keys, _as_plain(value))]
        elif "map" in node or "pairs" in node:
            yield from _each(node["map"].items() if "map" in node else node["pairs"], keys, walk)
        elif kind in ("bytes", "bytearray") and type(node["data"]) is str:
            yield keys, base64.b64decode(node["data"])
        elif kind == "numpy.scalar" and type(node["data"]) is type(node["dtype"]) is str:
            yield keys, _as_plain(np.frombuffer(base64.b64decode(node["data"]), node["dtype"]).item())
        elif inner := next((key for key in ("of", "items") if key in node), None):
            yield from walk(node[inner], keys)
        else:
            parts = {key: child for key, child in node.items() if key not in _NOT_CONTENTS}
            yield from walk(*parts.values(), keys) if len(parts) == 1 else _each(parts.items(), keys, walk)  # type: ignore[call-arg]

    with damage_in(names.state_tree(rank)):
        try:
            leaves = dict(_each(contents.entries.items(), (), walk)) if contents.entries else {}
            generators = {} if contents.rng is None else dict(walk(contents.rng, (GENERATORS,)))
        except (ValueError, LookupError, AttributeError, TypeError) as error:
            raise FormatError(f"its tree cannot be followed: {error!r}") from None
    # A tensor that was saved nowhere is known by its checksums alone.
    for name, each in contents.left_out.items():
        if not each.is_copied:
            keys = tuple(name.split("/")) if "/" in name else (str(manifest.weights_entry), name)
            leaves[keys] = Text(f"a frozen tensor with the checksum {' '.join(each.checksums.values())}")
    return Flat(
        record.path,
        leaves,
        manifest.weights_entry,
        world_size=manifest.world_size,
        generators=generators,
        merged=contents.merged,
        per_rank=manifest.per_rank,
        of_rank=lambda rank, opened: flatten_checkpoint(record, opened, rank),
    )


def flatten_foreign(found: Format, opened: ExitStack) -> Flat:
    """Another tool's checkpoint, which is checked first."""
    path, contents = found.place.path, opened.enter_context(opening.checked(found)).open()
    if contents.why_no_weights:
        raise UnsupportedStateError(f"{path} {contents.why_no_weights}")

    def walk(node: Any, keys: Keys) -> Iterator[tuple[Keys, Any]]:
        if isinstance(node, tree.LazyTensor):
            yield keys, Unread(torch_dtype(node), node.shape, node, _read_lazy)
        elif isinstance(node, tree.NumpyValue):
            yield keys, _from_numpy(node)
        elif isinstance(node, tree.OpaqueTensor) and not any(map(tree.is_tensor, _below(node))):
            raise UnsupportedStateError(f"{'.'.join(keys)} in {path} is a {node.type}, whose values cannot be read")
        elif isinstance(node, tree.Opaque) and node.type in _BUILT_FROM_ONE_CONTAINER and list(node.children) == [0]:
            yield from walk(node.children[0], keys)
        elif isinstance(node, tree.Opaque) and not node.children:
            yield keys, Text(node.type)
        elif isinstance(node, dict | list | tuple | tree.Opaque):
            yield from _each(_without_wrappers(tree.children_of(node)), keys, walk)
        else:
            yield keys, node

    tree.check_expansion(contents.root)
    leaves = dict(walk(contents.root, ()))
    check_growth({each.source for each in leaves.values() if isinstance(each, Unread) and each.read is _read_lazy})
    is_bare = all(len(keys) == 1 and isinstance(leaf, Unread) for keys, leaf in leaves.items())
    return Flat(path, leaves, is_bare=is_bare)


def _each(children: Any, keys: Keys, walk: Callable[[Any, Keys], Iterator[Any]]) -> Iterator[tuple[Keys, Any]]:
    seen: set[str] = set()
    for key, child in children:
        name = str(key)
        while name in seen:  # 1 beside "1"
            name += "'"
        seen.add(name)
        yield from walk(child, (*keys, name))
    if not seen:
        yield keys, Text("empty")


def _without_wrappers(children: Any) -> Any:
    if not children or not all(type(key) is str and tree.is_tensor(child) for key, child in children.items()):
        return children.items()
    plain = guess_plain_keys(list(children))
    return ((plain[key], child) for key, child in children.items())


def _below(node: Any) -> Iterator[Any]:
    return tree.tensors_in(list(node.children.values()))


def _as_plain(value: Any) -> Any:
    return value if isinstance(value, bool | int | float | bytes | str) else Text(str(value))


def _from_numpy(node: tree.NumpyValue) -> Any:
    if (number := numpy_values.as_number(node)) is not None:
        return number
    array = np.frombuffer(node.data, node.dtype).reshape(node.shape, order="F" if node.is_fortran else "C")
    tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    return Unread(tensor.dtype, node.shape, tensor, list)


def _read_lazy(tensors: list[tree.LazyTensor]) -> list[Tensor]:
    return list(map(read_tensor, tensors))
