"""The weights of another tool's checkpoint, as a source for `export`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ckptkit.audit import opening
from ckptkit.convert.sources import Stored, Weights, not_plain
from ckptkit.foreign.interface import Format
from ckptkit.foreign.tree import LazyTensor, OpaqueTensor, tensors_in
from ckptkit.foreign.weights import is_extra_state
from ckptkit.tensors.lazy import check_growth, read_tensor, torch_dtype


@contextmanager
def from_foreign(found: Format, key: str | None) -> Iterator[Weights]:
    """Check the checkpoint, and give its weights. Here the identity of a tensor is its lazy tensor."""
    with opening.checked_weights(found, key) as (_, state):
        weights = Weights(lambda tensors: list(map(read_tensor, tensors)))
        distinct: dict[object, Stored] = {}
        for name, node in state.items():
            if isinstance(node, LazyTensor):
                stored = distinct.setdefault(node.identity, Stored(torch_dtype(node), node.shape, node))
                weights.tensors[str(name)] = stored
            elif _is_packed(name, node):
                raise not_plain(name)
            else:
                weights.left_out.append(str(name))
        check_growth([stored.identity for stored in distinct.values()])
        weights.unwrap()
        yield weights


def _is_packed(name: Any, node: Any) -> bool:
    """Whether a value is a sparse or quantized weight, or the tuple in which a quantized layer keeps one."""
    if isinstance(node, tuple) and not is_extra_state(name):
        return any(isinstance(tensor, OpaqueTensor) for tensor in tensors_in(node))
    return isinstance(node, OpaqueTensor)
