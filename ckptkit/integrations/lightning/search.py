"""Finding the checkpoints that belong to one `dirpath` of Lightning's ModelCheckpoint, wherever Lightning put them."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from ckptkit.errors import CheckpointError
from ckptkit.readers.tools import parts
from ckptkit.readers.tools.interface import Format, identify
from ckptkit.readers.tools.items import Item
from ckptkit.readers.tools.lazy_tree import children_of
from ckptkit.readers.tools.listing import Folder

_ENDING = ".ckpt"
_MOST_SLASHES = 4
_SLURM_FILE = re.compile(r"hpc_ckpt_[0-9]+\.ckpt")


def checkpoints_of(folder: Folder, *, on_slurm: bool) -> list[Item]:
    """The items of the checkpoints in a folder, and of those elsewhere whose own record says that they belong to it."""
    found = [item for _, item in _checked_in(folder)] + _under_slashes(folder)
    if on_slurm and folder.session.storage.has_local_paths:
        found += _saved_for_slurm(folder)
    return [replace(item, kind="lightning") for item in found]


def _checked_in(folder: Folder) -> Iterator[tuple[Format, Item]]:
    """Lightning's files in a folder, the folders of its sharded strategies, and the damaged remains of either."""
    with suppress(FileNotFoundError):  # a first run has no folder yet
        inner = [identify(folder.folder(name)) for name in folder.folder_names if name.endswith(_ENDING)]
        for found in (*parts.files_in(folder), *inner):
            with suppress(FileNotFoundError):  # it was rotated away since it was listed
                item = found.check()
                if item.kind == "lightning" or found in inner or (item.path.endswith(_ENDING) and not item.is_sound):
                    yield found, item


def _under_slashes(top: Folder) -> list[Item]:
    """The checkpoints that a metric such as val/loss in their name has put into subfolders.

    A subfolder may also be another experiment's, so each must have recorded its own path with those slashes.
    """
    ours, unsound, level = [], [], [("", top)]
    for _ in range(_MOST_SLASHES):
        level = [(f"{prefix}{inner.name}/", inner) for prefix, folder in level for inner in _made_by_slashes(folder)]
        for prefix, folder in level:
            for found, item in _checked_in(folder):
                recorded = _recorded_paths(found)
                if any(f"{dirpath}/{prefix}{found.place.name}" in paths for dirpath, paths in recorded.items()):
                    ours.append(item)
                elif not recorded and not item.is_sound:
                    unsound.append(item)
    return ours + unsound if ours else []


def _made_by_slashes(folder: Folder) -> list[Folder]:
    """The subfolders that hold nothing but checkpoints and further folders."""
    with suppress(FileNotFoundError):
        inner = folder.listable([name for name in folder.folder_names if not name.endswith(_ENDING)])
        return [each for each in inner if all(name.endswith(_ENDING) for name in each.file_names)]
    return []


def _saved_for_slurm(folder: Folder) -> list[Item]:
    """The checkpoints that Lightning saved at Slurm's signal, in the working directory or in a directory above.

    They lie in `default_root_dir`, which experiments often share, so each must have recorded this folder.
    """
    session, dirpath = folder.session, os.path.realpath(folder.path)
    roots, above = {os.path.realpath(os.getcwd())}, dirpath
    while above != (above := os.path.dirname(above)):
        roots.add(above)
    items = []
    for root in sorted(roots - {dirpath}):
        with suppress(OSError):  # a directory above may be closed to this user
            for name in filter(_SLURM_FILE.fullmatch, session.storage.names(root)):
                found = identify(session.place(session.storage.join(root, name)))
                recorded, item = _recorded_paths(found), found.check()
                if dirpath.replace(os.sep, "/") in recorded or not (recorded or item.is_sound):
                    items.append(item)
    return items


def _recorded_paths(found: Format) -> dict[str, set[str]]:
    """By the `dirpath` of each ModelCheckpoint in a checkpoint, the paths that it had saved to, all with "/"."""
    recorded: dict[str, set[str]] = {}
    with suppress(CheckpointError, OSError):
        for state in map(children_of, children_of(found.read_entries(["callbacks"]).get("callbacks")).values()):
            if isinstance(dirpath := state.get("dirpath"), str):
                latest = map(state.get, ("best_model_path", "last_model_path"))
                paths = [*children_of(state.get("best_k_models")), *latest]
                known = recorded.setdefault(dirpath.replace(os.sep, "/").rstrip("/"), set())
                known.update(str(path).replace(os.sep, "/") for path in paths)
    return recorded
