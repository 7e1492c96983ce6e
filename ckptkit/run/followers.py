"""A place's `.followers` folder: how far each follower has got, and which checkpoints have been given metrics.

A follower writes each new record under a new name and then removes the old, so it needs neither a lock nor a rename.
Before it reads a checkpoint it records that one as in hand, and then looks for a writer's marker. A writer sets that
marker and then reads the records. So at least one of them sees the other.
"""

import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

import xxhash

from ckptkit.errors import FormatError
from ckptkit.run import metric_files, names
from ckptkit.run.directory import MAX_LISTINGS, Run
from ckptkit.run.formats import bounded_json, manifest
from ckptkit.run.inventory import Inventory
from ckptkit.run.order import Order
from ckptkit.run.records import Committed, is_usable
from ckptkit.run.rules import Best, Rules
from ckptkit.storage.thread_locks import ForkSafeLock

NEWEST_HELD = 10
SECONDS_TO_LAPSE = 24 * 3600

_MAX_SIZE = 16 << 20
_NAME = re.compile(r"(?P<key>[0-9a-f]{16})-(?P<clock>[0-9]{20})(?P<copy>-copy)?\.json")


@dataclass(frozen=True)
class Follower:
    """One follower's record. Of a damaged one only the file's name is known, so it counts as having seen nothing."""

    key: str
    """The hash of its name, which itself never becomes part of a path."""
    clock: int
    """Its last sign of life, in microseconds since 1970."""
    is_copy: bool = False
    """Whether the record was brought here from the run's other place."""
    name: str | None = None
    """None if the record is damaged."""
    in_hand: str | None = None
    finished: tuple[str, ...] = ()
    """The ids of the checkpoints whose body has ended, the latest last."""

    @property
    def file_name(self) -> str:
        return f"{self.key}-{self.clock:020d}{'-copy' * self.is_copy}.json"

    @property
    def has_lapsed(self) -> bool:
        return time.time() - self.clock / 1e6 > SECONDS_TO_LAPSE

    def held(self, order: Order) -> set[str]:
        """The ids of the checkpoints that stay for this follower."""
        if self.has_lapsed:
            return set()
        return {*islice(self.unfinished(order), NEWEST_HELD), *filter(None, [self.in_hand])}

    def unfinished(self, order: Order) -> Iterator[str]:
        """The ids of the checkpoints that it has yet to finish, the latest written first."""
        finished = set(self.finished)
        for each in order.latest_first:
            if each.id not in finished and not each.manifest.has_nan and any(map(is_usable, order.copies[each.id])):
                yield each.id


class Followers:
    """What a process knows of one place's followers. It keeps the added metrics in that place's inventory fresh."""

    def __init__(self, run: Run, inventory: Inventory) -> None:
        self.by_key: Mapping[str, Follower] = {}
        self.has_given_way = False
        """Whether this mirror has run out of room, so that it gets nothing more for a follower's sake."""
        self._run, self._inventory = run, inventory
        self._notices: Mapping[str, list[str]] = {}
        """By id, the names of the files of metrics that were added to a checkpoint."""
        self._refreshing = ForkSafeLock()

    def refresh(self) -> bool:
        """Look at the folder afresh, and return whether it has changed."""
        with self._refreshing:
            by_key, listing = _read_folder(self._run, self.by_key)
            notices: dict[str, list[str]] = {}
            for name in listing:
                if key := metric_files.owner(name):
                    notices.setdefault(key, []).append(name)
            for key, files in notices.items():
                record = self._inventory.index.by_id.get(key)
                if record and record.slot and any(record.added.get(name) is None for name in files):
                    self._inventory.look_at(record.slot)
            has_changed = (notices, by_key) != (self._notices, self.by_key)
            # Last, so that no other thread takes a checkpoint for finished before it can see its score.
            self._notices, self.by_key = notices, by_key
            return has_changed

    def waiting(self, order: Order) -> set[str]:
        """The ids of the checkpoints that stay for some follower."""
        return {key for each in self.by_key.values() for key in each.held(order)}

    def in_hand(self) -> set[str]:
        return _in_hand(self.by_key)

    def may_be_best(self, record: Committed, rules: Rules) -> bool:
        """Whether a score by which a Best rule might keep this checkpoint is damaged or missing."""
        if not (record.added or record.id in self._notices):
            return False
        added = {**dict.fromkeys(self._notices.get(record.id, ())), **record.added}
        return any(isinstance(rule, Best) and metric_files.may_have_lost(added, rule.metric) for rule in rules or ())

    def to_be_mirrored(self, order: Order, rules: Rules, home: "Followers") -> set[str]:
        """In a mirror: the ids of those that may yet turn out best, or that a follower can see nowhere else."""
        if self.has_given_way:
            return set()
        if has_best_rule(rules):
            scored = (each for each in home._inventory.index.by_id.values() if each.added)
            return self.waiting(order) | {each.id for each in scored if home.may_be_best(each, rules)}
        at_home = {key for key, each in home.by_key.items() if not each.is_copy}
        return {key for each in self.by_key.values() if each.key not in at_home for key in each.held(order)}

    def take_copies(self, others: Iterable[Follower]) -> None:
        """Record here those of another place's followers that have moved on."""
        for each in others:
            known = self.by_key.get(each.key)
            if each.name is not None and not each.is_copy and (known is None or known.clock < each.clock):
                write(self._run, replace(each, is_copy=True))
                self.refresh()

    def drop_stale_notices(self) -> None:
        """Remove the notices of metrics whose checkpoint has gone."""
        storage = self._run.storage
        for key, files in self._notices.items():
            if key not in self._inventory.index.by_id:
                with suppress(PermissionError):  # the folder may be another user's
                    for name in files:
                        storage.remove(storage.join(_folder(self._run), name))


def has_best_rule(rules: Rules) -> bool:
    return any(isinstance(rule, Best) for rule in rules or ())


def has_had_follower(*runs: Run) -> bool:
    """Whether anyone follows a run in one of these places, or ever has, and so may give any metric later."""
    return any(_NAME.fullmatch(name) for run in runs for name in _listing(run))


def key_of(name: str) -> str:
    return xxhash.xxh3_64_hexdigest(name.encode(errors="surrogatepass"))


def read(run: Run) -> Mapping[str, Follower]:
    """Each follower's latest record, by its key."""
    return _read_folder(run, {})[0]


def is_in_hand(record: Committed) -> bool:
    """Whether a follower is reading this checkpoint, by a fresh look."""
    return record.id in _in_hand(read(_run_of(record)))


def write(run: Run, follower: Follower) -> None:
    """Put a follower's record in place of its earlier ones."""
    storage, folder = run.storage, _folder(run)
    body = {"name": follower.name, "in_hand": follower.in_hand, "finished": follower.finished}
    storage.make_dir(folder)
    storage.write_bytes(storage.join(folder, follower.file_name), manifest.seal(bounded_json.dump(body)))
    # The old record must not go in a power cut that the new one does not survive.
    storage.sync_dir(folder)
    with suppress(PermissionError):  # where nothing may be removed, the latest record still counts
        for name in storage.names(folder):
            if (match := _NAME.fullmatch(name)) and match["key"] == follower.key and name < follower.file_name:
                storage.remove(storage.join(folder, name))
        storage.remove_abandoned(folder)


def give_notice(record: Committed, file_name: str) -> None:
    """Tell the processes that remember a checkpoint that it has gained this file of metrics."""
    storage = record.storage
    folder = _folder(_run_of(record))
    storage.make_dir(folder)
    with suppress(FileExistsError):
        storage.create_exclusive(storage.join(folder, file_name), b"\n")


def _in_hand(by_key: Mapping[str, Follower]) -> set[str]:
    return {each.in_hand for each in by_key.values() if each.in_hand and not each.has_lapsed}


def _run_of(record: Committed) -> Run:
    return Run(record.storage, names.split_slot(record.storage, record.path)[0])


def _folder(run: Run) -> str:
    return run.storage.join(run.path, names.FOLLOWERS)


def _listing(run: Run) -> list[str]:
    try:
        return run.storage.names(_folder(run))
    except (FileNotFoundError, NotADirectoryError, PermissionError):  # another user's must not fail a save
        return []


def _read_folder(run: Run, known: Mapping[str, Follower]) -> tuple[dict[str, Follower], list[str]]:
    """The latest records and the folder's listing. It lists again if a record was replaced meanwhile."""
    by_key: dict[str, Follower] = {}
    for _ in range(MAX_LISTINGS):
        listing = _listing(run)
        matches = filter(None, map(_NAME.fullmatch, sorted(listing)))
        by_key = {each["key"]: Follower(each["key"], int(each["clock"]), bool(each["copy"])) for each in matches}
        with suppress(FileNotFoundError):
            return {key: _with_contents(run, each, known.get(key)) for key, each in by_key.items()}, listing
    return by_key, listing


def _with_contents(run: Run, bare: Follower, known: Follower | None) -> Follower:
    if known is not None and known.name is not None and known.file_name == bare.file_name:
        return known
    try:
        with run.storage.open(run.storage.join(_folder(run), bare.file_name)) as reader:
            body = bounded_json.parse_object(manifest.unseal(bounded_json.read_within(reader, _MAX_SIZE)), _MAX_SIZE)
        name, finished = bounded_json.field(body, "name", str), bounded_json.field(body, "finished", list)
        in_hand = None if body.get("in_hand") is None else bounded_json.field(body, "in_hand", str)
    except (FormatError, PermissionError, IsADirectoryError):
        return bare
    return replace(bare, name=name, in_hand=in_hand, finished=tuple(map(str, finished)))
