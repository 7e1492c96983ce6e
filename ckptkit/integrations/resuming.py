"""The fallback that both frameworks' `last_good` share."""

from collections.abc import Iterable

from ckptkit.audit.report import Item
from ckptkit.errors import CheckpointError, CorruptCheckpointError, DamageError, NoCheckpointError, abbreviate, warn


def first_good(directory: str, newest_first: Iterable[Item]) -> str | None:
    """As in a restore, only damage and NaN are passed over, loudly, and only an empty directory is a first run."""
    skipped: list[str] = []
    with_nan: list[Item] = []
    has_weights_only = False
    for item in newest_first:
        if item.status == "unreadable":
            raise CheckpointError(f"cannot check {item.path}: {item.note}")
        if not item.is_sound:
            skipped.append(f"{item.path} is damaged ({DamageError(*item.problems)})")
        elif item.can_resume:
            return _announce(item, skipped)
        elif item.note.endswith("NaN") and "weights only" not in item.note:
            with_nan.append(item)
            skipped.append(f"{item.path} has NaN in its weights")
        else:
            has_weights_only = True
    if with_nan:
        return _announce(with_nan[0], skipped)
    if skipped:
        raise CorruptCheckpointError(
            f"{directory} has no intact checkpoint to resume from: {abbreviate(skipped, 5, '; ')}. "
            "To start afresh, remove them or use another directory."
        )
    if has_weights_only:
        raise NoCheckpointError(f"{directory} holds only weights, and a run cannot resume from those")
    return None


def _announce(chosen: Item, skipped: list[str]) -> str:
    for reason in skipped:
        warn(f"{reason}; using {chosen.path}")
    return chosen.path
