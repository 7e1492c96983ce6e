"""Which checkpoint a path, `--step` and `--best` mean."""

import shlex
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from ckptkit.errors import NoCheckpointError, abbreviate, warn
from ckptkit.readers.candidates import trainers_rule
from ckptkit.readers.own_format import read_at
from ckptkit.readers.tools.interface import Picker
from ckptkit.run import elsewhere, followers
from ckptkit.run.directory import Run, is_checkpoint_directory
from ckptkit.run.notes import RunNotes, read_notes
from ckptkit.run.order import Order
from ckptkit.run.records import Committed, is_usable
from ckptkit.run.rules import Best
from ckptkit.storage import Storage

T = TypeVar("T")


def parse_best(text: str, *, weights_only: bool = False) -> Best:
    """METRIC:min or METRIC:max, and optionally :N. The metric's name may have colons too."""
    parts: list[Any] = text.split(":")
    count = int(parts.pop()) if len(parts) > 2 and parts[-1].isdigit() else 1
    if len(parts) < 2 or parts[-1] not in ("min", "max"):
        raise ValueError(f"{text!r} does not say which way is best: write {text}:min or {text}:max")
    return Best(":".join(parts[:-1]), parts[-1], count, weights_only=weights_only)


def read_chosen(
    storage: Storage, path: str, read: Callable[[Committed], T], *, step: int | None, best: str | None, weights: bool
) -> T:
    """Read one checkpoint at a path.

    Of a run, the newest good checkpoint unless one is asked for. An empty `best` means the run's own rule.
    """
    refuse_both(step, best)
    if (step is not None or best is not None) and is_checkpoint_directory(storage, path):
        raise ValueError(f"{path} is one checkpoint: --step and --best choose among a run's")
    if best is not None:
        order = Order.of(run := Run(storage, path))
        path = winners_of(run, order, rule_for(run, order, best))[0].path
    return read_at(storage, path, read, step=step, weights=weights)


def refuse_both(step: int | None, best: str | None) -> None:
    if step is not None and best is not None:
        raise ValueError("pass --step or --best, not both")


def picker_for(step: int | None, best: str | None) -> Picker | None:
    """The picker of the checkpoint that the options name. None if neither was given."""
    return None if step is None and best is None else partial(read_chosen, step=step, best=best)


def refuse_if_elsewhere(run: Run, best: str | None, command: Callable[[str], Sequence[str]]) -> None:
    """Raise if the run's newest checkpoint, or its best, is known to lie in another of its places.

    command: gives the words of the command that would work on that place.
    """
    if not (entries := elsewhere.recorded(run)):
        return
    order = Order.of(run)
    if best is None:
        entry, what = elsewhere.newer(entries, order), "newest checkpoint"
    else:
        rule = rule_for(run, order, best)
        entry, what = elsewhere.better(entries, order, rule), f"best {rule.metric}"
    if entry is not None:
        words = shlex.join(["ckptkit", *command(entry.place)])
        raise NoCheckpointError(
            f"the run's {what} is step {entry.step}, which lies in {elsewhere.describe(entry)} and not in {run.path}. "
            f"To take one that is here, pass --step. To take that one, run: {words}"
        )


def rule_for(run: Run, order: Order, best: str) -> Best:
    """The rule that the value of --best means. Without a metric it is that of the run's Trainer, or the run's own."""
    if (trainers := trainers_rule(order)) is not None and best in ("", trainers.metric):
        return trainers
    rules = [rule for rule in order.recorded_rules() if best in ("", rule.metric)]
    if not best and len(rules) != 1:
        has = f"has {len(rules)} Best rules" if rules else "was not saved with one Best rule"
        choices = " or ".join(f"--best {rule.metric}" for rule in rules) or "--best val_loss:min"
        raise ValueError(f"{run.path} {has}: say which, as in {choices}")
    return rules[0] if rules else parse_best(best)


def winners_of(run: Run, order: Order, rule: Best) -> list[Committed]:
    """A rule's winners in this directory, the best first. It raises if there is none."""
    if not (winners := order.best(rule)):
        known = sorted({name for each in order.committed if is_usable(each) for name in each.checkpoint.metrics})
        raise NoCheckpointError(
            f"no checkpoint in {run.path} has {rule.metric!r} (there are: {abbreviate(known) or 'none'})"
        )
    if (entry := elsewhere.better(elsewhere.recorded(run), order, rule)) is not None:
        warn(f"the run's best {rule.metric} is step {entry.step}, which lies in {elsewhere.describe(entry)}")
    _check_for_late_scores(run, order, rule, winners[0])
    return winners


def _check_for_late_scores(run: Run, order: Order, rule: Best, winner: Committed) -> None:
    """Warn if a follower has yet to score some checkpoints. Raise if no job is left to bring its scores here."""
    living = {each.id: each for each in order.committed if each.id not in order.abandoned}
    scored = {key for key, each in living.items() if rule.metric in each.checkpoint.metrics}
    added = {key for key in scored if rule.metric not in living[key].manifest.metrics}
    for follower in followers.read(run).values():
        waiting = [living[key].manifest.step for key in follower.unfinished(order) if key in living.keys() - scored]
        if not waiting or added.isdisjoint(follower.finished):
            continue
        lack = f"the follower {follower.name!r} has given no {rule.metric} for step {abbreviate(sorted(waiting))}"
        job = (read_notes(run) or RunNotes()).job
        if follower.is_copy and job is not None and job.state != "running":
            raise NoCheckpointError(
                f"{lack} in {run.path}. It works in the run's other place, where its last scores stay. Use that place, "
                f"or bring them here with `ckptkit copy`. The best one here is --step {winner.manifest.step}"
            )
        warn(f"{lack} yet, so step {winner.manifest.step} is only the best so far")
