"""A part: the files of a checkpoint that one node's disk should hold. A note beside the manifest lists them."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from ckptkit.errors import FormatError, NoCheckpointError
from ckptkit.run import names
from ckptkit.run.formats import bounded_json
from ckptkit.run.formats.manifest import MAX_SIZE, Manifest
from ckptkit.storage import Storage
from ckptkit.storage.urls import without_credentials


class Part(NamedTuple):
    absent: frozenset[str] = frozenset()
    """The names of the files that lie on other nodes. A whole checkpoint has none."""
    mirror: str = ""
    """Where the whole checkpoint goes. It is only for messages, and nothing opens it."""


class OnAnotherNodeError(NoCheckpointError):
    """A read of one node's part needs a file that belongs to another's."""

    def __init__(self, path: str, file: str, mirror: str) -> None:
        super().__init__(
            f"{path} is one node's part of a checkpoint, and {file} lies on another node. "
            f"Read the whole checkpoint from the run's mirror, {mirror}. If that lacks it, start the job on all nodes"
        )
        self.file = file


def write_note(storage: Storage, directory: str, manifest: Manifest, held: Iterable[str], mirror: str) -> None:
    """Record which files this folder holds, unless it holds them all. Call it before the commit, which syncs it."""
    if (present := set(held) & (every := _names_in(manifest))) != every:
        body = {"files": sorted(present), "mirror": without_credentials(mirror)}
        storage.write_bytes(storage.join(directory, names.PART_NOTE), json.dumps(body).encode())


def read_note(storage: Storage, directory: str, manifest: Manifest) -> Part:
    """The part that a folder holds. A damaged note excuses no file, so the folder then counts as damaged."""
    with suppress(FormatError), storage.open(storage.join(directory, names.PART_NOTE)) as reader:
        body, every = (
            bounded_json.parse_object(bounded_json.read_within(reader, MAX_SIZE), MAX_SIZE),
            _names_in(manifest),
        )
        if (held := set(map(str, bounded_json.field(body, "files", list)))) <= every:
            return Part(frozenset(every - held), bounded_json.field(body, "mirror", str))
    return Part()


def _names_in(manifest: Manifest) -> set[str]:
    return {file.name for file in (*manifest.files, *manifest.extras)}
