"""For Lightning: checkpoints that are written atomically, and the last good one to resume from."""

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ckptkit import dropin
from ckptkit.audit import Scope, series
from ckptkit.audit.files import verify_file
from ckptkit.audit.report import Item
from ckptkit.catalog import commit
from ckptkit.integrations.resuming import first_good
from ckptkit.storage import PathLike, StorageOptions, locate

# A Trainer accepts only plugins of its own package.
if TYPE_CHECKING or "pytorch_lightning" not in sys.modules or "lightning" in sys.modules:
    try:
        from lightning.pytorch.plugins.io import CheckpointIO
    except ModuleNotFoundError:
        from pytorch_lightning.plugins.io import CheckpointIO  # type: ignore[assignment,unused-ignore]
else:
    from pytorch_lightning.plugins.io import CheckpointIO

__all__ = ["AtomicCheckpointIO", "last_good"]


class AtomicCheckpointIO(CheckpointIO):  # type: ignore[misc,unused-ignore]
    """A plugin that saves with `ckptkit.save` and loads with `ckptkit.load`. Its files are ordinary checkpoints."""

    def __init__(self, *, storage_options: StorageOptions = None) -> None:
        super().__init__()
        self._storage_options = storage_options

    def save_checkpoint(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None) -> None:
        options = storage_options or self._storage_options
        storage, location = locate(path, options)
        storage.make_dir(directory := storage.split(location)[0])
        commit.sync_ancestors(storage, directory)
        dropin.save(checkpoint, path, storage_options=options)

    def load_checkpoint(
        self, path: PathLike, map_location: Callable[..., Any] | None = None, weights_only: bool | None = None
    ) -> Any:
        return dropin.load(
            path, map_location or "cpu", weights_only=weights_only, storage_options=self._storage_options
        )

    def remove_checkpoint(self, path: PathLike) -> None:
        storage, location = locate(path, self._storage_options)
        storage.remove(location)


def last_good(dirpath: PathLike, *, storage_options: StorageOptions = None) -> str | None:
    """For `ckpt_path`: the intact checkpoint of the highest step, or None on a first run.

    It warns for each damaged one that may be newer, and raises if none can be resumed from.
    """
    storage, path = locate(dirpath, storage_options)

    def check(file: str, quick: bool) -> Item | None:
        return verify_file(Scope(storage, quick), file, os.path.basename(file), expected=False)[0]

    try:
        names = [name for name, entry in storage.entries(path).items() if entry.size is not None and name[0] != "."]
    except FileNotFoundError:
        return None
    found = filter(None, (check(storage.join(path, name), quick=True) for name in names))
    ours = [item for item in found if item.kind == "lightning" or (item.path.endswith(".ckpt") and not item.is_sound)]
    newest_first = sorted(series.with_steps(ours, labelled_only=True), key=series.age_key, reverse=True)
    return first_good(path, filter(None, (check(item.path, quick=False) for item in newest_first)))
