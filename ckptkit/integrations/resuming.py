"""The fallback that both frameworks' `last_good` share."""

from collections.abc import Iterable

from ckptkit.errors import CheckpointError, CorruptCheckpointError, DamageError, NoCheckpointError, abbreviate, warn
from ckptkit.foreign.findings import Finding


def first_good(directory: str, newest_first: Iterable[Finding]) -> str | None:
    """The path of the first checkpoint that can be resumed from, or None if there is no checkpoint at all.

    As in a restore, it warns of each one that it passes over for damage or NaN, and raises if none is left.
    """
    skipped: list[str] = []
    with_nan: list[Finding] = []
    has_weights_only = False
    for item in newest_first:
        if item.status == "unreadable":
            raise CheckpointError(f"cannot check {item.path}: {item.note}")
        if not item.is_sound:
            skipped.append(f"{item.path} is damaged ({DamageError(*item.problems)})")
        elif item.can_resume:
            return _announce(item, skipped)
        elif not item.lacks_state:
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


def _announce(chosen: Finding, skipped: list[str]) -> str:
    for reason in skipped:
        warn(f"{reason}; using {chosen.path}")
    return chosen.path
