"""Finding every checkpoint in and below a directory, whichever tool wrote it."""

from collections.abc import Generator
from dataclasses import dataclass, field

from ckptkit.readers import series
from ckptkit.readers.backup_fallback import with_backups
from ckptkit.readers.nan_search import with_nan_noted
from ckptkit.readers.own_checks import verify_run, verify_shared_copies
from ckptkit.readers.own_format import OwnFolder
from ckptkit.readers.ownership import is_own_checkpoint
from ckptkit.readers.scope import Scope
from ckptkit.readers.seals import check_sealed, sealed_names
from ckptkit.readers.tools import parts
from ckptkit.readers.tools.interface import FolderFormat, identify
from ckptkit.readers.tools.items import Item
from ckptkit.readers.tools.listing import Folder
from ckptkit.run import names
from ckptkit.run.directory import Run, holds_run
from ckptkit.run.formats import seal
from ckptkit.run.records import Status
from ckptkit.storage.temporary import is_temporary

_Visit = Generator["_Visit", Item | None, Item | None]
"""The visit of one folder. It yields the visits of subfolders, is sent their results, and returns its own."""


@dataclass
class Survey:
    """The items that a search has found.

    `choices` has the checkpoint to resume from, or None, for each run and each numbered series.
    """

    items: list[Item] = field(default_factory=list)
    choices: list[Item | None] = field(default_factory=list)


def verify_directory(scope: Scope, folder: Folder) -> Survey:
    _ = folder.entries  # a folder that was named and cannot be listed is an error, not a item
    walk = _Walk(scope)
    if whole := _run(walk.visit(folder, scope.storage.resolve(folder.path), is_top=True)):
        walk.found.items.insert(0, whole := with_nan_noted(scope, whole))
        walk.found.choices.append(whole if whole.is_sound and whole.can_resume else None)
    return walk.found


def _run(visit: _Visit) -> Item | None:
    """Drive nested visits from a list, since a tree may be deeper than Python lets calls nest."""
    visits, result = [visit], None
    while visits:
        try:
            visits.append(visits[-1].send(result))
            result = None
        except StopIteration as finished:
            visits.pop()
            result = finished.value
    return result


class _Walk:
    """One search of a directory tree for checkpoints. The results collect in `found`."""

    def __init__(self, scope: Scope) -> None:
        self.found = Survey()
        self._scope, self._storage = scope, scope.storage
        self._seen: set[str] = set()

    def visit(self, folder: Folder, real_path: str, *, is_top: bool = False) -> _Visit:
        """The folder's item if it is one checkpoint. What it holds otherwise, or besides, goes to `found`."""
        self._seen.add(real_path)
        try:
            found = identify(folder)
            if folder.has_file(seal.NAME):
                covered = sealed_names(self._scope, folder)
                yield from self._search(found, real_path, covered, with_own_faults=False)
                return check_sealed(self._scope, found)
            is_own = found.kind in ("folder", "trainer", "lightning") and is_own_checkpoint(folder)
            if is_own and (own := OwnFolder(folder)).record.status is not Status.ABSENT:
                self.found.items += verify_shared_copies(self._scope, [own.record]) if is_top else []
                return own.check()
            # A numbered folder that is named alone is still searched, to give a line for each file in it.
            if found.is_checkpoint and not (is_top and found.is_searched_when_named and not folder.detection_error):
                return found.check()
            yield from self._search(found, real_path, set(), with_own_faults=True)
        except FileNotFoundError:
            return None  # it was rotated away since it was listed
        except OSError as error:
            return Item(folder.path, "unreadable", note=str(error), kind="folder")
        finally:
            folder.session.files.close()
        return None

    def _search(
        self, found: FolderFormat, real_path: str, skipped: set[str], *, with_own_faults: bool
    ) -> Generator[_Visit, Item | None, None]:
        folder = found.place
        is_run = holds_run(self._storage, folder.path, folder.entries.keys() - skipped)
        run_items = self._verify_run(folder) if is_run else []
        ours = {self._storage.split(item.path) for item in run_items}
        skipped = skipped | {name for parent, name in ours if self._storage.split(parent)[1] != names.ABANDONED}
        skipped |= {names.ABANDONED} if is_run else set()
        items = list(parts.check_files_in(folder, skipped))
        faults = found.own_faults() if with_own_faults else []
        # Links come last, so that "latest" does not stand in for the folder that it points to.
        for name in sorted(
            set(found.folders_to_search()) - skipped, key=lambda name: (folder.entries[name].is_link, name)
        ):
            inner, is_link = folder.folder(name), folder.entries[name].is_link
            inner_real_path = self._storage.resolve(inner.path) if is_link else self._storage.join(real_path, name)
            if inner_real_path not in self._seen and (item := (yield self.visit(inner, inner_real_path))):
                items.append(item)
        # A resume takes no notice of a copy of a checkpoint that lies in its run.
        copies = [each for each in items if run_items and each.kind == "ckptkit"]
        self._report(folder, [each for each in items if not (run_items and each.kind == "ckptkit")], copies + faults)
        for name in filter(is_temporary, folder.entries.keys() - skipped):
            path = self._storage.join(folder.path, name)
            self.found.items.append(Item(path, "incomplete", note="a save that has not finished"))

    def _verify_run(self, folder: Folder) -> list[Item]:
        items, choice = verify_run(self._scope, Run(self._storage, folder.path))
        self.found.items += items
        self.found.choices += [choice] if items else []
        return items

    def _arrange(self, items: list[Item]) -> tuple[list[Item], list[series.Series]]:
        """As `series.arrange`, past NaN. Weights are read only where a series would recommend them."""
        by_path, searched = {item.path: item for item in items}, set[str]()
        while True:
            alone, numbered = series.arrange(list(by_path.values()))
            unsearched = [each.choice.path for each in numbered if each.choice and each.choice.path not in searched]
            searched.update(unsearched)
            by_path |= {path: with_nan_noted(self._scope, by_path[path]) for path in unsearched}
            if not any(by_path[path].has_nan for path in unsearched):
                return alone, numbered

    def _report(self, folder: Folder, items: list[Item], outside_any_series: list[Item]) -> None:
        alone, numbered = self._arrange(items)
        alone = sorted(alone + outside_any_series, key=lambda item: item.path)
        for item in (*alone, *(member for each in numbered for member in each.members)):
            name = self._storage.split(item.path)[1]
            self.found.items += with_backups(folder.file(name), item) if folder.has_file(name) else [item]
        self.found.choices += (each.choice for each in numbered)
