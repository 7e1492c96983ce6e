"""The contents of a checkpoint as plain Python values, with stand-ins for tensors and for what only code can build.

A tree is made of dict, OrderedDict, list, tuple, None, bool, int, float, str and bytes, and of the classes here.
It has no cycle and is shallow enough for recursion, but one value may stand in many places: see `check_expansion`.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckptkit.readers.tools.file_names import EpochAndStep
from ckptkit.run.contents import Contents
from ckptkit.run.formats.bounded_json import LimitError
from ckptkit.run.formats.shards import Box
from ckptkit.storage import Reader

TreeKeys = tuple[Any, ...]

SCALARS = (type(None), bool, int, float, str)
MAX_NODES = 2_000_000
_SPARE_NODES = 50_000
_MAX_REPEATS = 8
_CHARACTERS_PER_NODE = 256
_WIDE_DTYPES = {
    **dict.fromkeys(("float16", "bfloat16", "int16", "uint16", "bits16"), 2),
    **dict.fromkeys(("float32", "int32", "uint32", "qint32", "complex32"), 4),
    **dict.fromkeys(("float64", "int64", "uint64", "complex64"), 8),
    "complex128": 16,
}


class PickleAddress(NamedTuple):
    """Where torch.load would find a value: a file that torch.save wrote, and the keys that lead to the value."""

    reader: Reader
    keys: TreeKeys


@dataclass(eq=False, slots=True, kw_only=True)
class LazyTensor:
    """A tensor that has not been read. `dtype` is torch's name for it, such as "bfloat16"."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    identity: object
    """Tied tensors, which are the same view of the same bytes, have equal identities. It can be hashed."""


@dataclass(eq=False, slots=True, kw_only=True)
class StridedTensor(LazyTensor):
    """A tensor whose first element lies `start` bytes into `reader`. `strides` count elements."""

    reader: Reader
    start: int
    strides: tuple[int, ...]
    is_parameter: bool = False
    requires_grad: bool = False
    origin: PickleAddress | None = None
    """Set for a subclass of Tensor, whose class only torch's own loader can give back."""


class Chunk(NamedTuple):
    """One box of a tensor. `open` checks the checksums of its bytes and gives them as a tensor of the box's size."""

    box: Box
    stored_size: int
    open: Callable[[], StridedTensor]


@dataclass(eq=False, slots=True, kw_only=True)
class ChunkedTensor(LazyTensor):
    """A tensor that is stored in pieces, as several ranks saved it."""

    chunks: list[Chunk]


@dataclass(eq=False, slots=True, kw_only=True)
class OwnTensor(LazyTensor):
    """A tensor of a checkpoint of ckptkit's, whose `Contents` know it by `name`."""


@dataclass(frozen=True)
class NumpyValue:
    """An array of numbers or a scalar of NumPy's. `dtype` is a code such as "<f8"."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes
    is_scalar: bool = False
    is_fortran: bool = False


@dataclass
class Opaque:
    """A value that only its own class could build, or a reference to one of its ancestors, whose `type` is "...".

    `children` has its items, its attributes or the arguments of its constructor, whichever it has.
    """

    type: str
    children: dict[Any, Any] = field(default_factory=dict)
    origin: PickleAddress | None = field(default=None, compare=False)


@dataclass
class OpaqueName(Opaque):
    """A class, a function or a constant such as a dtype. `type` is its full name."""


@dataclass
class OpaqueTensor(Opaque):
    """A tensor that is sparse, quantized or for another reason more than its bytes."""

    dtype: str | None = None
    shape: tuple[int, ...] | None = None


@dataclass
class OpaqueModule(Opaque):
    """A pickled nn.Module. `children` has its parameters and buffers, under the keys of its state_dict()."""


@dataclass
class Labelled:
    """A `value` of a checkpoint of ckptkit's, with the type that it was saved from, such as a module's class."""

    type: str
    value: Any
    dtype: str | None = None
    """The dtype of a tensor that is stored as one of another dtype."""
    gradients: Any = None
    """The gradients that were saved with a module."""


@dataclass
class PackedList(Labelled):
    """A long sequence of a checkpoint of ckptkit's. `value` has its parts: tensors of numbers, and other lists."""


@dataclass
class Encoded:
    """A small value of a checkpoint of ckptkit's, such as a dtype. `state/decode.py` builds it from `node`."""

    node: dict[str, Any]


@dataclass
class UnsavedTensor(OpaqueTensor):
    """A frozen tensor that a checkpoint of ckptkit's knows by its checksums alone. `type` gives them."""


@dataclass(frozen=True)
class Tree:
    """An open checkpoint."""

    root: Any
    position: EpochAndStep = field(default_factory=EpochAndStep)
    weights: Any = None
    """The model's weights, where the format itself knows which part of `root` they are."""
    why_no_weights: str | None = None
    """Why the contents can be shown, but cannot be exported, loaded or imported."""
    contents: Contents | None = None
    """The open files of a checkpoint of ckptkit's, from which each `OwnTensor` is read."""


def item_size(dtype: str) -> int:
    return _WIDE_DTYPES.get(dtype, 1)


def row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(1, shape[axis])
    return tuple(strides)


def extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The elements from a view's first to its last, both included."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def is_tensor(node: Any) -> bool:
    return isinstance(node, LazyTensor | OpaqueTensor)


def children_of(node: Any) -> Mapping[Any, Any]:
    """What a node holds, by key or index. A tensor and a scalar hold nothing."""
    if isinstance(node, dict):
        return node
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    return node.children if isinstance(node, Opaque) else {}


def tensors_in(root: Any) -> Iterator[LazyTensor | OpaqueTensor]:
    """Each tensor at or below `root`, once, however many places it stands in."""
    pending, seen = [root], set()
    while pending:
        node = pending.pop()
        if type(node) in SCALARS or id(node) in seen:
            continue
        seen.add(id(node))
        if is_tensor(node):
            yield node
        else:
            pending += children_of(node).values()


def check_expansion(root: Any, max_nodes: float = MAX_NODES) -> None:
    """Raise LimitError if a walk that visits a shared value in each of its places would be too long.

    A pickle of a few hundred bytes can stand for billions of nodes. This count itself visits each value once.
    """
    expanded_sizes: dict[int, int] = {}
    stored_size = 0

    def expanded_size(node: Any) -> int:
        nonlocal stored_size
        stored_size += 1
        is_long_text = type(node) is str and len(node) >= _CHARACTERS_PER_NODE
        if not is_long_text and not isinstance(node, dict | list | tuple | Opaque):
            return 1
        if id(node) not in expanded_sizes:
            if is_long_text:
                size = len(node) // _CHARACTERS_PER_NODE
                stored_size += size
            elif len(children := node.children if isinstance(node, Opaque) else node) + stored_size > max_nodes:
                raise LimitError(f"it has more nodes than the limit of {max_nodes:,}")
            else:
                size = 1 + sum(map(expanded_size, children.values() if isinstance(children, dict) else children))
            expanded_sizes[id(node)] = size
        return expanded_sizes[id(node)]

    total = expanded_size(root)
    if total > (limit := min(max_nodes, _SPARE_NODES + _MAX_REPEATS * stored_size)):
        raise LimitError(f"its shared values repeat to more nodes than the limit of {limit:,} for a file of its size")
