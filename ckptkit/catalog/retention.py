"""What to keep, thin and delete: a pure function from records to decisions."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from itertools import islice
from typing import Literal, NamedTuple

from ckptkit.catalog.names import Slot
from ckptkit.catalog.order import by_preference, is_good
from ckptkit.catalog.records import Checkpoint
from ckptkit.catalog.rules import Best, Every, Last, Rule, best_of
from ckptkit.formats.lineage import RollBack


class Removal(NamedTuple):
    slot: Slot
    action: Literal["delete", "thin"]
    reason: str


def decide(
    run: Mapping[Slot, Checkpoint | None],
    rules: Sequence[Rule] | None,
    anchor: Slot | None,
    roll_backs: Sequence[RollBack] = (),
) -> list[Removal]:
    """What may go, oldest first. Everything else stays.

    None in `run` is a damaged or unreadable checkpoint: it holds its place in the order and counts for
    nothing else. `anchor` is the newest good checkpoint that this process has written or fully verified.
    """
    intact, living, replaced, abandoned = _sort_out(run, rules, roll_backs)
    whole = set(living if rules is None else islice(living, 1))
    whole |= before_infinities(intact)
    as_weights: set[Slot] = set()
    for rule in rules or ():
        (as_weights if rule.weights_only else whole).update(_kept_by(rule, living, abandoned))

    removals = []
    for slot in sorted(intact.keys() - whole):
        checkpoint = intact[slot]
        if is_good(checkpoint) and (anchor is None or slot >= anchor):
            continue  # the way back
        if slot in replaced:
            removals.append(Removal(slot, "delete", "its step was saved again"))
        elif slot not in as_weights:
            removals.append(Removal(slot, "delete", "no rule keeps it"))
        elif not checkpoint.weights_only:
            removals.append(Removal(slot, "thin", "only its weights are kept"))
    return removals


def reasons_to_keep(
    run: Mapping[Slot, Checkpoint | None], rules: Sequence[Rule], roll_backs: Sequence[RollBack]
) -> dict[Slot, list[Rule]]:
    _, living, _, abandoned = _sort_out(run, rules, roll_backs)
    reasons: dict[Slot, list[Rule]] = {}
    for rule in rules:
        for slot in set(_kept_by(rule, living, abandoned)):
            reasons.setdefault(slot, []).append(rule)
    return reasons


def before_infinities(preferred_first: Mapping[Slot, Checkpoint]) -> set[Slot]:
    """The last of these checkpoints from before parameters gained infinities. They stay whatever the rules say."""
    free_of_nan = {slot: each for slot, each in preferred_first.items() if not each.has_nan}
    good = {slot: each for slot, each in free_of_nan.items() if is_good(each)}
    # NaN may have taken the place of the infinities, and a weights-only checkpoint may lack their parameter.
    newest = (each for among in (preferred_first, free_of_nan, good) for each in islice(among.values(), 1))
    kept: set[Slot] = set()
    for step in {step for each in newest for step in each._before_infinities}:
        earlier = (
            slot
            for slot, each in (good | free_of_nan).items()  # the good ones first
            if slot.step <= step and step not in each._before_infinities  # or the step was saved again since
        )
        kept.update(islice(earlier, 1))
    return kept


def _sort_out(
    run: Mapping[Slot, Checkpoint | None], rules: Sequence[Rule] | None, roll_backs: Sequence[RollBack]
) -> tuple[dict[Slot, Checkpoint], dict[Slot, Checkpoint], set[Slot], set[Slot]]:
    """The intact ones, preferred first; those of them that were not replaced; the replaced; the abandoned."""
    order = list(by_preference(sorted(run, reverse=True), roll_backs))
    abandoned = {slot for slot, is_abandoned in order if is_abandoned}
    intact = {slot: checkpoint for slot, _ in order if (checkpoint := run[slot])}
    living, replaced = intact, _replaced(intact)
    if replaced:
        replaced -= {slot for rule in rules or () if isinstance(rule, Best) for slot in best_of(intact, rule)}
        living = {slot: checkpoint for slot, checkpoint in intact.items() if slot not in replaced}
    return intact, living, replaced, abandoned


def _replaced(intact: dict[Slot, Checkpoint]) -> set[Slot]:
    """The checkpoints whose step has a later save that is no worse."""
    if len({slot.step for slot in intact}) == len(intact):
        return set()
    replaced = set()
    later_saves: dict[int, list[Checkpoint]] = {}
    for slot, checkpoint in sorted(intact.items(), reverse=True):
        later = later_saves.setdefault(slot.step, [])
        if any(new.weights_only <= checkpoint.weights_only and new.has_nan <= checkpoint.has_nan for new in later):
            replaced.add(slot)
        later.append(checkpoint)
    return replaced


def _kept_by(rule: Rule, preferred_first: dict[Slot, Checkpoint], abandoned: set[Slot]) -> Iterable[Slot]:
    slots = list(preferred_first)
    if isinstance(rule, Best):
        return best_of(preferred_first, rule)
    # A weights-only rule is content with any checkpoint that is free of NaN.
    good = (
        slot for slot, each in preferred_first.items() if (not each.has_nan if rule.weights_only else is_good(each))
    )
    if isinstance(rule, Last):
        return slots[: rule.n] + list(islice(good, rule.n))

    def milestones(among: Iterable[Slot]) -> set[Slot]:
        checkpoints = {slot: preferred_first[slot] for slot in among}
        steps = _milestone_steps(rule, checkpoints, good_ones)
        return {slot for slot in checkpoints if slot.step in steps}

    good_ones = set(good)
    kept = milestones(slots)
    if abandoned:  # an abandoned milestone does not stand in for the run that went on
        kept |= milestones(slot for slot in slots if slot not in abandoned)
    return kept


def _milestone_steps(rule: Every, checkpoints: Mapping[Slot, Checkpoint], good: set[Slot]) -> set[int]:
    """In each interval, the step of the first good checkpoint; where none is good, that of the first one."""
    interval = rule.interval
    if isinstance(interval, timedelta):
        length, positions = (
            interval.total_seconds(),
            {slot: each.created.timestamp() for slot, each in checkpoints.items()},
        )
    else:  # the run's first few steps have reached no multiple yet
        length, positions = interval, {slot: slot.step for slot in checkpoints if not 0 < slot.step < interval}
    worst_first = sorted(((slot not in good, at, slot.step) for slot, at in positions.items()), reverse=True)
    return set({at // length: step for _, at, step in worst_first}.values())
