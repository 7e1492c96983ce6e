"""The places of one run: its directory, and any number of others. Without others, every loop here is over nothing."""

from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress

from ckptkit.errors import CorruptCheckpointError, DamageError, DirectoryInUseError, NoCheckpointError, abbreviate, warn
from ckptkit.run import added_metrics, elsewhere, followers, pins, pruning, repair, selection
from ckptkit.run.arranging import arrange
from ckptkit.run.directory import Run
from ckptkit.run.names import Slot
from ckptkit.run.order import Listing, Order
from ckptkit.run.place import Place, warning_on_failure
from ckptkit.run.position import new_writer_id
from ckptkit.run.pruning import Hold, Plan
from ckptkit.run.records import Checkpoint, Committed, Record, VanishedError, is_usable
from ckptkit.run.selection import Transfer
from ckptkit.storage.progress import Meter


class Places:
    """Where a run's checkpoints lie, as one process knows it. It holds no lock and starts no thread.

    home: the directory that takes the saves.
    mirrors: the places that get copies.
    sources: places that are only read.
    """

    def __init__(self, home: Place, mirrors: Sequence[Place] = (), sources: Sequence[Place] = ()) -> None:
        self.home, self.mirrors = home, mirrors
        self.all = [home, *mirrors, *sources]
        self.writer = new_writer_id()
        """The id under which this process saves to these places."""
        self.last_save: Committed | None = None
        self.is_shared = True
        """False if `home` is a different directory on each node."""
        self.taken: set[Slot] = set()
        """Slots that other nodes' disks may have filled."""
        self.uneven_copies: set[str] = set()
        """The shared copies of frozen tensors that some node's disk lacks."""
        self._answered: set[Place] = set()
        self._accepted: set[Place] = set()
        self._last_order: tuple[list[Listing], Order | None] = [], None

    @property
    def has_saved(self) -> bool:
        return self.last_save is not None

    @property
    def has_looked(self) -> bool:
        return bool(self._answered)

    def look(self) -> Order:
        """Look at every place afresh. Only the run's writer, which knows the newest checkpoint, goes on without one."""
        self.home.read_all()
        for place in self.all[1:]:
            if self.look_beyond(place):
                self.admit(place)
        return self.order()

    def look_beyond(self, place: Place) -> bool:
        """Look afresh at a place other than the directory, and return whether it has answered."""
        try:
            place.read_all()
        except OSError as error:
            if not self.has_saved:
                error.strerror = error.strerror and f"{error.strerror}. The mirror may hold a newer checkpoint"
                raise
            warn(f"the mirror {place.run.path} cannot be listed, so what it holds may be left out: {error}")
            return False
        return True

    def look_for(self, step: int) -> Order:
        """Look for one step. Once the other places have answered, their outage must not hold up a roll-back."""
        if self.has_looked:
            self.home.read_all()
            if any(slot.step == step and is_usable(each) for slot, each in self.home.inventory.records.items()):
                return self.order()
        return self.look()

    def look_once(self) -> None:
        """Before a first save: look at the places that have not answered yet, and raise if one holds another run."""
        for place in self.all[1:] if not self.has_saved else ():
            with suppress(OSError):  # whoever copies there will say so
                if place not in self._answered:
                    place.refresh()
                self.admit(place)

    def admit(self, place: Place) -> None:
        """Raise unless a place that has just been listed holds this run or none, or has done so before."""
        self._answered.add(place)
        if place not in self._accepted or not self.has_saved:
            require_one_run(self.home.inventory.records, place.inventory.records)
            self._accepted.add(place)

    def order(self) -> Order:
        """The run's order, from the places as they were last seen."""
        listings, (before, order) = [place.listing for place in self.all], self._last_order
        if order is None or any(new.records is not old.records for new, old in zip(listings, before, strict=True)):
            order = order.updated(self.visible(listings)) if order else Order(self.visible(listings))
            self._last_order = listings, order
        return order

    def has_had_follower(self) -> bool:
        """Whether anyone follows the run, or ever has, and so may give any metric later. It asks no mirror again."""
        return followers.has_had_follower(self.home.run) or any(place.followers.by_key for place in self.all)

    def describe_others(self) -> str:
        """The places beside the directory, for ranks to compare."""
        others = ", ".join(place.run.path for place in self.all[1:]) or "none"
        return others if self.is_shared else f"{others} with shared=False"

    def place_of(self, record: Record) -> Place | None:
        return next((place for place in self.all if place.run.storage is record.storage), None)

    def wanted(self, mirror: Place, order: Order) -> list[Transfer]:
        here, there = self.home.inventory.index, mirror.inventory.index
        followed = mirror.followers.to_be_mirrored(order, mirror.rules, self.home.followers)
        return selection.wanted(order, here, there, mirror.rules, self.writer, followed)

    def plan(self, place: Place) -> Plan:
        order = self.order()
        return Plan(
            place,
            order,
            lambda: self._awaited(order) if place is self.home else added_metrics.unshared(place, self.home),
        )

    def prune(self, place: Place, meter: Meter, ended: Container[Hold] = ()) -> None:
        """Remove from one place what its rules give up. A failure only warns."""
        with warning_on_failure(f"prune {place.run.path}"):
            plan = pruning.confirmed(lambda: self.plan(place))
            leaving = {plan.intact[slot].id for slot, each in plan.removals(ended).items() if each.action == "delete"}
            with warning_on_failure(f"update the notes of {place.run.path}"):
                place.update_notes(
                    has_committed=bool(place.inventory.records), **self.summary(place, plan.order, leaving)
                )
            pruning.carry_out(plan, meter, ended)
            arrange(place, plan.order)

    def summary(self, place: Place, order: Order, leaving: Container[str] = ()) -> dict[str, object]:
        """For the notes of one place: what it should know of the others, if any has been seen."""
        if not self._answered:
            return {}
        here, others = place.inventory.index.file_counts, (each for each in self.all if each is not place)
        recorded = [entry for each in self.all for entry in each.notes.elsewhere]
        unseen = elsewhere.out_of_sight(recorded, order, {each.run.path for each in self.all})
        if not leaving and all(each.inventory.index.file_counts.keys() <= here.keys() for each in others):
            return {"elsewhere": unseen}
        return {"elsewhere": elsewhere.summarize(order, place.run, leaving, is_home=place is self.home) + unseen}

    def require_nothing_lost(self) -> None:
        """For a run in which no checkpoint was found: raise unless it is a first run."""
        for place in self.all:
            if place.notes.has_committed and (folders := place.inventory.leftovers):
                raise CorruptCheckpointError(
                    f"{place.run.path} has lost its checkpoints: it records that one was committed, and only the "
                    f"remains of {len(folders)} are left, as when a mount had not uploaded them. Bring them back, or "
                    "to start afresh remove the step folders."
                )

    def mend(self, record: Committed, damaged_files: Iterable[str], meter: Meter) -> dict[str, str]:
        """After a read of a checkpoint: rewrite each copy's damage from another. By path, it says what was done.

        damaged_files: those of `record` itself in which the read has found damage.
        """
        order, reports = self.order(), {}
        copies = order.copies.get(record.id, [])
        for place in (self.home, *self.mirrors):
            own = (each for each in copies if each.storage is place.run.storage)
            copy = next(own, None) or place.inventory.records.get(record.slot or record.own_slot)
            source = next((each for each in copies if each.storage is not place.run.storage), None)
            if copy is None or source is None or copy.error is not None:
                continue
            suspects = {*(each.file for each in copy.problems), *(damaged_files if copy.path == record.path else ())}
            if suspects and (report := self._mend_copy(place, copy, source, suspects, meter)):
                reports[copy.path] = report
        return reports

    def pin(self, which: int | Checkpoint) -> None:
        """Pin the preferred save of a step in every place that has it."""
        order = self.look()
        copies = order.copies[self._saves_of(order, which)[-1].id]
        is_at_home = self.place_of(copies[0]) is self.home
        for place, copy in self._changeable(copies):
            follows = (
                is_at_home and place is not self.home and not (copy.checkpoint.pinned and not pins.is_following(copy))
            )
            try:
                pins.pin(copy, following=follows)
                place.inventory.look_at(copy.slot or copy.own_slot)
            except (OSError, NoCheckpointError) as error:
                if copy is copies[0]:
                    raise
                warn(f"{copy.path} will be pinned once the mirror takes it: {error}")

    def unpin(self, which: int | Checkpoint) -> None:
        order = self.look()
        for record in self._saves_of(order, which):
            for place, copy in self._changeable(order.copies[record.id]):
                pins.unpin(copy)
                place.inventory.look_at(copy.slot or copy.own_slot)

    def visible(self, listings: list[Listing]) -> list[Listing]:
        """The listings without another run's checkpoints, which a mirror gets when two first runs race for it."""
        if len(listings) == 1:
            return listings
        home, *others = (
            [each for each in listing.records.values() if isinstance(each, Committed)] for listing in listings
        )
        ids = {each.run_id for each in home}
        if all(each.run_id in ids for other in others for each in other) or not any(
            each.manifest.lineage for each in home
        ):
            return listings

        def is_ours(record: Record) -> bool:
            return not isinstance(record, Committed) or record.manifest.lineage is None or record.run_id in ids

        return [each._replace(records={k: v for k, v in each.records.items() if is_ours(v)}) for each in listings]

    def _changeable(self, copies: Iterable[Committed]) -> list[tuple[Place, Committed]]:
        places = (self.home, *self.mirrors)
        return [(place, each) for each in copies for place in places if each.storage is place.run.storage]

    def _awaited(self, order: Order) -> set[str]:
        """The directory's checkpoints that a mirror has yet to get, or whose pin it has yet to hear the end of."""
        awaited: set[str] = set()
        for mirror in self.mirrors:
            awaited.update(each.source.id for each in self.wanted(mirror, order))
            awaited.update(added_metrics.unshared(self.home, mirror))
            there = mirror.inventory.index
            awaited.update(key for key in there.pinned if pins.is_following(there.by_id[key]))
        return awaited

    def _mend_copy(self, place: Place, copy: Record, source: Committed, suspects: set[str], meter: Meter) -> str:
        try:
            if not repair.may_be_copy_of(copy, source, meter):
                return ""
            done = repair.mend(copy, source, meter, suspects if isinstance(copy, Committed) else None)
            if copy.slot and isinstance(now := place.inventory.look_at(copy.slot), Committed):
                place.note_damaged(now, DamageError(*done.problems)) if done.problems else place.note_intact(now)
            report = f"{copy.path} was damaged, and has been mended from {source.path}: {abbreviate(done.mended)}"
            return report if done.mended else ""
        except (OSError, VanishedError) as error:
            if isinstance(copy, Committed):
                place.note_damaged(copy, f"{abbreviate(sorted(suspects))} could not be mended")
            return f"{copy.path} is damaged, and could not be mended from {source.path}: {error}"

    def _saves_of(self, order: Order, which: int | Checkpoint) -> list[Committed]:
        path = self.home.run.path
        if not isinstance(which, Checkpoint):
            return pins.of_step(path, order, which)
        found = [each for each in pins.of_step(path, order, which.step) if each.checkpoint.created == which.created]
        if not found:
            raise NoCheckpointError(f"{which.path} is not a checkpoint of {path}")
        return found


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


def require_one_run(first: Mapping[Slot, Record], second: Mapping[Slot, Record]) -> None:
    """Raise DirectoryInUseError unless the two places hold the same run, or one of them none."""
    sides = [[each for each in records.values() if isinstance(each, Committed)] for records in (first, second)]
    if all(sides) and {each.run_id for each in sides[0]}.isdisjoint(each.run_id for each in sides[1]):
        here, there = (side[0].storage.split(side[0].path)[0] for side in sides)
        raise DirectoryInUseError(
            f"{here} and {there} hold two different runs, and nothing was changed in either. Give each run a place "
            "of its own, or remove the one that you no longer need."
        )
