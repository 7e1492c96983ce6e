"""Following a run from another process: each checkpoint once, held from the pruner until it has been dealt with."""

import errno
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ckptkit.errors import DamageError, logger, tell, warn
from ckptkit.run import followers, pins, trainer_names
from ckptkit.run.directory import Run
from ckptkit.run.followers import Follower
from ckptkit.run.inventory import Inventory
from ckptkit.run.names import Naming
from ckptkit.run.notes import RunNotes, read_notes
from ckptkit.run.order import Listing, Order
from ckptkit.run.place import Place
from ckptkit.run.places import require_one_run
from ckptkit.run.records import Checkpoint, Committed, DanglingLinkError, has_vanished, is_usable
from ckptkit.run.verification import problems_in
from ckptkit.storage.progress import Meter

_LONGEST_NAME = 200
_SECONDS_BETWEEN_SIGNS_OF_LIFE = 600
_SHORTEST_PAUSE, _LONGEST_PAUSE, _LONGEST_PAUSE_ON_A_STORE = 0.05, 2.0, 10.0
_SECONDS_TO_RENAME = 5.0
_REMEMBERED_AFTER_PRUNING = 1000
"""A mirror may get a checkpoint again that it has pruned, so the latest ids stay on record."""
_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)


def follow(runs: Sequence[Run], writable: Sequence[Run], name: str, timeout: float | None) -> Iterator[Checkpoint]:
    """Begin to hold the run's checkpoints now, and return the iterator over them.

    runs: the run's places, the nearest first.
    writable: those in which the follower may keep its record.
    """
    if not isinstance(name, str):
        raise TypeError(f"a follower's name is a str, not {name!r:.80}")
    if not 0 < len(name) <= _LONGEST_NAME:
        raise ValueError(f"a follower's name has 1 to {_LONGEST_NAME} characters, not {len(name)}")
    if timeout is not None and (isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout >= 0):
        raise ValueError(f"timeout must be a number of seconds or None, not {timeout!r}")
    runs[0].refuse_checkpoint_directory()
    view, progress = _View(runs), _Progress(runs, writable, name)
    view.poll()
    progress.record()
    return _checkpoints(view, progress, timeout)


def _checkpoints(view: "_View", progress: "_Progress", timeout: float | None) -> Iterator[Checkpoint]:
    waiting_since, has_yielded = time.monotonic(), False
    while True:
        order = view.poll(outlasts_outage=True)
        if not view.is_cut_off and (unfinished := list(progress.follower.unfinished(order))):
            if (checkpoint := _take(order.copies[unfinished[-1]], view, progress)) is not None:
                yield checkpoint
                progress.finish(unfinished[-1], order)
                waiting_since, has_yielded = time.monotonic(), True
            continue
        if progress.follower.in_hand or progress.is_due:
            progress.record(in_hand=None)
        if view.has_finished and not view.is_cut_off:
            if not has_yielded:
                tell(f"{view.path} has finished, and the follower {progress.follower.name!r} has seen all of it before")
            return
        waited = time.monotonic() - waiting_since
        if timeout is not None and waited >= timeout:
            raise TimeoutError(f"{view.path} has had no new checkpoint for {timeout:g} s, and has not finished")
        pause = min(max(_SHORTEST_PAUSE, waited / 10), view.longest_pause)
        time.sleep(pause if timeout is None else min(pause, timeout - waited))


def _take(copies: list[Committed], view: "_View", progress: "_Progress") -> Checkpoint | None:
    """Take a checkpoint in hand, and check it. None if this copy has been pruned or is damaged."""
    record = max(filter(is_usable, copies), key=lambda each: (not each.part.absent, len(each.files)))
    # Damage that made the last body fail would make this one fail too, wherever in the checkpoint it lies.
    is_repeat = progress.follower.in_hand == record.id
    progress.record(in_hand=record.id)
    if progress.holds_in(record):
        pins.await_pruner(record)
    place = view.place_of(record)
    assert record.slot is not None
    if record.slot.naming is Naming.PENDING and trainer_names.can_move_folders(record.storage, place.run.path):
        _await_renaming(record)
    now = place.inventory.look_at(record.slot)
    if is_usable(now) and now.id == record.id:
        files = now.files if is_repeat or not now.has_weights else now.manifest.files_of("weights")
        here = (file for file in files if file.name not in now.part.absent)
        if not (problems := problems_in(now, here, Meter())):
            return now.checkpoint
        if has_vanished(now):
            place.inventory.look_at(record.slot)
        else:
            place.note_damaged(now, damage := DamageError(*problems))
            warn(f"{now.path} is damaged ({damage}), so the follower passes over it")
    return None


def _await_renaming(record: Committed) -> None:
    """A Trainer's checkpoint gets its proper name just after its commit, unless its writer is killed first."""
    deadline = time.monotonic() + _SECONDS_TO_RENAME
    while time.monotonic() < deadline and not has_vanished(record):
        time.sleep(_SHORTEST_PAUSE)


class _View:
    """A follower's own view of a run's places. A poll lists each once, and reads only what is new."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.path = runs[0].path
        is_remote = any(run.storage.has_costly_reads for run in runs)
        self.longest_pause = _LONGEST_PAUSE_ON_A_STORE if is_remote else _LONGEST_PAUSE
        self._places = [Place(run) for run in runs]
        self._notes: dict[Place, RunNotes] = {}
        self._failing: set[Place] = set()
        self._order: Order | None = None

    @property
    def has_finished(self) -> bool:
        """Whether the latest job had finished before the last listing. `rm -r run/*` leaves a record of no run."""
        jobs = [notes.job for place, notes in self._notes.items() if notes.job and place.inventory.records]
        return bool(jobs) and max(jobs, key=lambda job: job.since).state == "finished"

    def place_of(self, record: Committed) -> Place:
        return next(each for each in self._places if each.run.storage is record.storage)

    @property
    def is_cut_off(self) -> bool:
        """Whether the last poll could not reach the run's own directory."""
        return self._places[0] in self._failing

    def poll(self, *, outlasts_outage: bool = False) -> Order:
        home = self._places[0]
        for place in self._places:
            try:
                self._look(place)
                self._failing.discard(place)
            except OSError as error:
                is_needed = place is home or not home.inventory.records
                if is_needed and not (outlasts_outage and isinstance(error, ConnectionError | TimeoutError)):
                    raise
                if place not in self._failing:
                    self._failing.add(place)
                    which, outcome = ("", "waits for it") if is_needed else ("the mirror ", "goes on without it")
                    warn(f"{which}{place.run.path} cannot be listed, so the follower {outcome}: {error}")
        listings = [Listing(each.inventory.records, self._notes.get(each)) for each in self._places]
        if self._order is None or any(
            new.records is not old.records for new, old in zip(listings, self._order.listings, strict=True)
        ):
            for other in listings[1:]:
                require_one_run(listings[0].records, other.records)
            self._order = Order(listings)
        return self._order

    def _look(self, place: Place) -> None:
        before, notes = self._notes.get(place), read_notes(place.run, warns=False) or RunNotes()
        if before is not None and (before.job, before.round) != (notes.job, notes.round):
            place.inventory.read_all()  # a new job or a roll-back may have used a folder's name again
        else:
            known = place.inventory.records.keys()
            place.inventory.refresh()
            slots = place.inventory.records.keys()
            # Trainer's names have no rounds, so after a roll-back each of them may come to mean another checkpoint.
            if known and slots != known and notes.round and any(slot.naming is not Naming.OWN for slot in slots):
                place.inventory.read_all()
        _raise_if_unreadable(place.inventory)
        self._notes[place] = notes


def _raise_if_unreadable(inventory: Inventory) -> None:
    """A checkpoint that cannot be read must not be passed over in silence. A link to nothing is no checkpoint."""
    for slot in inventory.unreadable():
        if (error := inventory.records[slot].error) and not isinstance(error, DanglingLinkError):
            raise error


class _Progress:
    """A follower's record, in memory and in each place that takes it."""

    def __init__(self, runs: Sequence[Run], writable: Sequence[Run], name: str) -> None:
        key = followers.key_of(name)
        found = sorted(filter(None, (followers.read(run).get(key) for run in runs)), key=lambda each: each.clock)
        if found and all(each.name is None for each in found):
            warn(f"the record of the follower {name!r} in {runs[0].path} is damaged, so it starts from the beginning")
        latest = found[-1] if found else Follower(key, 0)
        finished = tuple(dict.fromkeys(seen for each in found for seen in each.finished))
        self.follower = replace(latest, is_copy=False, name=name, finished=finished)
        self._writable = writable
        self._failing: set[str] = set()
        self._recorded_at = time.monotonic()

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._recorded_at >= _SECONDS_BETWEEN_SIGNS_OF_LIFE

    def holds_in(self, record: Committed) -> bool:
        """Whether the last record reached the place of this checkpoint."""
        return any(run.storage is record.storage and run.path not in self._failing for run in self._writable)

    def finish(self, checkpoint_id: str, order: Order) -> None:
        finished = self.follower.finished
        earlier, recent = finished[:-_REMEMBERED_AFTER_PRUNING], finished[-_REMEMBERED_AFTER_PRUNING:]
        self.record(in_hand=None, finished=(*(key for key in earlier if key in order.copies), *recent, checkpoint_id))

    def record(self, **changes: Any) -> None:
        clock = max(int(time.time() * 1e6), self.follower.clock + 1)
        self.follower, self._recorded_at = replace(self.follower, clock=clock, **changes), time.monotonic()
        for run in self._writable:
            try:
                followers.write(run, self.follower)
                self._failing.discard(run.path)
            except OSError as error:
                if run.path not in self._failing:
                    self._failing.add(run.path)
                    report = logger.info if error.errno in _READ_ONLY else warn
                    report(f"the follower has no hold in {run.path}, and keeps its position in memory: {error}")
