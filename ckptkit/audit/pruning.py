"""Pruning a run from outside: the retention rules, applied only once what they keep has been verified."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from ckptkit.audit.checkpoints import verify_checkpoint
from ckptkit.audit.report import Item
from ckptkit.audit.scope import Scope
from ckptkit.catalog import commit, names, retention
from ckptkit.catalog.names import Slot
from ckptkit.catalog.records import Checkpoint, Record, Status
from ckptkit.catalog.rules import Best, Last, Rule
from ckptkit.catalog.run import Run, by_preference, has_place
from ckptkit.errors import CheckpointError, DamageError, DirectoryInUseError, NoCheckpointError


@dataclass(frozen=True)
class Decision:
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
    """Oldest first. Without rules, every intact checkpoint stays."""
    records = {slot: record for slot, record in run.records().items() if has_place(record)}
    if not records:
        raise NoCheckpointError(f"there is no checkpoint in {run.path}")
    checked: dict[Slot, Item] = {}

    def usable(slot: Slot) -> Checkpoint | None:
        is_sound = checked[slot].is_sound if slot in checked else records[slot].is_usable
        return records[slot].checkpoint if is_sound else None

    while True:  # damage in one that would stay gives another its place
        known = {slot: usable(slot) for slot in records}
        preferred = (slot for slot, _ in by_preference(reversed(records), lambda slot: slot.step))
        anchor = next((slot for slot in preferred if (each := known[slot]) and retention.is_good(each)), None)
        removals = {each.slot: each for each in retention.decide(known, rules, anchor)} if rules else {}
        staying = [slot for slot in records if slot not in removals or removals[slot].action == "thin"]
        if not (unchecked := [slot for slot in staying if slot not in checked]):
            break
        for slot in unchecked:
            item = verify_checkpoint(scope, records[slot])
            if item is None or item.status in ("unreadable", "incomplete"):
                raise CheckpointError(f"cannot check {records[slot].path}: {item.note if item else 'it has gone'}")
            checked[slot] = item

    reasons, decisions = retention.reasons_to_keep(known, rules), []
    for slot, record in records.items():
        kept_by = ", ".join(map(_describe, reasons.get(slot, ())))
        if run.storage.stat(record.path).is_link:
            decision = Decision(record, "keep", "it is a link to another directory")
        elif known[slot] is None:
            problem = f"damaged ({DamageError(*checked[slot].problems)})"
            why_kept = "; --damaged deletes it" if not damaged else "" if anchor else "; no good checkpoint is left"
            decision = Decision(record, "keep" if why_kept else "delete", problem + why_kept)
        elif (removal := removals.get(slot)) and (removal.action == "delete" or record.can_be_thinned):
            decision = Decision(record, removal.action, kept_by or removal.reason)
        else:
            decision = Decision(record, "keep", kept_by or ("it is the newest, or the way back" if rules else "intact"))
        decisions.append(decision)
    return decisions


def carry_out(run: Run, decisions: list[Decision]) -> None:
    for decision in decisions:
        if decision.action == "delete":
            commit.delete(run.storage, decision.record.path)
        elif decision.action == "thin":
            commit.thin(run.storage, decision.record)


def _describe(rule: Rule) -> str:
    if isinstance(rule, Best):
        text = f"best {rule.metric}"
    else:
        text = f"last {rule.n}" if isinstance(rule, Last) else f"every {rule.interval}"
    return text + " (weights)" * rule.weights_only
