"""Where a state stands in its run, and so whether its next save may go ahead, and under which name and lineage."""

import itertools
import os
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import cache

from ckptkit.errors import DirectoryInUseError
from ckptkit.run import abandonment
from ckptkit.run.formats.lineage import MOST_REMEMBERED, History, Lineage, RollBack, clock_at
from ckptkit.run.names import Naming, Slot
from ckptkit.run.order import Order, is_good_record
from ckptkit.run.records import Committed, Record, Status, is_usable

Records = Mapping[Slot, Record]

_writer_numbers = itertools.count()


@dataclass(frozen=True)
class Departure:
    """What a restore knew of its run, and what it left behind. The first save after it makes that last."""

    known: tuple[Committed, ...] = ()
    """The last checkpoint of each line."""
    history: History = field(default_factory=History)
    is_roll_back: bool = False
    passed_over: tuple[str, ...] = ()
    is_revival: bool = False
    round: int = 0
    """The highest in any place."""
    opens_round: bool = False


@dataclass(frozen=True)
class Seen:
    """What a directory held at some time. A checkpoint that has come since is someone else's."""

    highest: Slot | None = None
    movable: frozenset[str] = frozenset()
    """The ids of those under Trainer's names, whose folders may have moved to a higher slot."""

    @classmethod
    def of(cls, home: Records) -> "Seen":
        movable = (each for slot, each in home.items() if slot.naming is not Naming.OWN)
        return cls(max(home, default=None), frozenset(each.id for each in movable if isinstance(each, Committed)))

    def newcomers(self, home: Records) -> list[Committed]:
        """The highest first."""
        slots = sorted((slot for slot in home if self.highest is None or slot > self.highest), reverse=True)
        return [each for slot in slots if isinstance(each := home[slot], Committed) and each.id not in self.movable]


@dataclass(frozen=True)
class Position:
    base: Committed | None
    """The checkpoint that the state was restored from or saved as. None if there was none."""
    seen: Seen
    """The directory at that time."""
    lowest_step: int = 0
    """A save below this step could rotate the run away."""
    is_verified: bool = False
    """Whether this process has written `base` in the run's directory, or checked every block of it there."""
    is_elsewhere: bool = False
    """Whether `base` was given by a path outside the run."""
    is_fork: bool = False
    """Whether `base` belongs to another run. A copy of this run's own checkpoint, kept elsewhere, does not."""
    departure: Departure = field(default_factory=Departure)


def new_writer_id() -> str:
    return f"{_process_id(os.getpid())}-{next(_writer_numbers)}"


@cache
def _process_id(pid: int) -> str:
    return os.urandom(8).hex()


def position_after_restore(
    order: Order, base: Committed, damaged: Container[str], *, is_named: bool, is_elsewhere: bool, is_verified: bool
) -> Position:
    """The position of a state that was restored from `base`. Only a checkpoint that the user named is a roll-back.

    damaged: the ids of the checkpoints in which the restore has found damage.
    """
    is_fork = is_elsewhere and base.run_id not in {each.run_id for each in order.committed}
    departure = Departure() if is_fork else _departure(order, base, is_named, damaged)
    seen = Seen.of(order.listings[0].records)
    return Position(base, seen, base.manifest.step, is_verified, is_elsewhere, is_fork, departure)


def position_without_restore(path: str, order: Order, home: Records, step: int) -> Position:
    """The position of a first save that no restore came before. It must lie above all that the run holds."""
    newest = next((each for each in order if is_usable(each) or each.status is Status.UNREADABLE), None)
    reached = -1 if newest is None or newest.slot is None else newest.slot.step
    if step <= reached:
        raise DirectoryInUseError(
            f"{path} already holds a run that reached step {reached}, and saving step {step} could "
            "rotate it away. Call restore() first, on these objects, to go on with it, restore(state, step) to roll it "
            "back, or use another directory."
        )
    departure = _departure(order, newest if isinstance(newest, Committed) else None, is_named=False)
    return Position(None, Seen.of(home), reached + 1, departure=departure)


def check_save(path: str, order: Order, home: Records, position: Position, step: int) -> None:
    """Raise DirectoryInUseError if saving `step` could rotate away work that the state does not continue."""
    base = position.base
    if base is not None and position.is_fork and next(iter(order), None):
        raise DirectoryInUseError(
            f"the state comes from another run's checkpoint, {base.path}, and {path} already holds a run of its own. "
            "To start from that checkpoint only once, write: manager.restore(state) or manager.restore(state, path). "
            "To start again, use another directory."
        )
    for record in position.seen.newcomers(home):
        # An older manager of this process may well have saved an earlier step of the same objects.
        if not (_is_ours(record) and record.manifest.step <= step):
            since = "started" if base is None else f"was at step {base.manifest.step}"
            raise DirectoryInUseError(
                f"another writer has saved {record.path} since this manager {since}, and saving step {step} could "
                "rotate that work away. Stop one of the two jobs, and call restore() to go on from the newest."
            )
    if step < position.lowest_step:
        reached = base.manifest.step if base else position.lowest_step - 1
        others = ", and that was restored into other weights than these" if base and step == reached else ""
        raise DirectoryInUseError(
            f"cannot save step {step}: the run in {path} has already reached step {reached}{others}. "
            "Count on from the restored step, call restore(state, step) to roll back, or use another directory."
        )


def place_save(order: Order, home: Records, position: Position, step: int, writer: str) -> tuple[Slot, Lineage]:
    """The slot and the lineage of the next save. It opens a round unless it follows the directory's highest slot."""
    base, departure, now = position.base, position.departure, clock_at(datetime.now(timezone.utc))
    if base is not None and position.is_fork:
        origin = f"{base.manifest.lineage.run if base.manifest.lineage else ''}:{base.manifest.step}"
        return Slot(0, step), Lineage(os.urandom(8).hex(), 0, writer, {writer: 1}, now, forked_from=origin)

    highest = max(max(home, default=Slot(0, -1)), Slot(departure.round, -1), base.own_slot if base else Slot(0, -1))
    slot = Slot(highest.round + (departure.opens_round or step <= highest.step), step)

    # What another machine has saved since the restore stays unseen, so that the next restore hears of both lines.
    newer = [each for each in order.heads if _is_ours(each) and home.get(each.slot or each.own_slot) is each]
    known = [*filter(None, [base]), *departure.known, *newer]
    lineages = [each.manifest.lineage for each in known if each.manifest.lineage]
    clock = max([now, *(each.clock + 1 for each in (*known, *order.heads))])
    seen: dict[str, int] = {}
    for name, number in itertools.chain(*(each.saves_seen.items() for each in lineages)):
        seen[name] = max(number, seen.get(name, 0))
    own = (each.manifest.lineage for each in order.heads if each.manifest.lineage)
    seen[writer] = max([seen.pop(writer, 0), *(each.saves_seen.get(writer, 0) for each in own)]) + 1
    seen = dict(list(seen.items())[-MOST_REMEMBERED:])

    history = _history_after(base, departure, [each.history for each in lineages], clock)
    # Two machines that go on from one checkpoint in format 1 give the run the same id.
    run = lineages[0].run if lineages else known[0].run_id if known else os.urandom(8).hex()
    first = known[0].manifest.lineage if known else None
    changes, forked_from = first.round_changes if first else (), lineages[0].forked_from if lineages else None
    return slot, Lineage(run, slot.round, writer, seen, clock, history, changes, forked_from)


def _departure(order: Order, base: Committed | None, is_named: bool, damaged: Container[str] = ()) -> Departure:
    if base is not None and base.id not in order.copies:  # a copy from outside the run's places
        order = order.including(base)
    before = itertools.takewhile(lambda each: base is None or each.id != base.id, order.committed)
    ahead = [order.united(each) for each in before if each.id not in order.abandoned]
    is_revival = base is not None and base.id in order.abandoned
    is_roll_back = is_named and (is_revival or any(map(is_good_record, ahead)))
    # Names alone abandoned these, and the manifests that say so may go.
    inherited = [each for each in order.abandoned_by_name if each in order.abandoned and not is_roll_back]
    passed_over = () if is_roll_back else (*inherited, *(each.id for each in ahead))
    return Departure(
        tuple(order.heads),
        order.history,
        is_roll_back,
        passed_over,
        is_revival,
        order.highest_round,
        is_roll_back or any(is_usable(each) and each.id not in damaged and not each.manifest.has_nan for each in ahead),
    )


def _history_after(base: Committed | None, departure: Departure, known: list[History], clock: int) -> History:
    revived = {base.id: clock} if base is not None and departure.is_revival else {}
    passed_over = {key: clock for key in departure.passed_over if key not in revived}
    history = abandonment.merged([*known, departure.history, History((), passed_over, revived)])
    if base is None or not departure.is_roll_back:
        return history
    # Only those that led to the base count, so that going back to an abandoned line revives it.
    earlier = base.manifest.lineage.history.roll_backs if base.manifest.lineage else ()
    roll_backs = (*earlier, RollBack(base.manifest.step, base.clock, clock))[-MOST_REMEMBERED:]
    return History(roll_backs, history.passed_over, history.revived)


def _is_ours(record: Committed) -> bool:
    lineage = record.manifest.lineage
    return lineage is not None and lineage.writer.startswith(_process_id(os.getpid()))
