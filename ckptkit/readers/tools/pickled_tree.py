"""Turning a traced pickle of torch's into a tree."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from ckptkit.errors import FormatError
from ckptkit.readers.tools import numpy_values, pickles, torch_pickle
from ckptkit.readers.tools.lazy_tree import (
    SCALARS,
    Opaque,
    OpaqueModule,
    OpaqueName,
    OpaqueTensor,
    PickleAddress,
    StridedTensor,
    TreeKeys,
    item_size,
)
from ckptkit.readers.tools.pickles import Global, OddKey, PickleNode
from ckptkit.readers.tools.torch_pickle import PickledStorage, PickledTensor
from ckptkit.run.formats.bounded_json import LimitError
from ckptkit.run.formats.tree import MAX_DEPTH
from ckptkit.storage import Reader

_LEAVES = frozenset((*SCALARS, bytes))
_SPARE_STEPS = 100_000
_LONGEST_NAME = 1024


class TreeMaker:
    """Converts the values of one pickle. A value that the pickle shares is converted once, and stays shared.

    file: the whole file, for the values that only torch's own loader can build.
    open_storage: the bytes of a storage, or None if they cannot be used as they are.
    """

    def __init__(
        self,
        file: Reader,
        pickle_size: int,
        open_storage: Callable[[PickledStorage], Reader | None],
        tensors_by_id: dict[str, PickledTensor],
    ) -> None:
        self._file, self._open_storage, self._tensors_by_id = file, open_storage, tensors_by_id
        # Objects can share one large dict of attributes, and modules can share submodules, at a few bytes each.
        self._steps_left = _SPARE_STEPS + pickle_size
        self._converted: dict[int, tuple[Any, int, Any]] = {}
        self._ancestors: set[int] = set()
        self._deepest = 0

    def convert(self, value: Any, keys: TreeKeys = ()) -> Any:
        if type(value) in _LEAVES:
            return value
        depth = len(keys)
        if id(value) in self._converted:
            converted, height, _ = self._converted[id(value)]
            if depth + height <= MAX_DEPTH:
                self._deepest = max(self._deepest, depth + height)
                return converted
        if depth >= MAX_DEPTH or id(value) in self._ancestors or id(value) in self._converted:
            self._deepest = max(self._deepest, depth)
            return Opaque("...", origin=PickleAddress(self._file, keys))
        outer_deepest, self._deepest = self._deepest, depth + 1
        self._ancestors.add(id(value))
        converted = self._convert_new(value, keys)
        self._ancestors.remove(id(value))
        # The pickle's value is kept too, so that no other object can take its id.
        self._converted[id(value)] = converted, self._deepest - depth, value
        self._deepest = max(self._deepest, outer_deepest)
        return converted

    def _convert_new(self, value: Any, keys: TreeKeys) -> Any:
        if type(value) in (list, tuple):
            if _LEAVES.issuperset(map(type, value)):
                return value
            return type(value)(self._convert_items(enumerate(value), keys).values())
        if type(value) is dict:
            return self._dict(value, {}, keys)
        if type(value) is Global:
            return OpaqueName(str(value), origin=PickleAddress(self._file, keys))
        if tensor := torch_pickle.as_tensor(value, self._tensors_by_id):
            return self._tensor(tensor, keys)
        if value.kind == "collections.OrderedDict":
            return self._ordered_dict(value, keys)
        if (array := numpy_values.from_pickle(value)) is not None:
            self._spend(len(array.data) // 64)
            return array
        with suppress(*pickles.NONSENSE):
            data = pickles.as_bytes(value)
            self._spend(len(data) // 64)
            return data
        return self._object(value, keys)

    def _convert_items(self, items: Iterable[tuple[Any, Any]], keys: TreeKeys) -> dict[Any, Any]:
        converted = {key: self.convert(child, (*keys, key)) for key, child in items}
        self._spend(len(converted))
        return converted

    def _dict(self, items: dict[Any, Any], empty: dict[Any, Any], keys: TreeKeys) -> Any:
        converted = self._convert_items(items.items(), keys)
        if any(type(key) is OddKey for key in converted):
            return Opaque(type(empty).__name__, converted, PickleAddress(self._file, keys))
        empty.update(converted)
        return empty

    def _ordered_dict(self, node: PickleNode, keys: TreeKeys) -> Any:
        converted = self._dict(pickles.contents(node), OrderedDict(), keys)
        # A module's state_dict() carries the versions of its layers in this attribute.
        if type(converted) is OrderedDict and type(node.state) is dict and "_metadata" in node.state:
            vars(converted)["_metadata"] = self.convert(node.state["_metadata"], (*keys, "_metadata"))
        return converted

    def _object(self, node: PickleNode, keys: TreeKeys) -> Opaque:
        name, origin = torch_pickle.type_name(node), PickleAddress(self._file, keys)
        if torch_pickle.is_tensor_call(node):
            return OpaqueTensor(name, self._convert_items(enumerate(node.arguments), keys), origin)
        if torch_pickle.is_module(node):
            entries = {}
            for key, value in torch_pickle.module_entries(node):
                self._spend(1 + len(key) // 256)
                if value is not None:
                    entries[key] = value
            return OpaqueModule(name, self._convert_items(entries.items(), keys), origin)
        if node.kind.endswith("core.multiarray._reconstruct"):
            name = "numpy.ndarray"
        state = () if node.state is None else node.state if type(node.state) is tuple else (node.state,)
        children = pickles.contents(node).items() or enumerate(node.elements or (*node.arguments, *state))
        return Opaque(name, self._convert_items(children, keys), origin)

    def _tensor(self, tensor: PickledTensor, keys: TreeKeys) -> Any:
        storage, dtype, offset, shape, strides = tensor[:5]
        reader = self._open_storage(storage) if tensor.is_plain else None
        if reader is None:
            return OpaqueTensor("tensor", origin=PickleAddress(self._file, keys), dtype=dtype, shape=shape)
        return StridedTensor(
            name="/".join(str(key)[:_LONGEST_NAME] for key in keys),
            dtype=dtype,
            shape=shape,
            nbytes=math.prod(shape) * item_size(dtype),
            identity=(self._file, *tensor[:5]),
            reader=reader,
            start=storage.start + offset * item_size(dtype),
            strides=strides,
            is_parameter=tensor.is_parameter,
            requires_grad=tensor.requires_grad,
            origin=PickleAddress(self._file, keys) if tensor.is_subclass else None,
        )

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise LimitError("its shared values repeat beyond the limit for a file of its size")


def missing_storage(storage: PickledStorage) -> FormatError:
    return FormatError(
        f"the bytes of its storage {storage.key[:99]!r} are missing or cut short: the save never finished"
    )
