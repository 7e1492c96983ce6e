"""The manifest's record of the infinities in a run's parameters, and of the last saves before they came.

Each record follows from the one before it, so it says the same in every place, whatever has been pruned there.
"""

from dataclasses import dataclass, field
from typing import Any

from ckptkit.errors import FormatError
from ckptkit.run.formats.bounded_json import field as json_field
from ckptkit.run.formats.bounded_json import is_count


@dataclass(frozen=True)
class Infinities:
    counts: dict[str, int] = field(default_factory=dict)
    """The infinite elements of each parameter that has any, over all its shards."""
    gained: frozenset[str] = frozenset()
    """Those of these parameters that are known to have gained one during the run."""
    has_grown: bool = False
    """Whether any parameter has more than in the save before."""
    has_spread: bool = False
    """Whether any had none in the save before."""
    before: dict[str, int] = field(default_factory=dict)
    """The steps to keep: those of the last saves before the "first" gain, before the "latest" gain, and before the
    latest series of saves that have all "grown", or all "spread". So even gains at every save keep only a few."""


def following(step: int, earlier: Infinities | None, counts: dict[str, int]) -> Infinities:
    """The record of a save that has these counts, and follows the save of `step`, which may have no record."""
    if not counts:
        return Infinities()
    if earlier is None:  # they may be new, which is reason enough to keep a checkpoint, and none to fall back
        return Infinities(counts, before={"first": step})
    grown = {name for name, count in counts.items() if count > earlier.counts.get(name, 0)}
    has_spread, still_gained = not grown <= earlier.counts.keys(), earlier.gained.intersection(counts)
    before = {} if earlier.gained and not still_gained else dict(earlier.before)
    if grown:
        before = {"first": step, **before, "latest": step}
        if not earlier.has_grown:
            before["grown"] = step
        if has_spread and not earlier.has_spread:
            before["spread"] = step
    return Infinities(counts, still_gained | grown, bool(grown), has_spread, before)


def dump(record: Infinities) -> dict[str, Any]:
    return {**vars(record), "gained": sorted(record.gained)} if record.counts else {}


def parse(entry: Any) -> Infinities:
    if entry == {}:
        return Infinities()
    counts, before = json_field(entry, "counts", dict), json_field(entry, "before", dict)
    if not all(map(is_count, (*counts.values(), *before.values()))):
        raise FormatError("its record of infinities has an invalid count or step")
    gained = frozenset(map(str, json_field(entry, "gained", list)))
    return Infinities(
        counts, gained, json_field(entry, "has_grown", bool), json_field(entry, "has_spread", bool), before
    )
