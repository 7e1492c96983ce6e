"""What the nodes' disks and the mirror make whole together: a pure function of what each disk reports."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptkit.errors import DirectoryInUseError, abbreviate
from ckptkit.run import names
from ckptkit.run.formats.frozen import COPY_NAME
from ckptkit.run.formats.manifest import Manifest
from ckptkit.run.inventory import Index
from ckptkit.run.names import Slot
from ckptkit.run.place import Place
from ckptkit.run.records import Committed, Record, Status, inspect


class Held(NamedTuple):
    """One committed folder on one disk."""

    name: str
    files: list[str]
    """Those that are there, with the right size."""
    notes: list[str]


@dataclass
class DiskReport:
    """What one disk holds."""

    path: str
    has_committed: bool
    """Whether a save was ever acknowledged there."""
    folders: dict[str, Held]
    """By the manifest's checksum: the checkpoints, and the shared copies of frozen tensors."""
    taken: list[Slot]
    """The slots in which something was committed."""
    unfinished: list[int]
    """The steps of the saves and deletions that were cut short."""

    def __post_init__(self) -> None:  # tuples arrive from another rank as lists
        self.folders = {checksum: Held(*each) for checksum, each in self.folders.items()}
        self.taken = [Slot(*each) for each in self.taken]


@dataclass
class Census:
    whole: dict[str, Held] = field(default_factory=dict)
    """By checksum, the folders of this run whose every file lies on some disk or in the mirror."""
    aside: dict[str, bool] = field(default_factory=dict)
    """By id, the other checkpoints, and whether each is the remains of a save that was never acknowledged."""
    lost: list[Manifest] = field(default_factory=list)
    """This run's acknowledged checkpoints that are not whole."""
    foreign: list[str] = field(default_factory=list)
    """The directories that also hold another run."""


def committed_in(home: Place) -> dict[str, Committed]:
    """By checksum, all that has a manifest in a place that has just been read, whether or not it was put aside."""
    inventory, run = home.inventory, home.run
    copies = (
        inspect(run.storage, run.storage.join(run.path, name)) for name in filter(COPY_NAME.fullmatch, run.listing())
    )
    records: list[Record] = [*inventory.leftovers.values(), *inventory.records.values(), *copies]
    committed = sorted((each for each in records if isinstance(each, Committed)), key=lambda each: not each.problems)
    return {each.manifest.checksum: each for each in committed}


def report_on(home: Place, path: str, committed: Mapping[str, Committed]) -> DiskReport:
    """One disk's report. An unreadable newest checkpoint raises, since going on without it would hide the cause."""
    records = {**home.inventory.leftovers, **home.inventory.records}
    taken = sorted(slot for slot, each in records.items() if each.has_place)
    if taken and (error := records[taken[-1]].error) is not None:
        raise error
    folders = {
        checksum: Held(
            record.storage.split(record.path)[1],
            sorted(intact_files(record)),
            [note for note in (names.THINNED_NOTE, names.PINNED_NOTE) if note in record.entries],
        )
        for checksum, record in committed.items()
    }
    unfinished = [slot.step for slot, each in records.items() if each.status is Status.INCOMPLETE]
    return DiskReport(path, home.notes.has_committed, folders, taken, unfinished)


def intact_files(record: Committed) -> set[str]:
    """The names of a checkpoint's files that its listing shows to be there."""
    return {file.name for file in record.files} - record.part.absent - {each.file for each in record.problems}


def take(reports: Sequence[DiskReport], manifests: Mapping[str, Manifest], mirror: Index, mirror_path: str) -> Census:
    """Sort what the disks hold. It raises if nothing tells which of two runs is this one."""
    together: dict[str, Held] = {}
    for checksum, held in (each for report in reports for each in report.folders.items()):
        united = together.setdefault(checksum, Held(held.name, [], []))
        united.files.extend(held.files)
        united.notes.extend(set(held.notes).difference(united.notes))
    whole = {key for key, held in together.items() if _is_whole(manifests[key], held, mirror.by_id.get(key[:16]))}
    checkpoints = {key for key, held in together.items() if not COPY_NAME.fullmatch(held.name)}
    unfinished = {step for report in reports for step in report.unfinished}
    # A disk's first acknowledged save sets `has_committed`, and a save is acknowledged only once every disk has it.
    acknowledged = whole | {key for report in reports if report.has_committed for key in report.folders}
    ours = _runs_of_this_job(reports, {key: manifests[key] for key in checkpoints & acknowledged}, mirror, mirror_path)

    census = Census({key: together[key] for key in whole - checkpoints})
    for key in sorted(checkpoints):
        lineage = manifests[key].lineage
        is_ours = lineage is None or lineage.run in ours
        if is_ours and key in whole:
            census.whole[key] = together[key]
            continue
        census.aside[key[:16]] = key not in acknowledged
        if key in acknowledged and not is_ours:
            census.foreign += [each.path for each in reports if key in each.folders and each.path not in census.foreign]
        elif key in acknowledged and manifests[key].step not in unfinished:
            census.lost.append(manifests[key])
    return census


def _is_whole(manifest: Manifest, held: Held, mirrored: Committed | None) -> bool:
    is_thinned = names.THINNED_NOTE in held.notes and manifest.weights_entry is not None
    present = set(held.files) | (intact_files(mirrored) if mirrored else set())
    return all(file.name in present for file in (manifest.files_of("weights") if is_thinned else manifest.files))


def _runs_of_this_job(
    reports: Iterable[DiskReport], manifests: Mapping[str, Manifest], mirror: Index, mirror_path: str
) -> set[str]:
    """The mirror says which run this is, so a node that still has another job's directory stops nothing."""
    on_disks = {each.lineage.run if each.lineage else key[:16] for key, each in manifests.items()}
    mirrored = {each.run_id for each in mirror.by_id.values()}
    is_clear = on_disks & mirrored if mirrored else len({m.lineage.run for m in manifests.values() if m.lineage}) < 2
    if on_disks and not is_clear:
        places = [each.path for each in reports if each.folders.keys() & manifests.keys()] + [mirror_path] * bool(
            mirrored
        )
        raise DirectoryInUseError(
            f"{abbreviate(places, 4)} hold different runs, and nothing was changed in any. Give each run places of its "
            "own, or remove the one that you no longer need."
        )
    return on_disks & mirrored if mirrored else on_disks
