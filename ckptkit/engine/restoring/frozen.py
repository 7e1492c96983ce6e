"""The frozen tensors that a checkpoint leaves out: from the live state if that matches, else from the shared copy."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ckptkit.engine.restoring.source import Source
from ckptkit.errors import DamageError, StateMismatchError, UnsupportedStateError, abbreviate
from ckptkit.ranks import Collective
from ckptkit.run import commit, shared_copy
from ckptkit.run.contents import Contents
from ckptkit.run.formats.frozen import FrozenTensor, LeftOut
from ckptkit.run.formats.shards import Box
from ckptkit.run.records import Committed, Record
from ckptkit.state.capture import capture
from ckptkit.state.devices import fingerprints
from ckptkit.state.devices.memory import DTYPE_NAMES, Request
from ckptkit.state.table import TensorEntry
from ckptkit.storage.progress import Meter
from ckptkit.storage.thread_locks import cached_property


class FrozenSource:
    """Fills requests for left-out tensors. The shared copy is opened, in `opened`, only if it is needed."""

    def __init__(self, contents: Contents, meter: Meter, opened: ExitStack) -> None:
        self._contents, self._meter, self._opened = contents, meter, opened
        self._live: dict[str, TensorEntry] = {}
        self._matching: set[str] = set()
        self._resharded: list[str] = []
        self._copy: Source | None = None

    def compare(self, state: Mapping[str, Any], call: Collective) -> None:
        """Find which live tensors are what was left out. Every rank calls it."""
        left_out = self._contents.left_out
        self._live = self._live_tensors(state)
        comparable = {name: each.tensor for name, each in self._live.items() if each.box in left_out[name].checksums}
        found = fingerprints.cached_checksums(comparable)
        for name, each in self._live.items():
            if each.box is None or (name in found and left_out[name].checksums[each.box] == found[name]):
                self._matching.add(name)
            elif name not in found:
                self._resharded.append(name)
                if each.box == Box.whole(each.whole_shape) and _has_checksums(each.tensor, left_out[name]):
                    self._matching.add(name)
        if call.size == 1:
            return
        # A shard of another layout has no checksum of its own. Without a shared copy, the ranks gather each tensor.
        undecided = [name for name in self._resharded if self._live[name].box != Box.whole(left_out[name].shape)]
        has_copy = bool(undecided) and self._why_no_copy() is None
        to_gather = [name for name in undecided if not (has_copy and left_out[name].is_copied)]
        for name in call.broadcast(sorted(set().union(*call.gather(to_gather)))):
            if name in self._live and (dtensor := self._live[name].dtensor) is not None:
                with torch.no_grad():
                    gathered = dtensor.full_tensor()
                if name in undecided and _has_checksums(gathered, left_out[name]):
                    self._matching.add(name)
                call.progress()

    def read_into(self, requests: Sequence[Request], later: Sequence[Request]) -> None:
        """Fill the requests for tensors that were left out.

        As `Source.read_into`. A fault of the shared copy is no damage to the checkpoint, so nothing falls back.
        """
        now = [each for each in requests if not self._copy_from_live(each)]
        later = [each for each in later if self._live_part(each) is None]
        if not (wanted := list(dict.fromkeys(each.name for each in (*now, *later)))):
            return
        left_out = self._contents.left_out
        nowhere = [name for name in wanted if not left_out[name].is_copied]
        cause = "they were saved with save_frozen=False" if nowhere else self._why_no_copy()
        if cause is None:
            try:
                self._open_copy().read_into(now, later=later)
                return
            except DamageError as damage:
                copy = self._record_of_copy
                assert copy is not None
                commit.note_damage(copy.storage, copy.path, str(damage))
                cause = f"the shared copy {copy.path} is damaged ({damage})"
        differ = "have other values here" if self._live else "are needed"
        raise StateMismatchError(
            f"{self._contents.record.path} leaves out the frozen tensors {abbreviate(nowhere or wanted, 4)}, which "
            f"{differ}, and {cause}. Build the model from the base that it was trained on, and restore into that."
        )

    def under_this_layout(self, call: Collective) -> LeftOut | None:
        """After the restore: rank 0's record with the checksums of the present shards too, for the next save."""
        resharded = {name: self._live[name] for name in self._resharded}
        found = fingerprints.cached_checksums({name: each.tensor for name, each in resharded.items()})
        reports = call.gather([[name, each.box, found[name]] for name, each in resharded.items()])
        call.broadcast(None)
        if (left_out := self._contents.manifest.left_out) is None or not any(reports):
            return left_out
        tensors = {name: each._replace(checksums=dict(each.checksums)) for name, each in left_out.tensors.items()}
        for name, box, checksum in (part for report in reports for part in report):
            tensors[name].checksums[Box(*map(tuple, box))] = checksum
        return replace(left_out, tensors=tensors)

    def _live_tensors(self, state: Mapping[str, Any]) -> dict[str, TensorEntry]:
        """The live tensors that a save would give the same names, shapes and dtypes."""
        left_out, weights_entry, tensors = self._contents.left_out, self._contents.manifest.weights_entry, {}
        holders = {name.partition("/")[0] for name in left_out} | {weights_entry}
        holders -= self._contents.manifest.tool_entries.keys()
        entries = {name: value for name, value in state.items() if name.partition("/")[0] in holders}
        with suppress(UnsupportedStateError):  # matching says what is wrong with it
            tensors = capture(entries, weights_entry, weights_only=False, alone=True, is_live=False).tensors
        return {
            name: each
            for name, each in tensors.items()
            if name in left_out and left_out[name][:2] == (DTYPE_NAMES[each.tensor.dtype], each.whole_shape)
        }

    def _live_part(self, request: Request) -> Tensor | None:
        if request.name not in self._matching:
            return None
        live = self._live[request.name]
        whole = Box.whole(live.whole_shape)
        if live.box == (wanted := request.box or whole):
            return live.tensor
        return live.tensor[wanted.within(whole)] if live.box == whole else None

    def _copy_from_live(self, request: Request) -> bool:
        if (part := self._live_part(request)) is None:
            return False
        if part.device != request.target.device or part.data_ptr() != request.target.data_ptr():
            with torch.inference_mode():
                request.target.copy_(part)
        return True

    @cached_property
    def _record_of_copy(self) -> Record | None:
        return shared_copy.find(self._contents.record)

    def _why_no_copy(self) -> str | None:
        copy = self._record_of_copy
        return "there is no shared copy" if copy is None else shared_copy.why_unusable(copy)

    def _open_copy(self) -> Source:
        if self._copy is None:
            copy = self._record_of_copy
            assert isinstance(copy, Committed)
            contents = self._opened.enter_context(Contents(copy))
            for node in contents.entries.values():  # a tensor that rank 0 lacked is listed under its holder's name
                contents.tensors |= {name: contents.tensor(each["name"]) for name, each in node["map"].items()}
            self._copy = Source(contents, self._meter)
        return self._copy


def open_source(contents: Contents, meter: Meter, opened: ExitStack) -> tuple[Source, FrozenSource]:
    """A source that also follows the checkpoint's frozen tensors."""
    frozen = FrozenSource(contents, meter, opened)
    return Source(contents, meter, frozen.read_into), frozen


def _has_checksums(whole: Tensor, record: FrozenTensor) -> bool:
    parts = {str(box): whole.detach()[box.within(Box.whole(whole.shape))] for box in record.checksums}
    return list(fingerprints.checksums(parts).values()) == list(record.checksums.values())
