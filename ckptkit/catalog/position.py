"""Where a state stands in its run, and so whether its next save may go ahead, and under which name."""

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from ckptkit.catalog.names import Slot
from ckptkit.catalog.records import Checkpoint, Committed, Record, Status
from ckptkit.errors import DirectoryInUseError
from ckptkit.formats.lineage import Lineage, RollBack

_MOST_REMEMBERED = 1000
"""Writers and roll-backs that a manifest lists. Older ones are forgotten."""

_writer_numbers = itertools.count()


@dataclass(frozen=True)
class Position:
    base: Committed | None
    """The checkpoint that the state was restored from or saved as. None if there was none."""
    newest_seen: Slot | None
    """The run's newest checkpoint at that time. A newer one is someone else's."""
    lowest_step: int = 0
    """A save below this step could rotate the run away."""
    is_verified: bool = False
    """Whether this process has written `base` in the run directory, or checked every block of it there."""
    is_elsewhere: bool = False
    """Whether `base` was given by a path outside the run."""
    opens_round: bool = False
    """Whether the next save must open a round, as after a mirror's line has won."""

    @property
    def anchor(self) -> Slot | None:
        """The checkpoint that lets older good ones go."""
        return self.base.slot if self.base and self.is_verified and not self.is_elsewhere else None


class RunView(NamedTuple):
    """What a writer knows of its run, in the directory and in any mirror."""

    records: Mapping[Slot, Record]
    usable: Mapping[Slot, Checkpoint | None]
    latest: Sequence[Committed]
    """The newest checkpoint with a manifest in each place."""


def new_writer_id() -> str:
    return f"{_process_id(os.getpid())}-{next(_writer_numbers)}"


@cache
def _process_id(pid: int) -> str:
    return os.urandom(8).hex()


def position_without_restore(path: str, view: RunView, step: int) -> Position:
    """The position of a first save that no restore came before. It must lie above all that the run holds."""
    unread = (slot for slot, record in view.records.items() if record.status is Status.UNREADABLE)
    newest = max([*(slot for slot, checkpoint in view.usable.items() if checkpoint), *unread], default=None)
    if newest is not None and step <= newest.step:
        raise DirectoryInUseError(
            f"{path} already holds a run that reached step {newest.step}, and saving step {step} could "
            "rotate it away. Call restore() first to go on with it, restore(state, step) to roll it "
            "back, or use another directory."
        )
    return Position(None, max(view.records, default=None), 0 if newest is None else newest.step + 1)


def check_save(path: str, view: RunView, position: Position, step: int) -> None:
    """Raise DirectoryInUseError if saving `step` could rotate away work that the state does not continue."""
    base, seen = position.base, position.newest_seen
    if base is not None and _is_fork(view, position) and view.records:
        raise DirectoryInUseError(
            f"the state comes from another run's checkpoint, {base.path}, and {path} already holds a run of its own. "
            "To start from that checkpoint only once, write: manager.restore(state) or manager.restore(state, path). "
            "To start again, use another directory."
        )
    newer = sorted(slot for slot in view.records if seen is None or slot > seen)
    for record in map(view.records.__getitem__, reversed(newer)):
        # An older manager of this process may well have saved an earlier step of the same objects.
        if isinstance(record, Committed) and not (_is_ours(record) and record.manifest.step <= step):
            since = "started" if base is None else f"was at step {base.manifest.step}"
            raise DirectoryInUseError(
                f"another writer has saved {record.path} since this manager {since}, and saving step {step} could "
                "rotate that work away. Stop one of the two jobs, and call restore() to go on from the newest."
            )
    if step < position.lowest_step:
        raise DirectoryInUseError(
            f"cannot save step {step}: the run in {path} has already reached step {position.lowest_step}. "
            "Count on from the restored step, call restore(state, step) to roll back, or use another directory."
        )


def place_save(view: RunView, position: Position, step: int, writer: str) -> tuple[Slot, Lineage]:
    """The slot and the lineage of the next save. It opens a new round if it does not follow the newest checkpoint."""
    newest, latest = max(view.records, default=Slot(0, -1)), max(view.latest, key=slot_of, default=None)
    base = position.base or latest
    lineages = [each.manifest.lineage for each in (*view.latest, base) if each and each.manifest.lineage]
    if base is not None and _is_fork(view, position):
        origin = f"{lineages[0].run if lineages else ''}:{base.manifest.step}"
        return Slot(0, step), Lineage(os.urandom(8).hex(), 0, writer, {writer: 1}, forked_from=origin)

    roll_backs, opens_round = base.manifest.roll_backs if base else (), step <= newest.step or position.opens_round
    if base is not None and (start := slot_of(base)) < newest:
        passed_over = (checkpoint for slot, checkpoint in view.usable.items() if slot > start)
        opens_round = opens_round or any(checkpoint and not checkpoint.has_nan for checkpoint in passed_over)
        if start.round < newest.round + opens_round:
            roll_backs = (*roll_backs, RollBack(*start, newest.round + opens_round))[-_MOST_REMEMBERED:]
    slot = Slot(newest.round + opens_round, step)

    seen: dict[str, int] = {}
    for name, number in itertools.chain(*(each.saves_seen.items() for each in lineages)):
        seen[name] = max(number, seen.get(name, 0))
    seen[writer] = seen.pop(writer, 0) + 1
    seen = dict(list(seen.items())[-_MOST_REMEMBERED:])
    if lineages:
        return slot, replace(lineages[0], round=slot.round, writer=writer, saves_seen=seen, roll_backs=roll_backs)
    # Two machines that go on from one checkpoint in format 1 give the run the same id.
    run = base.manifest.checksum[:16] if base else os.urandom(8).hex()
    return slot, Lineage(run, slot.round, writer, seen, roll_backs)


def slot_of(record: Committed) -> Slot:
    """A checkpoint's place in its run, even if its directory has been given another name."""
    lineage = record.manifest.lineage
    return record.slot or Slot(lineage.round if lineage else 0, record.manifest.step)


def _is_ours(record: Committed) -> bool:
    lineage = record.manifest.lineage
    return lineage is not None and lineage.writer.startswith(_process_id(os.getpid()))


def _is_fork(view: RunView, position: Position) -> bool:
    """Whether the state comes from another run. A copy of this run's own checkpoint, kept elsewhere, does not."""
    if position.base is None or not position.is_elsewhere:
        return False
    theirs = position.base.manifest.lineage
    return theirs is None or theirs.run not in {
        each.manifest.lineage.run for each in view.latest if each.manifest.lineage
    }
