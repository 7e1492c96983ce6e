"""For Lightning: checkpoints that are written atomically, and the last good one to resume from."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ckptkit import dropin
from ckptkit.drill.seam import surroundings
from ckptkit.errors import warn
from ckptkit.integrations.lightning.loadable import entries_of, refusal_of
from ckptkit.integrations.lightning.search import checkpoints_of
from ckptkit.integrations.resuming import first_good, warn_of_checkpoints_below, warn_of_unfinished_first_save
from ckptkit.readers import series
from ckptkit.readers.scope import Scope
from ckptkit.readers.tools.interface import identify
from ckptkit.readers.tools.items import Item
from ckptkit.readers.tools.lightning_folder import UNFINISHED
from ckptkit.readers.tools.listing import Folder
from ckptkit.run import commit
from ckptkit.storage import PathLike, Storage, StorageOptions, locate

# A Trainer accepts only plugins of its own package.
if TYPE_CHECKING or "pytorch_lightning" not in sys.modules or "lightning" in sys.modules:
    try:
        from lightning.pytorch.plugins.environments import SLURMEnvironment
        from lightning.pytorch.plugins.io import CheckpointIO
    except ModuleNotFoundError:
        from pytorch_lightning.plugins.environments import SLURMEnvironment  # type: ignore[assignment,unused-ignore]
        from pytorch_lightning.plugins.io import CheckpointIO  # type: ignore[assignment,unused-ignore]
else:
    from pytorch_lightning.plugins.environments import SLURMEnvironment
    from pytorch_lightning.plugins.io import CheckpointIO

_LOADS_SAFELY = "weights_only" in inspect.signature(CheckpointIO.load_checkpoint).parameters  # since Lightning 2.6


class AtomicCheckpointIO(CheckpointIO):  # type: ignore[misc,unused-ignore]
    """A plugin that saves with `ckptkit.save` and loads with `ckptkit.load`. Its files are ordinary checkpoints."""

    def __init__(self, *, storage_options: StorageOptions = None) -> None:
        super().__init__()
        self._storage_options, self._is_attached = storage_options, False
        self._has_saved = False

    def save_checkpoint(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None) -> None:
        self._admit()
        options = storage_options or self._storage_options
        storage, location = locate(path, options)
        storage.make_dir(directory := storage.split(location)[0])
        commit.sync_ancestors(storage, directory)
        dropin.save(checkpoint, path, storage_options=options)
        is_first, self._has_saved = not self._has_saved, True
        # Only `attach` knows whether fit() has weights_only=False, and it makes this check itself.
        if is_first and _LOADS_SAFELY and not self._is_attached and (why := refusal_of(entries_of(checkpoint), None)):
            warn(why)

    def load_checkpoint(
        self, path: PathLike, map_location: Callable[..., Any] | None = None, weights_only: bool | None = None
    ) -> Any:
        self._admit()
        if weights_only is None and not _LOADS_SAFELY:
            weights_only = False
        return dropin.load(
            path, map_location or "cpu", weights_only=weights_only, storage_options=self._storage_options
        )

    def remove_checkpoint(self, path: PathLike) -> None:
        _remove(*locate(path, self._storage_options))

    def _admit(self) -> None:
        if not self._is_attached:
            surroundings().admit_framework("Lightning's checkpoint plugin")


def as_attached(plugin: AtomicCheckpointIO) -> AtomicCheckpointIO:
    """The plugin, for a trainer whose run `attach` keeps. A drill can follow such a trainer."""
    plugin._is_attached = True
    return plugin


def last_good(dirpath: PathLike, *, storage_options: StorageOptions = None) -> str | None:
    """For `ckpt_path`: the intact checkpoint of the highest step, or None on a first run.

    It warns for each one that may be newer and is damaged or has NaN, and raises if none can be resumed from.
    """
    storage, path = locate(dirpath, storage_options)
    with Scope(storage, quick=True).session() as session:
        ours = checkpoints_of(Folder(session, path), on_slurm=SLURMEnvironment.detect())
    if not ours:
        warn_of_checkpoints_below(storage, path, lambda name: name.endswith(".ckpt"))
    elif all(UNFINISHED in item.problems for item in ours):  # a sharded strategy writes past the plugin
        warn_of_unfinished_first_save(ours[0].path)
        return None

    def newest_first() -> Iterator[Item]:
        for member in reversed(series.in_order(ours).members):
            # It may have been rotated away since it was listed.
            with suppress(FileNotFoundError), Scope(storage).session() as session:
                yield identify(session.place(member.path)).check()

    return first_good(storage, path, newest_first())


def _remove(storage: Storage, path: str) -> None:
    """Remove a file, a link, or the folder of a sharded strategy."""
    entry = None
    with suppress(FileNotFoundError):
        entry = storage.stat(path)
    if entry is None or not entry.is_dir or entry.is_link:
        storage.remove(path)
        return
    for name in storage.names(path):
        _remove(storage, storage.join(path, name))
    storage.remove_dir(path)
