"""Plain data to tree nodes and named tensors."""

import base64
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timezone
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ckptkit.errors import UnsupportedStateError
from ckptkit.run.formats.tree import MAX_DEPTH, Node
from ckptkit.state import instances, packing, parallelism, restricted, rng, torch_private, values
from ckptkit.state.devices import accelerator
from ckptkit.state.devices.deferred import defer_numbers
from ckptkit.state.devices.memory import DTYPE_NAMES, is_dense
from ckptkit.state.devices.sharded import is_dtensor, local_part
from ckptkit.state.devices.transfers import INTEGERS_BY_SIZE
from ckptkit.state.table import Spread, TensorTable
from ckptkit.state.walk import NAMESPACES, SEQUENCES, Path, check_sharing, leaves, show
from ckptkit.storage.thread_locks import cached_property

MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter, defaultdict)}
COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset, deque)}
FACTORIES = {kind.__name__: kind for kind in (list, set, int, float, str, bool, tuple, deque, *MAPPINGS.values())}

_INLINE_BYTES = 256
_EXACT_IN_JSON = 2**53

EncodeChild = Callable[[Any, Any], Node]


class Encoder:
    """Turns values into tree nodes.

    `encode_object` is offered every value of an unknown type, and returns None to decline.
    Without `device_indices` only the kind of device is noted, so that ranks with a GPU each have equal trees.
    """

    def __init__(self, encode_object: Callable[[Any, Path], Node | None], *, device_indices: bool) -> None:
        self.table = TensorTable()
        self.with_nan: list[str] = []
        """Watched values that can't be scanned as bytes, and were found to have NaN."""
        self.features: set[str] = set()
        """The features of the format that the nodes so far need."""
        self.not_allowed: dict[str, Path] = {}
        """Classes that a restore might not find among the live values, with the place of one instance of each."""
        self._may_be_absent = False
        self._encode_object = encode_object
        self._device_indices = device_indices

    def encode(self, value: Any, path: Path) -> Node:
        kind = type(value)
        if kind is Tensor or kind is nn.Parameter:
            return self._tensor(value, path)
        if value is None or kind is str or kind is bool:
            return value
        if (kind is int and abs(value) <= _EXACT_IN_JSON) or (kind is float and math.isfinite(value)):
            return value
        if len(path) > MAX_DEPTH:
            raise UnsupportedStateError(f"{show(path[:6])}... contains itself, or nests deeper than {MAX_DEPTH} levels")
        if kind in SEQUENCES and len(value) >= packing.SHORTEST and (packed := self._packed(value, path)):
            return packed
        if kind is list:
            return self.without_counterpart(lambda: self._elements(value, path))
        if MAPPINGS.get(kind.__name__) is kind:
            return self.mapping(value, path)
        if kind in COLLECTIONS.values():
            limit = {"maxlen": value.maxlen} if kind is deque else {}
            items = partial(self._elements, value, path)
            return {
                "type": kind.__name__,
                "items": items() if kind is tuple else self.without_counterpart(items),
                **limit,
            }
        if kind in NAMESPACES:
            return {"type": kind.__name__, "attributes": self.mapping(vars(value), path)}
        node = self._leaf(value, path) or self._encode_object(value, path)
        return node or self._instance(value, path) or self._subclass(value, path) or self.restricted(value, path)

    def without_counterpart(self, encode: Callable[[], Node]) -> Node:
        """Encode the contents of something that may be empty at a resume. Their classes must then be allowed."""
        return self._with_absence(True, encode)

    def with_counterpart(self, encode: Callable[[], Node]) -> Node:
        """Encode the state of an object, which a resume must have too, even in a list."""
        return self._with_absence(False, encode)

    def _with_absence(self, may_be_absent: bool, encode: Callable[[], Node]) -> Node:
        outer, self._may_be_absent = self._may_be_absent, may_be_absent
        node = encode()
        self._may_be_absent = outer
        return node

    def mapping(self, value: Mapping[Any, Any], path: Path, encode_child: EncodeChild | None = None) -> Node:
        child = encode_child or (lambda key, item: self.encode(item, (*path, key)))
        kind = type(value).__name__
        node: dict[str, Any] = {"type": kind if MAPPINGS.get(kind) is type(value) else "dict"}
        if all(type(key) is str for key in value):
            node["map"] = {key: child(key, item) for key, item in value.items()}
        else:
            node["pairs"] = [[self.encode(key, (*path, key)), child(key, item)] for key, item in value.items()]
        if isinstance(value, OrderedDict) and vars(value):  # a module's `_metadata`
            node["attributes"] = self.mapping(vars(value), path)
        if isinstance(value, defaultdict) and (factory := value.default_factory) is not None:
            node["factory"] = getattr(factory, "__name__", None)
            if FACTORIES.get(node["factory"]) is not factory:
                raise UnsupportedStateError(
                    f"{show(path)} is a defaultdict whose factory is code, which cannot be loaded safely. "
                    f"Use a dict, or one of these as the factory: {', '.join(FACTORIES)}."
                )
        return node

    def _packed(self, sequence: Any, path: Path) -> Node | None:
        """A long sequence whose numbers go into tensors. Not among the weights, whose file other tools read."""
        kind, table = type(sequence), self.table
        items = list(sequence) if kind is deque else sequence
        stretches = [] if table.in_weights else list(packing.stretches_in(items))
        if not any(stretch.dtype for stretch in stretches):
            return None
        outer, parts = (table.scan_for_nan, table.spread), []
        for start, stop, dtype in stretches:
            if dtype is None:
                elements = partial(self._elements, items[start:stop], path, start)
                parts.append(elements() if kind is tuple else self.without_counterpart(elements))
                continue
            table.scan_for_nan = False
            table.treat_as(Spread.UNKNOWN, table.spread)
            parts.append(
                {"type": "tensor", "name": table.add(defer_numbers(items, start, stop, dtype), (*path, start))}
            )
            table.scan_for_nan, table.spread = outer
        self.features.add("packed-lists")
        limit = {"maxlen": sequence.maxlen} if kind is deque else {}
        return {"type": "packed", "container": kind.__name__, "items": parts, **limit}

    def _elements(self, items: Iterable[Any], path: Path, start: int = 0) -> list[Node]:
        return [
            item if type(item) is int and abs(item) <= _EXACT_IN_JSON else self.encode(item, (*path, index))
            for index, item in enumerate(items, start)
        ]

    def _leaf(self, value: Any, path: Path) -> Node | None:
        kind = type(value)
        if is_dtensor(value):
            return self._tensor(value, path)
        if kind is bytes or kind is bytearray:
            return {"type": kind.__name__, "data": self._bytes(value, path)}
        if kind is slice:
            return {"type": "slice", "items": self._elements((value.start, value.stop, value.step), path)}
        if kind is datetime and (value.tzinfo is None or type(value.tzinfo) is timezone):
            return {"type": "datetime", "value": value.isoformat(), "fold": value.fold}
        if kind in rng.GENERATOR_KINDS and rng.can_rebuild(value):
            state = self.encode(rng.state_of(value), path)
            return {"type": "generator", "kind": rng.GENERATOR_KINDS[kind], "state": state}
        if kind is nn.UninitializedParameter or kind is nn.UninitializedBuffer:
            return {
                "type": kind.__name__,
                "dtype": values.torch_name(value.dtype),
                "requires_grad": value.requires_grad,
            }
        if isinstance(value, np.dtype) and not value.hasobject:
            return {"type": "numpy.dtype", "dtype": self._numpy_dtype(value, path)}
        if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
            return self._numpy(value, path)
        return values.encode(value)

    def _instance(self, value: Any, path: Path) -> Node | None:
        kind: type = type(value)
        if instances.kind_of(kind) is None:
            return None
        saved = instances.take_apart(value)
        if self._may_be_absent and saved.class_name not in self._allowed:
            self.not_allowed.setdefault(saved.class_name, path)
        if saved.is_opaque:
            check_sharing(saved.state, path)
        self.features.add("instances")
        contents = "state" if saved.is_opaque else "attributes"
        return {"type": "instance", "class": saved.class_name, contents: self.encode(saved.state, path)}

    @cached_property
    def _allowed(self) -> dict[str, type]:
        return instances.allowed_classes()

    def _subclass(self, value: Any, path: Path) -> Node | None:
        """A tensor subclass that wraps plain tensors, as torchao's do. Those are stored like any others."""
        name = instances.name_of(type(value))
        if not (isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__") and name in self._allowed):
            return None
        inner, context = value.__tensor_flatten__()
        self.features.add("tensor-subclasses")
        return {
            "type": "subclass",
            "class": name,
            "inner": self.mapping({key: getattr(value, key).detach() for key in inner}, path),
            "context": self.without_counterpart(lambda: self.encode(context, (*path, "context"))),
            "shape": list(value.shape),
            "stride": list(value.stride()),
            **({"parameter": True} if isinstance(value, nn.Parameter) else {}),
            **({"requires_grad": True} if value.requires_grad else {}),
        }

    def _tensor(self, tensor: Tensor, path: Path) -> Node:
        if tensor.is_meta:
            raise UnsupportedStateError(f"{show(path)} is on the meta device, so it has no values to save")
        if tensor.is_quantized or tensor.is_nested or tensor.layout not in (torch.strided, torch.sparse_coo):
            return self.restricted(tensor, path)
        table = self.table
        outer = table.scan_for_nan, table.spread
        is_subclass = type(tensor) is not Tensor  # asked first, since the other two questions are slow
        if is_parameter := is_subclass and isinstance(tensor, nn.Parameter):
            table.scan_for_nan, table.spread = True, max(table.spread, Spread.REPLICATED)
        node: dict[str, Any]
        if is_subclass and is_dtensor(tensor):
            node = self._shard(tensor, path)
        elif tensor.is_sparse:
            node = {"type": "sparse", "shape": list(tensor.shape), "coalesced": tensor.is_coalesced()}
            indices, elements = torch_private.sparse_parts(tensor)
            node["indices"] = self._dense(indices, (*path, "indices"))
            node["values"] = self._tensor(elements.detach(), (*path, "values"))
        elif tensor.dtype in DTYPE_NAMES:
            node = self._dense(tensor, path)
        else:
            plain = tensor.detach().resolve_conj()
            stored = torch.view_as_real(plain) if plain.is_complex() else plain.view(INTEGERS_BY_SIZE[plain.itemsize])
            node = {"type": "view", "dtype": values.torch_name(tensor.dtype), "of": self._dense(stored, path)}
        table.scan_for_nan, table.spread = outer
        if is_parameter:
            node["parameter"] = True
        if tensor.requires_grad:
            node["requires_grad"] = True
        return node

    def _shard(self, dtensor: Tensor, path: Path) -> dict[str, Any]:
        try:
            if dtensor.dtype not in DTYPE_NAMES:
                raise UnsupportedStateError(f"safetensors has no {dtensor.dtype}")
            local, box = local_part(dtensor)
        except UnsupportedStateError as error:
            raise UnsupportedStateError(f"{show(path)} is a DTensor that cannot be saved: {error}") from None
        if type(local) not in (Tensor, nn.Parameter):
            # Its inner tensors are no boxes of the whole, so it can only come back to this rank.
            self.table.spread = Spread.PER_RANK
            self.features.add("tensor-subclasses")
            layout = {"shape": list(dtensor.shape), "dtype": values.torch_name(dtensor.dtype), "box": box}
            return {"type": "own_shard", **layout, "local": self.encode(local.detach(), path)}
        node = self._dense(local, path, (tuple(dtensor.shape), box))
        node.pop("stride", None)
        self.table.listed[node["name"]].dtensor = dtensor
        return node

    def _dense(self, tensor: Tensor, path: Path, shard_of: Any = None) -> dict[str, Any]:
        if not tensor.untyped_storage().nbytes() and tensor.numel() and (tensor.is_cpu or tensor.is_cuda):
            raise UnsupportedStateError(f"{show(path)} has had its storage freed, so it has no values to save")
        node: dict[str, Any] = {"type": "tensor", "name": self.table.add(tensor, path, shard_of)}
        if not tensor.is_contiguous() and is_dense(tensor.shape, tensor.stride()):
            node["stride"] = tensor.stride()
        if (device := accelerator.device_of(tensor)) is not accelerator.HOST:
            node["device"] = str(device) if self._device_indices else device.type
        return node

    def _bytes(self, data: bytes | bytearray | memoryview, path: Path) -> Node:
        if len(data) <= _INLINE_BYTES:
            return base64.b64encode(data).decode()
        writable = bytearray(data) if isinstance(data, bytes) else data
        return self._dense(torch.frombuffer(writable, dtype=torch.uint8), path)

    def _numpy(self, value: Any, path: Path) -> Node:
        if isinstance(value, np.generic):
            node = {"type": "numpy.scalar", "dtype": self._numpy_dtype(value.dtype, path)}
            return {**node, "data": self._bytes(value.tobytes(), path)}
        if value.dtype.isnative and value.dtype.char in "?bBhHiIlLqefdFD" and value.size:
            strides_fit = all(step >= 0 and step % value.itemsize == 0 for step in value.strides)
            array = value if strides_fit and value.flags.writeable and value.flags.aligned else value.copy()
            return {"type": "numpy.array", "of": self._tensor(torch.from_numpy(array), path)}
        node = {"type": "numpy.raw", "dtype": self._numpy_dtype(value.dtype, path), "shape": list(value.shape)}
        return {**node, "data": self._bytes(value.tobytes(), path)}

    def _numpy_dtype(self, dtype: Any, path: Path) -> Node:
        description = dtype.descr if dtype.names is not None else dtype.str
        if np.lib.format.descr_to_dtype(description) != dtype:  # type: ignore[no-untyped-call,unused-ignore]
            raise UnsupportedStateError(f"{show(path)} has the NumPy dtype {dtype}, which cannot be stored")
        return self.encode(description, path)

    def restricted(self, value: Any, path: Path) -> Node:
        for inner, leaf in leaves(value, path):
            if is_dtensor(leaf) or parallelism.is_old_shard(leaf):
                raise UnsupportedStateError(
                    f"{show(inner)} is a shard that cannot be placed: use a DTensor, in a plain dict, list or tuple"
                )
        data = restricted.dump(value, path)
        for inner, leaf in leaves(value, path):
            if (
                isinstance(leaf, Tensor)
                and (self.table.scan_for_nan or isinstance(leaf, nn.Parameter))
                and _has_nan(leaf)
            ):
                self.with_nan.append(show(inner))
        # The bytes name the tensors' devices, so ranks with equal values need not have equal bytes.
        outer = self.table.spread
        self.table.spread = Spread.BUFFER if outer is Spread.REPLICATED else outer
        node = {"type": "restricted", "class": instances.name_of(type(value)), "data": self._bytes(data, path)}
        self.table.spread = outer
        return node


def _has_nan(tensor: Tensor) -> bool:
    if tensor.is_quantized or tensor.is_meta:
        return False
    if tensor.is_nested:
        return any(map(_has_nan, tensor.unbind()))
    compressed = tensor.layout not in (torch.strided, torch.sparse_coo)
    try:
        return bool((tensor.values() if compressed else tensor).detach().isnan().any())
    except (NotImplementedError, RuntimeError):  # a subclass for packed integers, with few operators
        return False
