"""save and load: torch's own, made atomic, durable and checked."""

import errno
import io
import os
import pickle
import stat
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import IO, Any

import torch

from ckptkit import foreign, sandbox
from ckptkit.audit.report import ADVICE
from ckptkit.catalog import backups as backup_files
from ckptkit.catalog.rules import whole_number
from ckptkit.errors import CheckpointError, CorruptCheckpointError, DamageError, FormatError, Problem, warn
from ckptkit.foreign.interface import identify
from ckptkit.foreign.places import File
from ckptkit.foreign.safetensors_file import SafetensorsFile
from ckptkit.foreign.torch_zip import ChecksumError
from ckptkit.foreign.zip_archive import SIGNATURE as ZIP_SIGNATURE
from ckptkit.formats.bounded_json import LimitError
from ckptkit.formats.safetensors import is_safetensors
from ckptkit.storage import PathLike, Reader, Storage, StorageOptions, locate, system
from ckptkit.storage.base import read_bytes
from ckptkit.storage.files import FileReader
from ckptkit.storage.local import LocalStorage
from ckptkit.storage.streams import ReadStream, StreamReader, write_stream
from ckptkit.tensors.lazy import read_tensor

_MAX_READS = 3
_SKIP_ADVICE = "If it was edited in place on purpose, or written with skip_data, pass check=False."

Check = Callable[[Reader, str], None]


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
            place, location = drill.place_to_save(storage, path) if (drill := sandbox.current()) else (storage, path)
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
    """`torch.load`, after checking the file. If it is damaged, the newest intact backup is loaded, with a warning.

    check: False skips the checksums, for a file that was edited in place or written with `skip_data`.
    storage_options: for fsspec's driver, if `f` is a URL.
    """
    options = {"pickle_module": pickle_module, "weights_only": weights_only, **pickle_load_args}
    if not isinstance(f, str | os.PathLike):
        check_stream = partial(_check_file, LocalStorage(), compare_checksums=check)
        return _load_file_object(f, check_stream, lambda file: torch.load(file, map_location, mmap=mmap, **options))
    storage, path = locate(f, storage_options)
    if (drill := sandbox.current()) is not None:
        storage, path = drill.place_to_load(storage, path)
    check_file = partial(_check_file, storage, compare_checksums=check)
    return _load_or_fall_back(storage, path, check_file, map_location, mmap, options)


def _check_file(storage: Storage, reader: Reader, name: str, *, compare_checksums: bool) -> None:
    """Raise DamageError unless the file is a whole one of torch's or of safetensors'."""
    with foreign.session(storage, quick=not compare_checksums) as session:
        found = identify(File.from_reader(session, name, reader))
        try:
            if found.kind == "sharded":
                raise FormatError("it is the index of a sharded model, which ckptkit.load_weights reads")
            if found.kind == "unknown":
                raise FormatError(found.examine().note)
            found.check_for_reading()
        except LimitError as error:
            if compare_checksums:
                raise CheckpointError(f"cannot check {name}: {error}. Pass check=False to load it unchecked.") from None
        except FormatError as error:
            raise DamageError(Problem(name, str(error))) from None


def _load_or_fall_back(
    storage: Storage, path: str, check: Check, map_location: Any, mmap: bool | None, options: dict[str, Any]
) -> Any:
    if not storage.has_local_paths and mmap:
        raise ValueError("mmap=True needs a file on this machine, not a URL")
    mapped = storage.has_local_paths and (_maps_by_default() if mmap is None else mmap)

    def deserialize(source: Any, reader: Reader) -> Any:
        if not is_safetensors(reader):
            return torch.load(source, map_location, mmap=mapped, **options)
        # Only a recent torch.load reads these, and only from a path with their ending.
        device = map_location.get("cpu") if isinstance(map_location, dict) else map_location
        with foreign.session(storage) as session:
            stored = SafetensorsFile(File.from_reader(session, path, reader)).stored_tensors()
        tensors = {name: read_tensor(each) for name, each in stored.items()}
        return {name: each if device is None or callable(device) else each.to(device) for name, each in tensors.items()}

    def load_from(path: str) -> Any:
        if not storage.has_local_paths:
            return _load_url(storage, path, check, deserialize)
        return _load_path(path, check, deserialize, mapped)

    try:
        return load_from(path)
    except DamageError as damage:
        failures, skip_advice = [f"{path} is damaged ({_messages(damage)})"], _skip_advice(damage)
    for backup in backup_files.newest_first(storage, storage.resolve(path)):
        try:
            loaded = load_from(backup)
        except DamageError as damage:
            failures.append(f"so is {backup} ({_messages(damage)})")
        except FileNotFoundError:
            continue  # rotated away by a save since we listed it
        else:
            warn(f"{'; '.join(failures)}; loaded the earlier version {backup} instead{skip_advice}")
            return loaded
    raise CorruptCheckpointError(f"{'; '.join(failures)}. {ADVICE}{skip_advice.removeprefix('.')}")


def _maps_by_default() -> bool:
    try:
        from torch.utils.serialization import config
    except ModuleNotFoundError:  # before torch 2.7
        return False
    return bool(config.load.mmap)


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


def _load_file_object(file: IO[bytes], check: Check, deserialize: Callable[[Any], Any]) -> Any:
    try:
        reader = StreamReader(file)
    except (AttributeError, io.UnsupportedOperation):
        return deserialize(file)  # torch explains what it needs of a file object
    name = str(getattr(file, "name", "the stream"))
    try:
        check(reader, name)
    except DamageError as damage:
        raise CorruptCheckpointError(f"{name} is damaged ({_messages(damage)}){_skip_advice(damage)}") from None
    return deserialize(file)


def _load_path(path: str, check: Check, deserialize: Callable[[Any, Reader], Any], mapped: bool) -> Any:
    """Check and load through one open file, and start again if someone wrote into it meanwhile."""
    for _ in range(_MAX_READS):
        with (
            system.retry_reading(partial(open, path, "rb")) as file,
            closing(FileReader(file.fileno(), path)) as reader,
        ):
            source: Any = ReadStream(reader) if _is_zip(reader) else file
            if mapped:
                source = system.path_of_open_file(file.fileno()) or path
            before = _version(os.fstat(file.fileno()))
            try:
                check(reader, os.path.basename(path))
                loaded = deserialize(source, reader)
            except Exception:
                if isinstance(source, ReadStream) and source.failure:
                    raise source.failure from None
                if _version(os.fstat(file.fileno())) == before:
                    raise
            else:
                if _version(os.stat(path) if source is path else os.fstat(file.fileno())) == before:
                    return loaded
    raise CheckpointError(f"{path} keeps changing while it is read: another process is writing straight into it")


def _load_url(storage: Storage, path: str, check: Check, deserialize: Callable[[Any, Reader], Any]) -> Any:
    """The file is fetched twice, to check it and to load it, so that it need not be held anywhere."""
    for _ in range(_MAX_READS):
        with storage.open(path) as reader, suppress(FileNotFoundError):  # replaced meanwhile
            check(reader, storage.split(path)[1])
            stream = ReadStream(reader)
            try:
                return deserialize(stream if _is_zip(reader) else io.BufferedReader(stream), reader)
            except Exception as error:
                raise stream.failure or error from None
    raise CheckpointError(f"{path} is replaced faster than it can be read")


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _is_zip(reader: Reader) -> bool:
    return read_bytes(reader, 0, len(ZIP_SIGNATURE)) == ZIP_SIGNATURE


def _skip_advice(damage: DamageError) -> str:
    """A sentence to append to a message, if only the checksums stand in the way of loading."""
    return f". {_SKIP_ADVICE}" if isinstance(damage, ChecksumError) else ""


def _messages(damage: DamageError) -> str:
    return "; ".join(problem.message for problem in damage.problems)
