"""load_weights: only the weights, from wherever they are."""

from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor, nn

from ckptkit.audit import Scope
from ckptkit.audit.ownership import own_directory
from ckptkit.catalog.records import Checkpoint
from ckptkit.errors import StateMismatchError, warn
from ckptkit.storage import PathLike, Storage, StorageOptions, locate
from ckptkit.weights import from_checkpoint, from_foreign
from ckptkit.weights.warm_start import Loaded, WarmStart


def load_weights(
    source: PathLike | Checkpoint,
    model: nn.Module | None = None,
    *,
    strict: bool = True,
    entry: str | None = None,
    rename: Mapping[str, str] | None = None,
    skip: Iterable[str] = (),
    storage_options: StorageOptions = None,
) -> dict[str, Tensor]:
    """The weights of a run's newest good checkpoint, of one checkpoint, or of any tool's file or folder, on the CPU.

    With `model`, they are also loaded into it, once they are known to fit. `strict` is as in `restore`.
    A sharded model gets only this rank's slices, and the result is then read when it is first used.
    entry: another module than the weights entry, such as "ema", or "gan.generator" for one inside another.
    rename: new prefixes of keys, by the old ones.
    skip: glob patterns, over the new names, of keys that are neither loaded nor missed.
    """
    if source is None:
        raise TypeError("source is None, which is what best() gives while no checkpoint has the metric")
    request = WarmStart(model, strict, entry, rename, skip)
    storage, path = locate(source.path if isinstance(source, Checkpoint) else source, storage_options)
    loaded = _load(storage, path, request)
    for message in loaded.warnings:
        warn(message)
    if loaded.weights is not None:
        return loaded.weights
    path = loaded.checkpoint or path
    return cast("dict[str, Tensor]", _ReadOnUse(lambda: _load(storage, path, request.without_loading()).weights))


def _load(storage: Storage, path: str, request: WarmStart) -> Loaded:
    with torch.inference_mode(False), Scope(storage).session(loading=True) as session, ExitStack() as opened:
        place = session.place(path)
        if (directory := own_directory(place)) is None:
            loaded = from_foreign.read(place, request)
        elif directory != path and storage.split(storage.resolve(path))[1].startswith("state") and not request.entry:
            raise StateMismatchError(f"{path} holds a checkpoint's other state, not its weights: pass {directory}")
        else:
            loaded = from_checkpoint.read(storage, directory, request, opened)
        loaded.apply()
    return loaded


class _ReadOnUse(UserDict[str, Tensor]):
    """Whole weights that nobody may want, and that a rank of a sharded model may have no room for."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self._read = read

    @cached_property
    def data(self) -> dict[str, Tensor]:  # type: ignore[override]
        return self._read()  # type: ignore[no-any-return]

    def copy(self) -> Any:
        return self.data.copy()

    def __reduce__(self) -> Any:
        return dict, (list(self.data.items()),)
