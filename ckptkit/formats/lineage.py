"""Where a checkpoint comes from: its run, its writer, and the roll-backs on the way to it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckptkit.errors import FormatError
from ckptkit.formats.bounded_json import count, is_count
from ckptkit.formats.bounded_json import field as json_field


class RollBack(NamedTuple):
    """The run went back to `step` of `round` and went on in `next_round`. What lies between is abandoned."""

    round: int
    step: int
    next_round: int


@dataclass(frozen=True)
class Lineage:
    run: str
    """A random id that all checkpoints of one run share."""
    round: int
    writer: str
    """A random id of the manager that saved this checkpoint."""
    saves_seen: dict[str, int] = field(hash=False)
    """For this writer and those before it, the number of its latest save that this writer knew of."""
    roll_backs: tuple[RollBack, ...] = ()
    forked_from: str | None = None
    """The run and the step that this run started from, as RUN:STEP. A run in format 1 has an empty id."""

    def has_seen(self, other: "Lineage") -> bool:
        """Whether the other checkpoint is this one, or was known to exist when this one was saved."""
        return self.saves_seen.get(other.writer, 0) >= other.saves_seen[other.writer]


def parse(entry: Any) -> Lineage:
    writer, saves_seen = json_field(entry, "writer", str), json_field(entry, "saves_seen", dict)
    if writer not in saves_seen or not all(map(is_count, saves_seen.values())):
        raise FormatError("its lineage does not count its writer's saves")
    forked_from = None if entry.get("forked_from") is None else json_field(entry, "forked_from", str)
    run, round_number = json_field(entry, "run", str), count(entry, "round")
    return Lineage(run, round_number, writer, saves_seen, parse_roll_backs(entry), forked_from)


def parse_roll_backs(entry: Any) -> tuple[RollBack, ...]:
    listed = json_field(entry, "roll_backs", list)
    if not all(type(each) is list and len(each) == 3 and all(map(is_count, each)) for each in listed):
        raise FormatError("a roll-back is not three numbers")
    return tuple(RollBack(*each) for each in listed)
