"""Building real values from the tree of another tool's checkpoint."""

import io
import pickle
import warnings
from argparse import Namespace
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ckptkit.errors import UnsupportedStateError
from ckptkit.readers.tools.lazy_tree import LazyTensor, NumpyValue, Opaque, OpaqueModule, PickleAddress, StridedTensor
from ckptkit.state.devices.lazy import read_tensor
from ckptkit.storage import Reader
from ckptkit.storage.streams import ReadStream


class NeedsCodeError(UnsupportedStateError):
    """A value can be built only by running its pickle, or its pickle failed when it was run."""


class ValueBuilder:
    """Builds tensors and plain data itself. For any other value it has torch load the file that holds it.

    make_tensor: gives the tensor for a lazy one. By default it is read.
    trust: whether torch may run any code. Otherwise its restricted loader is used.
    """

    def __init__(self, make_tensor: Callable[[LazyTensor], Tensor] = read_tensor, *, trust: bool = False) -> None:
        self._make_tensor, self._trust = make_tensor, trust
        self._tensors: dict[object, Tensor] = {}
        self._built: dict[int, tuple[Any, Any]] = {}
        self._loaded: dict[Reader, Any] = {}

    def build(self, node: Any) -> Any:
        """The value of a node. A node that stands in several places gives the same object each time."""
        if not isinstance(node, dict | list | tuple | LazyTensor | NumpyValue | Opaque):
            return node
        if id(node) not in self._built:
            self._built[id(node)] = self._build_new(node), node  # the node is kept so that its id stays its own
        return self._built[id(node)][0]

    def _build_new(self, node: Any) -> Any:
        if isinstance(node, LazyTensor):
            return self._tensor(node)
        if isinstance(node, list | tuple):
            return type(node)(map(self.build, node))
        if isinstance(node, dict):
            built = type(node)()
            for key, child in node.items():
                built[key] = self.build(child)
            if hasattr(node, "_metadata"):
                vars(built)["_metadata"] = self.build(node._metadata)
            return built
        if isinstance(node, NumpyValue):
            array = np.frombuffer(node.data, node.dtype).reshape(node.shape, order="F" if node.is_fortran else "C")
            return array[()] if node.is_scalar else array.copy(order="K")
        if isinstance(node, OpaqueModule) and not self._trust:
            return OrderedDict((key, self.build(child)) for key, child in node.children.items())
        if node.type == "argparse.Namespace" and all(type(key) is str for key in node.children):
            return Namespace(**{key: self.build(child) for key, child in node.children.items()})
        if node.origin is None:
            raise UnsupportedStateError(f"it has a value of type {node.type} that torch.save did not write")
        return self.load(node.origin)

    def _tensor(self, node: LazyTensor) -> Tensor:
        stored = node if isinstance(node, StridedTensor) else None
        if stored and stored.origin:
            try:
                return self.load(stored.origin)  # type: ignore[no-any-return]
            except NeedsCodeError:
                pass  # its class is not allowed here, but its values are plain
        if node.identity not in self._tensors:
            self._tensors[node.identity] = self._make_tensor(node)
        tensor = self._tensors[node.identity]
        requires_grad = bool(stored and stored.requires_grad and (tensor.is_floating_point() or tensor.is_complex()))
        if stored and stored.is_parameter:
            return nn.Parameter(tensor, requires_grad)
        return tensor.detach().requires_grad_() if requires_grad else tensor

    def load(self, origin: PickleAddress) -> Any:
        """The value as torch.load gives it. Each file is loaded once, and whole."""
        if origin.reader not in self._loaded:
            try:
                self._loaded[origin.reader] = _load(origin.reader, self._trust)
            except NeedsCodeError as error:
                self._loaded[origin.reader] = error
        if isinstance(value := self._loaded[origin.reader], NeedsCodeError):
            raise value
        try:
            for key in origin.keys:
                value = _child(value, key)
        except (LookupError, AttributeError, TypeError):
            raise NeedsCodeError(f"{'.'.join(map(str, origin.keys))} is part of an object of another form") from None
        return value


def _child(value: Any, key: Any) -> Any:
    if isinstance(value, nn.Module):
        return value.state_dict(keep_vars=True)[key]
    is_attribute = not isinstance(value, dict | list | tuple) or (key == "_metadata" and key not in value)
    return getattr(value, key) if is_attribute else value[key]


def _load(reader: Reader, trust: bool) -> Any:
    stream = ReadStream(reader)
    try:
        with torch.serialization.safe_globals(_harmless_globals()), warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # about protocols and storages that the caller never chose
            return torch.load(io.BufferedReader(stream), "cpu", weights_only=not trust, mmap=False)
    except MemoryError:
        raise UnsupportedStateError("torch's loader needs more memory than there is for one of the values") from None
    except Exception as error:  # a pickle can raise anything
        if stream.failure:
            raise stream.failure from None
        raise NeedsCodeError(_cause(error)) from None


def _cause(error: Exception) -> str:
    """Why torch's loader failed, without its advice of weights_only=False, which the caller may be unable to pass."""
    text = str(error)
    if isinstance(error, pickle.UnpicklingError) and "GLOBAL " in text:
        return f"{text.partition('GLOBAL ')[2].split()[0]} is not an allowed global"
    return text.rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0] or type(error).__name__


def _harmless_globals() -> list[Any]:
    """Plain data that training checkpoints often hold, and that torch's restricted loader does not know."""
    rebuilders = np.zeros(1).__reduce__()[0], np.float64(0).__reduce__()[0]
    older_names = [(function, f"numpy.core.multiarray.{function.__name__}") for function in rebuilders]  # type: ignore[union-attr]
    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefdFD"}
    harmless = [Namespace, defaultdict, np.ndarray, np.dtype, *dtypes, *rebuilders, *older_names]
    # On leaving, safe_globals also takes away what the program itself had allowed.
    allowed = torch.serialization.get_safe_globals()
    return [each for each in harmless if each not in allowed]
