"""ckptkit's own runs and checkpoints, behind the same interface as other tools' formats."""

import errno
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

from ckptkit.errors import NoCheckpointError, abbreviate, warn
from ckptkit.readers import own_tree, tool_entries
from ckptkit.readers.own_checks import verify_checkpoint
from ckptkit.readers.ownership import own_directory
from ckptkit.readers.scope import Scope
from ckptkit.readers.tools.interface import FolderFormat, Format, Wanted
from ckptkit.readers.tools.items import Item, ItemKind
from ckptkit.readers.tools.lazy_tree import Tree
from ckptkit.readers.tools.listing import Folder
from ckptkit.readers.tools.outline import Row, rows_of
from ckptkit.readers.tools.saved_weights import SavedWeights
from ckptkit.run import elsewhere, names
from ckptkit.run.checked import damage_in
from ckptkit.run.choice import choose, read_one
from ckptkit.run.contents import Contents
from ckptkit.run.directory import Run, is_checkpoint_directory
from ckptkit.run.formats import tree
from ckptkit.run.order import Order
from ckptkit.run.records import Committed, Record, inspect, is_usable
from ckptkit.storage import Storage
from ckptkit.storage.thread_locks import cached_property

T = TypeVar("T")


class OwnFolder(FolderFormat):
    """A run of ckptkit's, or one of its checkpoints. Only the one that `choose` gives to its callback can be opened."""

    def __init__(self, folder: Folder, record: Committed | None = None) -> None:
        super().__init__(folder)
        self._opened = folder.session.opened.enter_context(ExitStack())
        if record is not None:
            self.record = record

    @classmethod
    def detect(cls, folder: Folder) -> bool:
        return own_directory(folder) is not None

    @property
    def kind(self) -> ItemKind:
        return "ckptkit"

    @cached_property
    def record(self) -> Record:
        return inspect(self.place.session.storage, self.place.path)

    def examine(self) -> Item:
        session = self.place.session
        if (item := verify_checkpoint(Scope(session.storage, session.quick, session.meter), self.record)) is None:
            raise FileNotFoundError(errno.ENOENT, "The checkpoint has been pruned", self.place.path)
        return item

    def check_for_reading(self) -> None:
        """Nothing is checked ahead, since each block is checked as it is read."""

    def choose(self, use: Callable[[Format], T], wanted: Wanted) -> T:
        session = self.place.session

        def use_record(record: Committed) -> T:
            self._opened.close()  # the last candidate's files
            candidate = OwnFolder(Folder(session, record.path), record)
            self._opened.push(candidate._opened)
            return use(candidate)

        thinned_will_do = _takes_weights_only(Run(session.storage, self.place.path), wanted)
        return (wanted.picker or _pick_newest)(session.storage, self.place.path, use_record, weights=thinned_will_do)

    def open(self) -> Tree:
        return tool_entries.whole_tree(self._opened.enter_context(Contents(self.committed)), self._opened)

    def outline(self) -> list[Row]:
        return rows_of(self.open().root)

    def info(self) -> Mapping[str, Any]:
        return self.committed.checkpoint.info

    def open_weights(self, key: str | None, rank: int = 0, world_size: int = 1) -> SavedWeights:
        record, manifest = self.committed, self.committed.manifest
        if (weights := tool_entries.open_weights(record, key, self._opened)) is not None:
            return weights
        if in_weights := is_in_weights(record, key):
            record.require_weights()
        is_weights_entry = in_weights and key in (None, manifest.weights_entry)
        contents = self._opened.enter_context(Contents(record, weights_only=is_weights_entry))
        dotted = key or next(iter(contents.entries), "model")
        name = max((each for each in contents.entries if f"{dotted}.".startswith(f"{each}.")), key=len, default="")
        is_rank_specific = name in contents.rank_specific
        if has_own := is_rank_specific and world_size == manifest.world_size:
            contents = self._opened.enter_context(Contents(record, rank, world_size, weights_only=is_weights_entry))
        with damage_in(names.state_tree(0)):
            tree.check(list(contents.entries.values()))
        holders = [repr(each) for each, node in contents.entries.items() if own_tree.holds_weights(node)]
        contents.entries = {name: contents.entries.get(name)}
        warnings = drop_unsaved(contents)
        node = own_tree.descend(contents.entries[name], dotted[len(name) + 1 :])
        if key is not None and not own_tree.holds_weights(node):
            there_are = abbreviate(holders, 20) or "none"
            raise NoCheckpointError(f"{record.path} has no weights under {key!r} (it has some under: {there_are})")
        if name in manifest.per_rank and name not in contents.merged and manifest.world_size > 1 and not has_own:
            warnings.append(
                f"step {manifest.step} was saved on {manifest.world_size} ranks and is read on 1: "
                f"state[{name!r}] differed between ranks, and these are rank 0's values"
            )
        state = dict(own_tree.flat_state(node, contents))
        return SavedWeights(record.path, state, node, contents, is_rank_specific, warnings, record)

    @property
    def committed(self) -> Committed:
        assert isinstance(self.record, Committed), "only what `choose` gives can be opened"
        return self.record


def drop_unsaved(contents: Contents) -> list[str]:
    """Take the frozen tensors that were saved nowhere out of the trees, and return a warning if there are any."""
    unsaved = {name for name, each in contents.left_out.items() if not each.is_copied}
    if not (dropped := tree.drop_keys(list(contents.entries.values()), unsaved) if unsaved else []):
        return []
    return [
        f"{contents.record.path} was saved with save_frozen=False, and lacks {len(dropped):,} frozen tensors: "
        f"{abbreviate(dropped, 4)}. They come from the base model that the run started with."
    ]


def read_at(
    storage: Storage, path: str, read: Callable[[Committed], T], *, weights: bool, step: int | None = None
) -> T:
    """Read the checkpoint at a path. Of a run, that is its newest good one, or the best save of `step`."""
    if is_checkpoint_directory(storage, path):
        choice = read_one(inspect(storage, path), read)
    elif (newest := choose(Run(storage, path), read, step=step, weights=weights)) is not None:
        choice = newest
    else:
        raise NoCheckpointError(f"there is no checkpoint in {path}")
    for message in choice.warnings:
        warn(message)
    return choice.contents


def _pick_newest(storage: Storage, path: str, read: Callable[[Committed], T], *, weights: bool) -> T:
    """Read one checkpoint, or the newest good one of a run, unless the run's mirror is known to have a newer one."""
    if not is_checkpoint_directory(storage, path) and (later := elsewhere.newer_in_mirror(Run(storage, path))):
        raise NoCheckpointError(
            f"the run's newest checkpoint is step {later.step}, which lies in its mirror {elsewhere.describe(later)} "
            f"and not in {path}: read it from there"
        )
    return read_at(storage, path, read, weights=weights)


def _takes_weights_only(run: Run, wanted: Wanted) -> bool:
    """Whether a weights-only checkpoint of the run will do: it has what is wanted, or the run has no other kind."""
    if not wanted.weights:
        return not any(is_usable(each) and not each.checkpoint.weights_only for each in run.records().values())
    newest = None if wanted.key is None else next(iter(Order.of(run)), None)
    return not isinstance(newest, Committed) or is_in_weights(newest, wanted.key)


def is_in_weights(record: Committed, key: str | None) -> bool:
    entry = record.manifest.weights_entry
    if key is None or entry is None:
        return key is None
    return f"{key}.".startswith(f"{entry}.") or tool_entries.entry_with(record, key) == entry
