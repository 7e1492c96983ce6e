"""The one pruner: what a place's rules give up, what stays in spite of them, and the removal of the rest."""

from collections.abc import Callable, Container, Iterator, Mapping
from enum import Enum
from typing import Literal

from ckptkit.errors import abbreviate, logger, tell, warn
from ckptkit.run import commit, followers, names, pins, retention, shared_copy
from ckptkit.run.formats.frozen import COPY_NAME
from ckptkit.run.names import Slot
from ckptkit.run.order import Order, is_good, is_good_record
from ckptkit.run.place import NEWEST_TO_RECHECK, Place, warning_on_failure
from ckptkit.run.records import Checkpoint, Committed, DanglingLinkError, Record, inspect, is_usable
from ckptkit.run.retention import Removal
from ckptkit.run.rules import Best, best_of
from ckptkit.storage.progress import Meter
from ckptkit.storage.thread_locks import cached_property


class Hold(Enum):
    """Why a checkpoint stays although the rules give it up."""

    WAY_BACK = "it is the newest, or the way back"
    HISTORY = "rules that nobody recorded have kept it"
    FINITE = "it is the last from before a parameter gained an infinity"
    WITNESS = "it alone records a roll-back"
    FURTHEST = "it is the furthest good checkpoint"
    ROLLED_BACK = "it is the furthest good checkpoint, and a roll-back abandoned it; --abandoned deletes it"
    AWAITED = "the mirror has yet to get it"
    UPLOADED = "this mount may not have uploaded the later ones yet"
    UNFINISHED = "a follower has yet to see it"
    IN_HAND = "a follower is reading it"
    SCORE_LOST = "a record of its metrics is damaged, so it may be the best"


GIVING_WAY = (Hold.UPLOADED, Hold.AWAITED, Hold.UNFINISHED, Hold.IN_HAND, Hold.ROLLED_BACK)
"""The holds that end when a save is short of room, in turn."""

_LOSSES = {
    Hold.UNFINISHED: "a follower will miss it",
    Hold.IN_HAND: "the follower that is reading it may fail",
    Hold.ROLLED_BACK: "the roll-back from it cannot be undone",
}


class Plan:
    """What would go from a place now, and what is held.

    awaited: gives the ids that another place has yet to get. It is called only if the rules give something up.
    """

    def __init__(self, place: Place, order: Order, awaited: Callable[[], Container[str]] = tuple) -> None:
        self.place, self.order, self._records = place, order, place.inventory.records
        keeps_all = place.rules is None and not order.repeats_a_step()
        self.given_up = {} if keeps_all else retention.decide(self.checkpoints, place.rules, self.abandoned)
        self.holds: dict[Slot, list[Hold]] = {}
        for slot, hold in self._find_holds(awaited) if self.given_up else ():
            self.holds.setdefault(slot, []).append(hold)

    @cached_property
    def intact(self) -> dict[Slot, Committed]:
        return {each.slot: each for each in self.order.in_place(self._records) if each.slot and is_usable(each)}

    @cached_property
    def checkpoints(self) -> Mapping[Slot, Checkpoint]:
        return {slot: each.checkpoint for slot, each in self.intact.items()}

    @cached_property
    def abandoned(self) -> set[Slot]:
        ids = self.order.abandoned
        return {slot for slot, each in self.intact.items() if each.id in ids} if ids else set()

    @cached_property
    def _furthest_good(self) -> list[Slot]:
        return retention.furthest_good(self.checkpoints)

    def removals(self, ended: Container[Hold] = ()) -> dict[Slot, Removal]:
        return {
            slot: removal
            for slot, removal in self.given_up.items()
            if all(hold in ended for hold in self.holds.get(slot, ()))
        }

    def load_bearing(self) -> set[Slot]:
        """The checkpoints that justify a deletion."""
        rules = [rule for rule in self.place.rules or () if isinstance(rule, Best)]
        winners = [slot for rule in rules for slot in best_of(self.checkpoints, rule)]
        winners += (
            slot for rule in rules if self.abandoned for slot in best_of(self.checkpoints, rule, self.abandoned)
        )
        anchor = self._anchor()
        first = list(self.intact)[:NEWEST_TO_RECHECK]
        return {
            *first,
            *winners,
            *self._furthest_good,
            *([anchor.slot] if anchor and anchor.slot else []),
        }

    def _anchor(self) -> Committed | None:
        anchor = self.place.anchor
        now = self.intact.get(anchor.slot) if anchor and anchor.slot else None
        return now if anchor and now and now.id == anchor.id and is_good(now.checkpoint) else None

    def _find_holds(self, awaited: Callable[[], Container[str]]) -> Iterator[tuple[Slot, Hold]]:
        anchor, protected, witnesses, waiting = self._anchor(), self.place.protected, self.order.witnesses(), awaited()
        unfinished, in_hand = self.place.followers.waiting(self.order), self.place.followers.in_hand()
        yield max(self.intact, key=lambda slot: self.intact[slot].clock), Hold.WAY_BACK
        for slot in self.given_up:
            record = self.intact[slot]
            if is_good(record.checkpoint) and (anchor is None or record.clock >= anchor.clock):
                yield slot, Hold.WAY_BACK
            if protected is not None and slot <= protected:
                yield slot, Hold.HISTORY
            if record.id in witnesses:
                yield slot, Hold.WITNESS
            if record.id in waiting or record.id in self.place.in_use:
                yield slot, Hold.AWAITED
            if record.id in unfinished:
                yield slot, Hold.IN_HAND if record.id in in_hand else Hold.UNFINISHED
            if self.place.followers.may_be_best(record, self.place.rules):
                yield slot, Hold.SCORE_LOST
        for slot in self._furthest_good:
            yield slot, Hold.ROLLED_BACK if self.order.is_rolled_back(self.intact[slot]) else Hold.FURTHEST
        for slot in retention.before_infinities(self.intact):
            yield slot, Hold.FINITE
        for slot in self._held_for_uploads():
            yield slot, Hold.UPLOADED

    def _held_for_uploads(self) -> list[Slot]:
        """Where files arrive late and removals at once: the best that has had time to upload, and the next to."""
        storage = self.place.run.storage
        if not (delay := storage.upload_delay(self.place.run.path)):
            return []
        ages = {}
        for slot, record in self.intact.items():
            if is_good_record(record):
                ages[slot] = storage.seconds_since_written(storage.join(record.path, names.MANIFEST))
                if ages[slot] >= delay:
                    break
        young = [slot for slot in reversed(ages) if ages[slot] < delay]
        return [*ages.keys() - young, *sorted(young, key=ages.__getitem__, reverse=True)[:1]]


def confirmed(make_plan: Callable[[], Plan]) -> Plan:
    """A plan whose grounds have been looked at again, since what a place remembers may be stale."""
    plan = make_plan()
    if plan.given_up and plan.place.followers.refresh():
        plan = make_plan()
    remembered = {slot: plan.intact[slot] for slot in plan.load_bearing()} if plan.given_up else {}
    now = {slot: plan.place.inventory.look_at(slot) for slot in remembered}
    is_same = all(is_usable(each) and each.checkpoint == remembered[slot].checkpoint for slot, each in now.items())
    return plan if is_same else make_plan()


def carry_out(plan: Plan, meter: Meter, ended: Container[Hold] = ()) -> None:
    """Remove what a plan gives up. A failure only warns, since the last save is safe."""
    inventory = plan.place.inventory
    for slot, (action, reason) in plan.removals(ended).items():
        # A damaged checkpoint is left for a person.
        record, planned = inventory.look_at(slot), plan.intact[slot]
        if is_usable(record) and (record.id, record.added.keys()) == (planned.id, planned.added.keys()):
            with warning_on_failure(f"{action} the old checkpoint {record.path}"):
                if not why_it_must_stay(record):
                    inventory.forget(slot)
                    losses = [_LOSSES[hold] for hold in plan.holds.get(slot, ()) if hold in _LOSSES]
                    if remove(record, action, reason, even_in_hand=Hold.IN_HAND in ended):
                        if losses:
                            warn(f"{record.path} was given up to make room, so {' and '.join(losses)}")
                        _tell_of_unscored(plan, record)
                    inventory.look_at(slot)
        meter.advance()
    remove_unused_copies(plan.place)
    with warning_on_failure(f"clear old notices of metrics in {plan.place.run.path}"):
        plan.place.followers.drop_stale_notices()


def _tell_of_unscored(plan: Plan, record: Committed) -> None:
    """Say once that checkpoints go without the score that a follower is expected to give."""
    place, checkpoint = plan.place, record.checkpoint
    lacking = [rule.metric for rule in place.rules or () if isinstance(rule, Best)]
    lacking = [name for name in lacking if name not in checkpoint.metrics and name not in place.told_of]
    if not (lacking and place.followers.by_key) or checkpoint.has_nan or record.id in plan.order.abandoned:
        return
    place.told_of.update(lacking)
    behind = [each.name for each in place.followers.by_key.values() if record.id not in each.finished]
    cause = (
        f"the follower {behind[0]!r} is too far behind"
        if behind
        else f"it had {abbreviate([*checkpoint.metrics]) or 'none'}"
    )
    tell(f"{record.path} was pruned without the metric {lacking[0]!r} that a Best rule goes by: {cause}")


def why_it_must_stay(record: Record) -> str | None:
    """The reason, if no rule may remove or thin this checkpoint."""
    if names.PINNED_NOTE in record.entries:
        return "it is pinned"
    is_link = isinstance(record.error, DanglingLinkError) or record.storage.stat(record.path).is_link
    return "it is a link to another directory" if is_link else None


def remove(record: Record, action: Literal["delete", "thin"], reason: str, *, even_in_hand: bool = False) -> bool:
    """Delete a checkpoint or thin it to its weights, and log why. False if it stays as it is."""
    if action == "thin" and not (isinstance(record, Committed) and record.can_be_thinned):
        return False
    with pins.unless_pinned(record) as may_go:
        if not may_go or (isinstance(record, Committed) and not even_in_hand and followers.is_in_hand(record)):
            return False
        if action == "thin" and isinstance(record, Committed):
            commit.thin(record.storage, record)
        elif isinstance(record, Committed) and names.MANIFEST not in record.entries:
            commit.delete_foreign(record.storage, record.path, [file.name for file in record.manifest.files])
        else:
            commit.delete(record.storage, record.path)
    logger.info("%s %s: %s", "thinned" if action == "thin" else "deleted", record.path, reason)
    return True


def remove_unused_copies(place: Place) -> None:
    """Remove the shared copies of frozen tensors whose last checkpoint has gone. A failure only warns."""
    inventory, run = place.inventory, place.run
    if any(map(COPY_NAME.fullmatch, inventory.other_names)):
        with warning_on_failure(f"remove an old copy of frozen tensors in {run.path}"):
            inventory.refresh()
            for path in shared_copy.unused(run, inventory.other_names, inventory.records.values()):
                shared_copy.remove(inspect(run.storage, path))
