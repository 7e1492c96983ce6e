"""save and load: torch's own, made atomic, durable and checked."""

import errno
import io
import os
import pickle
import stat
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import IO, Any

import torch

from ckptkit.drill.seam import surroundings
from ckptkit.errors import warn
from ckptkit.run import backups as backup_files
from ckptkit.run.rules import whole_number
from ckptkit.storage import PathLike, Storage, StorageOptions, locate, system
from ckptkit.storage.local import LocalStorage
from ckptkit.storage.streams import write_stream
from ckptkit.weights.checked_load import check_file, load_file_object, load_or_fall_back


def save(
    obj: object,
    f: PathLike | IO[bytes],
    pickle_module: Any = pickle,
    pickle_protocol: int = torch.serialization.DEFAULT_PROTOCOL,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
    *,
    backups: int = 0,
    storage_options: StorageOptions = None,
) -> None:
    """`torch.save`, but a crash leaves the old file or the new one, and a return survives a power cut.

    backups: how many earlier versions to keep beside the file, for `load` to fall back to.
    storage_options: for fsspec's driver, if `f` is a URL.
    """
    backups = whole_number(backups, "backups", 0)

    def serialize(file: Any) -> None:
        torch.save(obj, file, pickle_module, pickle_protocol, _use_new_zipfile_serialization, _disable_byteorder_record)

    if isinstance(f, str | os.PathLike):
        storage, path = locate(f, storage_options)
        if not storage.has_local_paths or _is_replaceable(storage, path):
            place, location = surroundings().file(storage, path, is_saving=True)
            _replace(place, place.resolve(location), serialize, backups)
            if path.endswith(".safetensors"):
                warn(f"{path} is a torch file, and torch.load will take it for safetensors: use another ending")
            return
    if backups:
        raise ValueError("backups need the path of a regular file")
    serialize(path if isinstance(f, str | os.PathLike) else f)
    _sync_file_object(f)


def load(
    f: PathLike | IO[bytes],
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    check: bool = True,
    storage_options: StorageOptions = None,
    **pickle_load_args: Any,
) -> Any:
    """`torch.load`, with the file checked. If it is damaged, the newest intact backup is loaded, with a warning.

    check: False skips the checksums, for a file that was edited in place or written with `skip_data`.
    storage_options: for fsspec's driver, if `f` is a URL.
    """
    options = {"pickle_module": pickle_module, "weights_only": weights_only, **pickle_load_args}
    if not isinstance(f, str | os.PathLike):
        check_stream = partial(check_file, LocalStorage(), compare_checksums=check)
        return load_file_object(f, check_stream, lambda file: torch.load(file, map_location, mmap=mmap, **options))
    storage, path = surroundings().file(*locate(f, storage_options), is_saving=False)
    return load_or_fall_back(storage, path, check, map_location, mmap, options)


def _is_replaceable(storage: Storage, path: str) -> bool:
    """Whether a rename may replace what is at the path. It would destroy /dev/null or a pipe."""
    try:
        entry = storage.stat(path)
    except FileNotFoundError:
        return True
    if entry.is_dir:
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    # A rename needs no permission on the file, but a read-only checkpoint is meant to stay.
    if not os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    return entry.size is not None


def _replace(storage: Storage, path: str, serialize: Callable[[Any], None], backups: int) -> None:
    directory = storage.split(path)[0]
    storage.remove_abandoned(directory)
    backup = None
    try:
        with storage.create(path) as writer:
            with write_stream(writer) as stream:
                serialize(stream)
            if backups and (backup := backup_files.add(storage, path)):
                # A power cut must not keep the replacement and lose the backup's name.
                storage.sync_dir(directory)
    except Exception:
        if (
            backup and not storage.may_act_after_failure
        ):  # on a disk the file is surely not replaced, so this is a mere copy of it
            with suppress(OSError):
                storage.remove(backup)
        raise
    # The save is acknowledged next, so the rename must last.
    storage.sync_dir(directory)
    try:
        for old in backup_files.newest_first(storage, path)[backups:] if backups else ():
            storage.remove(old)
    except OSError as error:
        warn(f"could not remove an old backup of {path}: {error}")


def _sync_file_object(file: Any) -> None:
    """Make the bytes of the caller's open file durable. The save cannot be atomic, since the caller owns the name."""
    if isinstance(file, io.BufferedWriter | io.BufferedRandom | io.FileIO):
        file.flush()
        with suppress(io.UnsupportedOperation):
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                system.fsync(file.fileno())
