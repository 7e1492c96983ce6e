"""A framework's large files in a background save: their tensors are copied now, and a thread writes them."""

import io
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import IO, Any, cast

import torch
from torch import Tensor, nn

from ckptkit.engine.tensors import host
from ckptkit.engine.tensors.staging import Staging
from ckptkit.engine.tensors.write import TensorFile
from ckptkit.errors import warn
from ckptkit.state.devices.memory import DTYPE_NAMES
from ckptkit.state.files import Unwritten
from ckptkit.storage import Writer
from ckptkit.storage.local import LocalStorage
from ckptkit.storage.progress import Meter
from ckptkit.storage.streams import write_stream

_Write = Callable[[Sequence[Tensor], Meter], None]


class DeferredWrites:
    """Takes the place of `torch.save` and of safetensors' `save_file`. Nothing may change before `snapshot`."""

    def __init__(self) -> None:
        self._staging = Staging()
        self._has_warned = False
        self._tensors: list[Tensor] = []
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._writes: list[_Write] = []

    def prepare(self, size: int) -> None:
        self._staging.prepare(size, host.free_memory())

    def torch_save(self, value: Any, path: str) -> None:
        pickled = io.BytesIO()
        _Pickler(pickled, self._number_of).dump(value)
        self._add(path, partial(_write_torch_file, pickled, path))

    def save_file(self, tensors: Mapping[str, Tensor], path: str, metadata: Mapping[str, str] | None) -> None:
        numbers = {name: self._number_of(tensor) for name, tensor in tensors.items()}
        self._add(path, partial(_write_safetensors, numbers, path, dict(metadata or {})))

    def snapshot(self) -> Unwritten | None:
        """Copy the tensors into the reused host buffer. If that can't be had, the files are written now."""
        tensors, writes = self._tensors, self._writes
        self.forget()

        def write(tensors: Sequence[Tensor], meter: Meter) -> None:
            for each in writes:
                each(tensors, meter)

        if not writes:
            return None
        if (copies := self._staging.copy(tensors, host.free_memory())) is not None:
            return Unwritten(partial(write, [_with_own_storage(each) for each in copies]))
        if not self._has_warned:
            self._has_warned = True
            warn("host memory cannot hold a copy of the state, so its files are written in the foreground until it can")
        write(tensors, Meter())
        return None

    def forget(self) -> None:
        self._tensors, self._numbers, self._writes = [], {}, []

    def release(self) -> None:
        self.forget()
        self._staging.release()

    def _add(self, path: str, write: _Write) -> None:
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o666))  # the framework may look for it
        self._writes.append(write)

    def _number_of(self, tensor: Tensor) -> int:
        """Tied tensors have one number, so that they stay tied."""
        key = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if key not in self._numbers:
            self._numbers[key] = len(self._tensors)
            self._tensors.append(tensor.detach())
        return self._numbers[key]


def can_defer(value: Any) -> bool:
    """Whether a value is a tensor whose bytes are all there is to it."""
    if type(value) not in (Tensor, nn.Parameter) or value.layout is not torch.strided or value.is_nested:
        return False
    return value.dtype in DTYPE_NAMES and not (value.is_meta or value.is_conj() or value.is_neg() or vars(value))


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


def _write_torch_file(pickled: io.BytesIO, path: str, tensors: Sequence[Tensor], meter: Meter) -> None:
    pickled.seek(0)
    with LocalStorage().create(path) as writer, write_stream(_Metered(writer, meter)) as stream:
        torch.save(_Unpickler(pickled, tensors).load(), cast(IO[bytes], stream))


def _write_safetensors(
    numbers: dict[str, int], path: str, metadata: dict[str, str], tensors: Sequence[Tensor], meter: Meter
) -> None:
    TensorFile({name: tensors[number] for name, number in numbers.items()}, (), metadata).write(
        LocalStorage(), path, meter
    )


class _Metered:
    """A writer that reports its progress, so that other ranks wait for it and Ctrl-C can stop it."""

    def __init__(self, writer: Writer, meter: Meter) -> None:
        self.threads, self._writer, self._meter = writer.threads, writer, meter

    def write_block(self, offset: int, data: memoryview) -> None:
        self._writer.write_block(offset, data)
        self._meter.advance(len(data))
