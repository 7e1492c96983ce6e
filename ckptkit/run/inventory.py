"""What a process knows of one place. It remembers each checkpoint, so a save costs no more in a long run."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import count

from ckptkit.run import names
from ckptkit.run.directory import Run
from ckptkit.run.names import Slot
from ckptkit.run.records import Committed, Record, Status, is_usable
from ckptkit.storage import Entry
from ckptkit.storage.thread_locks import ForkSafeLock


class Index:
    """One place's checkpoints by id. Of two copies in that place, it has the one that is in better shape."""

    def __init__(self, records: Mapping[Slot, Record]) -> None:
        self.records = records
        self.by_id: dict[str, Committed] = {}
        self.file_counts: dict[str, int] = {}
        """Of those that are usable. A thinned copy has fewer files."""
        self.pinned: set[str] = set()
        for record in records.values():
            if isinstance(record, Committed):
                key, files = record.id, len(record.files) if is_usable(record) else 0
                if key not in self.by_id or files > self.file_counts.get(key, 0):
                    self.by_id[key] = record
                    if files:
                        self.file_counts[key] = files
                if names.PINNED_NOTE in record.entries:
                    self.pinned.add(key)


class Inventory:
    """A place's folders, as last seen. It only reads. Its dicts are replaced and never changed, so threads share it."""

    def __init__(self, run: Run) -> None:
        self.records: Mapping[Slot, Record] = {}
        """The checkpoints that were ever committed."""
        self.leftovers: Mapping[Slot, Record] = {}
        """The step folders that hold no checkpoint."""
        self.other_names: list[str] = []
        self.aside: Mapping[str, bool] = {}
        """By id, the parts that count as leftovers, and whether each is of a save that was never acknowledged.

        The others belong to another run, or to a checkpoint whose remaining parts are on none of the present nodes.
        """
        self._run, self._index = run, Index(self.records)
        self._settled: set[str] = set()
        """The folders that need no second look."""
        self._unsettled: set[Slot] = set()
        self._is_damaged: dict[str, bool] = {}
        """By id, what a full read has found."""
        self._looks = count()
        self._latest_look: dict[Slot, int] = {}
        """By folder, the number of the latest look at it. A slow thread's earlier look must not undo a later one."""
        self._changing = ForkSafeLock()

    @property
    def index(self) -> Index:
        if (index := self._index).records is not (records := self.records):
            index = self._index = Index(records)
        return index

    def read_all(self) -> None:
        """Look at every folder afresh."""
        look, found = next(self._looks), self._run.records()
        self._remember(found, {*self.records, *self.leftovers} - found.keys(), look)

    def refresh(self) -> None:
        """List the directory, and look at the folders that have come, or that may have changed."""
        look, listing, settled = next(self._looks), set(self._run.listing()), self._settled
        unsettled = {name: names.parse_slot(name) for name in listing - settled}
        found = self._run.inspect_all(sorted(filter(None, unsettled.values())))
        missing = filter(None, map(names.parse_slot, settled - listing))
        self._remember(found, {*missing, *self._unsettled} - found.keys(), look)
        aside = [each.manifest.left_out for each in self.leftovers.values() if isinstance(each, Committed)]
        spared = {each.copy for each in aside if each is not None}
        self.other_names = [name for name, slot in unsettled.items() if slot is None and name not in spared]

    def look_at(self, slot: Slot) -> Record:
        look, record = next(self._looks), self._run.inspect(slot)
        if not (record.entries or record.error):
            self._remember({}, [slot], look)
        elif record.error or record != self.records.get(slot):  # whatever was derived from the records stays valid
            self._remember({slot: record}, look=look)
        else:
            with self._changing:
                self._is_latest(slot, look)  # a look counts even if it has found no change
        return self.records.get(slot, record)

    def unreadable(self) -> list[Slot]:
        records = self.records
        return [slot for slot in self._unsettled if slot in records and records[slot].status is Status.UNREADABLE]

    def forget(self, slot: Slot) -> None:
        """Make the next `refresh` look at this folder afresh."""
        self._remember({}, [slot])

    def put_aside(self, aside: Mapping[str, bool]) -> None:
        changed, self.aside = aside.keys() ^ self.aside.keys(), aside
        known = {**self.leftovers, **self.records}
        self._remember({k: v for k, v in known.items() if isinstance(v, Committed) and v.id in changed})

    def set_damaged(self, record: Committed, is_damaged: bool) -> None:
        """Remember what a full read has found, since a `.damaged` note can't be left everywhere."""
        self._is_damaged[record.id] = is_damaged
        if record.slot is not None and (known := self.records.get(record.slot)) is not None:
            self._remember({record.slot: known})
        if not is_damaged:  # a note that comes later counts
            del self._is_damaged[record.id]

    def _is_latest(self, slot: Slot, look: int) -> bool:
        """Note a look at a folder, and return whether none that began later has ended."""
        self._latest_look[slot] = max(look, self._latest_look.get(slot, look))
        return self._latest_look[slot] == look

    def _remember(self, found: Mapping[Slot, Record], gone: Collection[Slot] = (), look: int | None = None) -> None:
        if not (found or gone):
            return
        with self._changing:
            if look is not None:
                found = {slot: each for slot, each in found.items() if self._is_latest(slot, look)}
                gone = [slot for slot in gone if self._is_latest(slot, look)]
            records, leftovers = dict(self.records), dict(self.leftovers)
            settled, unsettled = set(self._settled), self._unsettled - {*found, *gone}
            for slot in (*found, *gone):
                records.pop(slot, None)
                leftovers.pop(slot, None)
                settled.discard(slot.name)
            for slot, record in found.items():
                if isinstance(record, Committed) and record.id in self._is_damaged:
                    entries = {name: each for name, each in record.entries.items() if name != names.DAMAGED_NOTE}
                    entries |= {names.DAMAGED_NOTE: Entry(0)} if self._is_damaged[record.id] else {}
                    record = replace(record, entries=entries)
                is_aside = isinstance(record, Committed) and record.id in self.aside
                (records if record.has_place and not is_aside else leftovers)[slot] = record
                if record.status is Status.COMMITTED:
                    settled.add(slot.name)
                else:  # it may yet be finished, mended or readable
                    unsettled.add(slot)
            self.records, self.leftovers, self._settled, self._unsettled = records, leftovers, settled, unsettled
