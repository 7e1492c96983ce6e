"""One run in a directory and its mirror: which copy is read, and whose line wins if they have diverged."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from ckptkit.catalog import names
from ckptkit.catalog.names import Slot
from ckptkit.catalog.order import preferred_records
from ckptkit.catalog.records import Committed, Record, Status
from ckptkit.catalog.run import Run
from ckptkit.errors import DirectoryInUseError

Records = Mapping[Slot, Record]


class Union(NamedTuple):
    """Both places' checkpoints, each once."""

    line: dict[Slot, Record]
    """The run as it goes on, oldest first."""
    aside: list[Record]
    """Those of a line that has lost, newest first."""
    mirror_has_won: bool
    """Whether the directory holds work of its own that the mirror's newer work has overtaken."""

    def preferred(self, run: Run) -> Iterator[Record]:
        yield from preferred_records(run, reversed(self.line.values()))
        yield from self.aside

    def in_order(self) -> list[Record]:
        return sorted((*reversed(self.aside), *self.line.values()), key=lambda record: record.slot or Slot(0, 0))


def newest_committed(records: Records) -> Committed | None:
    newest_first = (records[slot] for slot in sorted(records, reverse=True))
    return next((record for record in newest_first if isinstance(record, Committed)), None)


def has_seen(later: Committed, earlier: Committed) -> bool:
    """Whether the writer of one checkpoint knew of another. In format 1, the order of their names must do."""
    ours, theirs = later.manifest.lineage, earlier.manifest.lineage
    if ours is not None and theirs is not None:
        return ours.has_seen(theirs)
    return theirs is None and (earlier.slot or Slot(0, 0)) <= (later.slot or Slot(0, 0))


def is_ahead(first: Records, second: Records) -> bool:
    """Whether the first place holds work that the second has never seen."""
    theirs, ours = newest_committed(first), newest_committed(second)
    return theirs is not None and (ours is None or not has_seen(ours, theirs))


def require_apart(directory: Run, mirror: Run) -> None:
    """Raise if one of the two is the other or lies inside it, since they would be lost together."""
    for outer, inner in ((directory, mirror), (mirror, directory)):
        path, key = inner.storage.resolve(inner.path), outer.storage.identity(outer.path)
        while inner.storage.identity(path) != key:
            if (parent := inner.storage.split(path)[0]) == path:
                break
            path = parent
        else:
            raise ValueError(f"{inner.path} is {outer.path} or lies inside it: a second copy needs a place of its own")


def require_one_run(first: Records, second: Records) -> None:
    """Raise DirectoryInUseError unless the two places hold the same run, or one of them none."""
    sides = [[each for each in records.values() if isinstance(each, Committed)] for records in (first, second)]
    if all(sides) and _ids(sides[0]).isdisjoint(_ids(sides[1])):
        here, there = (side[0].storage.split(side[0].path)[0] for side in sides)
        raise DirectoryInUseError(
            f"{here} and {there} hold two different runs, and nothing was changed in either. Give each run a place "
            "of its own, or remove the one that you no longer need."
        )


def unite(directory: Records, mirror: Records) -> Union:
    here, there = ({slot: each for slot, each in side.items() if each.has_place} for side in (directory, mirror))
    require_one_run(here, there)
    leader = newest_committed(there) if is_ahead(there, here) else None
    line: dict[Slot, Record] = {}
    aside: list[Record] = []
    for slot in sorted(here.keys() | there.keys()):
        local, mirrored = here.get(slot), there.get(slot)
        if leader and isinstance(local, Committed) and not has_seen(leader, local):
            aside.append(local)
            local = None
        if isinstance(local, Committed) and isinstance(mirrored, Committed):
            if local.manifest.checksum == mirrored.manifest.checksum:
                local = _as_twins(local, mirrored)
            else:
                aside.append(mirrored)
        elif isinstance(mirrored, Committed):  # if there is a local one, its manifest is damaged
            local = mirrored
        if (chosen := local or mirrored) is not None:
            line[slot] = chosen
    return Union(line, aside[::-1], leader is not None and bool(aside))


def _as_twins(local: Committed, mirrored: Committed) -> Committed:
    """The copy to read first, with the other as its twin. A missing or cut file is damage only if both lack it."""
    first, second = (mirrored, local) if len(mirrored.files) > len(local.files) else (local, mirrored)
    faulty_there = {problem.file for problem in second.problems}
    problems = tuple(each for each in first.problems if each.file in faulty_there)
    entries = dict(first.entries)
    if names.DAMAGED_NOTE not in second.entries:
        entries.pop(names.DAMAGED_NOTE, None)
    if names.PINNED_NOTE in second.entries:
        entries[names.PINNED_NOTE] = second.entries[names.PINNED_NOTE]
    status = Status.DAMAGED if problems else Status.COMMITTED
    return replace(first, twin=second, entries=entries, problems=problems, status=status)


def _ids(records: Iterable[Committed]) -> set[str]:
    """The ids of the runs that these checkpoints belong to.

    A run that began in format 1 has the start of one of those manifests' checksums as its id.
    """
    return {each.manifest.lineage.run if each.manifest.lineage else each.manifest.checksum[:16] for each in records}
