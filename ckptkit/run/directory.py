"""A run directory, and the checkpoints that lie in it."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeGuard

from ckptkit.errors import NoCheckpointError
from ckptkit.run import names
from ckptkit.run.names import Naming, Slot
from ckptkit.run.records import Committed, Record, dangling_link, has_manifest, inspect, is_trainers_own
from ckptkit.run.subfolders import path_in
from ckptkit.storage import Storage
from ckptkit.storage.parallel import for_each

MAX_LISTINGS = 20
_FOLDERS_TO_TRY = 3


@dataclass(frozen=True)
class Run:
    storage: Storage
    path: str

    def listing(self) -> list[str]:
        """A directory that does not exist yet is an empty run."""
        try:
            listing = self.storage.names(self.path)
        except FileNotFoundError:
            self._refuse_dangling_link()
            return []
        if names.ABANDONED in listing:
            with suppress(FileNotFoundError, NotADirectoryError):
                shelf = self.storage.names(self.storage.join(self.path, names.ABANDONED))
                return [*listing, *(f"{names.ABANDONED}/{name}" for name in shelf)]
        return listing

    def slots(self) -> list[Slot]:
        return sorted(filter(None, map(names.parse_slot, self.listing())))

    def path_of(self, slot: Slot) -> str:
        return names.slot_path(self.storage, self.path, slot)

    def inspect(self, slot: Slot) -> Record:
        return inspect(self.storage, self.path_of(slot))

    def inspect_all(self, slots: list[Slot]) -> dict[Slot, Record]:
        found: dict[Slot, Record] = {}
        for_each(slots, lambda slot, _: found.update({slot: self.inspect(slot)}), 0, self.storage.requests_at_once)
        return {slot: found[slot] for slot in slots}

    def records(self) -> dict[Slot, Record]:
        """By slot. If a writer replaced the last checkpoint under our feet, it lists again."""
        records: dict[Slot, Record] = {}
        for _ in range(MAX_LISTINGS):
            earlier, records = records, self.inspect_all(self.slots())
            if records == earlier or all(record.has_place for record in records.values()):
                break
        return records

    def find(self, name: str, checksum: str) -> Committed | None:
        """The folder that has the manifest with this checksum. `name` is where it most likely lies."""

        def is_wanted(record: Record) -> TypeGuard[Committed]:
            return isinstance(record, Committed) and record.manifest.checksum == checksum

        if is_wanted(likely := inspect(self.storage, path_in(self.storage, self.path, name))):
            return likely
        if likely.error is not None:
            raise likely.error
        return next(filter(is_wanted, self.records().values()), None)

    def refuse_checkpoint_directory(self) -> None:
        """Raise if this is one checkpoint's own directory, which would otherwise pass for an empty run."""
        with suppress(FileNotFoundError):
            if _has_checkpoint_files(self.storage, self.path, self.storage.names(self.path)):
                raise NoCheckpointError(
                    f"{self.path} is one checkpoint, not a run directory. Give the manager the directory above it, "
                    "or a new one, and pass this path to restore(state, path)."
                )

    def _refuse_dangling_link(self) -> None:
        path = self.path
        while (parent := self.storage.split(path)[0]) != path:
            if error := dangling_link(self.storage, path):
                with suppress(FileNotFoundError):
                    self.storage.stat(path)
                    return
                raise error
            path = parent


def holds_run(storage: Storage, path: str, listing: Collection[str]) -> bool:
    """Whether a directory has step folders of ckptkit's. Trainer's names alone do not show that."""
    slots = sorted(filter(None, map(names.parse_slot, listing)), reverse=True)
    if any(slot.naming is not Naming.TRAINER for slot in slots) or (slots and names.RUN_NOTES in listing):
        return True
    for slot in slots[:_FOLDERS_TO_TRY]:
        with suppress(OSError):  # whoever opens that folder will say so, and its neighbours still count
            if has_manifest(storage, names.slot_path(storage, path, slot)):
                return True
    return False


def is_checkpoint_directory(storage: Storage, path: str) -> bool:
    """Tell one checkpoint, even a renamed or damaged one, from a run and from another tool's folder."""
    listing, slot = storage.names(path), names.split_slot(storage, path)[1]
    if names.MARKER in listing or (slot is not None and not is_trainers_own(storage, path, slot, listing)):
        return not any(map(names.parse_slot, listing))
    return _has_checkpoint_files(storage, path, listing)


def _has_checkpoint_files(storage: Storage, path: str, listing: list[str]) -> bool:
    if any(map(names.parse_slot, listing)):
        return False
    if {names.state_tree(0), names.tensor_file("state", 0, 1)} <= set(listing):
        return True
    return names.MANIFEST in listing and has_manifest(storage, path)


def owning_checkpoint(storage: Storage, file: str) -> str | None:
    """The checkpoint directory that this file is part of, and whose checksums it can be held to."""
    directory, name = storage.split(storage.resolve(file))
    is_ours = names.is_content(name) or name == names.MANIFEST
    return directory if is_ours and is_checkpoint_directory(storage, directory) else None
