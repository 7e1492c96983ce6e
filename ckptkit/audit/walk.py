"""Finding every checkpoint in and below a directory, whichever tool wrote it."""

from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass, field

from ckptkit.audit import series
from ckptkit.audit.checkpoints import verify_checkpoint, verify_run, verify_shared_copies
from ckptkit.audit.ownership import is_own_checkpoint
from ckptkit.audit.report import Item, as_item
from ckptkit.audit.scope import Scope
from ckptkit.audit.seals import check_sealed, sealed_names
from ckptkit.catalog import backups, names
from ckptkit.catalog.records import inspect
from ckptkit.catalog.run import Run
from ckptkit.foreign import parts
from ckptkit.foreign.findings import Finding
from ckptkit.foreign.interface import FolderFormat, identify
from ckptkit.foreign.naming import Position
from ckptkit.foreign.places import File, Folder
from ckptkit.formats import seal
from ckptkit.storage.temporary import is_temporary

_Visit = Generator["_Visit", Finding | None, Finding | None]
"""The visit of one folder. It yields the visits of subfolders, is sent their results, and returns its own."""


@dataclass
class Findings:
    """What a walk has found.

    `choices` has the checkpoint to resume from, or None, for each run and each numbered series.
    """

    items: list[Item] = field(default_factory=list)
    choices: list[Item | None] = field(default_factory=list)


def verify_directory(scope: Scope, folder: Folder) -> Findings:
    _ = folder.entries  # a folder that was named and cannot be listed is an error, not a finding
    walk = _Walk(scope)
    if whole := _run(walk.visit(folder, scope.storage.resolve(folder.path), is_top=True)):
        walk.found.items.insert(0, item := walk.as_item(whole, whole.position.step))
        walk.found.choices.append(item if item.is_sound and item.can_resume else None)
    return walk.found


def with_backups(file: File, item: Item) -> list[Item]:
    """The item after those of its backups that `ckptkit.load` would try, oldest first. An intact file needs none."""
    storage, items = file.session.storage, [item]
    with suppress(OSError):
        for path in backups.newest_first(storage, storage.resolve(file.path)) if item.status == "damaged" else ():
            finding = identify(file.session.place(path)).check()
            items.insert(0, as_item(finding, finding.position.step))
            if finding.is_sound:
                break
    return items


def _run(visit: _Visit) -> Finding | None:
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
    def __init__(self, scope: Scope) -> None:
        self.found = Findings()
        self._scope, self._storage = scope, scope.storage
        self._seen: set[str] = set()
        self._own_items: dict[str, Item] = {}

    def as_item(self, finding: Finding, step: int | None) -> Item:
        return self._own_items.get(finding.path) or as_item(finding, step)

    def visit(self, folder: Folder, real_path: str, *, is_top: bool = False) -> _Visit:
        """The folder's finding if it is one checkpoint. What it holds otherwise, or besides, goes to `found`."""
        self._seen.add(real_path)
        try:
            found = identify(folder)
            if folder.has_file(seal.NAME):
                covered = sealed_names(self._scope, folder)
                yield from self._search(found, real_path, covered, with_own_faults=False)
                return check_sealed(self._scope, found)
            if found.kind == "folder" and is_own_checkpoint(folder) and (own := self._own_checkpoint(folder, is_top)):
                return own
            # A numbered folder that is named alone is still searched, to give a line for each file in it.
            if found.is_checkpoint and not (is_top and found.is_searched_when_named and not folder.detection_error):
                return found.check()
            yield from self._search(found, real_path, set(), with_own_faults=True)
        except FileNotFoundError:
            return None  # it was rotated away since it was listed
        except OSError as error:
            return Finding(folder.path, "folder", "unreadable", note=str(error))
        finally:
            folder.session.files.close()
        return None

    def _own_checkpoint(self, folder: Folder, is_top: bool) -> Finding | None:
        """A checkpoint of ckptkit's that is outside a run, as a member for a series."""
        if (item := verify_checkpoint(self._scope, record := inspect(self._storage, folder.path))) is None:
            return None
        self._own_items[item.path] = item
        self.found.items += verify_shared_copies(self._scope, [record]) if is_top else []
        return Finding(
            item.path, item.kind, item.status, position=Position(step=item.step), lacks_state=not item.can_resume
        )

    def _search(
        self, found: FolderFormat, real_path: str, skipped: set[str], *, with_own_faults: bool
    ) -> Generator[_Visit, Finding | None, None]:
        folder = found.place
        run_items = self._verify_run(folder) if any(map(names.parse_slot, folder.entries.keys() - skipped)) else []
        skipped = skipped | {self._storage.split(item.path)[1] for item in run_items}
        findings = list(parts.check_files_in(folder, skipped))
        faults = found.own_faults() if with_own_faults else []
        # Links come last, so that "latest" does not stand in for the folder that it points to.
        for name in sorted(
            set(found.folders_to_search()) - skipped, key=lambda name: (folder.entries[name].is_link, name)
        ):
            inner, is_link = folder.folder(name), folder.entries[name].is_link
            inner_real_path = self._storage.resolve(inner.path) if is_link else self._storage.join(real_path, name)
            if inner_real_path not in self._seen and (finding := (yield self.visit(inner, inner_real_path))):
                findings.append(finding)
        # A resume takes no notice of a copy of a checkpoint that lies in its run.
        copies = [each for each in findings if run_items and each.kind == "ckptkit"]
        self._report(folder, [each for each in findings if not (run_items and each.kind == "ckptkit")], copies + faults)
        for name in filter(is_temporary, folder.entries.keys() - skipped):
            path = self._storage.join(folder.path, name)
            self.found.items.append(Item(path, "incomplete", note="a save that has not finished"))

    def _verify_run(self, folder: Folder) -> list[Item]:
        items, choice = verify_run(self._scope, Run(self._storage, folder.path))
        self.found.items += items
        self.found.choices += [choice] if items else []
        return items

    def _report(self, folder: Folder, findings: list[Finding], outside_any_series: list[Finding]) -> None:
        alone, numbered = series.arrange(findings)
        alone += (series.Member(each, each.position.step) for each in outside_any_series)
        alone.sort(key=lambda member: member.finding.path)
        for member in (*alone, *(member for each in numbered for member in each.members)):
            item, name = self.as_item(member.finding, member.step), self._storage.split(member.finding.path)[1]
            self.found.items += with_backups(folder.file(name), item) if folder.has_file(name) else [item]
        for each in numbered:
            self.found.choices.append(self.as_item(each.choice.finding, each.choice.step) if each.choice else None)
