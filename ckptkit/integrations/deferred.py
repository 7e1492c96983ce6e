"""A framework's large files in a background save: their tensors are copied now, and a thread writes them."""

import io
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any, cast

import torch
from torch import Tensor, nn

from ckptkit.engine.tensors import host
from ckptkit.engine.tensors.staging import Staging
from ckptkit.engine.tensors.write import TensorFile
from ckptkit.errors import warn
from ckptkit.ranks import Collective
from ckptkit.run.formats import checksums
from ckptkit.state.devices.memory import DTYPE_NAMES
from ckptkit.state.walk import leaves
from ckptkit.storage import Writer
from ckptkit.storage.local import LocalStorage
from ckptkit.storage.progress import Meter
from ckptkit.storage.streams import write_stream


@dataclass(frozen=True)
class DeferredFile:
    """All of a file but its tensors, which it knows by their numbers."""

    path: str
    pickled: bytes | None = None
    """For a torch file. The other fields are for safetensors."""
    numbers: dict[str, int] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)

    def write(self, tensors: Sequence[Tensor], meter: Meter, *, is_hashed: bool = False) -> list[str]:
        """With `is_hashed`, it returns the checksums of the file's blocks."""
        if self.pickled is None:
            named = {name: tensors[number] for name, number in self.numbers.items()}
            return list(TensorFile(named, (), self.metadata).write(LocalStorage(), self.path, meter))
        value = _Unpickler(io.BytesIO(self.pickled), tensors).load()
        with LocalStorage().create(self.path) as writer:
            metered = _Metered(writer, meter, is_hashed)
            with write_stream(metered) as stream:
                torch.save(value, cast(IO[bytes], stream))
        return [checksum for _, checksum in sorted(metered.checksums.items())]


@dataclass(frozen=True)
class Snapshot:
    """Files that a thread can write while training goes on."""

    files: Sequence[DeferredFile] = ()
    tensors: Sequence[Tensor] = ()
    """The copies, by their numbers."""

    def write(self, call: Collective, meter: Meter) -> None:
        for file in self.files:
            file.write(self.tensors, meter)


class DeferredWrites:
    """Takes the place of `torch.save` and of safetensors' `save_file`. Nothing may change before `snapshot`."""

    def __init__(self) -> None:
        self._staging = Staging()
        self._has_warned = False
        self._tensors: list[Tensor] = []
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._files: list[DeferredFile] = []

    def prepare(self, size: int) -> None:
        self._staging.prepare(size, host.free_memory())

    def torch_save(self, value: Any, path: str) -> None:
        pickled = io.BytesIO()
        _Pickler(pickled, self.include).dump(value)
        self._add(DeferredFile(path, pickled.getvalue()))

    def save_file(self, tensors: Mapping[str, Tensor], path: str, metadata: Mapping[str, str] | None) -> None:
        numbers = {name: self.include(tensor) for name, tensor in tensors.items()}
        self._add(DeferredFile(path, None, numbers, dict(metadata or {})))

    def include(self, tensor: Tensor) -> int:
        """Have the snapshot copy a tensor, and return its number. Tied tensors have one, so that they stay tied."""
        if (key := _identity(tensor)) not in self._numbers:
            self._numbers[key] = len(self._tensors)
            self._tensors.append(tensor.detach())
        return self._numbers[key]

    def number_of(self, tensor: Tensor) -> int | None:
        """None for a tensor that is not included."""
        return self._numbers.get(_identity(tensor))

    def snapshot(self) -> Snapshot:
        """Copy the tensors into the reused host buffer. If that can't be had, the files are written now."""
        tensors, files = self._tensors, self._files
        self.forget()
        copies = self._staging.copy(tensors, host.free_memory()) if tensors else []
        if copies is not None:
            return Snapshot(files, [_with_own_storage(each) for each in copies])
        if not self._has_warned:
            self._has_warned = True
            warn("host memory cannot hold a copy of the state, so its files are written in the foreground until it can")
        for file in files:
            file.write(tensors, Meter())
        return Snapshot()

    def forget(self) -> None:
        self._tensors, self._numbers, self._files = [], {}, []

    def release(self) -> None:
        self.forget()
        self._staging.release()

    def _add(self, file: DeferredFile) -> None:
        os.close(os.open(file.path, os.O_CREAT | os.O_WRONLY, 0o666))  # the framework may look for it
        self._files.append(file)


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def can_defer(value: Any) -> bool:
    """Whether a value is a tensor whose bytes are all there is to it."""
    if type(value) not in (Tensor, nn.Parameter) or value.layout is not torch.strided or value.is_nested:
        return False
    return value.dtype in DTYPE_NAMES and not (value.is_meta or value.is_conj() or value.is_neg() or vars(value))


def tensors_of(optimizer: Any) -> list[Tensor]:
    """Those of an optimizer's state, in the order of its parameters."""
    states = [optimizer.state.get(each, {}) for group in optimizer.param_groups for each in group["params"]]
    return [leaf for _, leaf in leaves(states) if isinstance(leaf, Tensor)]


class _Pickler(pickle.Pickler):
    """Freezes all that is no plain tensor, and leaves a number for each that is."""

    def __init__(self, file: io.BytesIO, number_of: Callable[[Tensor], int]) -> None:
        super().__init__(file)
        self._number_of = number_of

    def reducer_override(self, value: Any) -> Any:
        if not can_defer(value):
            return NotImplemented
        return _copied, (self._number_of(value), type(value) is nn.Parameter, value.requires_grad)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tensors: Sequence[Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def find_class(self, module: str, name: str) -> Any:
        is_ours = (module, name) == (__name__, _copied.__name__)
        return partial(_copied, tensors=self._tensors) if is_ours else super().find_class(module, name)


def _copied(number: int, is_parameter: bool, requires_grad: bool, *, tensors: Sequence[Tensor]) -> Tensor:
    tensor = tensors[number].detach()
    return nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


def _with_own_storage(copy: Tensor) -> Tensor:
    """The same memory. `torch.save` writes a tensor's whole storage, which for a copy is the whole buffer."""
    if not copy.numel():
        return torch.empty_like(copy)
    return torch.from_numpy(copy.reshape(-1).view(torch.uint8).numpy()).view(copy.dtype).view(copy.shape)


class _Metered:
    """A writer that reports its progress, so that other ranks wait for it and Ctrl-C can stop it."""

    def __init__(self, writer: Writer, meter: Meter, is_hashed: bool) -> None:
        self.threads, self.checksums = writer.threads, dict[int, str]()
        self._writer, self._meter, self._is_hashed = writer, meter, is_hashed

    def write_block(self, offset: int, data: memoryview) -> None:
        if self._is_hashed:
            self.checksums[offset] = checksums.describe(data)
        self._writer.write_block(offset, data)
        self._meter.advance(len(data))
