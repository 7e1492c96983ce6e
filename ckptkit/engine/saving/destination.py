"""The folder that one save writes: one for all ranks, or one on each node's disk under the same name."""

from collections.abc import Callable, Iterable
from typing import Any

from ckptkit.engine.saving.duplicates import SMALL
from ckptkit.engine.saving.files import RankFiles, Written
from ckptkit.engine.saving.tool_files import ToolFiles, ToolShare
from ckptkit.errors import DamageError, Problem
from ckptkit.ranks import Collective, visibility
from ckptkit.ranks.messages import as_bytes, as_text
from ckptkit.run import commit, names, parts, subfolders
from ckptkit.run.commit import Claim
from ckptkit.run.formats import checksums, manifest
from ckptkit.run.formats.manifest import FileRecord, Manifest
from ckptkit.run.part_writer import Kept, PartWriter
from ckptkit.run.writer import RunWriter
from ckptkit.storage.base import read_bytes
from ckptkit.storage.progress import Meter


class Destination:
    """One rank's steps around the writing of its files, where all ranks have one disk. Every rank makes each call."""

    def __init__(self, call: Collective, writer: RunWriter, tools: ToolFiles | None, meter: Meter) -> None:
        self.path = ""
        self.claim: Claim | None = None
        """Only the disk's owner has it."""
        self._call, self._writer, self._tools, self._meter = call, writer, tools, meter
        self._storage = writer.run.storage

    def lend(self, files: RankFiles) -> None:
        """Give the ranks that write a file again on another disk what they lack of it."""

    def take(self, size: int, reserve: Callable[[int], Claim]) -> None:
        """Claim the folder, with room for `size` bytes. It answers a `gather`, and only rank 0 calls `reserve`."""
        call, storage, tools, run = self._call, self._storage, self._tools, self._writer.run
        if call.is_leader:
            self._take(reserve(size + (tools.room_needed if tools else 0)), tools.paths if tools else [])
        self.path = storage.join(run.path, call.broadcast(self.claim and storage.split(self.claim.path)[1]))
        self._take_on_other_disks(size)
        visibility.await_sight(call, run, storage.join(self.path, names.MARKER))
        if not call.owns_disk:
            own = [name for _, name, _ in tools.share.to_write] if tools else []
            call.on_failure(lambda: commit.withdraw(storage, self.path, own))

    def write(self, files: RankFiles) -> list[Written]:
        """Write and sync this rank's files. Rank 0 gets every rank's report."""
        return self._call.gather(files.write(self._storage, self.path, self._meter, self._tools))

    def await_files(self, manifest: Manifest) -> None:
        """For rank 0: wait until it sees the files of its disk."""
        visibility.await_files(self._call, self._writer.run, self.path, manifest.files)

    def join_commit(self) -> None:
        """For the other ranks, while rank 0 commits."""

    def conclude(self, verdict: Any) -> Any:
        """Rank 0's verdict on a committed checkpoint, on every rank."""
        return self._call.broadcast(verdict)

    def _take(self, claim: Claim, tool_paths: list[str]) -> None:
        self.claim = claim
        self._call.on_failure(claim.abandon)
        claim.take()
        subfolders.note(self._storage, claim.path, tool_paths)

    def _take_on_other_disks(self, size: int) -> None:
        """With one disk there is nothing to do."""


class NodeDestination(Destination):
    """The same on several disks. Rank 0 commits last, so whatever its disk has is durable on all."""

    def __init__(self, call: Collective, writer: RunWriter, tools: ToolFiles | None, meter: Meter) -> None:
        super().__init__(call, writer, tools, meter)
        self._part_writer = PartWriter(writer) if call.owns_disk and not call.is_leader else None
        self._held: dict[str, list[str]] = {}
        """On rank 0: by owner, the names of the files that its ranks have written."""
        self._small: dict[str, str] = {}
        """On rank 0: by name, the contents of the files that go to the disks that lack them."""

    def lend(self, files: RankFiles) -> None:
        reports = self._call.gather([files.loans(), files.loans_wanted()])
        wanted = ([loan for lender, bundle in asked for loan in reports[lender][0][bundle]] for _, asked in reports)
        files.add_duplicates(self._call.scatter(list(wanted)))

    def write(self, files: RankFiles) -> list[Written]:
        written = files.write(self._storage, self.path, self._meter, self._tools)
        share = self._tools.share if self._tools else ToolShare()
        not_to_pass = {*share.on_all_disks, *(path for _, path, _ in share.to_compare)}
        own = (FileRecord(*each) for each in written.files if each[0] not in not_to_pass)
        reports = self._call.gather([written, self._contents_of_small(filter(files.is_for_all_disks, own))])
        for rank, (theirs, small) in enumerate(reports):
            self._held.setdefault(str(self._call.disks.owner_of[rank]), []).extend(each[0] for each in theirs.files)
            self._small |= small
        if self._call.is_leader and self.claim is not None:
            self.claim.before_commit = self._commit_elsewhere
        return [theirs for theirs, _ in reports]

    def await_files(self, manifest: Manifest) -> None:
        """Each owner does that as it commits."""

    def join_commit(self) -> None:
        if (sent := self._call.scatter([])) is not None:
            assert self._part_writer is not None and self.claim is not None
            text, held, small = sent
            self._fill_part(manifest.parse(data := as_bytes(text)), held[str(self._call.rank)], small)
            self._part_writer.commit_part(self.claim, data)
        self._call.gather(None)

    def conclude(self, verdict: Any) -> Any:
        verdict, kept = self._call.broadcast([verdict, self._call.is_leader and Kept.at(self._writer.home)])
        if self._part_writer is not None and self.claim is not None:
            self._part_writer.acknowledge(self.claim.path, Kept(*kept), self._meter)
        return verdict

    def _take_on_other_disks(self, size: int) -> None:
        call, tools = self._call, self._tools
        call.gather(None)
        tool_paths = call.broadcast(tools.paths if tools else [])
        if self._part_writer is not None:
            size += sum(each for _, _, each in tools.share.to_write) if tools and not tools.workspace.is_in_run else 0
            self._take(self._part_writer.reserve_part(self._storage.split(self.path)[1], size, self._meter), tool_paths)
        call.agree()

    def _commit_elsewhere(self, data: bytes) -> None:
        call, parsed = self._call, manifest.parse(data)
        if (slot := names.parse_slot(self._storage.split(self.path)[1])) is not None:
            self._writer.places.taken.add(slot)  # another disk may commit it even if this one fails
        self._small |= self._contents_of_small(parsed.extras)
        sent = [as_text(data), self._held, self._small]
        call.scatter([sent if owner == rank else None for rank, owner in enumerate(call.disks.owner_of)])
        self._fill_part(parsed, [*self._held["0"], *(file.name for file in parsed.extras)], self._small)
        call.gather(None)

    def _fill_part(self, parsed: Manifest, written: list[str], small: dict[str, str]) -> None:
        """Add the other disks' small files to those that were written here, and note what the folder holds."""
        storage, held, run = self._storage, set(written), self._writer.run
        visibility.await_files(self._call, run, self.path, [file for file in parsed.files if file.name in held])
        lacking = [name for name in small if name not in held]
        subfolders.note(storage, self.path, [file.name for file in parsed.extras if file.name in lacking])
        with subfolders.writing(storage, self.path, lacking):
            for name in lacking:
                storage.write_bytes(subfolders.path_in(storage, self.path, name), as_bytes(small[name]))
                self._meter.advance()
        parts.write_note(storage, self.path, parsed, held.union(small), self._writer.places.mirrors[0].run.path)

    def _contents_of_small(self, files: Iterable[FileRecord]) -> dict[str, str]:
        """As many of these files as may be passed on, the smallest first, read back and checked."""
        contents, room = {}, SMALL
        for file in sorted(files, key=lambda file: file.size):
            if (room := room - file.size) < 0:
                break
            with self._storage.open(path := subfolders.path_in(self._storage, self.path, file.name)) as reader:
                data = read_bytes(reader, 0, file.size)
            if file.size and not checksums.matches(memoryview(data), file.blocks[0]):
                raise DamageError(Problem(path, "it does not read back as it was written"))
            contents[file.name] = as_text(data)
        return contents


def destination_of(call: Collective, writer: RunWriter, tools: ToolFiles | None, meter: Meter) -> Destination:
    return (NodeDestination if call.disks.are_several else Destination)(call, writer, tools, meter)
