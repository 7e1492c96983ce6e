"""Tensors and storages in a traced pickle of torch's."""

from contextlib import suppress
from typing import Any, NamedTuple

from ckptkit.formats import pickles
from ckptkit.formats.bounded_json import is_count
from ckptkit.formats.pickles import PickleNode
from ckptkit.formats.safetensors import is_shape

_MAX_NAME_PARTS = 64
_STORAGE_TYPES = {
    "Double": ("float64", 8),
    "Float": ("float32", 4),
    "Half": ("float16", 2),
    "BFloat16": ("bfloat16", 2),
    "Long": ("int64", 8),
    "Int": ("int32", 4),
    "Short": ("int16", 2),
    "Char": ("int8", 1),
    "Byte": ("uint8", 1),
    "ComplexDouble": ("complex128", 16),
    "ComplexFloat": ("complex64", 8),
    "Bool": ("bool", 1),
    "QInt32": ("qint32", 4),
    "QInt8": ("qint8", 1),
    "QUInt8": ("quint8", 1),
    "Untyped": ("uint8", 1),
}
_WIDER_THAN_A_BYTE = {"uint16": 2, "bits16": 2, "uint32": 4, "complex32": 4, "uint64": 8}
_REBUILD = "torch._utils._rebuild_"


class Stored(NamedTuple):
    """A storage. Its bytes are the record `data/KEY`."""

    key: str
    dtype: str
    item_size: int
    size: int


class PickledTensor(NamedTuple):
    """`offset` and `stride` count elements. It `is_plain` if those and the bytes say all about its values."""

    storage: Stored
    dtype: str
    item_size: int
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    is_plain: bool


def as_storage(value: Any) -> Stored | None:
    with suppress(*pickles.NONSENSE):
        what, kind, key, _, count = value.arguments[:5]
        dtype, item_size = _STORAGE_TYPES[kind.rpartition(".")[2].removesuffix("Storage")]
        if (value.kind, what) == (pickles.PERSISTENT, "storage") and isinstance(key, str) and is_count(count):
            return Stored(key, dtype, item_size, count * item_size)
    return None


def as_tensor(value: Any) -> PickledTensor | None:
    with suppress(*pickles.NONSENSE):
        kind, arguments = value.kind, value.arguments
        if kind == "torch._tensor._rebuild_from_type_v2":  # a subclass, or one with attributes
            kind, arguments = arguments[0], arguments[2]
        if kind.startswith(f"{_REBUILD}parameter"):
            kind, arguments = arguments[0].kind, arguments[0].arguments
        builder, storage = kind.removeprefix(_REBUILD), as_storage(arguments[0])
        offset, shape, stride = arguments[1:4]
        if storage and is_shape(list(shape)) and len(shape) == len(stride) and all(map(is_count, (offset, *stride))):
            dtype, item_size, flags = storage.dtype, storage.item_size, arguments[6:]
            if builder == "tensor_v3":
                dtype, flags = flags[0].removeprefix("torch."), flags[1:]
                item_size = _WIDER_THAN_A_BYTE.get(dtype, 1)
            is_plain = builder in ("tensor", "tensor_v2", "tensor_v3") and not flags
            return PickledTensor(storage, dtype, item_size, offset, shape, stride, is_plain)
    return None


def tensor_names(root: Any) -> dict[str, list[str]]:
    """For each storage key, the key paths of its tensors."""
    names: dict[str, list[str]] = {}
    seen: set[int] = set()
    pending: list[tuple[Any, tuple[str, ...]]] = [(root, ())]
    while pending:
        value, path = pending.pop()
        if not isinstance(value, PickleNode | tuple) or id(value) in seen or len(path) > _MAX_NAME_PARTS:
            continue
        seen.add(id(value))
        if storage := as_storage(value):
            if path:
                names.setdefault(storage.key, []).append("/".join(path))
            continue
        # A call's arguments add nothing to a name: a tensor is a call on its storage.
        parts = (*value.arguments, value.state) if isinstance(value, PickleNode) else ()
        items = value.items if isinstance(value, PickleNode) else enumerate(value)
        children = [(child, (*path, str(key) if isinstance(key, str | int) else "?")) for key, child in items]
        pending += reversed(children + [(part, path) for part in parts])
    return names
