"""Where bytes go. Every read and write crosses the `Storage` interface."""

from ckptkit.storage.base import BLOCK_SIZE, Entry, Lock, Reader, Storage, Writer
from ckptkit.storage.urls import PathLike, StorageOptions, locate

__all__ = ["BLOCK_SIZE", "Entry", "Lock", "PathLike", "Reader", "Storage", "StorageOptions", "Writer", "locate"]
