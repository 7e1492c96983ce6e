"""Writing one rank's files, and the manifest that joins all ranks' reports."""

import platform
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

import numpy as np
import torch

from ckptkit.engine.saving.assignment import Assignment
from ckptkit.engine.saving.duplicates import OWN_FILES, Loan, borrowed, lent
from ckptkit.engine.saving.overflow import optimizer_tensors, record_infinities
from ckptkit.engine.saving.plan import role_of
from ckptkit.engine.saving.tool_files import ToolFiles, without_repeats
from ckptkit.engine.tensors.write import TensorFile
from ckptkit.errors import FormatError, UnsupportedStateError
from ckptkit.ranks import message
from ckptkit.run import names
from ckptkit.run.formats import checksums, tree, weight_index
from ckptkit.run.formats.manifest import FileRecord, Manifest, Role
from ckptkit.run.formats.shards import ShardGroup
from ckptkit.run.formats.tool_paths import FRAMEWORKS
from ckptkit.run.version import VERSION
from ckptkit.state.capture import RNG_PATH, Captured
from ckptkit.state.table import Spread
from ckptkit.storage import BLOCK_SIZE, Storage
from ckptkit.storage.progress import Meter


@message
@dataclass
class Written:
    """One rank's report of its files."""

    files: list[tuple[Any, ...]]
    """The fields of a FileRecord for each."""
    with_nan: list[str] = field(default_factory=list)
    per_rank: list[str] = field(default_factory=list)
    """The entries that differ from rank 0's, in more than their buffers."""
    rank_specific: list[str] = field(default_factory=list)
    """Those among them that have other parameters under the same names."""
    accelerator_seed: str | None = None
    features: list[str] = field(default_factory=list)
    infinities: dict[str, int] = field(default_factory=dict)
    """How many infinite elements each parameter has in these files, if it has any."""
    has_infinite_optimizer: bool = False


class RankFiles:
    """One rank's files, laid out. Rank 0's trees serve all ranks; another's hold only what differs."""

    def __init__(self, captured: Captured, assignment: Assignment, rank: int) -> None:
        self._captured, self._assignment, self._rank = captured, assignment, rank
        self._tensor_files: dict[str, tuple[Role, int | None, TensorFile]] = {}
        self._metadata: dict[str, dict[str, str]] = {}
        self._duplicates: set[str] = set()
        self._texts: dict[str, tuple[Role, int | None, bytes]] = {}
        own = [captured.tensors[name] for name in assignment.own]
        differing = {each.entry for each in own if each.spread not in (Spread.SHARD, Spread.BUFFER)} - {RNG_PATH[0]}
        self._rank_specific = differing & {
            *(each.entry for each in own if each.spread is Spread.PER_RANK),
            *(captured.tensors[name].entry for name in assignment.conflicting),
        }
        self._per_rank = differing.union(assignment.entries, assignment.absent)
        for key, pairs in assignment.partitions.items():
            if key in captured.partitions:
                captured.partitions[key].node["pairs"] = pairs
        try:
            self._lay_out()
        except FormatError as error:
            raise UnsupportedStateError(
                f"the state has too much that is not a tensor ({error}): keep bulk data in tensors or arrays"
            ) from None

    def loans(self) -> dict[str, list[Loan]]:
        """What other ranks need to write this rank's files again, by the keys of the assignment's `lends`."""
        loans: dict[str, list[Loan]] = {bundle: [] for bundle in self._assignment.lends}
        for name, (role, rank, file) in self._tensor_files.items():
            if (bundle := name if rank is None else OWN_FILES) in loans:
                lacking = set(self._assignment.lends[bundle])
                tensors = {key: lent(each) if key in lacking else None for key, each in file.tensors.items()}
                loans[bundle].append(Loan(name, role, rank, self._metadata[name], tensors))
        return loans

    def loans_wanted(self) -> list[tuple[int, str]]:
        return [(lender, bundle) for lender, bundle, _ in self._assignment.duplicates]

    def add_duplicates(self, loans: Iterable[Loan]) -> None:
        for loan in loans:
            listed = self._captured.tensors
            tensors = {key: borrowed(*each) if each else listed[key].tensor for key, each in loan.tensors.items()}
            self._tensor_files[loan.name] = loan.role, loan.rank, TensorFile(tensors, (), loan.metadata)
            self._duplicates.add(loan.name)

    def is_for_all_disks(self, file: FileRecord) -> bool:
        """Whether a file that this rank has written goes to the other disks if it is small. Shards never do."""
        if file.name not in self._tensor_files:
            return True
        bundle = file.name if file.rank is None else OWN_FILES
        if file.name in self._duplicates or bundle in self._assignment.lends:
            return False
        members = self._tensor_files[file.name][2].tensors
        return file.rank is None or not any(self._captured.tensors[name].shard_of for name in members)

    def write(self, storage: Storage, directory: str, meter: Meter, tools: ToolFiles | None = None) -> Written:
        meter.expect(sum(file.size for _, _, file in self._tensor_files.values()))
        files = [
            FileRecord(name, role, file.size, file.write(storage, storage.join(directory, name), meter), rank)
            for name, (role, rank, file) in self._tensor_files.items()
        ]
        for name, (role, rank, text) in self._texts.items():
            storage.write_bytes(storage.join(directory, name), text)
            blocks = (memoryview(text)[start : start + BLOCK_SIZE] for start in range(0, len(text), BLOCK_SIZE))
            files.append(FileRecord(name, role, len(text), tuple(map(checksums.describe, blocks)), rank))
        files += tools.write(storage, directory, meter) if tools else ()
        if self._rank:  # rank 0's sync does not reach the names that another machine has made
            storage.sync_dir(directory)
        scanned = [name for _, _, file in self._tensor_files.values() for name in sorted(file.with_nan)]
        with_nan = scanned + self._captured.with_nan + (tools.with_nan(meter) if tools else [])
        infinities = Counter[str]()
        for name, count in sorted(each for _, _, file in self._tensor_files.values() for each in file.infinities):
            infinities[name] += count
        of_optimizers = optimizer_tensors(self._captured) if infinities else set()
        return Written(
            [tuple(vars(file).values()) for file in files],
            with_nan[:3],
            sorted(self._per_rank),
            sorted(self._rank_specific),
            self._captured.accelerator_seed,
            sorted(self._captured.features),
            {name: count for name, count in infinities.items() if name not in of_optimizers},
            not of_optimizers.isdisjoint(infinities),
        )

    def _lay_out(self) -> None:
        captured, rank, weights_entry = self._captured, self._rank, self._captured.weights_entry
        nodes = {
            name: node if rank == 0 or name in self._assignment.entries else tree.SHARED_NODE
            for name, node in captured.entries.items()
        }
        weights_tree = {}
        if weights_entry is not None and (rank == 0 or weights_entry in self._per_rank):
            weights_tree[tree.WEIGHTS_TREE_KEY] = tree.dump({"entries": {weights_entry: nodes[weights_entry]}}).decode()
        for name, (role, members) in self._assignment.shared.items():
            self._add_tensor_file(
                name, role, None, members, weights_tree if rank == 0 and not self._tensor_files else {}
            )
        for role, metadata in (("weights", weights_tree if rank else {}), ("state", {})):
            members = [name for name in self._assignment.own if role_of(captured.tensors[name]) == role]
            if members or metadata:
                self._add_tensor_file(names.rank_file(role, rank), role, rank, members, metadata)
        if weight_map := self._assignment.weight_map:
            size = sum(captured.tensors[name].tensor.nbytes for name in weight_map)
            self._texts[names.WEIGHTS_INDEX] = "weights", None, weight_index.dump(weight_map, size)
        if captured.is_full:
            entries = {name: tree.WEIGHTS_NODE if name == weights_entry else node for name, node in nodes.items()}
            records = {"starting_values": captured.starting_values, "autograd": captured.autograd}
            text = tree.dump({"entries": entries, "rng": captured.rng, **records})
            self._texts[names.state_tree(rank)] = "state", rank or None, text

    def _add_tensor_file(
        self, name: str, role: Any, rank: int | None, members: list[str], metadata: dict[str, str]
    ) -> None:
        if not set(FRAMEWORKS).isdisjoint(self._captured.tool_entries):
            name = names.beside_frameworks(name)
        listed = self._captured.tensors
        tensors = {member: listed[member].tensor for member in members}
        to_scan = {member for member in members if listed[member].scan_for_nan}
        self._metadata[name] = {"format": "pt", **metadata}
        self._tensor_files[name] = role, rank, TensorFile(tensors, to_scan, self._metadata[name])


def build_manifest(
    step: int,
    metrics: dict[str, float],
    weights_entry: str | None,
    shards: Iterable[ShardGroup],
    reports: list[Written],
    previous: Manifest | None = None,
    rank_specific: Iterable[str] = (),
) -> Manifest:
    """Join the ranks' reports.

    previous: the manifest of the save that this one follows.
    rank_specific: such entries as no rank could know to be so by itself.
    """
    infinities = record_infinities((report.infinities for report in reports), previous)
    has_overflowed = bool(infinities.gained) and any(report.has_infinite_optimizer for report in reports)
    files = (file for report in reports for file in report.files)
    seeds = {report.accelerator_seed for report in reports}
    return Manifest(
        step=step,
        created=datetime.now(timezone.utc),
        metrics=metrics,
        has_nan=has_overflowed or any(report.with_nan for report in reports),
        weights_entry=weights_entry,
        world_size=len(reports),
        versions={
            "ckptkit": VERSION,
            "torch": str(torch.__version__),
            "numpy": np.__version__,
            "python": platform.python_version(),
        },
        files=without_repeats(
            FileRecord(name, role, size, tuple(blocks), *owner) for name, role, size, blocks, *owner in files
        ),
        shards=tuple(shards),
        per_rank=tuple(sorted({entry for report in reports for entry in report.per_rank})),
        rank_specific=tuple(
            sorted({entry for report in reports for entry in report.rank_specific}.union(rank_specific))
        ),
        requires=tuple(sorted({feature for report in reports for feature in report.features})),
        infinities=infinities,
        has_common_generator=len(seeds) == 1 if len(reports) > 1 and None not in seeds else None,
    )
