"""The `checkpoint-N` folders in Trainer's output directory, whoever wrote them."""

from typing import Any

from ckptkit.readers import seals
from ckptkit.readers.own_checks import verify_checkpoint
from ckptkit.readers.scope import Scope
from ckptkit.readers.tools import json_files
from ckptkit.readers.tools.items import Item
from ckptkit.readers.tools.listing import Folder
from ckptkit.readers.tools.trainer_folder import FOLDER, STATE_FILE, TrainerFolder
from ckptkit.run.formats import seal
from ckptkit.run.records import inspect
from ckptkit.storage import Storage


def in_directory(storage: Storage, directory: str) -> list[tuple[int, str]]:
    """The step and the path of each, oldest first."""
    try:
        with Scope(storage).session() as session:
            matches = list(map(FOLDER.fullmatch, Folder(session, directory).folder_names))
    except FileNotFoundError:
        return []
    return sorted((int(match[1]), storage.join(directory, match[0])) for match in matches if match)


def check(scope: Scope, path: str, *, by_checksums: bool = True) -> Item:
    """Judge a folder as Trainer's, even if the save died before it wrote anything that says so."""
    with scope.session() as session:
        folder = TrainerFolder(Folder(session, path))
        if by_checksums and folder.place.has_file(seal.NAME):
            return seals.check_sealed(scope, folder)
        own = verify_checkpoint(scope, inspect(scope.storage, path)) if by_checksums else None
        return own if own is not None and own.status != "incomplete" else folder.check()


def is_unfinished_first_save(storage: Storage, path: str) -> bool:
    with Scope(storage, quick=True).session() as session:
        folder = Folder(session, path)
        is_vouched_for = folder.has_file(seal.NAME) or inspect(storage, path).has_place
        return not is_vouched_for and TrainerFolder(folder).is_unfinished_first_save()


def read_state(storage: Storage, path: str) -> dict[str, Any]:
    with Scope(storage, quick=True).session() as session:
        return json_files.read_object(Folder(session, path).file(STATE_FILE))
