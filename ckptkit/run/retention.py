"""What to keep, thin and delete: a pure function from records to decisions."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from itertools import chain, islice
from typing import Literal, NamedTuple

from ckptkit.run.order import is_good, is_good_record
from ckptkit.run.records import Checkpoint, Committed
from ckptkit.run.rules import Best, Every, Key, Last, Rule, best_of


class Removal(NamedTuple):
    action: Literal["delete", "thin"]
    reason: str


def decide(
    intact: Mapping[Key, Checkpoint], rules: Sequence[Rule] | None, abandoned: Collection[Key] = ()
) -> dict[Key, Removal]:
    """What the rules give up of a place's intact checkpoints, which come in the run's order. The least valued is first.

    The first in the order stays whatever the rules say.
    """
    living, replaced = _sort_out(intact, rules)
    whole = set(living if rules is None else islice(living, 1))
    as_weights: set[Key] = set()
    for rule in rules or ():
        (as_weights if rule.weights_only else whole).update(_kept_by(rule, living, abandoned))

    removals = {}
    for key in reversed([key for key in intact if key not in whole]):
        if key in replaced:
            removals[key] = Removal("delete", "its step was saved again")
        elif key not in as_weights:
            removals[key] = Removal("delete", "no rule keeps it")
        elif not intact[key].weights_only:
            removals[key] = Removal("thin", "only its weights are kept")
    return removals


def furthest_good(intact: Mapping[Key, Checkpoint]) -> list[Key]:
    """The good checkpoint of the highest step, if there is one, whether or not it was abandoned."""
    steps = {key: each.step for key, each in intact.items() if is_good(each)}
    return [max(steps, key=steps.__getitem__)] if steps else []


def before_infinities(intact: Mapping[Key, Committed]) -> set[Key]:
    """The last checkpoints from before parameters gained infinities, of those that come in the run's order."""

    def among(is_wanted: Callable[[Committed], bool]) -> Iterator[tuple[Key, Committed]]:
        return ((key, each) for key, each in intact.items() if is_wanted(each))

    def steps_before(record: Committed) -> Collection[int]:
        return record.manifest.infinities.before.values() if record.manifest.infinities else ()

    def is_free_of_nan(record: Committed) -> bool:
        return not record.manifest.has_nan

    # NaN may have taken the place of the infinities, and a weights-only checkpoint may lack their parameter.
    newest = (each for kind in (bool, is_free_of_nan, is_good_record) for _, each in islice(among(kind), 1))
    kept: set[Key] = set()
    for step in {step for each in newest for step in steps_before(each)}:
        earlier = (
            key
            for key, each in chain(among(is_good_record), among(is_free_of_nan))
            if each.manifest.step <= step and step not in steps_before(each)  # or the step was saved again since
        )
        kept.update(islice(earlier, 1))
    return kept


def reasons_to_keep(
    intact: Mapping[Key, Checkpoint], rules: Sequence[Rule], abandoned: Collection[Key] = ()
) -> dict[Key, list[Rule]]:
    living, _ = _sort_out(intact, rules)
    reasons: dict[Key, list[Rule]] = {}
    for rule in rules:
        for key in set(_kept_by(rule, living, abandoned)):
            reasons.setdefault(key, []).append(rule)
    return reasons


def _sort_out(
    intact: Mapping[Key, Checkpoint], rules: Sequence[Rule] | None
) -> tuple[Mapping[Key, Checkpoint], set[Key]]:
    """The checkpoints that were not replaced by another save of their step, and the keys of those that were."""
    if not (replaced := _replaced(intact)):
        return intact, replaced
    replaced -= {key for rule in rules or () if isinstance(rule, Best) for key in best_of(intact, rule)}
    return {key: checkpoint for key, checkpoint in intact.items() if key not in replaced}, replaced


def _replaced(intact: Mapping[Key, Checkpoint]) -> set[Key]:
    """The checkpoints whose step has a preferred save that is no worse."""
    if len({each.step for each in intact.values()}) == len(intact):
        return set()
    replaced = set()
    preferred_saves: dict[int, list[Checkpoint]] = {}
    for key, checkpoint in intact.items():
        others = preferred_saves.setdefault(checkpoint.step, [])
        if any(new.weights_only <= checkpoint.weights_only and new.has_nan <= checkpoint.has_nan for new in others):
            replaced.add(key)
        others.append(checkpoint)
    return replaced


def _kept_by(rule: Rule, preferred_first: Mapping[Key, Checkpoint], abandoned: Collection[Key]) -> Iterable[Key]:
    keys = list(preferred_first)
    if isinstance(rule, Best):
        # An abandoned winner does not stand in for the best of the run that went on.
        return [*best_of(preferred_first, rule), *(best_of(preferred_first, rule, abandoned) if abandoned else ())]
    # A weights-only rule is content with any checkpoint that is free of NaN.
    good = (key for key, each in preferred_first.items() if (not each.has_nan if rule.weights_only else is_good(each)))
    if isinstance(rule, Last):
        return keys[: rule.n] + list(islice(good, rule.n))

    def milestones(among: Iterable[Key]) -> set[Key]:
        checkpoints = {key: preferred_first[key] for key in among}
        steps = _milestone_steps(rule, checkpoints, good_ones)
        return {key for key in checkpoints if checkpoints[key].step in steps}

    good_ones = set(good)
    kept = milestones(keys)
    if abandoned:  # an abandoned milestone does not stand in for the run that went on
        kept |= milestones(key for key in keys if key not in abandoned)
    return kept


def _milestone_steps(rule: Every, checkpoints: Mapping[Key, Checkpoint], good: set[Key]) -> set[int]:
    """In each interval, the step of the first good checkpoint; where none is good, that of the first one."""
    interval = rule.interval
    if isinstance(interval, timedelta):
        length, positions = (
            interval.total_seconds(),
            {key: each.created.timestamp() for key, each in checkpoints.items()},
        )
    else:  # the run's first few steps have reached no multiple yet
        length, positions = (
            interval,
            {key: each.step for key, each in checkpoints.items() if not 0 < each.step < interval},
        )
    worst_first = sorted(((key not in good, at, checkpoints[key].step) for key, at in positions.items()), reverse=True)
    return set({at // length: step for _, at, step in worst_first}.values())
