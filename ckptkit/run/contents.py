"""What a checkpoint holds, as one rank sees it: its trees, and an index of its tensors. No tensor is read."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from ckptkit.errors import DamageError, FormatError, Problem
from ckptkit.run import names
from ckptkit.run.checked import CheckedFile, damage_in, open_file
from ckptkit.run.formats import merging, tree
from ckptkit.run.formats.manifest import FileRecord
from ckptkit.run.formats.safetensors import Span
from ckptkit.run.formats.shards import Box
from ckptkit.run.formats.tree import Node
from ckptkit.run.records import Committed

MAX_OPEN_FILES = 48
"""So many files stay open from start to end, and so many more are opened at a time."""

_OF_RANK = "\0"


class StoredTensor(NamedTuple):
    name: str
    """Its name within its files."""
    dtype: str
    shape: tuple[int, ...]
    parts: Mapping[str, Box]
    """By file name, the box that the file holds."""


class Contents:
    """An open checkpoint. Every method raises DamageError for damage.

    rank, world_size: who is reading. A rank that saved something of its own gets that in place of rank 0's.
    weights_only: read the weights entry alone, and need no other file.
    """

    def __init__(self, record: Committed, rank: int = 0, world_size: int = 1, *, weights_only: bool = False) -> None:
        self.record, self.manifest = record, record.manifest
        own = (file for file in record.files if file.entry is None)
        self.files = {file.name: file for file in own if file.role == "weights" or not weights_only}
        """Without those that other tools wrote."""
        self.entries: dict[str, Node] = {}
        self.tensors: dict[str, StoredTensor] = {}
        """By the names that the trees use."""
        self.left_out = self.manifest.left_out.tensors if self.manifest.left_out else {}
        """The frozen tensors that the trees name and no file here holds."""
        self.merged: set[str] = set()
        """The entries that were put together from several ranks."""
        self.made_good: dict[str, Problem] = {}
        """By file, the damage that the checkpoint's twin has made up for."""
        self.rank_specific = set(self.manifest.rank_specific or ())
        """The entries whose ranks had other parameters under the same names. In format 1, `merge_ranks` finds them."""
        self._first_entries: dict[str, Node] = {}
        self._document: dict[str, Any] = {}
        self._sharded = {name for group in self.manifest.shards for name in group.names}
        self._is_resized = world_size != self.manifest.world_size
        # On another number of ranks the generators are made anew, so a rank may have nothing of its own.
        has_own = 0 < rank < self.manifest.world_size and (not self._is_resized or self.manifest.per_rank)
        self._rank = rank if has_own else None
        self._open_files: dict[str, CheckedFile] = {}
        self._deferred: list[FileRecord] = []
        """Files for all ranks that lie on another node. They are opened only if this rank turns out to need them."""
        self._spans: dict[str, dict[str, Span]] = {}
        self._closing = ExitStack()

    def __enter__(self) -> "Contents":
        with ExitStack() as on_failure:
            on_failure.push(self._closing)
            self._read_index()
            on_failure.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.close()

    @property
    def rng(self) -> Node:
        """The global generators: this rank's own, or on another number of ranks rank 0's. None if there are none."""
        return self._document.get("rng")

    @property
    def starting_values(self) -> Any:
        return self._document.get("starting_values")

    @property
    def autograd(self) -> Any:
        return self._document.get("autograd")

    @contextmanager
    def opened(self, files: Iterable[FileRecord]) -> Iterator[list[CheckedFile]]:
        with ExitStack() as briefly:
            opened = [self._open(file, briefly) for file in files]
            yield opened
        self.made_good |= {each.name: each.made_good for each in opened if each.made_good}

    def spans_of(self, file: FileRecord) -> dict[str, Span]:
        if file.name not in self._spans:
            with self.opened([file]) as (checked,):
                self._spans[file.name] = {span.name: span for span in checked.header.spans}
        return self._spans[file.name]

    def tensor(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            self._read_deferred()
        if name not in self.tensors:
            raise DamageError(Problem(names.MANIFEST, f"no file holds {name}", (name,)))
        return self.tensors[name]

    def repairs(self) -> list[str]:
        """A warning, if the checkpoint's twin has had to make up for damage."""
        if not self.made_good or self.record.twin is None:
            return []
        damage = DamageError(*self.made_good.values())
        return [f"{self.record.path} is damaged ({damage}), so those parts were read from {self.record.twin.path}"]

    def merge_ranks(self) -> None:
        """Add to each module and optimizer what other ranks held of it. It reads every rank's trees."""
        self._read_deferred()
        own, candidates = self.entries, set(self.manifest.per_rank) - self.rank_specific
        views = [self._first_entries]
        for rank in range(1, self.manifest.world_size) if candidates else ():
            views.append(own if rank == self._rank else self._read_rank(rank, candidates))
        for name in sorted(candidates):
            nodes = [view[name] for view in views if name in view]
            with _following_trees():
                if self.manifest.rank_specific is None and any(map(self._has_own_copy, nodes)):
                    self.rank_specific.add(name)
                if not nodes or name in self.rank_specific or not (name in own or merging.holds_model(nodes[0])):
                    continue
                merged = merging.merge(nodes, own.get(name, nodes[0]), is_model=name == self.manifest.weights_entry)
            if merged is not None or name not in own:
                self.entries = {**self.entries, name: merged or nodes[0]}
                self.merged.add(name)

    def _has_own_copy(self, node: Node) -> bool:
        """How format 1 shows an entry that was PerRank: a rank stored all its tensors, with one that rank 0 has too."""
        stored = [each["name"].partition(_OF_RANK) for each in tree.tensor_nodes(node)]
        return all(mark for _, mark, _ in stored) and any(name in self.tensors for name, _, _ in stored)

    def _read_index(self) -> None:
        mine = [file for file in self.files.values() if file.rank in (None, self._rank)]
        if not self._is_resized and self.manifest.world_size > 1:  # as a rule they hold other stages of a pipeline
            absent = (file for file in mine if file.name in self.record.part.absent)
            self._deferred = [file for file in absent if file.rank is None and file.holds_tensors]
            if self._deferred and not self._has_own_weights():
                self._deferred = [file for file in self._deferred if file != self._file_with_tree(None)]
            mine = [file for file in mine if file not in self._deferred]
        for file in mine[:MAX_OPEN_FILES]:  # before any is read, since a writer may be about to prune them
            self._open(file, self._closing)
        rank_files: dict[Any, str] = {
            (file.role, file.rank): file.name for file in self.files.values() if file.holds_tensors
        }
        for file in filter(lambda file: file.rank is None and file.holds_tensors, mine):
            self._index(file, "")
        self.tensors |= {name: StoredTensor(name, each.dtype, each.shape, {}) for name, each in self.left_out.items()}
        for group in self.manifest.shards:
            if all((group.role, rank) in rank_files for rank in group.parts):
                parts = {rank_files[group.role, rank]: box for rank, box in group.parts.items()}
                self.tensors |= {name: StoredTensor(name, group.dtype, group.shape, parts) for name in group.names}

        self._first_entries, self._document = self._read_trees(None)
        self.entries = self._first_entries
        if self._rank is not None:
            self.entries = self._read_rank(self._rank, self.manifest.per_rank if self._is_resized else None)
        if self._is_resized:
            self.merge_ranks()

    def _has_own_weights(self) -> bool:
        """Whether this rank needs nothing of rank 0's tree of the weights."""
        entries = self._read_trees(self._rank)[0] if self._rank is not None else {}
        return entries.get(self.manifest.weights_entry or "") not in (None, tree.SHARED_NODE, tree.WEIGHTS_NODE)

    def _file_with_tree(self, rank: int | None) -> FileRecord | None:
        weights = (file for file in self.files.values() if file.rank == rank and file.role == "weights")
        return next((file for file in weights if file.holds_tensors), None)

    def _read_deferred(self) -> None:
        deferred, self._deferred = self._deferred, []
        for file in deferred:
            self._index(file, "")
        if deferred:
            self._first_entries = self._read_trees(None)[0]

    def _read_rank(self, rank: int, wanted: Collection[str] | None) -> dict[str, Node]:
        """One saved rank's entries. Those that are `wanted`, or all, name the tensors that it had for itself."""
        found, document = self._read_trees(rank)
        if not document:  # it has only the tree of its weights, if that
            found = dict.fromkeys(self._first_entries, tree.SHARED_NODE) | found
        elif wanted is None:
            self._document = document
        suffix, own = f"{_OF_RANK}{rank}", set[str]()
        for file in self.files.values():
            own.update(self._index(file, suffix) if file.rank == rank and file.holds_tensors else ())
        entries = {}
        for name, node in found.items():
            is_shared = node in (tree.SHARED_NODE, tree.WEIGHTS_NODE)
            entries[name] = self._first_entries.get(name, node) if is_shared else node
            if own and (wanted is None or name in wanted):
                entries[name] = _with_suffix(copy.deepcopy(entries[name]) if is_shared else node, own, suffix)
        _with_suffix(document.get("rng"), own, suffix)
        return entries

    def _read_trees(self, rank: int | None) -> tuple[dict[str, Node], dict[str, Any]]:
        """The entries in one rank's own files, and its state.json if it has one."""
        document: dict[str, Any] = {}
        if (text := self.files.get(names.state_tree(rank or 0))) is not None:
            with self.opened([text]) as (checked,):
                document = checked.read_tree()
        entries = dict(document.get("entries", {}))
        if (first := self._file_with_tree(rank)) is not None and first not in self._deferred:
            with self.opened([first]) as (checked,), damage_in(first.name):
                if rank is None or tree.WEIGHTS_TREE_KEY in checked.header.metadata:
                    entries |= tree.weights_tree(checked.header.metadata)
        return entries, document

    def _index(self, file: FileRecord, suffix: str) -> list[str]:
        """Add a file's whole tensors to the index, and return their names."""
        spans = [span for span in self.spans_of(file).values() if not suffix or span.name not in self._sharded]
        for name, dtype, shape, _, _ in spans:
            self.tensors.setdefault(name + suffix, StoredTensor(name, dtype, shape, {file.name: Box.whole(shape)}))
        return [span.name for span in spans]

    def _open(self, file: FileRecord, briefly: ExitStack) -> CheckedFile:
        if file.name in self._open_files:
            return self._open_files[file.name]
        if len(self._open_files) >= MAX_OPEN_FILES:
            return briefly.enter_context(open_file(self.record, file))
        checked = self._open_files[file.name] = self._closing.enter_context(open_file(self.record, file))
        return checked


def _with_suffix(root: Node, own: set[str], suffix: str) -> Node:
    with _following_trees():
        for node in tree.tensor_nodes(root):
            node["name"] += suffix if node["name"] in own else ""
    return root


@contextmanager
def _following_trees() -> Iterator[None]:
    with damage_in(names.state_tree(0)):
        try:
            yield
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise FormatError(f"the ranks' trees cannot be put together: {error!r}") from None
