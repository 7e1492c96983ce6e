"""How a run stands, from one of its places alone. It changes nothing, and opens no other place."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import Literal, NamedTuple

from ckptkit.run import followers, names
from ckptkit.run.directory import Run, holds_run
from ckptkit.run.formats.frozen import COPY_NAME
from ckptkit.run.names import Slot
from ckptkit.run.notes import JobRecord, JobState, MirrorRecord, RunNotes, read_notes
from ckptkit.run.order import Order, is_good_record
from ckptkit.run.records import Checkpoint, Committed, Record
from ckptkit.storage import Storage
from ckptkit.storage.lock_probe import is_locked

State = JobState | Literal["died", "unknown"]


class FollowerStatus(NamedTuple):
    name: str | None
    """None if its record is damaged."""
    last_seen: datetime
    held_steps: list[int]


@dataclass(frozen=True)
class RunStatus:
    path: str
    state: State
    job: JobRecord | None
    newest: Checkpoint | None
    """The newest good checkpoint in this place."""
    mirror: MirrorRecord | None
    followers: list[FollowerStatus]
    """Those whose hold has not lapsed."""

    def overdue(self, max_age: timedelta) -> list[Literal["run", "mirror"]]:
        """Which of an unfinished run and its mirror have nothing newer. Before a first checkpoint, the job counts."""
        if self.state == "finished":
            return []
        now, began = datetime.now(timezone.utc), datetime.fromisoformat(self.job.since) if self.job else None
        awaited = max((each.last_seen for each in self.followers), default=None)  # by one that started first
        saved = self.newest.created if self.newest else began or awaited
        late: list[Literal["run", "mirror"]] = ["run"] if saved is None or now - saved > max_age else []
        if self.mirror is not None:
            copied = datetime.fromisoformat(self.mirror.created) if self.mirror.created else began or saved
            late += ["mirror"] if copied is None or now - copied > max_age else []
        return late


def find_runs(storage: Storage, path: str, on_error: Callable[[OSError], None]) -> Iterator[Run]:
    """The runs in and below a directory. It enters no checkpoint and no hidden folder."""
    pending, seen = [path], set()
    while pending:
        run = Run(storage, pending.pop())
        if (real := storage.resolve(run.path)) in seen:
            continue
        seen.add(real)
        try:
            entries = storage.entries(run.path)
            is_run = names.RUN_NOTES in entries or names.FOLLOWERS in entries or holds_run(storage, run.path, entries)
        except OSError as error:
            if not isinstance(error, FileNotFoundError):
                on_error(error)
            continue
        if is_run:
            yield run
        folders = (name for name, each in entries.items() if each.is_dir and _may_hold_runs(name))
        pending += (storage.join(run.path, name) for name in sorted(folders, reverse=True))


def _may_hold_runs(name: str) -> bool:
    return not (name.startswith(".") or name == names.ABANDONED or names.parse_slot(name) or COPY_NAME.fullmatch(name))


def status_of(run: Run) -> RunStatus:
    state, notes = _state(run)
    living = [each for each in followers.read(run).values() if not each.has_lapsed]
    order = Order.of(run) if living else _order_of_the_newest(run, notes)
    holds = [
        FollowerStatus(
            each.name,
            datetime.fromtimestamp(min(each.clock / 1e6, datetime.now().timestamp()), timezone.utc),
            sorted(order.copies[key][0].manifest.step for key in each.held(order) if key in order.copies),
        )
        for each in living
    ]
    newest = _newest_good(order)
    holds.sort(key=lambda each: each.name or "")
    return RunStatus(run.path, state, notes.job, newest.checkpoint if newest else None, notes.mirror, holds)


def _state(run: Run) -> tuple[State, RunNotes]:
    notes = read_notes(run) or RunNotes()
    if (job := notes.job) is not None and job.state != "running":
        return job.state, notes
    # A mirror's writer takes no lock there, so a free one proves nothing.
    is_alive = None if job and job.in_mirror else is_locked(run.storage, run.storage.join(run.path, names.LOCK))
    if is_alive:
        return "running", notes
    if job is None or is_alive is None:
        return "unknown", notes
    now = read_notes(run) or notes  # the job may have ended between the two looks
    return ("died" if now.job in (job, None) else now.job.state), now


def _newest_good(order: Order) -> Committed | None:
    return next(filter(is_good_record, order.committed), None)


def _order_of_the_newest(run: Run, notes: RunNotes) -> Order:
    """The order of as few checkpoints as show which good one is the newest, so that a long run costs little more."""
    slots = run.slots()
    if notes.round or not notes.has_committed or any(slot.round for slot in slots):  # the names may not tell
        return Order.of(run)
    records: dict[Slot, Record] = {}
    for slot in reversed(slots):
        records[slot] = run.inspect(slot)
        if is_good_record(records[slot]):
            return Order.of(run, records)
    return Order.of(run)  # a writer may have pruned what was listed
