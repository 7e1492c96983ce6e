"""Tensors, storages and modules in a traced pickle that torch.save wrote, in any of its formats."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from ckptkit.readers.tools import pickles
from ckptkit.readers.tools.lazy_tree import item_size
from ckptkit.readers.tools.pickles import NONSENSE, PERSISTENT, Global, PickleNode
from ckptkit.run.formats.bounded_json import is_count
from ckptkit.run.formats.safetensors import is_shape
from ckptkit.run.formats.tree import MAX_DEPTH

_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "Bool": "bool",
    "QInt32": "qint32",
    "QInt8": "qint8",
    "QUInt8": "quint8",
    "QUInt4x2": "quint4x2",
    "QUInt2x4": "quint2x4",
    "Untyped": "uint8",
}
_REBUILD = "torch._utils._rebuild_"
_FROM_TYPE = ("torch._tensor._rebuild_from_type_v2", "torch._tensor._rebuild_from_type")
_OLD_WRAPPERS = ("torch.nn.parameter.Parameter", "torch.autograd.variable.Variable")
_OLD_TENSORS = {f"torch{device}.{name}Tensor" for name in _DTYPES for device in ("", ".cuda")}
_QUANTIZED_MODULES = tuple(f"torch{old}.nn{fused}.quantized." for old in ("", ".ao") for fused in ("", ".intrinsic"))
_MAX_WRAPPERS = 4


class PickledStorage(NamedTuple):
    """The bytes that a file keeps under `key`. The oldest files have views, which begin at the byte `start`."""

    key: str
    dtype: str
    size: int
    start: int = 0


class PickledTensor(NamedTuple):
    """A view of a storage. `offset` and `strides` count elements. It `is_plain` if its bytes are its values."""

    storage: PickledStorage
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_plain: bool = True
    is_parameter: bool = False
    requires_grad: bool = False
    is_subclass: bool = False


def storage_dtype(class_name: str) -> str:
    """The dtype of a storage class such as "torch.FloatStorage". It raises KeyError for any other name."""
    return _DTYPES[class_name.rpartition(".")[2].removesuffix("Storage")]


def as_storage(value: Any) -> PickledStorage | None:
    with suppress(*NONSENSE):
        # Some writers of the tar format give the description as a plain tuple.
        described = value if type(value) is tuple else value.arguments if value.kind == PERSISTENT else ()
        what, class_name, key, _, count, *view = described[:6]
        dtype, start = storage_dtype(class_name), view[0][1] if view and view[0] else 0
        if what == "storage" and type(key) is str and is_count(count) and is_count(start):
            return PickledStorage(key, dtype, count * item_size(dtype), start * item_size(dtype))
    return None


def storages_in(trace: pickles.Trace) -> dict[str, PickledStorage]:
    return {storage.key: storage for storage in map(as_storage, trace.persistent_ids) if storage}


def is_tensor_call(node: PickleNode) -> bool:
    """Whether the node would build a tensor of any kind, even one that `as_tensor` cannot describe."""
    return node.kind.startswith(_REBUILD) or node.kind in _FROM_TYPE


def as_tensor(node: PickleNode, by_id: dict[str, PickledTensor]) -> PickledTensor | None:
    """The dense tensor that a node would build. The tar format keeps its tensors apart, and gives them as `by_id`."""
    with suppress(*NONSENSE):
        return _as_tensor(node.kind, node.arguments, node.state, by_id, _MAX_WRAPPERS)
    return None


def _as_tensor(kind: str, arguments: Any, state: Any, by_id: dict[str, PickledTensor], depth: int) -> PickledTensor:
    def inner(node: PickleNode) -> PickledTensor:
        return _as_tensor(node.kind, node.arguments, node.state, by_id, depth - 1)

    builder = kind.removeprefix(_REBUILD)
    if builder in ("tensor", "tensor_v2", "tensor_v3", "qtensor"):
        return _view(builder, arguments)
    if not depth:
        raise ValueError
    if builder.startswith("parameter"):
        return inner(arguments[0])._replace(is_parameter=True, requires_grad=arguments[1] is True)
    if builder == "device_tensor_from_cpu_tensor":
        return inner(arguments[0])
    if kind in _FROM_TYPE:
        return _as_tensor(arguments[0], arguments[2], None, by_id, depth - 1)._replace(is_subclass=True)
    if kind in _OLD_WRAPPERS:
        return inner((state or arguments)[0])._replace(is_parameter=kind.endswith("Parameter"))
    if kind in _OLD_TENSORS:
        return _view("tensor", state)
    if kind == PERSISTENT and type(arguments[0]) in (str, int):
        return by_id[str(arguments[0])]
    raise ValueError


def _view(builder: str, arguments: Any) -> PickledTensor:
    storage, offset, shape, strides = as_storage(arguments[0]), arguments[1], as_shape(arguments[2]), arguments[3]
    if not (storage and len(shape) == len(strides) and is_count(offset) and all(map(is_count, strides))):
        raise ValueError
    dtype, flags = storage.dtype, arguments[6:8]  # the flags mark a lazy conjugate or negation
    if builder == "tensor_v3":
        dtype, flags = str.removeprefix(flags[0], "torch.")[:64], flags[1:]
    is_plain = builder != "qtensor" and not flags
    requires_grad = builder != "qtensor" and len(arguments) > 4 and arguments[4] is True
    return PickledTensor(storage, dtype, offset, shape, tuple(strides), is_plain, False, requires_grad)


def as_shape(value: Any) -> tuple[int, ...]:
    """A tuple or a torch.Size as a shape. It raises one of NONSENSE for anything else."""
    sizes = value.arguments[0] if isinstance(value, PickleNode) and value.kind == "torch.Size" else value
    if type(sizes) not in (tuple, list) or not is_shape(list(sizes[:99])):
        raise ValueError
    return tuple(sizes)


def is_module(node: PickleNode) -> bool:
    return type(node.state) is dict and all(key in node.state for key in ("_parameters", "_buffers", "_modules"))


def module_entries(module: PickleNode, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The keys and values that the module's state_dict() would have, and None as the value for each submodule.

    Those Nones let the caller count all the work, since submodules may be shared or contain themselves.
    """
    attributes = module.state
    if module.kind.startswith(_QUANTIZED_MODULES):  # its weights are packed into attributes
        yield f"{prefix}_packed_params", PickleNode(f"{_REBUILD}packed_weights")
    skipped = _names_in_set(attributes.get("_non_persistent_buffers_set"))
    for group in ("_parameters", "_buffers"):
        for name, value in pickles.contents(attributes[group]).items():
            yield f"{prefix}{name}", None if name in skipped else value
    for name, child in pickles.contents(attributes["_modules"]).items():
        yield f"{prefix}{name}", None
        if isinstance(child, PickleNode) and is_module(child) and depth < MAX_DEPTH:
            yield from module_entries(child, f"{prefix}{name}.", depth + 1)


def _names_in_set(node: Any) -> set[str]:
    names = (node.elements or next(iter(node.arguments), ())) if isinstance(node, PickleNode) else ()
    return {name for name in names if type(name) is str} if type(names) is list else set()


def type_name(node: PickleNode | Global) -> str:
    name = node.kind if isinstance(node, PickleNode) else str(node)
    return name.removeprefix("collections.").removeprefix("__builtin__.").removeprefix("builtins.")
