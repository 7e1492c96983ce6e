"""Which checkpoints `export` tries, where it does not simply take the one that a path, `--step` and `--best` mean."""

import math
from dataclasses import replace
from typing import NamedTuple

from ckptkit.cli import picking
from ckptkit.errors import NoCheckpointError, abbreviate, warn
from ckptkit.readers import candidates
from ckptkit.readers.candidates import Candidate, TrainerRun
from ckptkit.readers.own_format import OwnFolder
from ckptkit.readers.ownership import is_own_checkpoint
from ckptkit.readers.tools.listing import File, Folder
from ckptkit.run.directory import Run
from ckptkit.run.order import Order
from ckptkit.run.rules import Best


class Sources(NamedTuple):
    """The checkpoints to try, the preferred first. One that is `named` is read whatever it holds."""

    candidates: list[Candidate]
    named: bool = False


def sources_at(
    place: File | Folder, step: int | None, best: str | None, key: str | None, average: int | None
) -> Sources | None:
    """The sources in Trainer's output directory, or those of an average. None for anything else."""
    picking.refuse_both(step, best)
    if average is not None and step is not None:
        raise ValueError("pass --step or --average, not both")
    if (trainers := TrainerRun.at(place)) is not None:
        return _of_trainer(trainers, step, best, is_average=average is not None)
    if average is None:
        return None
    if not isinstance(place, Folder) or not OwnFolder.detect(place) or is_own_checkpoint(place):
        raise ValueError(f"{place.path} is no run of ckptkit's or of Trainer's: --average takes a run's checkpoints")
    order = Order.of(run := Run(place.session.storage, place.path))
    if best is None:
        return Sources(list(candidates.of_own_run(order, list(order), key)))
    rule = replace(picking.rule_for(run, order, best), n=max(1, len(order.committed)))
    return Sources(list(candidates.of_own_run(order, picking.winners_of(run, order, rule), key)))


def _of_trainer(run: TrainerRun, step: int | None, best: str | None, *, is_average: bool) -> Sources:
    if step is not None:
        return Sources([run.candidate(step)], named=True)
    if best is None:
        return Sources(list(map(run.candidate, run.saves)))
    if (newest := next(iter(run.finished.values()), None)) is None:
        raise NoCheckpointError(f"no save in {run.path} has finished, so none is the best")
    if not best and not is_average and (step := newest.best_step) is not None:
        if step not in run.saves:
            raise NoCheckpointError(f"Trainer's best model is that of step {step}, which is not in {run.path}")
        return Sources([run.candidate(step)], named=True)
    own_rule = newest.best_rule
    if not best and own_rule is None:
        raise ValueError(f"{run.path} was trained with no metric_for_best_model: say which, as in --best eval_loss:min")
    rule = own_rule if own_rule and best in ("", own_rule.metric) else picking.parse_best(best)
    return Sources(list(map(run.candidate, _steps_by(rule, run))))


def _steps_by(rule: Best, run: TrainerRun) -> list[int]:
    """The steps that were both saved and measured, the best first. A tie goes to the earlier, and NaN never wins."""
    metrics = {step: save.metrics for step, save in run.finished.items()}
    scores = {step: each[rule.metric] for step, each in metrics.items() if rule.metric in each}
    scores = {step: value if rule.mode == "min" else -value for step, value in scores.items() if not math.isnan(value)}
    if not scores:
        known = abbreviate(sorted({name for each in metrics.values() for name in each}), 20)
        raise NoCheckpointError(f"no checkpoint in {run.path} has {rule.metric!r} (there are: {known or 'none'})")
    if unfinished := [save.place.path for step, save in run.saves.items() if step not in metrics]:
        warn(f"the state of {abbreviate(unfinished, 3)} cannot be read, so the best is chosen among the others")
    return sorted(scores, key=lambda step: (scores[step], step))
