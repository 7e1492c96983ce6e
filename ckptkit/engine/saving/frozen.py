"""Which frozen tensors a save leaves out, and when it writes the run's shared copy of them."""

import math
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ckptkit.errors import DamageError
from ckptkit.ranks import message
from ckptkit.run import commit, shared_copy
from ckptkit.run.formats import frozen
from ckptkit.run.formats.frozen import FrozenTensor, LeftOut
from ckptkit.run.formats.safetensors import ITEM_SIZES
from ckptkit.run.formats.shards import Box, tiles
from ckptkit.run.records import Committed, Record, inspect, is_usable
from ckptkit.run.verification import check_files
from ckptkit.run.writer import RunWriter
from ckptkit.state.capture import Captured
from ckptkit.state.devices import fingerprints
from ckptkit.state.devices.memory import DTYPE_NAMES
from ckptkit.state.table import Spread
from ckptkit.storage.progress import Meter

ENTRY = "frozen"


@message
@dataclass
class FrozenPart:
    """What one rank holds of one frozen tensor, just now."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    box: Any
    checksum: str
    is_copied: bool
    """Whether its `Trainable` wants it in the shared copy."""
    is_original: bool
    """If not, whether it is what it was when the `Trainable` was made."""


@message
@dataclass
class Omission:
    """Rank 0's decision on which frozen tensors a save leaves out, and which go to a new shared copy."""

    left_out: list[str]
    to_copy: list[str]
    """The tensors to write first, as the shared copy. As a rule there are none."""
    copy: str | None
    warning: str | None = None


def frozen_parts(captured: Captured) -> list[FrozenPart]:
    """Check every element of the tensors that this rank would leave out."""
    candidates = {
        name: each for name, each in captured.tensors.items() if each.frozen and each.spread is not Spread.PER_RANK
    }
    checksums = fingerprints.cached_checksums({name: each.tensor for name, each in candidates.items()})
    parts = []
    for name, each in candidates.items():
        assert each.frozen is not None
        rule, dtype, box = each.frozen.rule, DTYPE_NAMES[each.tensor.dtype], each.box
        is_original = rule.original.get(each.frozen.path) == (box, checksums[name])
        parts.append(FrozenPart(name, dtype, each.whole_shape, box, checksums[name], rule.is_copied, is_original))
    return parts


def as_shared_copy(captured: Captured, names: Iterable[str]) -> Captured:
    """This rank's part of the shared copy: a weights-only checkpoint of one plain dict."""
    tensors = {
        name: replace(captured.tensors[name], entry=ENTRY, in_weights=True, scan_for_nan=False)
        for name in names
        if name in captured.tensors
    }
    node = {"type": "dict", "map": {name: {"type": "tensor", "name": name} for name in tensors}}
    return Captured(entries={ENTRY: node}, weights_entry=ENTRY, weights_variant="frozen", tensors=tensors)


class FrozenKeeper:
    """Rank 0's decisions on frozen tensors, and its one check of the shared copy."""

    def __init__(self, writer: RunWriter) -> None:
        self._writer = writer
        self._has_decided = False
        self._checks: dict[str, threading.Thread | None] = {}
        self._damage: dict[str, str] = {}

    def decide(self, reports: Iterable[list[FrozenPart]], *, is_trial: bool) -> tuple[Omission, LeftOut | None]:
        current, not_original = _put_together(part for report in reports for part in report)
        earlier, run = self._writer.previous_checkpoint(), self._writer.run
        before = (earlier.manifest.left_out if earlier else None) or LeftOut({}, None)

        def is_unchanged(name: str) -> bool:
            then, now = before.tensors.get(name), current[name]
            return then is not None and then[:2] == now[:2] and now.checksums.items() <= then.checksums.items()

        nowhere = {
            name: each
            for name, each in current.items()
            if not each.is_copied and name not in not_original and (earlier is None or is_unchanged(name))
        }
        wanted = {name: each for name, each in current.items() if each.is_copied}
        copied = {name: each for name, each in wanted.items() if is_unchanged(name) and before.tensors[name].is_copied}
        copy, fault = before.copy, None
        if is_new := not self._has_decided and 2 * _size(copied) < _size(wanted):  # a first save, or another base
            copied, copy = wanted, frozen.name_for(wanted)
        if copied and copy is not None:
            record = inspect(run.storage, run.storage.join(run.path, copy))
            if (fault := self._fault_of(copy, record, is_trial)) and record.has_place:
                copy = frozen.name_for(copied)  # it replaces the damaged one only if it has all that that one had
        self._has_decided = self._has_decided or not is_trial
        was_here = earlier is not None and earlier.storage is run.storage  # and not only in the mirror
        is_expected = is_new or copy in self._writer.places.uneven_copies
        warning = f"{fault}, so it is written again" if fault and was_here and not is_expected else None
        left_out = LeftOut(copied | nowhere, copy if copied else None)
        omission = Omission(list(left_out.tensors), list(copied) if fault else [], left_out.copy, warning)
        return omission, left_out if left_out.tensors else None

    def note_written(self, copy: str) -> None:
        self._checks[copy] = None
        self._damage.pop(copy, None)
        self._writer.places.uneven_copies.discard(copy)

    def _fault_of(self, copy: str, record: Record, is_trial: bool) -> str | None:
        """What is wrong with the copy. Its blocks are checked once, on a thread, and the next save hears of it."""
        if fault := shared_copy.why_unusable(record):
            return fault
        if (check := self._checks.get(copy)) is not None and not is_trial:
            check.join()
        if copy in self._damage or not is_usable(record):
            return f"the shared copy {record.path} is damaged ({self._damage.get(copy, 'as an earlier check found')})"
        if copy in self._writer.places.uneven_copies:
            return f"a node lacks the shared copy {record.path}"
        if copy not in self._checks:
            thread = self._checks[copy] = threading.Thread(
                target=self._check, args=(copy, record), name="ckptkit-check"
            )
            thread.start()
        return None

    def _check(self, copy: str, record: Committed) -> None:
        with suppress(OSError):  # a failed read is no damage
            try:
                check_files(record, Meter())
            except DamageError as damage:
                self._damage[copy] = str(damage)
                commit.note_damage(record.storage, record.path, str(damage))


def _put_together(parts: Iterable[FrozenPart]) -> tuple[dict[str, FrozenTensor], set[str]]:
    """The tensors that the ranks agree on and hold completely, and the names of those that are not original."""
    tensors: dict[str, FrozenTensor] = {}
    disputed, not_original = set(), set()
    for part in parts:
        described = part.dtype, tuple(part.shape)
        whole = tensors.setdefault(part.name, FrozenTensor(*described, {}, part.is_copied))
        box = part.box and Box(*map(tuple, part.box))
        if whole[:2] != described or (box and whole.checksums.setdefault(box, part.checksum) != part.checksum):
            disputed.add(part.name)
        if not part.is_original:
            not_original.add(part.name)
    complete = (name for name, each in tensors.items() if each.checksums and tiles(each.checksums, each.shape))
    return {name: tensors[name] for name in complete if name not in disputed}, not_original


def _size(tensors: dict[str, FrozenTensor]) -> int:
    return sum(math.prod(each.shape) * ITEM_SIZES[each.dtype] for each in tensors.values())
