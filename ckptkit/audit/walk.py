"""Finding every checkpoint in and below a directory, whichever tool wrote it."""

from contextlib import suppress
from dataclasses import dataclass, field

from ckptkit.audit import series, trainer
from ckptkit.audit.checkpoints import verify_checkpoint, verify_run
from ckptkit.audit.files import with_backups
from ckptkit.audit.folders import is_dcp, verify_dcp, verify_files, verify_parts
from ckptkit.audit.report import Item, Kind, combined
from ckptkit.audit.scope import Scope
from ckptkit.audit.seals import verify_sealed
from ckptkit.catalog import names
from ckptkit.catalog.records import inspect
from ckptkit.catalog.run import Run, is_checkpoint_directory
from ckptkit.formats import seal
from ckptkit.storage import Entry
from ckptkit.storage.temporary import is_temporary

_NOT_SEARCHED = ("site-packages", "node_modules", "__pycache__")


@dataclass
class Findings:
    """`choices` has the checkpoint to resume from, or None, for each run and each numbered series."""

    items: list[Item] = field(default_factory=list)
    choices: list[Item | None] = field(default_factory=list)


def verify_directory(scope: Scope, path: str) -> Findings:
    walk = _Walk(scope)
    if whole := walk.folder(path, numbered=False, among_trainers=False):
        walk.found.items.insert(0, whole)
        walk.found.choices.append(whole if whole.is_sound and whole.can_resume else None)
    return walk.found


def verify_trainer_checkpoint(scope: Scope, path: str) -> Item:
    if seal.NAME in scope.storage.names(path):
        return verify_sealed(scope, path, "trainer")[0]
    return trainer.verify_trainer_folder(scope, path)


class _Walk:
    def __init__(self, scope: Scope) -> None:
        self.found = Findings()
        self._scope, self._storage = scope, scope.storage
        self._seen: set[str] = set()

    def folder(self, path: str, *, numbered: bool, among_trainers: bool) -> Item | None:
        """Its item if it is one checkpoint. What it holds otherwise, or besides, goes to `found`."""
        scope, name = self._scope, self._storage.split(path)[1]
        self._seen.add(self._storage.resolve(path))
        entries = self._storage.entries(path)
        is_trainers = trainer.is_trainers(name, entries) or (among_trainers and trainer.FOLDER.fullmatch(name))
        kind: Kind = "trainer" if is_trainers else "dcp" if is_dcp(scope, path, entries) else "folder"
        if seal.NAME in entries:
            item, sealed = verify_sealed(scope, path, kind)
            covered = {file.name.partition("/")[0] for file in sealed.files} if sealed else set(entries)
            self._search(path, {name: entry for name, entry in entries.items() if name not in covered})
            return item
        if kind == "trainer":
            return trainer.verify_trainer_folder(scope, path)
        if kind == "dcp":
            return verify_dcp(scope, path, entries)
        if is_checkpoint_directory(self._storage, path) and (
            own := verify_checkpoint(scope, inspect(self._storage, path))
        ):
            return own
        if numbered and not any(map(series.is_numbered_checkpoint, entries)):
            parts = verify_parts(scope, path)
            return combined(path, "folder", parts) if parts else None
        links_to_nothing = [] if self._storage.is_remote else set(self._storage.names(path)).difference(entries)
        self._search(path, entries | dict.fromkeys(links_to_nothing, Entry(0)))
        return None

    def _search(self, path: str, entries: dict[str, Entry]) -> None:
        storage, taken = self._storage, set()
        if any(map(names.parse_slot, entries)):
            own, choice = verify_run(self._scope, Run(storage, path))
            self.found.items += own
            self.found.choices += [choice] if own else []
            taken = {storage.split(item.path)[1] for item in own}
        files = [name for name, entry in entries.items() if entry.size is not None]
        # Links last, so that "latest" does not stand in for the folder that it points to.
        folders = sorted((entry.is_link, name) for name, entry in entries.items() if entry.is_dir and name not in taken)
        items = verify_files(self._scope, path, files) + self._folders(path, [name for _, name in folders])
        items, choices = series.in_order(items)
        self.found.items += (each for item in items for each in with_backups(self._scope, item))
        self.found.choices += choices
        for name in filter(is_temporary, files):
            self.found.items.append(Item(storage.join(path, name), "incomplete", note="a save that has not finished"))

    def _folders(self, path: str, folders: list[str]) -> list[Item]:
        storage, items = self._storage, []
        among_trainers = False
        for name in filter(trainer.FOLDER.fullmatch, folders):
            with suppress(OSError):
                among_trainers = among_trainers or trainer.is_trainers(name, storage.names(storage.join(path, name)))
        for name in folders:
            inner = storage.join(path, name)
            if name.startswith(".") or name in _NOT_SEARCHED or storage.resolve(inner) in self._seen:
                continue
            try:
                item = self.folder(inner, numbered=series.is_numbered_checkpoint(name), among_trainers=among_trainers)
            except FileNotFoundError:
                continue  # rotated away since it was listed
            except PermissionError as error:
                item = Item(inner, "unreadable", note=str(error), kind="folder")
            items += [item] if item else []
        return items
