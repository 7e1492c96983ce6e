"""A tree as one row for each node, which is what `inspect` prints."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ckptkit.errors import FormatError
from ckptkit.readers.tools import lazy_tree, numpy_values
from ckptkit.readers.tools.lazy_tree import (
    SCALARS,
    Encoded,
    Labelled,
    LazyTensor,
    NumpyValue,
    Opaque,
    OpaqueName,
    OpaqueTensor,
)
from ckptkit.run.formats.bounded_json import LimitError
from ckptkit.run.formats.tree import MAX_DEPTH

_LONGEST_INLINE = 16

Children = Iterable[tuple[Any, Any]]


@dataclass
class Row:
    """One node of a tree.

    `size` is the bytes of the tensors at and below it. Only a tensor has a shape, and only a "value" a value.
    """

    path: tuple[str, ...]
    type: str
    size: int = 0
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    value: Any = None


def outline_tree(root: Any) -> list[Row]:
    lazy_tree.check_expansion(root)
    return rows_of(root)


def rows_of(root: Any) -> list[Row]:
    """A row for each node of a tree in which no value stands in many places."""
    rows: list[Row] = []

    def visit(value: Any, path: tuple[str, ...]) -> int:
        if len(rows) >= lazy_tree.MAX_NODES:
            raise LimitError(f"it has more nodes than the limit of {lazy_tree.MAX_NODES:,}")
        rows.append(row := Row(path, "value"))
        if type(value) in SCALARS:
            row.value = as_json(value)
        elif len(path) > MAX_DEPTH:
            row.type = "..."
        else:
            children = list(_describe(value, row))
            is_short = row.type in ("list", "tuple") and len(children) <= _LONGEST_INLINE
            if is_short and all(type(child) in SCALARS for _, child in children):
                row.type, row.value, children = "value", [as_json(child) for _, child in children], []
            for key, child in children:
                row.size += visit(child, (*path, str(as_json(key)) if type(key) in SCALARS else "?"))
        return row.size

    try:
        visit(root, ())
    except (ValueError, LookupError, AttributeError, TypeError, OverflowError):
        raise FormatError("its tree cannot be followed") from None
    return rows


def as_json(value: Any) -> Any:
    """A scalar as JSON can hold it: NaN, infinities and huge integers become text."""
    if type(value) is int and abs(value) > 2**256:
        return hex(value)
    return str(value) if type(value) is float and not math.isfinite(value) else value


def _describe(node: Any, row: Row) -> Children:
    """Fill in the row of a node that is no scalar, and give the node's children."""
    if isinstance(node, Labelled):
        children = [("state", node.value)] if type(node.value) in SCALARS else _describe(node.value, row)
        row.type, row.dtype, row.value = node.type, node.dtype or row.dtype, None
        return children if node.gradients is None else [*children, ("gradients", node.gradients)]
    if isinstance(node, Encoded):
        if (value := node.node.get("value")) is None:
            row.type = node.node["type"]
        else:
            row.value = as_json(int(value, 16)) if node.node["type"] == "int" else value
    elif isinstance(node, LazyTensor):
        row.type, row.dtype, row.shape, row.size = "tensor", node.dtype, node.shape, node.nbytes
    elif isinstance(node, OpaqueTensor) and node.dtype and node.shape is not None:
        row.type, row.dtype, row.shape = "tensor", node.dtype, node.shape
        row.size = math.prod(node.shape) * lazy_tree.item_size(node.dtype)
    elif isinstance(node, NumpyValue):
        if (number := numpy_values.as_number(node)) is not None:
            row.value = as_json(number)
        else:
            row.type, row.dtype, row.shape = "numpy.ndarray", node.dtype[1:], node.shape
    elif isinstance(node, OpaqueName):
        row.value = node.type
    else:
        row.type = node.type if isinstance(node, Opaque) else type(node).__name__
        return lazy_tree.children_of(node).items()
    return ()
