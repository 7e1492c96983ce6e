"""Checking checkpoints without loading them, changing them or importing torch."""

from ckptkit.errors import NoCheckpointError
from ckptkit.readers.backup_fallback import with_backups
from ckptkit.readers.nan_search import with_nan_noted
from ckptkit.readers.ownership import with_its_checkpoint
from ckptkit.readers.report import VerifyReport
from ckptkit.readers.scope import Scope
from ckptkit.readers.survey import Survey, verify_directory
from ckptkit.readers.tools.interface import identify
from ckptkit.readers.tools.listing import File, Folder
from ckptkit.storage import PathLike, StorageOptions, locate


def verify(path: PathLike, *, quick: bool = False, storage_options: StorageOptions = None) -> VerifyReport:
    """Check a file, or every checkpoint in and below a directory, whichever tool wrote it. `quick` checks sizes only.

    Damage is reported, not raised. A path that is missing raises FileNotFoundError, and one that
    holds no checkpoint NoCheckpointError.
    """
    storage, location = locate(path, storage_options)
    return verify_in(Scope(storage, quick), location)


def verify_in(scope: Scope, path: str) -> VerifyReport:
    with scope.session() as session:
        place = with_its_checkpoint(session.place(path))
        path = place.path
        found = verify_directory(scope, place) if isinstance(place, Folder) else _verify_file(scope, place)
    if not found.items:
        raise NoCheckpointError(f"there is no checkpoint in {path}")
    # A run's own choice stands, whatever else lies in its directory.
    own = [each for each in found.choices if each and each.checkpoint and scope.storage.split(each.path)[0] == path]
    resume_from = own[0] if own else found.choices[0] if len(found.choices) == 1 else None
    return VerifyReport(path, tuple(found.items), resume_from, scope.quick, tuple(filter(None, found.choices)))


def _verify_file(scope: Scope, file: File) -> Survey:
    if file.entry.size is None:
        return Survey()
    item = identify(file).check()
    items = with_backups(file, with_nan_noted(scope, item) if item.kind == "lightning" else item)
    return Survey(items, [items[0] if items[0].is_sound else None])
