"""What a checkpoint or file holds, as one row for each node. No tensor is read and no pickle is run."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ckptkit.audit.torch_files import check_torch_file, is_safetensors, read_pickle
from ckptkit.catalog import names
from ckptkit.catalog.checked import damage_in
from ckptkit.catalog.contents import Contents
from ckptkit.catalog.records import Committed
from ckptkit.errors import FormatError
from ckptkit.formats import pickles, safetensors, torch_pickle, tree
from ckptkit.formats.pickles import Global, PickleNode
from ckptkit.storage import Reader, Storage

_MAX_ROWS = 2_000_000
_LONGEST_INLINE = 16
_SCALARS = (type(None), bool, int, float, str)
_DTYPES = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex", "BOOL": "bool"}

Children = Iterable[tuple[Any, Any]]


@dataclass
class Row:
    """`size` is the bytes of the tensors at and below it. Only a tensor has a shape, and only a "value" a value."""

    path: tuple[str, ...]
    type: str
    size: int = 0
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    value: Any = None


def outline_file(reader: Reader, name: str) -> list[Row]:
    check_torch_file(reader, name, quick=True)
    with damage_in(name):
        if not is_safetensors(reader):
            return _rows(read_pickle(reader), _describe_pickled)
        header = safetensors.read_header(reader)
    rows = [Row((span.name,), "tensor", span.end - span.start, _dtype(span.dtype), span.shape) for span in header.spans]
    notes = {key: value for key, value in header.metadata.items() if key != tree.WEIGHTS_TREE_KEY}
    return [Row((), "dict", sum(row.size for row in rows)), *rows] + [
        Row((f"{safetensors.METADATA_KEY}.{key}",), "value", value=value) for key, value in notes.items()
    ]


def outline_checkpoint(storage: Storage, record: Committed) -> list[Row]:
    """As rank 0 saved it, with shards shown whole."""
    with Contents(record) as contents, damage_in(names.state_tree(0)):
        tensors = {name: (each.dtype, each.shape) for name, each in contents.tensors.items()}
        return _rows({"type": "dict", "map": contents.entries}, lambda node, row: _describe_node(node, row, tensors))


def _rows(root: Any, describe: Callable[[Any, Row], Children]) -> list[Row]:
    """`describe` fills in a value's row, and returns its children."""
    rows: list[Row] = []

    def visit(value: Any, path: tuple[str, ...], ancestors: tuple[int, ...]) -> int:
        if len(rows) >= _MAX_ROWS:
            raise FormatError(f"it has more than {_MAX_ROWS:,} nodes")
        rows.append(row := Row(path, "value"))
        if type(value) in _SCALARS:
            row.value = _plain(value)
        elif id(value) in ancestors or len(path) > tree.MAX_DEPTH:
            row.type = "..."
        else:
            children = list(describe(value, row))
            is_short = row.type in ("list", "tuple") and len(children) <= _LONGEST_INLINE
            if is_short and all(type(child) in _SCALARS for _, child in children):
                row.type, row.value, children = "value", [_plain(child) for _, child in children], []
            for key, child in children:
                name = str(_plain(key)) if type(key) in _SCALARS else "?"
                row.size += visit(child, (*path, name), (*ancestors, id(value)))
        return row.size

    try:
        visit(root, (), ())
    except pickles.NONSENSE:
        raise FormatError("its tree cannot be followed") from None
    return rows


def _plain(value: Any) -> Any:
    if type(value) is int and abs(value) > 2**256:
        return hex(value)
    return str(value) if type(value) is float and not math.isfinite(value) else value


def _describe_pickled(value: Any, row: Row) -> Children:
    if tensor := torch_pickle.as_tensor(value):
        row.type, row.dtype, row.shape = "tensor", tensor.dtype, tensor.shape
        row.size = math.prod(tensor.shape) * tensor.item_size
    elif isinstance(value, Global):
        row.value = str(value)
    elif isinstance(value, PickleNode):
        row.type = value.kind.removeprefix("collections.").removeprefix("__builtin__.")
        if value.kind.endswith("core.multiarray._reconstruct"):
            row.type = "numpy.ndarray"
            with suppress(*pickles.NONSENSE):
                row.shape, row.dtype = tuple(map(int, value.state[1])), value.state[2].arguments[0][:8]
        elif value.kind == "_codecs.encode":
            row.type = "bytes"
        else:
            return value.items or pickles.contents(value).items() or enumerate(value.arguments)
    else:
        row.type = type(value).__name__
        return enumerate(value) if isinstance(value, tuple) else ()
    return ()


def _describe_node(node: Any, row: Row, tensors: dict[str, tuple[str, tuple[int, ...]]]) -> Children:
    if isinstance(node, list):
        row.type = "list"
        return enumerate(node)
    row.type = str(node["type"])
    if row.type == "object":
        children = _describe_node(node["state"], row, tensors) if isinstance(node["state"], dict | list) else ()
        row.type = str(node["about"].get("class") or node["about"].get("algorithm") or node["about"].get("kind"))
        return children
    if row.type in ("tensor", "view", "numpy.array"):
        stored = node
        while "of" in stored:
            stored = stored["of"]
        dtype, row.shape = tensors[stored["name"]]
        row.size = math.prod(row.shape) * safetensors.ITEM_SIZES.get(dtype, 1)
        row.type, row.dtype = row.type.replace("view", "tensor"), str(node.get("dtype", _dtype(dtype)))
    elif "value" in node:
        row.type, row.value = "value", _plain(int(node["value"], 16)) if row.type == "int" else node["value"]
    elif row.type == "sparse":
        return ((key, node[key]) for key in ("shape", "indices", "values"))
    elif row.type == "restricted":
        row.type = str(node["class"])
    elif "map" in node or "pairs" in node:
        return node["map"].items() if "map" in node else node["pairs"]  # type: ignore[no-any-return]
    elif "attributes" in node:
        return node["attributes"]["map"].items()  # type: ignore[no-any-return]
    return enumerate(node.get("items", ()))


def _dtype(name: str) -> str:
    """As torch spells it."""
    letters = name.partition("_")[0].rstrip("0123456789")
    return _DTYPES.get(letters, letters) + name[len(letters) :].lower()
