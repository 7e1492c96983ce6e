"""The entries of another tool's checkpoint as a state that `import` can save."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ckptkit.errors import StateMismatchError, UnsupportedStateError
from ckptkit.readers.tools import recorded_steps
from ckptkit.readers.tools.interface import Format
from ckptkit.readers.tools.lazy_tree import (
    LazyTensor,
    OpaqueModule,
    PickleAddress,
    StridedTensor,
    check_expansion,
    is_tensor,
    tensors_in,
)
from ckptkit.readers.tools.saved_weights import is_extra_state
from ckptkit.state.capture import Captured
from ckptkit.state.devices.deferred import Deferrer, is_row_major
from ckptkit.state.devices.lazy import check_growth, read_tensor, torch_dtype
from ckptkit.state.devices.memory import DTYPE_NAMES
from ckptkit.storage import Reader
from ckptkit.weights.value_builder import NeedsCodeError, ValueBuilder

_LARGEST_READ_AT_ONCE = 256


class ForeignState:
    """The `entries` of a checked checkpoint, and the `position` that it records. A bare state dict becomes "model".

    Larger tensors are not read until they are written, so that few are in memory at a time. A state holds plain
    tensors only, so each of those is an empty stand-in until `bind` exchanges it.
    """

    def __init__(self, found: Format, *, trust: bool) -> None:
        self._path, self._trust = found.place.path, trust
        self._values = ValueBuilder(self._make_tensor, trust=trust)
        self._stand_ins: dict[int, LazyTensor] = {}
        whole_file = found.torch_reader() if trust else None
        self._is_built = whole_file is not None
        with self._explaining():
            root = self._open(found) if whole_file is None else self._load(whole_file)
        if _is_model(root):
            root = {"model": root}
        if not isinstance(root, Mapping):
            raise StateMismatchError(f"{self._path} holds a {type(root).__name__}, not a dict of entries")
        if odd := [name for name in root if type(name) is not str]:
            raise StateMismatchError(f"{self._path} has the key {odd[0]!r:.80}, and the names in a state are strings")
        self.entries = dict(root)

    def build(self, entries: dict[str, Any]) -> dict[str, Any]:
        """The values of some of the `entries`, under any names."""
        if self._is_built:
            return entries
        check_expansion(entries, max_nodes=float("inf"))
        check_growth(tensor for tensor in tensors_in(entries) if isinstance(tensor, LazyTensor))
        built = {}
        for name, node in entries.items():
            with self._explaining(name):
                built[name] = self._values.build(node)
        return built

    def bind(self, captured: Captured) -> None:
        """Exchange each stand-in among the captured tensors for one that reads its values from the file."""
        deferrer = Deferrer()
        for listed in captured.tensors.values():
            if source := self._stand_ins.get(listed.tensor.data_ptr()):
                listed.tensor = deferrer.defer(source)

    def _make_tensor(self, source: LazyTensor) -> Tensor:
        dtype = torch_dtype(source)
        has_own_layout = isinstance(source, StridedTensor) and not is_row_major(source)
        if source.nbytes <= _LARGEST_READ_AT_ONCE or dtype not in DTYPE_NAMES or has_own_layout:
            return read_tensor(source)
        stand_in = torch.empty(1, dtype=dtype, device="cpu").expand(source.shape)
        self._stand_ins[stand_in.data_ptr()] = source
        return stand_in

    def _open(self, found: Format) -> Any:
        tree = found.open()
        if tree.why_no_weights:
            raise UnsupportedStateError(f"{self._path} {tree.why_no_weights}")
        self.position, root = tree.position, found.open_state(tree)
        if isinstance(root, dict | OpaqueModule):
            return root
        self._is_built = True  # it may be a mapping of a class that torch's restricted loader knows
        return self._values.build(root)

    def _load(self, file: Reader) -> Any:
        root = self._values.load(PickleAddress(file, ()))
        counters = (
            {key: value for key, value in root.items() if key in recorded_steps.KEYS} if isinstance(root, dict) else {}
        )
        self.position = recorded_steps.position_in({key: _as_number(value) for key, value in counters.items()})
        return root

    @contextmanager
    def _explaining(self, entry: str | None = None) -> Iterator[None]:
        try:
            yield
        except NeedsCodeError as error:
            what = self._path if entry is None else f"the entry {entry!r} of {self._path}"
            if self._trust:
                raise UnsupportedStateError(f"{what} cannot be loaded here ({error})") from None
            advice = "If you trust it to run code, pass --trust" + ("." if entry is None else "; or --drop that entry.")
            raise UnsupportedStateError(f"{what} cannot be loaded safely ({error}). {advice}") from None


def _is_model(root: Any) -> bool:
    """Whether the top level is a module or its state dict, and not a dict of entries."""
    if isinstance(root, nn.Module | OpaqueModule) or (isinstance(root, dict) and hasattr(root, "_metadata")):
        return True
    values = [value for key, value in root.items() if not is_extra_state(key)] if isinstance(root, Mapping) else []
    return bool(values) and all(is_tensor(value) or torch.is_tensor(value) for value in values)


def _as_number(value: Any) -> Any:
    """A scalar of torch's or NumPy's as a Python number, and any other value as it is."""
    return value.item() if getattr(value, "shape", None) in ((), (1,)) else value
