"""Which checkpoints a run has abandoned: a pure function of their manifests."""

from collections.abc import Iterable, Sequence
from enum import Enum
from typing import NamedTuple

from ckptkit.run.formats.lineage import MOST_REMEMBERED, History, RoundChange
from ckptkit.run.names import Slot
from ckptkit.run.records import Committed


class Abandoned(Enum):
    ROLLED_BACK = "a roll-back abandoned it"
    PASSED_OVER = "a resume passed over it"


class LostRound(NamedTuple):
    """A place's newest round, if none of its manifests can be read, with what the place's notes say of it."""

    slot: Slot
    history: History
    round_changes: tuple[RoundChange, ...]


def has_seen(later: Committed, earlier: Committed) -> bool:
    """Whether the writer of one checkpoint knew of another. In format 1, the order of their names must do."""
    ours, theirs = later.manifest.lineage, earlier.manifest.lineage
    if ours is None or theirs is None:
        return theirs is None and (ours is not None or earlier.own_slot <= later.own_slot)
    if theirs.writer not in ours.saves_seen:
        return len(ours.saves_seen) >= MOST_REMEMBERED and earlier.clock < later.clock
    return ours.saves_seen[theirs.writer] >= theirs.saves_seen[theirs.writer]


def heads_of(latest_first: Iterable[Committed]) -> list[Committed]:
    """The checkpoints that no other has seen, the latest first. A run has one, unless it has gone on in two ways."""
    heads: list[Committed] = []
    for record in latest_first:
        for head in heads:
            if has_seen(head, record):
                break
        else:
            heads = [*(head for head in heads if not has_seen(record, head)), record]
    return heads


def merged(histories: Iterable[History]) -> History:
    """What several lines of a run know together. The user's latest roll-back overrules any that it did not build on."""
    roll_backs, passed_over, revived = History(), dict[str, int](), dict[str, int]()
    for history in histories:
        roll_backs = max(roll_backs, history, key=lambda each: each.last_roll_back)
        for ours, theirs in ((passed_over, history.passed_over), (revived, history.revived)):
            ours |= {key: at for key, at in theirs.items() if at > ours.get(key, 0)}
    return History(roll_backs.roll_backs, _latest(passed_over), _latest(revived))


def last_rolled_back(history: History, step: int, clock: int) -> int:
    """The clock of the latest roll-back that abandoned a checkpoint, on whichever line it lies; 0 if none did."""
    for each in reversed(history.roll_backs):
        if clock >= each.at:
            break
        if step > each.step or clock > each.clock:
            return each.at
    return 0


def find_abandoned(records: Sequence[Committed], history: History, by_name: Iterable[str]) -> dict[str, Abandoned]:
    """By id, why each abandoned checkpoint is so. `by_name` are those that `abandoned_by_name` gave."""
    found = {key: Abandoned.PASSED_OVER for key, at in history.passed_over.items() if at > history.revived.get(key, 0)}
    found |= {key: Abandoned.ROLLED_BACK for key in by_name if key not in history.revived}
    for record in records if history.roll_backs else ():
        if last_rolled_back(history, record.manifest.step, record.clock) > history.revived.get(record.id, 0):
            found[record.id] = Abandoned.ROLLED_BACK
    return found


def abandoned_by_name(records: Sequence[Committed], heads: Iterable[Committed], lost: Iterable[LostRound]) -> set[str]:
    """The ids of the checkpoints that manifests without a clock abandon, of those that their writers had seen.

    Such a manifest cannot tell a roll-back from a fallback, and leaves part of either to the order of the names.
    """
    unclocked = [each for each in records if not each.has_clock]
    found: set[str] = set()
    for head in heads:
        changes = head.manifest.lineage.round_changes if head.manifest.lineage else ()
        seen = (each for each in (unclocked if head.has_clock else records) if has_seen(head, each))
        found |= _between_rounds(seen, changes, None if head.has_clock else head.own_slot)
    for each in lost:
        found |= _between_rounds(unclocked, each.round_changes, each.slot)
    return found


def _between_rounds(records: Iterable[Committed], changes: Sequence[RoundChange], newest: Slot | None) -> set[str]:
    """Those that a change of round went back over, and below `newest` those whose step is above a newer one's."""
    found, lowest = set(), newest and newest.step
    for record in sorted(records, key=lambda each: each.own_slot, reverse=True):
        slot = record.own_slot
        is_between = any(slot.round < each.next_round and slot > Slot(each.round, each.step) for each in changes)
        if is_between or (lowest is not None and slot.step > lowest):
            found.add(record.id)
        elif lowest is not None:
            lowest = slot.step
    return found


def _latest(events: dict[str, int]) -> dict[str, int]:
    return dict(sorted(events.items(), key=lambda item: item[1])[-MOST_REMEMBERED:])
