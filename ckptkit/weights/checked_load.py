"""Behind `ckptkit.load`: running torch's loader on a file that is checked, or else on its newest intact backup."""

import io
import os
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import IO, Any

import torch

from ckptkit.errors import CheckpointError, CorruptCheckpointError, DamageError, FormatError, Problem
from ckptkit.readers.backup_fallback import read_intact
from ckptkit.readers.tools import known_formats
from ckptkit.readers.tools.interface import identify
from ckptkit.readers.tools.listing import File
from ckptkit.readers.tools.safetensors_file import SafetensorsFile
from ckptkit.readers.tools.torch_zip import ChecksumError, ZipTorchFile
from ckptkit.readers.tools.zip_archive import SIGNATURE as ZIP_SIGNATURE
from ckptkit.readers.tools.zip_contents import CheckingReader, CrcMismatchError
from ckptkit.run.formats.bounded_json import LimitError
from ckptkit.run.formats.safetensors import is_safetensors
from ckptkit.state.devices.lazy import read_tensor
from ckptkit.storage import Reader, Storage, system
from ckptkit.storage.base import read_bytes
from ckptkit.storage.files import FileReader
from ckptkit.storage.local import LocalStorage
from ckptkit.storage.streams import ReadStream, StreamReader
from ckptkit.storage.versions import FileVersion

_MAX_READS = 3
_SKIP_ADVICE = "If it was edited in place on purpose, or written with skip_data, pass check=False."

Check = Callable[[Reader, str], None]


def check_file(storage: Storage, reader: Reader, name: str, *, compare_checksums: bool) -> None:
    """Raise DamageError unless the file is a whole one of torch's or of safetensors'."""
    with known_formats.session(storage, quick=not compare_checksums) as session:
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


def load_or_fall_back(
    storage: Storage, path: str, compares_checksums: bool, map_location: Any, mmap: bool | None, options: dict[str, Any]
) -> Any:
    if not storage.has_local_paths and mmap:
        raise ValueError("mmap=True needs a file on this machine, not a URL")
    check = partial(check_file, storage, compare_checksums=compares_checksums)
    mapped = storage.has_local_paths and (_maps_by_default() if mmap is None else mmap)

    def deserialize(source: Any, reader: Reader) -> Any:
        if not is_safetensors(reader):
            return torch.load(source, map_location, mmap=mapped, **options)
        # Only a recent torch.load reads these, and only from a path with their ending.
        device = map_location.get("cpu") if isinstance(map_location, dict) else map_location
        with known_formats.session(storage) as session:
            stored = SafetensorsFile(File.from_reader(session, path, reader)).stored_tensors()
        tensors = {name: read_tensor(each) for name, each in stored.items()}
        return {name: each if device is None or callable(device) else each.to(device) for name, each in tensors.items()}

    def load_from(path: str) -> Any:
        if not storage.has_local_paths:
            return _load_url(storage, path, check, deserialize)
        return _load_path(path, check, deserialize, mapped, may_check_on_the_way=compares_checksums and not mapped)

    return read_intact(storage, path, load_from, _skip_advice)


def _maps_by_default() -> bool:
    try:
        from torch.utils.serialization import config
    except ModuleNotFoundError:  # before torch 2.7
        return False
    return bool(config.load.mmap)


def load_file_object(file: IO[bytes], check: Check, deserialize: Callable[[Any], Any]) -> Any:
    try:
        reader = StreamReader(file)
    except (AttributeError, io.UnsupportedOperation):
        return deserialize(file)  # torch explains what it needs of a file object
    name = str(getattr(file, "name", "the stream"))
    try:
        check(reader, name)
    except DamageError as damage:
        summary = f"{name} is damaged ({'; '.join(problem.message for problem in damage.problems)})"
        raise CorruptCheckpointError(". ".join(filter(None, (summary, _skip_advice(damage))))) from None
    return deserialize(file)


def _load_path(
    path: str, check: Check, deserialize: Callable[[Any, Reader], Any], mapped: bool, *, may_check_on_the_way: bool
) -> Any:
    """Check and load through one open file, and start again if someone wrote into it meanwhile."""
    for _ in range(_MAX_READS):
        with (
            system.retry_reading(partial(open, path, "rb")) as file,
            closing(FileReader(file.fileno(), path)) as reader,
        ):
            source: Any = ReadStream(reader) if _is_zip(reader) else file
            if mapped:
                source = system.path_of_open_file(file.fileno()) or path
            version = FileVersion(reader)
            try:
                if may_check_on_the_way and (checking := _checking_reader(reader, path)) is not None:
                    source = ReadStream(checking)
                    loaded = _load_in_one_pass(
                        source, checking, deserialize, partial(check, reader, os.path.basename(path))
                    )
                else:
                    check(reader, os.path.basename(path))
                    loaded = deserialize(source, reader)
            except Exception:
                if (
                    isinstance(source, ReadStream)
                    and source.failure
                    and not isinstance(source.failure, CrcMismatchError)
                ):
                    raise source.failure from None
                if version.is_current(reader):
                    raise
            else:
                opened_another = source is path and not os.path.samestat(os.stat(path), os.fstat(file.fileno()))
                if version.is_current(reader) and not opened_another:
                    return loaded
    raise CheckpointError(f"{path} keeps changing while it is read: another process is writing straight into it")


def _checking_reader(reader: Reader, path: str) -> CheckingReader | None:
    """A reader that checks as it goes, if the file is a torch.save archive of sound structure."""
    with known_formats.session(LocalStorage(), quick=True) as session, suppress(DamageError, FormatError):
        found = identify(File.from_reader(session, path, reader))
        if isinstance(found, ZipTorchFile) and found.program is None:
            found.check_for_reading()
            return found.checking_reader()
    return None


def _load_in_one_pass(
    stream: ReadStream,
    reader: CheckingReader,
    deserialize: Callable[[Any, Reader], Any],
    name_damage: Callable[[], None],
) -> Any:
    try:
        loaded = deserialize(stream, reader)
        reader.check_the_rest()
    except Exception as error:
        if isinstance(cause := stream.failure or error, OSError) or not isinstance(cause, Exception):
            raise
        name_damage()
        if isinstance(cause, CrcMismatchError):
            raise CheckpointError("a checksum failed once, and matched when the file was read again") from None
        raise
    return loaded


def _load_url(storage: Storage, path: str, check: Check, deserialize: Callable[[Any, Reader], Any]) -> Any:
    """Load a file from a store.

    The file is fetched twice, to check it and to load it, so that it need not be held anywhere.
    """
    for _ in range(_MAX_READS):
        with storage.open(path) as reader, suppress(FileNotFoundError):  # replaced meanwhile
            check(reader, storage.split(path)[1])
            stream = ReadStream(reader)
            try:
                return deserialize(stream if _is_zip(reader) else io.BufferedReader(stream), reader)
            except Exception as error:
                raise stream.failure or error from None
    raise CheckpointError(f"{path} is replaced faster than it can be read")


def _is_zip(reader: Reader) -> bool:
    return read_bytes(reader, 0, len(ZIP_SIGNATURE)) == ZIP_SIGNATURE


def _skip_advice(damage: DamageError) -> str:
    """A sentence to append to a message, if only the checksums stand in the way of loading."""
    return _SKIP_ADVICE if isinstance(damage, ChecksumError) else ""
