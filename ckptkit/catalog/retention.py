"""What to keep, thin and delete: a pure function from records to decisions."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from itertools import islice
from typing import Literal, NamedTuple

from ckptkit.catalog.names import Slot
from ckptkit.catalog.records import Checkpoint
from ckptkit.catalog.rules import Best, Every, Last, Rule, best_of
from ckptkit.catalog.run import by_preference


class Removal(NamedTuple):
    slot: Slot
    action: Literal["delete", "thin"]
    reason: str


def is_good(checkpoint: Checkpoint) -> bool:
    return not checkpoint.weights_only and not checkpoint.has_nan


def decide(run: Mapping[Slot, Checkpoint | None], rules: Sequence[Rule] | None, anchor: Slot | None) -> list[Removal]:
    """What may go, oldest first. Everything else stays.

    None in `run` is a damaged or unreadable checkpoint: it holds its place in the order and counts for
    nothing else. `anchor` is the newest good checkpoint that this process has written or fully verified.
    """
    slots, checkpoints, abandoned = [], [], set()
    for slot, is_abandoned in by_preference(sorted(run, reverse=True), lambda slot: slot.step):
        if (checkpoint := run[slot]) is not None:
            slots.append(slot)
            checkpoints.append(checkpoint)
            if is_abandoned:
                abandoned.add(slot)
    if not slots:
        return []

    winners = {slots[i] for rule in rules or () if isinstance(rule, Best) for i in best_of(checkpoints, rule)}
    replaced = _replaced(slots, checkpoints) - winners
    living = {slot: checkpoint for slot, checkpoint in zip(slots, checkpoints, strict=True) if slot not in replaced}
    whole = set(living) if rules is None else {slots[0]}
    as_weights: set[Slot] = set()
    for rule in rules or ():
        (as_weights if rule.weights_only else whole).update(_kept_by(rule, living, abandoned))

    removals = []
    for slot in sorted(set(slots) - whole):
        checkpoint = run[slot]
        assert checkpoint is not None
        if is_good(checkpoint) and (anchor is None or slot >= anchor):
            continue  # the way back
        if slot in replaced:
            removals.append(Removal(slot, "delete", "its step was saved again"))
        elif slot not in as_weights:
            removals.append(Removal(slot, "delete", "no rule keeps it"))
        elif not checkpoint.weights_only:
            removals.append(Removal(slot, "thin", "only its weights are kept"))
    return removals


def _replaced(slots: list[Slot], checkpoints: list[Checkpoint]) -> set[Slot]:
    """Those whose step has a later save that is no worse."""
    if len({slot.step for slot in slots}) == len(slots):
        return set()
    replaced = set()
    later_saves: dict[int, list[Checkpoint]] = {}
    for slot, checkpoint in sorted(zip(slots, checkpoints, strict=True), key=lambda pair: pair[0], reverse=True):
        later = later_saves.setdefault(slot.step, [])
        if any(new.weights_only <= checkpoint.weights_only and new.has_nan <= checkpoint.has_nan for new in later):
            replaced.add(slot)
        later.append(checkpoint)
    return replaced


def _kept_by(rule: Rule, preferred_first: dict[Slot, Checkpoint], abandoned: set[Slot]) -> Iterable[Slot]:
    slots = list(preferred_first)
    if isinstance(rule, Best):
        return [slots[i] for i in best_of(list(preferred_first.values()), rule)]
    if isinstance(rule, Last):
        usable = (
            slot
            for slot, checkpoint in preferred_first.items()
            if (not checkpoint.has_nan if rule.weights_only else is_good(checkpoint))
        )
        return slots[: rule.n] + list(islice(usable, rule.n))
    steps = _milestones(rule, preferred_first.values())
    if abandoned:  # an abandoned milestone does not stand in for the run that went on
        steps |= _milestones(rule, (preferred_first[slot] for slot in slots if slot not in abandoned))
    return [slot for slot in slots if slot.step in steps]


def _milestones(rule: Every, checkpoints: Iterable[Checkpoint]) -> set[int]:
    interval = rule.interval
    if isinstance(interval, timedelta):
        seconds = interval.total_seconds()
        latest_first = sorted(((each.created.timestamp(), each.step) for each in checkpoints), reverse=True)
        return set({time // seconds: step for time, step in latest_first}.values())
    highest_first = sorted((each.step for each in checkpoints), reverse=True)
    # The run's first few steps have reached no multiple yet.
    return set({step // interval: step for step in highest_first if not 0 < step < interval}.values())
