"""Exporting the first good checkpoints among a run's candidates: one, or the mean of several."""

from collections.abc import Callable, Sequence

from ckptkit.errors import CorruptCheckpointError, DamageError, NoCheckpointError, abbreviate, warn
from ckptkit.readers.backup_fallback import ADVICE
from ckptkit.readers.bundles import Bundle
from ckptkit.readers.candidates import Candidate
from ckptkit.weights.averaging import MemberDamageError
from ckptkit.weights.exporting import Exported


def export_first_good(
    run: str,
    candidates: Sequence[Candidate],
    count: int,
    open_bundle: Callable[[str], Bundle],
    write: Callable[[list[Bundle]], Exported],
) -> Exported:
    """Export the mean of the first `count` good candidates of different steps.

    Damage may show only while the export is written. It then starts again, with the next candidate in that one's place.
    """
    bundles: dict[str, Bundle] = {}
    faults: dict[str, str] = {}

    def is_good(candidate: Candidate) -> bool:
        if (path := candidate.path) not in bundles and path not in faults:
            try:
                if fault := candidate.fault():
                    faults[path] = f"{path} {fault}"
                else:
                    bundles[path] = open_bundle(path)
            except CorruptCheckpointError as error:
                faults[path] = str(error).removesuffix(f". {ADVICE}")
        return path not in faults

    while True:
        chosen: dict[int, str] = {}
        for candidate in candidates:
            if len(chosen) < count and candidate.step not in chosen and is_good(candidate):
                chosen[candidate.step] = candidate.path
        if len(chosen) < count:
            raise _too_few(run, len(chosen), count, list(faults.values()))
        paths = [chosen[step] for step in sorted(chosen, reverse=True)]
        try:
            exported = write([bundles[path] for path in paths])
        except DamageError as damage:  # the files beside the weights are the newest's
            path = damage.path if isinstance(damage, MemberDamageError) else paths[0]
            culprit = next(each for each in paths if bundles[each].path == path)
            faults[culprit] = f"{culprit} is damaged ({damage})"
            continue
        for fault in faults.values():
            warn(f"{fault}; using step{'s' * (count > 1)} {abbreviate(sorted(chosen))} instead")
        return exported


def _too_few(run: str, found: int, count: int, faults: list[str]) -> Exception:
    lack = f"{found} good checkpoint{'s' * (found != 1)} to average, not {count}" if count > 1 else "no good checkpoint"
    if faults:
        return CorruptCheckpointError(f"{run} has {lack}: {abbreviate(faults, 5, '; ')}")
    return NoCheckpointError(f"{run} has {lack}")
