"""Weights that are read a few tensors at a time, from a checkpoint or from another tool's files."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ckptkit import dropin, weights
from ckptkit.audit.torch_files import is_safetensors, is_zip, read_pickle
from ckptkit.catalog.contents import Contents
from ckptkit.catalog.records import Committed
from ckptkit.errors import FormatError, UnsupportedStateError
from ckptkit.formats import pickles, safetensors, torch_pickle, torch_zip, tree
from ckptkit.formats.torch_pickle import PickledTensor
from ckptkit.progress import Meter
from ckptkit.restore.source import Source
from ckptkit.state.values import torch_constant
from ckptkit.state.wrappers import guess_plain_keys
from ckptkit.storage import Reader, Storage
from ckptkit.tensors.memory import DTYPES
from ckptkit.tensors.plain_files import read_range, read_span, torch_layout


@dataclass(frozen=True)
class Stored:
    """Tied tensors have the same `identity`."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    identity: Any


@dataclass
class Weights:
    """`read` takes identities. `left_out` has the keys of values that are no tensors."""

    read: Callable[[list[Any]], list[Tensor]]
    tensors: dict[str, Stored] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)

    def unwrap(self) -> None:
        plain = guess_plain_keys(list(self.tensors))
        self.tensors = {plain[name]: stored for name, stored in self.tensors.items()}


@contextmanager
def from_checkpoint(storage: Storage, record: Committed) -> Iterator[Weights]:
    def read(names: list[str]) -> list[Tensor]:
        source = Source(contents, Meter())
        requests = {each.name: each for each in source.allocate([{"type": "tensor", "name": name} for name in names])}
        source.read_into(list(requests.values()))
        return [requests[name].target for name in names]

    def add(name: str, node: Any) -> None:
        kind = node.get("type") if isinstance(node, dict) else None
        if kind == "tensor":
            _, dtype, shape, _ = contents.tensor(node["name"])
            found.tensors[name or node["name"]] = Stored(DTYPES[dtype], shape, node["name"])
        elif kind == "object":
            add(name, node["state"])
        elif kind and "map" in node:
            for key, child in node["map"].items():
                add(f"{name}.{key}" if name else key, child)
        elif any(tree.tensor_nodes(node)) and "_extra_state" not in name:
            raise _not_plain(name)
        else:
            found.left_out.append(name)

    with Contents(record, weights_only=True) as contents:
        found, (root,) = Weights(read), contents.entries.values()
        add("", root)
        if root.get("type") != "object":  # a module's own names were unwrapped by type
            found.unwrap()
        yield found


@contextmanager
def from_files(storage: Storage, paths: list[str], key: str | None) -> Iterator[Weights]:
    """For files that have been checked. Here an identity is a function that reads the tensor."""
    found = Weights(lambda readers: [read() for read in readers])
    with ExitStack() as stack:
        for path in paths:
            reader = stack.enter_context(storage.open(path))
            if is_safetensors(reader):
                _add_safetensors(found, reader, key)
            elif is_zip(reader) and not any(record.deflated for record in torch_zip.records(reader)):
                _add_torch_file(found, reader, path, key)
            else:
                _add_loaded(found, dropin.load_checked(storage, path, "cpu", weights_only=True), path, key)
        found.unwrap()
        yield found


def _add_safetensors(found: Weights, reader: Reader, key: str | None) -> None:
    if key is not None:
        raise ValueError("--key picks an entry of a torch file, and this is a safetensors file")
    header = safetensors.read_header(reader)
    own = {span.name: Stored(*torch_layout(span), partial(read_span, reader, span)) for span in header.spans}
    found.tensors |= weights.with_ties(own, header.metadata)


def _add_torch_file(found: Weights, reader: Reader, path: str, key: str | None) -> None:
    """Straight from its records, so that the rest of its pickle may hold any class."""

    def read(tensor: PickledTensor, dtype: torch.dtype) -> Tensor:
        record = records.get(f"data/{tensor.storage.key}")
        count = 0 if 0 in tensor.shape else 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride))  # noqa: B905
        if record is None or (count and (tensor.offset + count) * tensor.item_size > record.size):
            raise FormatError(f"a tensor of {path} lies outside its storage")
        flat = read_range(reader, record.start + tensor.offset * tensor.item_size, (count,), dtype)
        return flat.as_strided(tensor.shape, tensor.stride)

    records, stored = {record.name: record for record in torch_zip.records(reader)}, dict[PickledTensor, Stored]()
    for name, value in weights.pick(read_pickle(reader), path, key, _as_dict, torch_pickle.as_tensor).items():
        if (tensor := torch_pickle.as_tensor(value)) is None:
            found.left_out.append(str(name))
        elif not tensor.is_plain:
            raise _not_plain(name)
        else:
            dtype = torch_constant(tensor.dtype, torch.dtype)
            found.tensors[str(name)] = stored.setdefault(
                tensor, Stored(dtype, tensor.shape, partial(read, tensor, dtype))
            )


def _as_dict(value: Any) -> Mapping[Any, Any] | None:
    is_dict = isinstance(value, pickles.PickleNode) and (value.kind == "dict" or value.kind.endswith("Dict"))
    return pickles.contents(value) if is_dict else None


def _add_loaded(found: Weights, loaded: Any, path: str, key: str | None) -> None:
    """torch's legacy format and repacked archives are read whole."""
    stored: dict[Any, Stored] = {}
    for name, value in weights.pick(loaded, path, key).items():
        if not isinstance(value, Tensor):
            found.left_out.append(str(name))
        elif value.is_quantized or value.layout is not torch.strided:
            raise _not_plain(name)
        else:
            view = value.data_ptr(), value.shape, value.stride(), value.dtype
            found.tensors[str(name)] = stored.setdefault(view, Stored(value.dtype, tuple(value.shape), value.detach))


def _not_plain(name: Any) -> UnsupportedStateError:
    return UnsupportedStateError(f"{name} is sparse, quantized or otherwise no plain tensor, so it cannot be exported")
