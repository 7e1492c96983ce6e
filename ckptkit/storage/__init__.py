"""Where bytes go. Every read and write crosses the `Storage` interface."""

import os
import re

from ckptkit.storage.base import BLOCK_SIZE, Entry, Lock, Reader, Storage, Writer
from ckptkit.storage.local import LocalStorage

__all__ = ["BLOCK_SIZE", "Entry", "Lock", "PathLike", "Reader", "Storage", "Writer", "locate"]

PathLike = str | os.PathLike[str]

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")


def locate(location: PathLike) -> tuple[Storage, str]:
    """The storage that holds `location`, and its path there. A later chdir does not move it."""
    path = os.fsdecode(location)
    if not path:
        raise ValueError("the path is empty")
    if url := _URL.match(path):
        raise ValueError(f"{url[1]}:// URLs are not supported: give a path on a mounted file system")
    path = os.path.expanduser(path)
    # abspath folds "link/.." by text, which is not where the system would go.
    climbs = os.pardir in path.replace(os.sep, "/").split("/")
    return LocalStorage(), os.path.realpath(path) if climbs else os.path.abspath(path)
