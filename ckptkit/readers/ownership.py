"""Telling ckptkit's own runs and checkpoints from other tools' files and folders."""

from ckptkit.readers.tools.listing import File, Folder
from ckptkit.run import names
from ckptkit.run.directory import holds_run, is_checkpoint_directory, owning_checkpoint


def is_own_checkpoint(folder: Folder) -> bool:
    if names.MANIFEST in folder.entries and not folder.has_file(names.MANIFEST):  # opening a FIFO would hang
        return names.is_own_name(folder.name)
    return is_checkpoint_directory(folder.session.storage, folder.path)


def holds_own_run(folder: Folder) -> bool:
    return holds_run(folder.session.storage, folder.path, folder.entries)


def with_its_checkpoint(place: File | Folder) -> File | Folder:
    """For a file of a checkpoint of ckptkit's, that checkpoint, which has its checksums. Any other place as it is."""
    directory = own_directory(place) if isinstance(place, File) else None
    return place if directory is None else Folder(place.session, directory)


def own_directory(place: File | Folder) -> str | None:
    """The run or the checkpoint of ckptkit's that a place is, or is a file of. None if it is another tool's."""
    if isinstance(place, Folder):
        is_run = names.LOCK in place.entries and not place.file_names and not place.folder_names
        return place.path if is_run or holds_own_run(place) or is_own_checkpoint(place) else None
    storage = place.session.storage
    directory, name = storage.split(storage.resolve(place.path))
    if not (names.is_content(name) or name == names.MANIFEST):
        return None
    return owning_checkpoint(storage, place.path) if is_own_checkpoint(Folder(place.session, directory)) else None
