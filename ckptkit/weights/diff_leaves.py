"""Any checkpoint as a flat mapping from key paths to plain values and unread tensors."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckptkit.errors import UnsupportedStateError
from ckptkit.readers import own_tree, tool_entries
from ckptkit.readers.tools import lazy_tree, numpy_values
from ckptkit.run import names
from ckptkit.run.checked import damage_in
from ckptkit.run.contents import Contents
from ckptkit.run.records import Committed
from ckptkit.state.decode import Decoder
from ckptkit.state.devices.lazy import check_growth, torch_dtype
from ckptkit.state.wrappers import guess_plain_keys
from ckptkit.weights.reading import ReadTensors, tensor_reader

Keys = tuple[str, ...]

GENERATORS = "global random numbers"
"""The name that stands for the global generators among the entries."""

_LONGEST_LISTED = 1000
_BUILT_FROM_ONE_CONTAINER = ("Counter", "set", "frozenset", "torch.Size")


@dataclass(frozen=True)
class Unread:
    """A tensor that has not been read. `read` takes a list of the `source` of tensors that share this `read`."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    identity: object
    """Equal for the same stored values in one checkpoint, whichever rank sees them."""
    source: Any = field(compare=False)
    read: ReadTensors = field(compare=False)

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
    """One checkpoint as leaves by key path. `leaves` has what one process would restore, but no global generators."""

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


def flatten(opened_tree: lazy_tree.Tree, path: str, opened: ExitStack) -> Flat:
    """The leaves of the open checkpoint at `path`. What it takes to read its tensors stays open in `opened`."""
    if opened_tree.why_no_weights:
        raise UnsupportedStateError(f"{path} {opened_tree.why_no_weights}")
    root, contents = opened_tree.root, opened_tree.contents
    read, read_of_tools = tensor_reader(contents, opened), tensor_reader(None, opened)

    def walk(node: Any, keys: Keys) -> Iterator[tuple[Keys, Any]]:
        if isinstance(node, lazy_tree.LazyTensor):
            reader = read if contents is None or isinstance(node, lazy_tree.OwnTensor) else read_of_tools
            yield keys, Unread(torch_dtype(node), node.shape, node.identity, node, reader)
        elif isinstance(node, lazy_tree.PackedList):
            parts = (
                read([part])[0].tolist() if isinstance(part, lazy_tree.LazyTensor) else part for part in node.value
            )
            yield from walk(list(chain.from_iterable(parts)), keys)
        elif isinstance(node, lazy_tree.Labelled):
            yield from walk(node.value, keys)
            yield from () if node.gradients is None else walk(node.gradients, (*keys, "gradients"))
        elif isinstance(node, list | tuple) and (numbers := _as_tensor(node)) is not None:
            yield keys, Unread(numbers.dtype, (len(numbers),), node, numbers, list)
        elif isinstance(node, lazy_tree.Encoded):
            yield from walk(_decoded(node, keys), keys)
        elif isinstance(node, lazy_tree.NumpyValue):
            yield keys, _from_numpy(node)
        elif isinstance(node, lazy_tree.UnsavedTensor):
            yield keys, Text(node.type)
        elif isinstance(node, lazy_tree.OpaqueTensor) and not any(map(lazy_tree.is_tensor, _below(node))):
            raise UnsupportedStateError(f"{'.'.join(keys)} in {path} is a {node.type}, whose values cannot be read")
        elif (
            isinstance(node, lazy_tree.Opaque) and node.type in _BUILT_FROM_ONE_CONTAINER and list(node.children) == [0]
        ):
            yield from walk(node.children[0], keys)
        elif isinstance(node, lazy_tree.Opaque) and not node.children:
            yield keys, Text(node.type)
        elif isinstance(node, dict | list | tuple | lazy_tree.Opaque):
            children = lazy_tree.children_of(node)
            yield from _each(children.items() if contents else _without_wrappers(children), keys, walk)
        else:
            yield keys, node

    lazy_tree.check_expansion(root)
    leaves = dict(walk(root, ()))
    check_growth({each.source for each in leaves.values() if isinstance(each, Unread) and each.read is not list})
    if contents is None:
        is_bare = all(len(keys) == 1 and isinstance(leaf, Unread) for keys, leaf in leaves.items())
        return Flat(path, leaves, is_bare=is_bare)
    record, manifest = contents.record, contents.manifest
    return Flat(
        path,
        leaves if root.value else {},
        manifest.weights_entry,
        world_size=manifest.world_size,
        generators=dict(walk(own_tree.converted(contents.rng, contents), (GENERATORS,))) if contents.rng else {},
        merged=contents.merged,
        per_rank=manifest.per_rank,
        of_rank=lambda rank, opened: flatten_checkpoint(record, opened, rank),
    )


def flatten_checkpoint(record: Committed, opened: ExitStack, rank: int = 0) -> Flat:
    """The leaves of a checkpoint of ckptkit's, or those that a later rank saw. Its files stay open in `opened`."""
    contents = opened.enter_context(Contents(record, rank, record.manifest.world_size if rank else 1))
    return flatten(
        own_tree.tree_of(contents) if rank else tool_entries.whole_tree(contents, opened), record.path, opened
    )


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
    if not children or not all(type(key) is str and lazy_tree.is_tensor(child) for key, child in children.items()):
        return children.items()
    plain = guess_plain_keys(list(children))
    return ((plain[key], child) for key, child in children.items())


def _below(node: Any) -> Iterator[Any]:
    return lazy_tree.tensors_in(list(node.children.values()))


def _decoded(encoded: lazy_tree.Encoded, keys: Keys) -> Any:
    """A small value of ckptkit's, in the form in which another tool's checkpoint would give it."""
    with damage_in(names.state_tree(0)):
        value = Decoder({}).decode(encoded.node, keys)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bytearray):
        return bytes(value)
    if isinstance(value, datetime) and value.fold:
        return Text(f"{value}, the second time that the clock showed it")
    return value if isinstance(value, bool | int | float | bytes | str | torch.Size) else Text(str(value))


def _as_tensor(items: list[Any] | tuple[Any, ...]) -> Tensor | None:
    """A long list of floats, or of integers, as one tensor, which compares far faster. None for any other list."""
    if len(items) <= _LONGEST_LISTED or (kinds := set(map(type, items))) not in ({float}, {int}):
        return None
    try:
        return torch.from_numpy(np.array(items, np.float64 if kinds == {float} else np.int64))
    except OverflowError:
        return None


def _from_numpy(node: lazy_tree.NumpyValue) -> Any:
    if (number := numpy_values.as_number(node)) is not None:
        return number
    array = np.frombuffer(node.data, node.dtype).reshape(node.shape, order="F" if node.is_fortran else "C")
    tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    return Unread(tensor.dtype, node.shape, node, tensor, list)
