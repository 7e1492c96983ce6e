"""Which checkpoint a path, `--step` and `--best` mean."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from ckptkit.catalog.choice import choose, read_one
from ckptkit.catalog.records import Committed, Record, inspect, is_usable
from ckptkit.catalog.rules import Best, best_of
from ckptkit.catalog.run import Run, is_checkpoint_directory
from ckptkit.errors import NoCheckpointError, abbreviate, warn
from ckptkit.storage import Storage

T = TypeVar("T")


def parse_best(text: str, *, weights_only: bool = False) -> Best:
    """METRIC:min or METRIC:max, and optionally :N. The metric's name may have colons too."""
    parts: list[Any] = text.split(":")
    count = int(parts.pop()) if len(parts) > 2 and parts[-1].isdigit() else 1
    if len(parts) < 2 or parts[-1] not in ("min", "max"):
        raise ValueError(f"{text!r} does not say which way is best: write {text}:min or {text}:max")
    return Best(":".join(parts[:-1]), parts[-1], count, weights_only=weights_only)


def recorded_rules(records: Iterable[Record]) -> list[Best]:
    """The Best rules of the run's latest writer that had any."""
    recorded: Any = next(
        (each.manifest.best for each in list(records)[::-1] if isinstance(each, Committed) and each.manifest.best), ()
    )
    return [Best(metric, mode) for metric, mode in recorded]


def winners(records: Iterable[Record], rule: Best) -> list[str]:
    return best_of({each.path: each.checkpoint for each in list(records)[::-1] if is_usable(each)}, rule)


def read_chosen(
    storage: Storage, path: str, read: Callable[[Committed], T], *, step: int | None, best: str | None, weights: bool
) -> T:
    """Read one checkpoint at a path.

    Of a run, the newest good checkpoint unless one is asked for. An empty `best` means the run's own rule.
    """
    run = Run(storage, path)
    if step is not None and best is not None:
        raise ValueError("pass --step or --best, not both")
    if is_checkpoint_directory(storage, path):
        if step is not None or best is not None:
            raise ValueError(f"{path} is one checkpoint: --step and --best choose among a run's")
        choice = read_one(inspect(storage, path), read)
    elif best is not None:
        choice = read_one(inspect(storage, _best_path(run, best)), read)
    elif (found := choose(run, read, step=step, weights=weights)) is not None:
        choice = found
    else:
        raise NoCheckpointError(f"there is no checkpoint in {path}")
    for message in choice.warnings:
        warn(message)
    return choice.contents


def read_for_showing(
    storage: Storage, path: str, read: Callable[[Committed], T], *, step: int | None = None, best: str | None = None
) -> T:
    """Read one checkpoint at a path, and take a weights-only one only if the run has no other kind."""
    records = Run(storage, path).records().values()
    has_full = any(is_usable(record) and not record.checkpoint.weights_only for record in records)
    return read_chosen(storage, path, read, step=step, best=best, weights=not has_full)


def _best_path(run: Run, best: str) -> str:
    records = run.records().values()
    rules = [rule for rule in recorded_rules(records) if best in ("", rule.metric)]
    if not best and len(rules) != 1:
        raise ValueError(f"{run.path} was not saved with one Best rule: say which, as in --best val_loss:min")
    rule = rules[0] if rules else parse_best(best)
    if not (paths := winners(records, rule)):
        known = sorted({name for each in records if is_usable(each) for name in each.checkpoint.metrics})
        raise NoCheckpointError(
            f"no checkpoint in {run.path} has {rule.metric!r} (there are: {abbreviate(known) or 'none'})"
        )
    return paths[0]
