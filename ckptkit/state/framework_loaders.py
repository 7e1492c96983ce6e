"""The data loaders that Accelerate's `prepare` and Fabric's `setup_dataloaders` return."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from ckptkit.state.libraries import is_instance

_ACCELERATE = "accelerate.data_loader"
_FABRICS = ("lightning.fabric", "lightning_fabric")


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
            "ResumableLoader can't follow Accelerate's dispatch_batches or skip_first_batches: leave them out"
        )
    return _find(loader)


def plain_loader(value: Any) -> Any:
    """The DataLoader inside a framework's. Any other value is itself."""
    return _find(value).loader


def refuse_unsplit_in_prepare(caller: FrameType, is_split: bool) -> None:
    """Raise if `caller` is Accelerate's `prepare`, which would give every rank all of a loader that it doesn't know."""
    is_prepare = caller.f_globals.get("__name__") == "accelerate.accelerator"
    if is_prepare and not is_split and getattr(caller.f_locals.get("self"), "num_processes", 1) > 1:
        raise TypeError(
            "Accelerate can't split a ResumableLoader between ranks. Prepare the DataLoader first: "
            "ckptkit.ResumableLoader(accelerator.prepare(loader))"
        )


def _find(value: Any) -> Framework:
    if is_instance(value, _ACCELERATE, "DataLoaderAdapter"):
        return _Accelerate(value)
    package = next((name for name in _FABRICS if is_instance(value, f"{name}.wrappers", "_FabricDataLoader")), None)
    return Framework(value) if package is None else _Fabric(value, package)
