"""The data loaders that Accelerate's `prepare` and Fabric's `setup_dataloaders` return."""

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

from ckptkit.state.libraries import is_instance, loaded_class

_ACCELERATE = "accelerate.data_loader"
_FABRICS = ("lightning.fabric", "lightning_fabric")

_unsplit: weakref.WeakSet[object] = weakref.WeakSet()


class Framework:
    """What a framework does around its DataLoader. This class is for a loader that no framework has touched."""

    def __init__(self, loader: Any) -> None:
        self.prepared = self.loader = loader

    def common_seed(self, seed: int) -> int:
        """The seed that the ranks must share so that their parts of the data don't overlap."""
        return seed

    @contextmanager
    def epoch(self) -> Iterator[None]:
        yield

    def deliver(self, batch: Any, is_last: bool) -> Any:
        """The batch as the framework would hand it out."""
        return batch


class _Accelerate(Framework):
    def __init__(self, prepared: Any) -> None:
        self.prepared, self.loader = prepared, prepared.base_dataloader

    def common_seed(self, seed: int) -> int:
        return int(sys.modules["accelerate.utils"].broadcast_object_list([seed])[0])

    @contextmanager
    def epoch(self) -> Iterator[None]:
        """Tell the framework of an epoch in progress.

        `accumulate` and `gather_for_metrics` ask the loader in use whether its epoch is ending.
        """
        self.prepared.begin()
        try:
            yield
        finally:
            self.prepared.end()

    def deliver(self, batch: Any, is_last: bool) -> Any:
        prepared = self.prepared
        prepared.end_of_dataloader = is_last
        if prepared.device is None:
            return batch
        non_blocking = getattr(prepared, "_non_blocking", False)
        return sys.modules["accelerate.utils"].send_to_device(batch, prepared.device, non_blocking=non_blocking)


class _Fabric(Framework):
    def __init__(self, prepared: Any, package: str) -> None:
        self.prepared, self.loader, self._package = prepared, prepared._dataloader, package

    def deliver(self, batch: Any, is_last: bool) -> Any:
        device, library = self.prepared.device, sys.modules[f"{self._package}.utilities"]
        return batch if device is None else library.move_data_to_device(batch, device)


def framework_of(loader: Any) -> Framework:
    if is_instance(loader, _ACCELERATE, "DataLoaderDispatcher") or getattr(loader, "skip_batches", None):
        raise TypeError(
            "ResumableLoader can't follow Accelerate's dispatch_batches or skip_first_batches: leave them out. For a "
            "stream, that takes Accelerator(dataloader_config=DataLoaderConfiguration(dispatch_batches=False))"
        )
    return _find(loader)


def plain_loader(value: Any) -> Any:
    """The DataLoader inside a framework's. Any other value is itself."""
    return _find(value).loader


def refuse_in_prepare(loader: object) -> None:
    """Have Accelerate's `prepare` raise for `loader` on several ranks. It would give each rank all of the data."""
    _unsplit.add(loader)
    if accelerator := loaded_class("accelerate.accelerator", "Accelerator"):
        _guard_prepare(accelerator)


@cache
def _guard_prepare(accelerator: Any) -> None:
    """Wrap the method that `prepare` calls for each object, since Accelerate has no hook for a class of others."""
    if (prepare_one := getattr(accelerator, "_prepare_one", None)) is None:
        return

    @wraps(prepare_one)
    def guarded(self: Any, obj: Any, *arguments: Any, **options: Any) -> Any:
        if any(obj is each for each in _unsplit) and self.num_processes > 1:
            raise TypeError(
                "Accelerate can't split a ResumableLoader between ranks. Prepare the DataLoader first: "
                "ckptkit.ResumableLoader(accelerator.prepare(loader))"
            )
        return prepare_one(self, obj, *arguments, **options)

    accelerator._prepare_one = guarded


def _find(value: Any) -> Framework:
    if is_instance(value, _ACCELERATE, "DataLoaderAdapter"):
        return _Accelerate(value)
    package = next((name for name in _FABRICS if is_instance(value, f"{name}.wrappers", "_FabricDataLoader")), None)
    return Framework(value) if package is None else _Fabric(value, package)
