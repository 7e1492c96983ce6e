"""A manager whose directory lies on each node's own disk: who has which disk, and what the disks hold together.

Rank 0 decides everything from its own disk and the mirror, as in any run. For a checkpoint that only other disks have
it makes a stub: a part with no files, in a temporary folder. A stub is ranked and copied like any checkpoint.
"""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from ckptkit.errors import CorruptCheckpointError, DamageError, abbreviate, warn
from ckptkit.ranks import Collective, Ranks, message, visibility
from ckptkit.ranks.disks import Disks
from ckptkit.ranks.messages import as_bytes, as_text
from ckptkit.ranks.node_team import NodeTeam
from ckptkit.run import census, commit, copying, names, parts, selection
from ckptkit.run.census import Census, DiskReport, Held
from ckptkit.run.directory import Run
from ckptkit.run.formats import manifest
from ckptkit.run.formats.frozen import COPY_NAME
from ckptkit.run.formats.lineage import History
from ckptkit.run.inventory import Index
from ckptkit.run.names import Slot
from ckptkit.run.order import Listing, Order
from ckptkit.run.place import Place
from ckptkit.run.records import Committed, VanishedError, unchanged_manifest
from ckptkit.run.rules import Last
from ckptkit.run.writer import RunWriter
from ckptkit.storage import scratch
from ckptkit.storage.local import LocalStorage
from ckptkit.storage.progress import Meter
from ckptkit.storage.scratch import ScratchFolder

message(DiskReport)


class Nodes:
    """One rank's view of the nodes. Every rank makes each call that takes a `Collective`.

    enlist: called with the team before each use, to have this rank listen to rank 0.
    """

    def __init__(self, writer: RunWriter, ranks: Ranks, mirror: Place, enlist: Callable[[NodeTeam], None]) -> None:
        self.team: NodeTeam | None = None
        """None while all ranks have one disk."""
        self.mirror = mirror
        self._places, self._ranks, self._writer = writer.places, ranks, weakref.ref(writer)
        self._enlist = enlist
        self._disks: Disks | None = None
        self._is_ready_to_save = False
        self._census = Census()
        self._stubs = Listing({})
        self._warned_of: set[str] = set()

    def meet(self, call: Collective) -> None:
        """Find out which ranks share a disk, if that is not known yet, and put it into `call.disks`."""
        if call.size == 1:
            return
        if call.on_any_rank(self._disks is None or len(self._disks.owner_of) != call.size):
            call.disks = visibility.find_disks(call, self._places.home.run)
            self.team = self._form_team(call) if call.disks.are_several else None
            self._disks = call.disks
        assert self._disks is not None
        call.disks = self._disks
        if self.team is not None:
            self._enlist(self.team)

    def before_save(self, call: Collective) -> None:
        """Before a first save, give the mirror what it should keep and rank 0's disk lacks. No thread would."""
        self.meet(call)
        if not call.on_any_rank(not self._is_ready_to_save):
            return
        if call.is_leader and not self._places.has_looked:
            with suppress(OSError):  # whoever copies there will say so
                self.mirror.refresh()
        with self.taking_census(call):
            call.agree()
            if call.is_leader:
                self._copy_backlog(Meter(on_advance=call.progress))
            call.agree()
        self._is_ready_to_save = True

    @contextmanager
    def taking_census(self, call: Collective) -> Iterator[None]:
        """Exchange what the disks hold. Within the block rank 0 has its stubs, and may call `complete`."""
        home, folder = self._places.home, None
        try:
            if call.owns_disk:
                home.read_all()
            own = census.committed_in(home) if call.owns_disk else {}
            title = f"{home.run.path} of rank {call.members[call.rank]}" if call.size > 1 else home.run.path
            reports = call.gather(census.report_on(home, title, own) if call.owns_disk else None)
            texts = _fetch_manifests(call, reports, own)
            if call.is_leader:
                folder = self._judge(list(filter(None, reports)), own, texts)
            home.inventory.put_aside(call.broadcast(self._census.aside))
            yield
        finally:
            self._stubs = Listing({})
            if folder is not None:
                folder.remove()

    def with_stubs(self, order: Order) -> Order:
        """For rank 0: the run's order, with the checkpoints that only other disks have.

        A roll-back holds even if all its checkpoints went with a node.
        """
        lineages = filter(None, (each.lineage for each in self._census.lost))
        roll_backs = [History(each.history.roll_backs) for each in lineages if each.history.roll_backs]
        if not (self._stubs.records or roll_backs):
            return order
        return Order([*order.listings, self._stubs], roll_backs)

    def complete(self, key: str, meter: Meter, *, is_suspect: bool = False) -> None:
        """For rank 0: make the mirror's copy of a checkpoint whole from the disks, or raise why it can't be.

        is_suspect: whether a copy that the mirror already has may be damaged.
        """
        copies = self.with_stubs(self._places.order()).copies[key]
        on_disks = (each for each in copies if each.storage is not self.mirror.run.storage and not each.problems)
        if (source := next(on_disks, None)) is None or self.team is None:
            raise VanishedError("no other node has it")
        if (present := self.mirror.inventory.index.by_id.get(key)) is not None and is_suspect:
            commit.note_damage(present.storage, present.path, "a restore found damage")
        self.mirror.prepare()
        slot, _ = copying.copy_checkpoint(
            source, self.mirror.run, meter, present=present, pins_follow=False, copy=self.team.copy
        )
        self.mirror.inventory.look_at(slot)

    def warnings_for(self, record: Committed) -> list[str]:
        """For rank 0: what a resume from this checkpoint leaves behind."""
        later = {each.step for each in self._census.lost if each.step > record.manifest.step}
        if not later:
            return []
        return [f"{_describe_loss(later)}; using step {record.manifest.step} instead"]

    def require_nothing_lost(self) -> None:
        """For rank 0, in a run in which no checkpoint is whole: raise unless it is a first run."""
        if steps := {each.step for each in self._census.lost}:
            raise CorruptCheckpointError(
                f"{_describe_loss(steps)}, and {self.mirror.run.path} has no other checkpoint. Bring the missing node "
                f"back, or to start afresh remove the step folders from the run's directory on every node."
            )

    def _form_team(self, call: Collective) -> NodeTeam:
        mirror, writer = self.mirror.run, self._writer
        if mirror.storage.has_local_paths:  # each node may have a disk of its own under that path too
            call.gather(None)
            with visibility.probing(call, mirror) as probe:
                if (shown := call.broadcast(probe)) is not None:
                    visibility.await_sight(call, mirror, mirror.storage.join(mirror.path, shown), "mirror")
                call.agree()
        call.gather(None)
        nonce, runs = call.broadcast(os.urandom(12).hex()), (self._places.home.run, mirror)
        return NodeTeam(self._ranks.new_mailbox(), nonce, call, self._ranks.timeout, runs, lambda: writer() is None)

    def _judge(
        self, reports: list[DiskReport], own: Mapping[str, Committed], texts: Mapping[str, bytes]
    ) -> ScratchFolder | None:
        """Sort what the disks hold, and make the stubs. Returns their folder, if there are any."""
        manifests = {key: each.manifest for key, each in own.items()} | {k: manifest.parse(v) for k, v in texts.items()}
        self._census = found = census.take(reports, manifests, self.mirror.inventory.index, self.mirror.run.path)
        for path in set(found.foreign) - self._warned_of:
            self._warned_of.add(path)
            warn(f"{path} holds checkpoints of another run. They are neither restored nor pruned: remove them")
        self._places.taken |= {slot for report in reports for slot in report.taken}
        copies = [{held.name for held in report.folders.values()} for report in reports]
        self._places.uneven_copies = set(filter(COPY_NAME.fullmatch, set.union(*copies) - set.intersection(*copies)))
        if not (lacking := {key: held for key, held in found.whole.items() if key in texts}):
            return None
        scratch.sweep(tempfile.gettempdir())
        run = Run(LocalStorage(), os.path.join(tempfile.gettempdir(), scratch.new_name()))
        folder = ScratchFolder(run.path, is_private=True)
        for key, held in found.whole.items():
            if key in lacking or COPY_NAME.fullmatch(held.name):
                self._write_stub(run, held, texts.get(key) or unchanged_manifest(own[key]))
        self._stubs = Listing(run.records())
        return folder

    def _write_stub(self, run: Run, held: Held, data: bytes) -> None:
        storage, parsed, taken = run.storage, manifest.parse(data), run.slots()
        if COPY_NAME.fullmatch(held.name):
            path = storage.join(run.path, held.name)
        else:
            slot = Slot(parsed.lineage.round if parsed.lineage else 0, parsed.step)
            while slot in taken:  # by another line of the run
                slot = slot.alternative
            path = run.path_of(slot)
        storage.make_dir(path)
        parts.write_note(storage, path, parsed, (), self.mirror.run.path)
        for name, contents in {**dict.fromkeys(held.notes, b""), names.MANIFEST: data}.items():
            storage.write_bytes(storage.join(path, name), contents)

    def _copy_backlog(self, meter: Meter) -> None:
        # What only `Last` would keep is about to be outdated.
        rules = self.mirror.rules and tuple(rule for rule in self.mirror.rules if not isinstance(rule, Last))
        order, stubs = self.with_stubs(self._places.order()), Index(self._stubs.records)
        for transfer in selection.wanted(order, stubs, self.mirror.inventory.index, rules, self._places.writer):
            try:
                self.complete(transfer.source.id, meter)
            except (OSError, DamageError, VanishedError) as error:
                warn(
                    f"step {transfer.source.manifest.step} could not be copied from other nodes to the mirror: {error}"
                )


def _fetch_manifests(
    call: Collective, reports: list[DiskReport | None], own: Mapping[str, Committed]
) -> dict[str, bytes]:
    """On rank 0, by checksum, the manifests of the folders that other disks have and its own lacks or has damaged."""
    senders: dict[str, int] = {}
    for rank, report in enumerate(reports):
        for key in report.folders if rank and report else ():
            if key not in own or own[key].problems:
                senders.setdefault(key, rank)
    asked = call.scatter([[key for key, sender in senders.items() if sender == rank] for rank in range(len(reports))])
    sent = call.gather({key: as_text(unchanged_manifest(own[key])) for key in asked})
    return {key: as_bytes(text) for each in sent for key, text in each.items()}


def _describe_loss(steps: set[int]) -> str:
    listed = abbreviate(sorted(steps, reverse=True))
    return f"step {listed} had not reached the mirror, and some of its files lie on none of these nodes"
