"""Pruning a run from outside: the retention rules, applied only once what they keep has been verified."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from ckptkit.audit.checkpoints import verify_checkpoint
from ckptkit.audit.scope import Scope
from ckptkit.catalog import names, pruning, retention, shared_copy
from ckptkit.catalog.names import Slot
from ckptkit.catalog.notes import RunNotes, read_notes
from ckptkit.catalog.order import by_preference, is_good, roll_backs_of
from ckptkit.catalog.records import Checkpoint, Committed, DanglingLinkError, Record, Status, inspect, is_usable
from ckptkit.catalog.rules import Rule, describe
from ckptkit.catalog.run import Run
from ckptkit.errors import CheckpointError, DamageError, DirectoryInUseError, NoCheckpointError
from ckptkit.foreign.items import Item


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


def plan(scope: Scope, run: Run, rules: Sequence[Rule], *, damaged: bool) -> list[Decision]:
    """A decision for each checkpoint of a run, oldest first. Without rules, every intact checkpoint stays."""
    records = {slot: record for slot, record in run.records().items() if record.has_place}
    if not records:
        raise NoCheckpointError(f"there is no checkpoint in {run.path}")
    checked: dict[Slot, Item] = {}
    roll_backs = roll_backs_of(run, reversed(records.values()))

    def usable(slot: Slot) -> Checkpoint | None:
        record = records[slot]
        is_sound = checked[slot].is_sound if slot in checked else is_usable(record)
        return record.checkpoint if is_sound and isinstance(record, Committed) else None

    while True:  # damage in one that would stay gives another its place
        known = {slot: usable(slot) for slot in records}
        preferred = (slot for slot, _ in by_preference(reversed(records), roll_backs))
        anchor = next((slot for slot in preferred if is_good(known[slot])), None)
        removals = {each.slot: each for each in retention.decide(known, rules, anchor, roll_backs)} if rules else {}
        staying = [slot for slot in records if slot not in removals or removals[slot].action == "thin"]
        # A link to a volume that is not mounted stays, and counts for nothing.
        reachable = (slot for slot in staying if not isinstance(records[slot].error, DanglingLinkError))
        if not (unchecked := [slot for slot in reachable if slot not in checked]):
            break
        for slot in unchecked:
            item = verify_checkpoint(scope, records[slot])
            if item is None or item.status in ("unreadable", "incomplete"):
                raise CheckpointError(f"cannot check {records[slot].path}: {item.note if item else 'it has gone'}")
            checked[slot] = item

    reasons, decisions = retention.reasons_to_keep(known, rules, roll_backs), []
    own_rules = (read_notes(run) or RunNotes()).keep
    own_reasons = retention.reasons_to_keep(known, own_rules or (), roll_backs)
    for slot, record in records.items():
        kept_by = ", ".join(map(describe, reasons.get(slot, ())))
        if why_kept := pruning.why_it_must_stay(record):
            decision = Decision(record, "keep", why_kept)
        elif known[slot] is None or not isinstance(record, Committed):
            problem = f"damaged ({DamageError(*checked[slot].problems)})"
            why_kept = "; --damaged deletes it" if not damaged else "" if anchor else "; no good checkpoint is left"
            decision = Decision(record, "keep" if why_kept else "delete", problem + why_kept)
        elif (removal := removals.get(slot)) and (removal.action == "delete" or record.can_be_thinned):
            overruled = [
                rule for rule in own_reasons.get(slot, ()) if removal.action == "delete" or not rule.weights_only
            ]
            by_own = "keep=None" if own_rules is None else ", ".join(map(describe, overruled))
            flag = f", but the run's own rules would keep it ({by_own})" if by_own else ""
            decision = Decision(record, removal.action, (kept_by or removal.reason) + flag)
        else:
            decision = Decision(record, "keep", kept_by or ("it is the newest, or the way back" if rules else "intact"))
        decisions.append(decision)
    return decisions


def carry_out(run: Run, decisions: list[Decision]) -> None:
    for decision in decisions:
        if decision.action != "keep":
            pruning.remove(decision.record, decision.action, decision.reason)
    remaining = (record for record in run.records().values() if record.has_place)
    for path in shared_copy.unused(run, run.storage.names(run.path), remaining):
        shared_copy.remove(inspect(run.storage, path))
