"""Tree nodes and named tensors back to plain data."""

import base64
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ckptkit.errors import FormatError, UnsupportedStateError
from ckptkit.run.formats.tree import Node
from ckptkit.state import instances, packing, restricted, rng, values
from ckptkit.state.encode import COLLECTIONS, FACTORIES, MAPPINGS
from ckptkit.state.instances import SavedInstance
from ckptkit.state.walk import NAMESPACES, SCALARS, Path, SavedObject, holds_only_scalars, show
from ckptkit.storage.thread_locks import cached_property

MapLocation = Callable[[Any, str], Any] | torch.device | str | dict[str, str] | None

_MALFORMED = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class Decoder:
    """Rebuilds values from their nodes. `tensors` may be stand-ins on the meta device.

    keep_objects: mark what came from a `state_dict()` as a `SavedObject`, leave instances without their class,
    and leave long lists packed.
    live_classes: gives the classes of a live state by name, which may be used beside the allowed ones.
    """

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        *,
        map_location: MapLocation = "cpu",
        keep_objects: bool = False,
        live_classes: Callable[[], Mapping[str, type]] = dict,
    ) -> None:
        self.origins: dict[int, tuple[Any, Node]] = {}
        """By id, each tensor or array that was made from a stored one, and that one's node."""
        self._tensors = tensors
        self._map_location = map_location
        self._keep_objects, self._live_classes, self._is_in_key = keep_objects, live_classes, False
        self._made: dict[Any, Tensor] = {}
        self._by_type: dict[str, Callable[[Any, Path], Any]] = {
            **dict.fromkeys(MAPPINGS, self._mapping),
            **dict.fromkeys(COLLECTIONS, self._collection),
            **dict.fromkeys(("tensor", "view", "sparse"), self._tensor),
            **dict.fromkeys(("numpy.dtype", "numpy.scalar", "numpy.array", "numpy.raw"), self._numpy),
            **{kind.__name__: self._namespace for kind in NAMESPACES},
            **dict.fromkeys(("UninitializedParameter", "UninitializedBuffer"), self._uninitialized),
            "object": self._object,
            "instance": self._instance,
            "packed": self._packed,
            "subclass": self._subclass,
            "own_shard": self._own_shard,
            "bytes": lambda node, path: self._bytes(node["data"]),
            "bytearray": lambda node, path: bytearray(self._bytes(node["data"])),
            "slice": lambda node, path: slice(*self._decode(node["items"], path)),
            "datetime": lambda node, path: datetime.fromisoformat(node["value"]).replace(fold=node["fold"]),
            "generator": self._generator,
            "restricted": lambda node, path: restricted.load(self._bytes(node["data"]), path, self._map_location),
        }

    def decode_entries(self, nodes: Mapping[str, Node]) -> dict[str, Any]:
        return {name: self.decode(node, (name,)) for name, node in nodes.items()}

    def decode(self, node: Node, path: Path) -> Any:
        try:
            return self._decode(node, path)
        except _DeviceError as error:
            raise error.args[0] from None
        except _MALFORMED as error:
            raise FormatError(f"{show(path)} cannot be rebuilt from the checkpoint: {error!r}") from error

    def _decode(self, node: Node, path: Path) -> Any:
        if type(node) is dict:
            if decode := self._by_type.get(node["type"]):
                return decode(node, path)
            return values.DECODERS[node["type"]](node["value"])
        if type(node) is list:
            return [item if type(item) in SCALARS else self._decode(item, (*path, i)) for i, item in enumerate(node)]
        return node

    def _object(self, node: Any, path: Path) -> Any:
        state = self._decode(node["state"], path)
        if not self._keep_objects:
            return state
        return SavedObject(state, dict(node["about"]), self._decode(node.get("gradients"), path))

    @cached_property
    def classes(self) -> dict[str, type]:
        """The only classes that a checkpoint can name."""
        return {**instances.allowed_classes(), **self._live_classes()}

    def _instance(self, node: Any, path: Path) -> Any:
        is_opaque = "state" in node
        state = self._whole(node["state"], path) if is_opaque else self._mapping(node["attributes"], path)
        saved = SavedInstance(node["class"], state, is_opaque)
        if self._keep_objects and not self._is_in_key:
            return saved
        if (cls := self.classes.get(saved.class_name)) is not None and instances.kind_of(cls):
            return instances.build(cls, saved)
        if self._keep_objects:
            raise UnsupportedStateError(not_allowed(show(path), saved.class_name))
        if self._is_in_key:  # a dict can't be one
            return state["name"] if is_opaque else tuple(instances.as_plain(saved).values())
        return instances.as_plain(saved)

    def _whole(self, node: Node, path: Path, *, as_key: bool = False) -> Any:
        """Decode a value whose parts nobody matches, so that the instances in it get their classes at once."""
        outer, self._is_in_key = self._is_in_key, as_key or self._keep_objects
        value = self._decode(node, path)
        self._is_in_key = outer
        return value

    def _subclass(self, node: Any, path: Path) -> Any:
        cls: Any = instances.allowed_classes().get(node["class"])
        if not hasattr(cls, "__tensor_unflatten__"):
            raise UnsupportedStateError(not_allowed(show(path), node["class"]))
        inner, context = self._mapping(node["inner"], path), self._whole(node["context"], path)
        tensor = cls.__tensor_unflatten__(inner, context, torch.Size(node["shape"]), tuple(node["stride"]))
        return self._with_flags(tensor, node)

    def _own_shard(self, node: Any, path: Path) -> Any:
        local = self._decode(node["local"], path)
        if not self._keep_objects:
            return local
        stand_in = torch.empty(node["shape"], dtype=values.torch_constant(node["dtype"], torch.dtype), device="meta")
        self.origins[id(stand_in)] = stand_in, {"own_shard": local, "box": node["box"], "path": path}
        return stand_in

    def _generator(self, node: Any, path: Path) -> Any:
        """A generator of a device that this machine lacks stays its plain state."""
        state = Decoder(self._tensors).decode(node["state"], path)  # on the CPU, whatever `map_location` says
        if (generator := rng.rebuild(node["kind"], state)) is not None:
            return generator
        return SavedObject(state, {"class": f"generator on {state['device']}"}) if self._keep_objects else state

    def _mapping(self, node: Any, path: Path) -> Any:
        result: Any = MAPPINGS[node["type"]]()
        pairs = (
            node["map"].items() if "map" in node else ((self._whole(k, path, as_key=True), v) for k, v in node["pairs"])
        )
        for key, item in pairs:
            result[key] = self._decode(item, (*path, key))
        if isinstance(result, OrderedDict) and "attributes" in node:
            vars(result).update(self._mapping(node["attributes"], path))
            if any(hasattr(OrderedDict, name) for name in vars(result)):
                raise ValueError("an attribute hides a method")
        if isinstance(result, defaultdict) and "factory" in node:
            result.default_factory = FACTORIES[node["factory"]]
        return result

    def _collection(self, node: Any, path: Path) -> Any:
        is_set = node["type"] in ("set", "frozenset")
        if type(nodes := node["items"]) is not list:
            raise TypeError("its items are no list")
        items = self._whole(nodes, path, as_key=True) if is_set else self._decode(nodes, path)
        return deque(items, node["maxlen"]) if node["type"] == "deque" else COLLECTIONS[node["type"]](items)

    def _packed(self, node: Any, path: Path) -> Any:
        parts = [
            self._decode(part, path) if type(part) is list else self._tensors[part["name"]] for part in node["items"]
        ]
        if not all(
            type(part) is list or (part.dim() == 1 and part.dtype in (torch.float64, torch.int64)) for part in parts
        ):
            raise ValueError("a packed list holds a tensor that is no vector of numbers")
        is_plain = all(holds_only_scalars(part) for part in parts if type(part) is list)
        packed, kind = packing.PackedList(parts), node["container"]
        parts.clear()
        if kind == "list" and is_plain and self._keep_objects and not self._is_in_key:
            return packed
        items = packed.unpack_into([])
        return deque(items, node["maxlen"]) if kind == "deque" else items if kind == "list" else tuple(items)

    def _namespace(self, node: Any, path: Path) -> Any:
        namespace = next(kind for kind in NAMESPACES if kind.__name__ == node["type"])()
        vars(namespace).update(self._mapping(node["attributes"], path))
        return namespace

    def _uninitialized(self, node: Any, path: Path) -> Any:
        kind: Any = nn.UninitializedParameter if node["type"] == "UninitializedParameter" else nn.UninitializedBuffer
        return kind(node["requires_grad"], device="cpu", dtype=values.torch_constant(node["dtype"], torch.dtype))

    def _tensor(self, node: Any, path: Path) -> Tensor:
        if node["type"] == "sparse":
            indices, data = self._tensor(node["indices"], path), self._tensor(node["values"], path)
            # Checked, since indices out of range would make later operations write out of bounds.
            tensor = torch.sparse_coo_tensor(
                indices, data, node["shape"], device=data.device, check_invariants=True, is_coalesced=node["coalesced"]
            )
        else:
            stored = node["of"] if node["type"] == "view" else node
            key = (stored["name"], node.get("dtype"), "parameter" in node, "requires_grad" in node)
            if key not in self._made:  # tied tensors come back as one
                self._made[key] = self._with_flags(self._reinterpret(self._placed(stored), node), node)
                self.origins[id(self._made[key])] = self._made[key], stored
            return self._made[key]
        return self._with_flags(tensor, node)

    @staticmethod
    def _reinterpret(tensor: Tensor, node: Any) -> Tensor:
        if node["type"] != "view":
            return tensor
        dtype = values.torch_constant(node["dtype"], torch.dtype)
        return (torch.view_as_complex(tensor) if dtype.is_complex else tensor.view(dtype)).detach()

    @staticmethod
    def _with_flags(tensor: Tensor, node: Any) -> Tensor:
        if "parameter" in node:
            return nn.Parameter(tensor, requires_grad="requires_grad" in node)
        return tensor.detach().requires_grad_() if "requires_grad" in node else tensor

    def _placed(self, node: Any) -> Tensor:
        tensor, where, saved_on = self._tensors[node["name"]], self._map_location, node.get("device", "cpu")
        if where == "cpu":
            return tensor
        try:
            if callable(where):
                storage = where(tensor.untyped_storage(), saved_on)
                if storage is not None:
                    moved = torch.empty(0, dtype=tensor.dtype, device=storage.device)
                    return moved.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
                where = None
            return tensor.to(where.get(saved_on, saved_on) if isinstance(where, dict) else where or saved_on)
        except Exception as error:
            raise _DeviceError(error) from error

    def _bytes(self, node: Node) -> bytes:
        if isinstance(node, str):
            return base64.b64decode(node, validate=True)
        return self._tensors[node["name"]].numpy().tobytes()

    def _array(self, node: Any, path: Path) -> Any:
        stored = self._tensors[node["name"]] if node["type"] == "tensor" else Decoder(self._tensors)._tensor(node, path)
        if not stored.is_meta:
            return stored.numpy()
        stand_in = np.broadcast_to(torch.empty((), dtype=stored.dtype, device="cpu").numpy(), stored.shape)
        self.origins[id(stand_in)] = stand_in, {**node, "stand_in": stored}
        return stand_in

    def _numpy(self, node: Any, path: Path) -> Any:
        if node["type"] == "numpy.array":
            return self._array(node["of"], path)
        dtype = np.lib.format.descr_to_dtype(self._decode(node["dtype"], path))  # type: ignore[no-untyped-call,unused-ignore]
        if dtype.hasobject:  # its bytes would be taken for pointers
            raise ValueError("an array of objects")
        if node["type"] == "numpy.dtype":
            return dtype
        array = np.ndarray(node.get("shape", ()), dtype, bytearray(self._bytes(node["data"])))
        return array[()] if node["type"] == "numpy.scalar" else array


def not_allowed(where: str, class_name: str) -> str:
    return (
        f"{where} was saved as a {class_name}, and no live value has that class. Import it, and allow it here too "
        "with torch.serialization.add_safe_globals."
    )


class _DeviceError(Exception):
    """Carries a failure of `map_location` past the handler for malformed trees."""
