"""load_weights: only the weights, from wherever they are."""

from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from ckptkit.errors import StateMismatchError, warn
from ckptkit.readers import opening
from ckptkit.readers.ownership import with_its_checkpoint
from ckptkit.readers.scope import Scope
from ckptkit.readers.tools.interface import Format, Wanted
from ckptkit.run.pruned import explaining_loss, present_path
from ckptkit.run.records import Checkpoint
from ckptkit.state.parallelism import rank_and_size
from ckptkit.storage import PathLike, Storage, StorageOptions, locate
from ckptkit.storage.thread_locks import cached_property
from ckptkit.weights.reading import read_weights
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
    path = present_path(storage, path, source) if isinstance(source, Checkpoint) else path
    with explaining_loss(storage, path, was_checkpoint=isinstance(source, Checkpoint)):
        chosen, loaded = _load(storage, path, request)
    for message in loaded.warnings:
        warn(message)
    if loaded.weights is not None:
        return loaded.weights
    return cast("dict[str, Tensor]", _ReadOnUse(lambda: _load(storage, chosen, request.without_loading())[1].weights))


def _load(storage: Storage, path: str, request: WarmStart) -> tuple[str, Loaded]:
    """Load the weights. The path that comes with them gives the same weights again, though a run goes on."""

    def read(found: Format) -> tuple[str, Loaded]:
        saved = found.open_weights(selection.wanted.key, *rank_and_size())
        loaded = read_weights(saved, request, session.opened)
        loaded.warnings[:0] = saved.warnings
        return saved.checkpoint.path if saved.checkpoint else path, loaded

    with torch.inference_mode(False), Scope(storage).session(loading=True) as session:
        place = with_its_checkpoint(session.place(path))
        if place.path != path and storage.split(storage.resolve(path))[1].startswith("state") and not request.entry:
            raise StateMismatchError(f"{path} holds a checkpoint's other state, not its weights: pass {place.path}")
        selection = opening.select(place, Wanted(weights=True, key=request.entry))
        chosen, loaded = selection.read(read, or_backup=True)
        loaded.apply()
    return chosen, loaded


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
