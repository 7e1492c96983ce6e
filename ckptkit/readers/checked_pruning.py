"""Pruning a run from outside: the retention rules, applied only once what they keep has been verified."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from ckptkit.errors import CheckpointError, DamageError, DirectoryInUseError, NoCheckpointError
from ckptkit.readers.own_checks import verify_checkpoint
from ckptkit.readers.scope import Scope
from ckptkit.readers.tools.items import Item
from ckptkit.run import names, pruning, retention
from ckptkit.run.directory import Run
from ckptkit.run.names import Slot
from ckptkit.run.order import Order, is_good_record
from ckptkit.run.place import Place
from ckptkit.run.pruning import Hold, Plan
from ckptkit.run.records import Committed, DanglingLinkError, Record, Status, is_usable
from ckptkit.run.retention import Removal
from ckptkit.run.rules import Rule, describe


@dataclass(frozen=True)
class Decision:
    """What `ckptkit prune` will do with one checkpoint, and why."""

    record: Record
    action: Literal["keep", "delete", "thin"]
    reason: str


@contextmanager
def as_only_writer(run: Run, *, trust_absence: bool) -> Iterator[None]:
    try:
        lock = run.storage.lock(run.storage.join(run.path, names.LOCK))
    except BlockingIOError:
        raise DirectoryInUseError(f"another process is saving checkpoints to {run.path}: stop it first") from None
    if lock is None and not trust_absence and any(each.status is Status.INCOMPLETE for each in run.records().values()):
        raise DirectoryInUseError(f"a save to {run.path} has not finished: if its writer is dead, pass --no-writer")
    try:
        yield
    finally:
        if lock is not None:
            lock.release()


def plan(scope: Scope, run: Run, rules: Sequence[Rule], *, damaged: bool, abandoned: bool) -> list[Decision]:
    """What the run's pruner would do under these rules, by slot. Without rules, every intact checkpoint stays."""
    place = Place(run, tuple(rules) or None)
    place.read_all()
    if not place.inventory.records:
        raise NoCheckpointError(f"there is no checkpoint in {run.path}")
    checked: dict[Slot, Item] = {}
    while True:  # damage in one that would stay gives another its place
        order = Order([place.listing])
        place.anchor = next(filter(is_good_record, order.in_place(place.inventory.records)), None)
        outcome = Plan(place, order)
        removals = outcome.removals() if rules else {}
        if abandoned and place.anchor is not None and place.anchor.id not in order.abandoned:
            removals |= {
                slot: Removal("delete", order.abandoned[outcome.intact[slot].id].value) for slot in outcome.abandoned
            }
        staying = (slot for slot in place.inventory.records if slot not in removals or removals[slot].action == "thin")
        if not _check(scope, place, [slot for slot in staying if slot not in checked], checked):
            break

    reasons = retention.reasons_to_keep(outcome.checkpoints, rules, outcome.abandoned)
    own_rules, decisions = place.notes.keep, []
    own_reasons = retention.reasons_to_keep(outcome.checkpoints, own_rules or (), outcome.abandoned)
    for slot, record in sorted(place.inventory.records.items()):
        kept_by = ", ".join(map(describe, reasons.get(slot, ())))
        if why_kept := pruning.why_it_must_stay(record):
            decision = Decision(record, "keep", why_kept)
        elif slot not in outcome.intact:
            problem = f"damaged ({DamageError(*checked[slot].problems)})"
            why_kept = (
                "; --damaged deletes it" if not damaged else "" if place.anchor else "; no good checkpoint is left"
            )
            decision = Decision(record, "keep" if why_kept else "delete", problem + why_kept)
        elif (removal := removals.get(slot)) and (removal.action == "delete" or outcome.intact[slot].can_be_thinned):
            overruled = [
                rule for rule in own_reasons.get(slot, ()) if removal.action == "delete" or not rule.weights_only
            ]
            by_own = "keep=None" if own_rules is None else ", ".join(map(describe, overruled))
            flag = f", but the run's own rules would keep it ({by_own})" if by_own else ""
            reason = kept_by if kept_by and removal.action == "thin" else removal.reason
            decision = Decision(record, removal.action, reason + flag)
        else:
            holds = outcome.holds.get(slot, ()) if slot in outcome.given_up else ()
            held_by = next((hold.value for hold in holds), Hold.WAY_BACK.value if rules else "intact")
            decision = Decision(record, "keep", kept_by or held_by)
        decisions.append(decision)
    return decisions


def carry_out(run: Run, decisions: list[Decision]) -> None:
    for decision in decisions:
        if decision.action != "keep":
            pruning.remove(decision.record, decision.action, decision.reason)
    place = Place(run)
    place.inventory.refresh()
    pruning.remove_unused_copies(place)


def _check(scope: Scope, place: Place, slots: list[Slot], checked: dict[Slot, Item]) -> bool:
    """Verify some checkpoints, and tell the place what was found. Returns whether there were any."""
    # A link to a volume that is not mounted stays, and counts for nothing.
    records = {slot: place.inventory.records[slot] for slot in slots}
    records = {slot: each for slot, each in records.items() if not isinstance(each.error, DanglingLinkError)}
    for slot, record in records.items():
        item = verify_checkpoint(scope, record)
        if item is None or item.status in ("unreadable", "incomplete"):
            raise CheckpointError(f"cannot check {record.path}: {item.note if item else 'it has gone'}")
        checked[slot] = item
        if isinstance(record, Committed) and item.is_sound != is_usable(record):
            place.inventory.set_damaged(record, not item.is_sound)
    return bool(records)
