"""The writer of a node's disk other than rank 0's. It decides nothing about the run, and keeps what rank 0 keeps."""

from contextlib import suppress
from typing import NamedTuple

from ckptkit.errors import NoCheckpointError
from ckptkit.run import names, pins
from ckptkit.run.commit import Claim
from ckptkit.run.formats import manifest
from ckptkit.run.order import is_good_record
from ckptkit.run.place import Place, warning_on_failure
from ckptkit.run.places import Places
from ckptkit.run.records import Committed, inspect
from ckptkit.run.writer import RunWriter
from ckptkit.storage.progress import Meter


class Kept(NamedTuple):
    """The ids of the checkpoints on rank 0's disk, after it has pruned."""

    unthinned: list[str]
    pinned: list[str]

    @classmethod
    def at(cls, home: Place) -> "Kept":
        index = home.inventory.index
        unthinned = [key for key in index.file_counts if names.THINNED_NOTE not in index.by_id[key].entries]
        return cls(unthinned, sorted(index.pinned))


class PartWriter(RunWriter):
    """It works under the lock of the manager's own writer, and knows nothing of the mirror."""

    def __init__(self, writer: RunWriter) -> None:
        super().__init__(Places(writer.home))
        self.lock = writer.lock

    def reserve_part(self, name: str, size: int, meter: Meter) -> Claim:
        """Make room for this disk's part of a checkpoint, or of a shared copy, in the folder that rank 0 has chosen."""
        self.open()
        if (slot := names.parse_slot(name)) is None:
            return self.reserve_shared_copy(name, size, meter)
        self._make_room(size, meter)
        return self._claim(self.run.path_of(slot))

    def commit_part(self, claim: Claim, data: bytes) -> None:
        """Commit the part. It justifies no deletion until `acknowledge`, since another disk may yet fail."""
        parsed = manifest.parse(data)
        if parsed.lineage is not None:
            self.home.note_commit(parsed.lineage)
            self.home.inventory.put_aside({**self.home.inventory.aside, parsed.checksum[:16]: True})
        claim.commit(data)

    def acknowledge(self, path: str, kept: Kept, meter: Meter) -> None:
        """Every disk has committed the checkpoint in this folder, so older ones may go."""
        inventory, record = self.home.inventory, inspect(self.run.storage, path)
        if isinstance(record, Committed) and record.slot is not None:
            inventory.put_aside({key: value for key, value in inventory.aside.items() if key != record.id})
            if is_good_record(record):
                self.home.anchor = record
            inventory.look_at(record.slot)
            inventory.refresh()  # under Trainer's names, another save of the step may have made way
            self.home.tidy(below=record.slot)
        self.follow(kept, meter)

    def follow(self, kept: Kept, meter: Meter) -> None:
        """Pin what rank 0 has pinned, and prune. What it still has stays, since the mirror may be waiting for it."""
        inventory = self.home.inventory
        index, pinned = inventory.index, set(kept.pinned)
        for key in (pinned ^ index.pinned) & index.by_id.keys():
            record = index.by_id[key]
            with warning_on_failure(f"follow the pin of {record.path}"), suppress(NoCheckpointError):
                if key in pinned:
                    pins.pin(record, following=True)
                elif key in kept.unthinned and pins.is_following(record):
                    pins.unpin(record)
                inventory.look_at(record.slot or record.own_slot)
        self.home.in_use = set(kept.unthinned)
        self.prune(meter)
