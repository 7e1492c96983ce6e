"""Where a checkpoint comes from: its run, its writer, and what the run had abandoned on the way to it."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from typing import Any, NamedTuple

from ckptkit.errors import FormatError
from ckptkit.run.formats.bounded_json import count, is_count
from ckptkit.run.formats.bounded_json import field as json_field

MOST_REMEMBERED = 1000
"""A lineage lists this many writers, roll-backs and passed-over checkpoints. Older ones are forgotten."""

_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)


class RoundChange(NamedTuple):
    """How a manifest without a clock records a roll-back or a fallback: by the names of the checkpoints in between."""

    round: int
    step: int
    next_round: int


class RollBack(NamedTuple):
    """The user went back to the checkpoint with this `step` and `clock`, and the run went on from it `at` a clock."""

    step: int
    clock: int
    at: int


@dataclass(frozen=True)
class History:
    """What a run has abandoned. The dicts go from a checkpoint's id to the clock at which that happened to it."""

    roll_backs: tuple[RollBack, ...] = ()
    passed_over: dict[str, int] = field(default_factory=dict, hash=False)
    revived: dict[str, int] = field(default_factory=dict, hash=False)

    @property
    def last_roll_back(self) -> int:
        return self.roll_backs[-1].at if self.roll_backs else 0


@dataclass(frozen=True)
class Lineage:
    run: str
    """A random id that all checkpoints of one run share."""
    round: int
    writer: str
    """A random id of the manager that saved this checkpoint."""
    saves_seen: dict[str, int] = field(hash=False)
    """For this writer and those before it, the number of its latest save that this writer knew of."""
    clock: int | None = None
    """Microseconds since 1970, raised above the clock of every checkpoint that the writer knew of."""
    history: History = field(default_factory=History)
    round_changes: tuple[RoundChange, ...] = ()
    forked_from: str | None = None
    """The run and the step that this run started from, as RUN:STEP. A run in format 1 has an empty id."""


def clock_at(time: datetime) -> int:
    return (time - _EPOCH) // timedelta(microseconds=1)


def dump(lineage: Lineage) -> dict[str, Any]:
    fields = dict(vars(lineage), history=vars(lineage.history))
    fields["roll_backs"] = fields.pop("round_changes")
    return fields


def parse(entry: Any) -> Lineage:
    writer, saves_seen = json_field(entry, "writer", str), _parse_counts(entry, "saves_seen")
    if writer not in saves_seen:
        raise FormatError("its lineage does not count its writer's saves")
    return Lineage(
        json_field(entry, "run", str),
        count(entry, "round"),
        writer,
        saves_seen,
        None if entry.get("clock") is None else count(entry, "clock"),
        parse_history(entry),
        parse_round_changes(entry),
        None if entry.get("forked_from") is None else json_field(entry, "forked_from", str),
    )


def parse_history(parent: dict[str, Any]) -> History:
    if (entry := parent.get("history")) is None:
        return History()
    roll_backs = tuple(RollBack(*each) for each in _parse_triples(entry))
    return History(roll_backs, _parse_counts(entry, "passed_over"), _parse_counts(entry, "revived"))


def parse_round_changes(parent: Any) -> tuple[RoundChange, ...]:
    return tuple(RoundChange(*each) for each in _parse_triples(parent))


def _parse_triples(parent: Any) -> list[list[int]]:
    listed: list[Any] = json_field(parent, "roll_backs", list)
    if not all(type(each) is list and len(each) == 3 and all(map(is_count, each)) for each in listed):
        raise FormatError("a roll-back is not three numbers")
    return listed


def _parse_counts(parent: Any, key: str) -> dict[str, int]:
    counts: dict[str, int] = json_field(parent, key, dict)
    if not all(map(is_count, counts.values())):
        raise FormatError(f"{key!r} holds something other than counts")
    return counts
