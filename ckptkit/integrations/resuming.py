"""Choosing the checkpoint to resume from, for the `last_good` of both Trainer and Lightning."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from ckptkit.errors import CheckpointError, CorruptCheckpointError, DamageError, NoCheckpointError, abbreviate, warn
from ckptkit.readers.nan_search import with_nan_noted
from ckptkit.readers.scope import Scope
from ckptkit.readers.tools.items import Item
from ckptkit.readers.tools.listing import Folder
from ckptkit.run.order import Standing, fallback_order
from ckptkit.storage import Storage

_LEVELS_BELOW = 2
_MOST_FOLDERS = 100


def first_good(storage: Storage, directory: str, newest_first: Iterable[Item]) -> str | None:
    """The path of the first checkpoint that can be resumed from, or None if there is no checkpoint at all.

    As in a restore, it warns of each one that it passes over for damage or NaN, and raises if none is left.
    """
    skipped: list[str] = []
    seen: set[Standing] = set()

    def judge(item: Item) -> Standing:
        seen.add(standing := _standing_of(item))
        if standing is Standing.DAMAGED:
            skipped.append(f"{item.path} is damaged ({DamageError(*item.problems)})")
        elif standing is Standing.HAS_NAN:
            skipped.append(f"{item.path} has NaN in its weights")
        return standing

    for chosen in fallback_order((with_nan_noted(Scope(storage), item) for item in newest_first), judge):
        if chosen.status == "unreadable":
            raise CheckpointError(f"cannot check {chosen.path}: {chosen.note}")
        for reason in skipped:
            warn(f"{reason}; using {chosen.path}")
        return chosen.path
    if skipped:
        raise CorruptCheckpointError(
            f"{directory} has no intact checkpoint to resume from: {abbreviate(skipped, 5, '; ')}. "
            "To start afresh, remove them or use another directory."
        )
    if Standing.WEIGHTS_ONLY in seen:
        raise NoCheckpointError(f"{directory} holds only weights, and a run cannot resume from those")
    return None


def warn_of_checkpoints_below(storage: Storage, directory: str, is_checkpoint: Callable[[str], object]) -> None:
    """Warn if a directory without checkpoints has some a level or two down, since it is then hardly a first run."""
    with suppress(OSError), Scope(storage).session() as session:
        level = [Folder(session, directory)]
        for _ in range(_LEVELS_BELOW):
            level = [inner for folder in level for inner in folder.listable(folder.folder_names)][:_MOST_FOLDERS]
            if found := [folder.path for folder in level if any(map(is_checkpoint, folder.entries))]:
                warn(
                    f"{directory} has no checkpoint of its own, so training starts from the beginning. To resume, give "
                    f"last_good the folder that holds them: {abbreviate(found, 3)}"
                )
                return


def warn_of_unfinished_first_save(path: str) -> None:
    warn(f"the first save, {path}, never finished, so training starts from the beginning")


def _standing_of(item: Item) -> Standing:
    if not item.is_sound:
        return Standing.UNREADABLE if item.status == "unreadable" else Standing.DAMAGED
    return Standing.WEIGHTS_ONLY if item.lacks_state else Standing.GOOD if item.can_resume else Standing.HAS_NAN
