"""Files that another tool wrote, on their way into a checkpoint.

`run_tools` holds training up. `ToolFiles.write` may run in the background: it gives each file a second name in the
checkpoint if they share a disk, and copies it otherwise.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace

from ckptkit.engine.saving import tool_output
from ckptkit.engine.workspace import Workspace, open_workspace
from ckptkit.errors import CheckpointError, UnsupportedStateError, abbreviate
from ckptkit.ranks import Collective, message
from ckptkit.ranks.disks import Disks
from ckptkit.readers import nan_search
from ckptkit.readers.scope import Scope
from ckptkit.readers.tools.trainer_parts import only_for_resume
from ckptkit.run import subfolders
from ckptkit.run.formats import checksums, tool_paths
from ckptkit.run.formats.manifest import FileRecord, Manifest, Role
from ckptkit.run.part_writer import PartWriter
from ckptkit.run.writer import RunWriter
from ckptkit.state import rng
from ckptkit.state.walk import show
from ckptkit.storage import BLOCK_SIZE, Storage, Writer
from ckptkit.storage.local import LocalStorage
from ckptkit.storage.parallel import for_each
from ckptkit.storage.progress import Meter

_Listing = dict[str, dict[str, int | None]]
"""By entry and by path in the checkpoint, each file's size, and None for each empty folder."""


@dataclass(frozen=True)
class Unwritten:
    """What a framework's `save` returns if it has only copied its tensors. `write` finishes the files."""

    write: Callable[[Collective, Meter], None]


@message
@dataclass
class ToolShare:
    """One rank's part of the files, each as its entry, its path in the checkpoint and its size."""

    to_write: list[tuple[str, str, int]] = field(default_factory=list)
    to_compare: list[tuple[str, str, int]] = field(default_factory=list)
    """Those that another disk has too, under the same name."""
    on_all_disks: list[str] = field(default_factory=list)
    """The paths of those to write that no disk lacks."""


@dataclass
class ToolFiles:
    """The output of a state's tools, as one rank has it."""

    workspace: Workspace
    entries: list[str]
    weights_entry: str | None
    """The entry that has the weights, if there is one."""
    is_full: bool
    unwritten: list[Unwritten] | None
    """What the tools have left for a thread. None once the files are finished, and divided between the ranks."""
    share: ToolShare = field(default_factory=ToolShare)
    listing: _Listing = field(default_factory=dict)
    """Of all ranks. Only rank 0 has it."""

    def finish(self, call: Collective, meter: Meter) -> None:
        """On every rank: write what was left unwritten, and give each file to a rank."""
        if (unwritten := self.unwritten) is None:
            return
        workspace, self.unwritten = self.workspace, None
        for each in unwritten:
            each.write(call, meter)
        call.agree()
        # Under `attach`, a link is ckptkit's own: it takes over a folder that Trainer wrote.
        for entry in set(self.entries).difference(tool_paths.FRAMEWORKS) if workspace.made_here else ():
            tool_output.replace_links(workspace.folder_of(entry))
        call.agree()
        listings = call.gather(_list(workspace, self.entries) if workspace.speaks_for_host else {})
        self.listing, shares = _divide(listings, call.disks, is_in_run=workspace.is_in_run)
        self.share = call.scatter(shares)

    @property
    def paths(self) -> list[str]:
        return [path for found in self.listing.values() for path, size in found.items() if size is not None]

    @property
    def room_needed(self) -> int:
        """The bytes that the run's directory has yet to take."""
        sizes = (size or 0 for found in self.listing.values() for size in found.values())
        return 0 if self.workspace.is_in_run else sum(sizes)

    def write(self, storage: Storage, directory: str, meter: Meter) -> list[FileRecord]:
        """Put this rank's share into a checkpoint, durably. The records include those that it only compares."""
        meter.expect(sum(size for _, _, size in (*self.share.to_write, *self.share.to_compare)))
        with subfolders.writing(storage, directory, [path for _, path, _ in self.share.to_write]):
            records = [
                self._write_one(entry, path, size, storage, subfolders.path_in(storage, directory, path), meter)
                for entry, path, size in self.share.to_write
            ]
        return records + [self._read(entry, path, size, None, meter) for entry, path, size in self.share.to_compare]

    def with_nan(self, meter: Meter) -> list[str]:
        """For each entry with NaN in the weights or the optimizer's state, one file that has it."""
        scope, entries = Scope(LocalStorage(), meter=meter), self.entries if self.workspace.made_here else []
        found = {entry: nan_search.part_with_nan(scope, self.workspace.folder_of(entry)) for entry in entries}
        return [f"{entry}/{name}" for entry, name in found.items() if name is not None]

    def recorded_in(self, manifest: Manifest) -> Manifest:
        """The manifest, which lists the files already, with all else that a reader must know of them."""
        is_framework = not set(self.entries).isdisjoint(tool_paths.FRAMEWORKS)
        of_trainer = [file.name for file in manifest.files if file.entry == tool_paths.TRAINER and self.is_full]
        for_resume = only_for_resume(of_trainer)
        return replace(
            manifest,
            files=tuple(replace(file, role="state") if file.name in for_resume else file for file in manifest.files),
            tool_entries={
                entry: tuple(path for path, size in found.items() if size is None)
                for entry, found in self.listing.items()
            },
            weights_entry=manifest.weights_entry if self.weights_entry is None else self.weights_entry,
            requires=tuple(sorted({*manifest.requires, "files", *["framework"] * is_framework})),
        )

    def _write_one(self, entry: str, path: str, size: int, storage: Storage, target: str, meter: Meter) -> FileRecord:
        if not self.workspace.is_in_run:
            with storage.create(target, size) as writer:
                return self._read(entry, path, size, writer, meter)
        source = self.workspace.path_of(entry, path)
        with suppress(OSError):  # some tools write files that only their owner may read
            os.chmod(source, os.stat(self.workspace.path).st_mode & 0o666)
        storage.duplicate(source, target)
        record = self._read(entry, path, size, None, meter)
        storage.sync_file(target)
        return record

    def _read(self, entry: str, path: str, size: int, writer: Writer | None, meter: Meter) -> FileRecord:
        """Checksum a file, and give its blocks to `writer` if there is one."""

        def read_block(index: int, buffer: memoryview) -> None:
            block = buffer[: min(BLOCK_SIZE, size - index * BLOCK_SIZE)]
            if reader.read_into(index * BLOCK_SIZE, block) != len(block):
                raise _still_written(entry, source)
            blocks[index] = checksums.describe(block)
            if writer is not None:
                writer.write_block(index * BLOCK_SIZE, block)
            meter.advance(len(block))

        source, blocks = self.workspace.path_of(entry, path), [""] * -(-size // BLOCK_SIZE)
        with LocalStorage().open(source) as reader:
            for_each(range(len(blocks)), read_block, min(size, BLOCK_SIZE), (writer or reader).threads)
        if os.path.getsize(source) != size:
            raise _still_written(entry, source)
        role: Role = "weights" if entry == self.weights_entry else "state"
        return FileRecord(path, role, size, tuple(blocks), entry=entry)


def run_tools(
    call: Collective,
    step: int,
    savers: Mapping[str, Callable[[str], object]],
    writer: RunWriter,
    weights_entry: str | None,
    *,
    is_full: bool,
) -> ToolFiles:
    """Have each tool write its folder, on every rank, and divide the files between the ranks."""
    entries = list(savers)
    with ExitStack() as leading:
        if call.owns_disk:
            leading.enter_context(writer.lock.turn)
        if call.is_leader:
            writer.check(step)  # before the tools spend their time
        elif call.owns_disk:
            (writer := PartWriter(writer)).open()
        workspace = open_workspace(call, writer.run, step, entries)
        if call.owns_disk and workspace.is_in_run:
            writer.free_room(expected_size(writer), Meter(on_advance=call.progress))
    call.agree()  # or a tool could wait in a collective for a rank that has given up
    outcomes = []
    with rng.left_alone():
        for entry, save in savers.items():
            outcomes.append(save(workspace.folder_of(entry)))
            call.progress()
    unwritten = [each for each in outcomes if isinstance(each, Unwritten)]
    tools = ToolFiles(workspace, entries, weights_entry if weights_entry in savers else None, is_full, unwritten)
    if set(entries).isdisjoint(tool_paths.FRAMEWORKS):  # training could change what a tool has linked to
        tools.finish(call, Meter())
    return tools


def expected_size(writer: RunWriter) -> int:
    """For a disk's owner: the bytes that the tools wrote there last time."""
    if (previous := writer.previous_checkpoint()) is None:
        return 0
    absent = writer.home.inventory.index.by_id.get(previous.id, previous).part.absent
    return sum(file.size for file in previous.manifest.files if file.entry is not None and file.name not in absent)


def without_repeats(files: Iterable[FileRecord]) -> tuple[FileRecord, ...]:
    """Each file once. It raises if two ranks have reported other bytes under one name."""
    by_name: dict[str, FileRecord] = {}
    differing = sorted({file.name for file in files if by_name.setdefault(file.name, file) != file})
    if differing and by_name[differing[0]].entry is None:
        raise UnsupportedStateError(
            f"{abbreviate(differing, 3)} came out differently on two nodes, whose ranks should hold the same tensors. "
            "A replica has drifted or is corrupt: restore the last checkpoint."
        )
    if differing:
        raise UnsupportedStateError(
            f"ranks with different disks wrote different bytes as {abbreviate(differing, 3)}, and a checkpoint has one "
            "file of each name: put the rank into the name, or write it on one rank only"
        )
    return tuple(by_name.values())


def _list(workspace: Workspace, entries: list[str]) -> _Listing:
    folders = {entry: workspace.folder_of(entry) for entry in entries}
    parent = os.path.dirname(folders[entries[0]])
    if beside := sorted(set(os.listdir(parent)) - set(map(os.path.basename, folders.values()))):
        raise UnsupportedStateError(
            f"Files' save wrote {abbreviate(beside)} beside the folder that it was given. For a tool that takes the "
            'name of a file, pass one in the folder, as in lambda folder: model.save(f"{folder}/model.zip")'
        )
    for entry in set(entries).intersection(tool_paths.FRAMEWORKS):
        if taken := sorted(filter(tool_paths.is_reserved, os.listdir(folders[entry]))):
            raise UnsupportedStateError(f"the checkpoint's folder has {abbreviate(taken)}, and ckptkit needs that name")
    return {
        entry: {tool_paths.stored_path(entry, parts): size for parts, size in tool_output.contents(folder)}
        for entry, folder in folders.items()
    }


def _divide(listings: list[_Listing], disks: Disks, *, is_in_run: bool) -> tuple[_Listing, list[ToolShare]]:
    """Give each file to the least busy of the ranks that see it, on each of the run's disks that has such a rank."""
    shares, loads = [ToolShare() for _ in listings], Counter[int]()
    holders: dict[tuple[str, str], dict[int, int]] = {}
    union: _Listing = {}
    for rank, listing in enumerate(listings):
        for entry, found in listing.items():
            union.setdefault(entry, {}).update(found)
            for path, size in found.items():
                if size is not None:
                    holders.setdefault((entry, path), {})[rank] = size
    if empty := [show((entry,)) for entry, found in union.items() if all(size is None for size in found.values())]:
        raise UnsupportedStateError(f"the save of {abbreviate(empty)} wrote no file into the folder that it was given")
    for (entry, path), sizes in holders.items():
        busiest_first = sorted(sizes, key=lambda rank: (loads[rank], rank), reverse=True)
        chosen = {disks.owner_of[rank]: rank for rank in busiest_first}.values()
        for rank in chosen:
            loads[rank] += sizes[rank]
            shares[rank].to_write.append((entry, path, sizes[rank]))
            shares[rank].on_all_disks += [path] * (len(chosen) == len(disks.ranks))
        for rank in () if is_in_run else sizes.keys() - chosen:
            shares[rank].to_compare.append((entry, path, sizes[rank]))
    return union, shares


def _still_written(entry: str, path: str) -> CheckpointError:
    return CheckpointError(
        f"{path} changed after the save of {show((entry,))} had returned: it must wait until its files are complete"
    )
