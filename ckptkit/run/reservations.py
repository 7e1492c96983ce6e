"""Folder names that stay with one writer, because it may still be alive and write there.

Without a lock, a writer that has only stalled looks dead, and another sweeps, finishes or prunes its folder. If a
different checkpoint then got that name, the stalled writer's late files would replace that checkpoint's.
"""

import errno
from contextlib import suppress

from ckptkit.run import names
from ckptkit.storage import Storage
from ckptkit.storage.base import read_bytes

_LONGEST_TOKEN = 64


def read_token(storage: Storage, file: str) -> bytes | None:
    """The token in a marker or a reservation, or None if there is no such file."""
    try:
        with storage.open(file) as reader:
            return read_bytes(reader, 0, _LONGEST_TOKEN)
    except FileNotFoundError:
        return None


def reserve(storage: Storage, path: str, token: bytes | None = None) -> None:
    """Keep the name of a folder for the writer with this token. By default that is the one in the folder's marker."""
    file = _file_for(storage, path)
    if file is None or (token := token or read_token(storage, storage.join(path, names.MARKER))) is None:
        return
    try:
        storage.make_dir(storage.split(file)[0])
        storage.create_exclusive(file, token)
    except OSError as error:
        if not isinstance(error, FileExistsError) and error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise  # a full disk fails that writer too, and needs the sweep


def allows(storage: Storage, path: str, token: bytes) -> bool:
    """Whether the writer with this token may use a folder's name."""
    file = _file_for(storage, path)
    return file is None or read_token(storage, file) in (None, token)


def clear(storage: Storage, run: str) -> None:
    """Free every name, for a run that starts afresh."""
    folder = storage.join(run, names.RESERVED)
    with suppress(FileNotFoundError, PermissionError):
        for name in storage.names(folder):
            storage.remove(storage.join(folder, name))
        storage.remove_dir(folder)


def _file_for(storage: Storage, path: str) -> str | None:
    """None for a shared copy of frozen tensors, which must keep its name."""
    run, slot = names.split_slot(storage, path)
    return slot and storage.join(storage.join(run, names.RESERVED), storage.split(path)[1])
