"""An open checkpoint as a source of tensors: stand-ins to match with, and `read_into` for the bytes."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ckptkit.engine.tensors.read import Placement, by_block, deal_out, takes_blocks, through_the_host
from ckptkit.errors import DamageError, Problem
from ckptkit.run import names
from ckptkit.run.checked import CheckedFile, damage_in
from ckptkit.run.contents import MAX_OPEN_FILES, Contents, StoredTensor
from ckptkit.run.formats import tree
from ckptkit.run.formats.bounded_json import is_count
from ckptkit.run.formats.shards import Box
from ckptkit.run.formats.tree import Node
from ckptkit.state.devices import accelerator
from ckptkit.state.devices.memory import DTYPES, Request, Window, allocate, is_dense
from ckptkit.state.devices.transfers import Transfers
from ckptkit.storage.parallel import for_each
from ckptkit.storage.progress import Meter

_META = torch.device("meta")

_Blocks = dict[str, dict[int, list[Placement]]]
"""By file name and block number, the windows that want some of that block."""


class _StandIns(dict[str, Tensor]):
    """Tensors by name. One that it lacks is read when it is asked for, and is not kept."""

    def __init__(self, tensors: dict[str, Tensor], read: Callable[[list[str]], list[Tensor]]) -> None:
        super().__init__(tensors)
        self._read = read

    def __missing__(self, name: str) -> Tensor:
        return self._read([name])[0]


class Source:
    """An open checkpoint's tensors.

    No byte reaches a tensor unchecked. Every method raises DamageError for damage.
    read_left_out: what `read_into` calls, with its `requests` and `later`, for tensors that the checkpoint leaves out.
    """

    def __init__(
        self,
        contents: Contents,
        meter: Meter,
        read_left_out: Callable[[list[Request], list[Request]], None] | None = None,
    ) -> None:
        self.contents = contents
        self._meter, self._read_left_out = meter, read_left_out
        self._kept: dict[tuple[str, int], bytearray] = {}

    def stand_ins(self, root: Node, with_values: Collection[Node] = ()) -> dict[str, Tensor]:
        """The tensors that a tree names, on the meta device.

        Only those that decoding needs are read, and those in the parts of the tree that are `with_values`.
        """
        with damage_in(names.state_tree(0)):
            needed = {node["name"] for node in tree.needed_to_decode(root)}
            needed.update(node["name"] for node in tree.tensor_nodes(list(with_values)))
            packed = tree.packed_numbers(root) - needed if "packed-lists" in self.contents.manifest.requires else ()
            nodes = (node for node in tree.tensor_nodes(root) if node["name"] not in packed)
            tensors = {node["name"]: self._new(node, node["name"] in needed) for node in nodes}
        self.read_into([Request(name, tensors[name]) for name in needed])
        return _StandIns(tensors, self.read)

    def allocate(self, root: Node) -> list[Request]:
        """A new tensor on the CPU for each one that a tree names, still to be read."""
        with damage_in(names.state_tree(0)):
            nodes = {node["name"]: node for node in tree.tensor_nodes(root)}
        return [Request(name, self._new(node, on_host=True)) for name, node in nodes.items()]

    def read(self, names: list[str]) -> list[Tensor]:
        """These stored tensors, whole and on the CPU."""
        requests = {each.name: each for each in self.allocate([{"type": "tensor", "name": name} for name in names])}
        self.read_into(list(requests.values()))
        return [requests[name].target for name in names]

    def read_into(
        self, requests: Sequence[Request], *, later: Sequence[Request] = (), every_block: bool = False, room: int = 0
    ) -> None:
        """Fill the requests' targets.

        later: requests whose blocks are only checked now, because a second pass is going to fill them.
        every_block: also check the blocks that nobody wants.
        room: bytes of host memory in which to keep the blocks of `later`, so that they are fetched only once.
        """
        if (left_out := self.contents.left_out) and self._read_left_out is not None:
            self._read_left_out(*([each for each in group if each.name in left_out] for group in (requests, later)))
            requests, later = ([each for each in group if each.name not in left_out] for group in (requests, later))
        elif left_out:
            raise DamageError(Problem(names.MANIFEST, "a shared copy leaves tensors out"))
        direct = list(filter(takes_blocks, requests))
        blocks, again = self._blocks_for(direct), self._blocks_for(later)
        for file in self.contents.files.values():
            unwanted = range(len(file.blocks)) if every_block else again.get(file.name, ())
            for index in unwanted:
                blocks.setdefault(file.name, {}).setdefault(index, [])
        needed_again = [(name, index) for name, indices in again.items() for index in indices]
        to_keep = set(needed_again[: room // self.contents.manifest.block_size])
        file_names = list(blocks)
        with Transfers([each.target for each in direct], "to") as transfers:
            for start in range(0, len(file_names), MAX_OPEN_FILES):
                batch = map(self.contents.files.__getitem__, file_names[start : start + MAX_OPEN_FILES])
                with self.contents.opened(batch) as files:
                    self._read_blocks(files, blocks, to_keep, transfers)
        if len(direct) < len(requests):
            through_the_host([each for each in requests if not takes_blocks(each)], self.read_into)

    def _read_blocks(
        self, files: list[CheckedFile], blocks: _Blocks, to_keep: set[tuple[str, int]], transfers: Transfers
    ) -> None:
        def read_block(item: tuple[CheckedFile, int], buffer: memoryview) -> None:
            file, index = item
            if (kept := self._kept.get((file.name, index))) is not None:
                block = memoryview(kept)
            else:
                block = file.read_block(index, buffer)
            if kept is None and (file.name, index) in to_keep:
                self._kept[file.name, index] = bytearray(block)
            deal_out(block, index * file.block_size, blocks[file.name][index], transfers)
            self._meter.advance(len(block))

        items = [(file, index) for file in files for index in sorted(blocks[file.name])]
        self._meter.expect(
            sum(min(file.block_size, file.record.size - index * file.block_size) for file, index in items)
        )
        for_each(items, read_block, max(file.buffer_size for file in files), files[0].threads, transfers.new_buffer)

    def _blocks_for(self, requests: Iterable[Request]) -> _Blocks:
        placements: dict[str, list[Placement]] = {}
        for name, target, box in requests:
            stored = self.contents.tensor(name)
            wanted = box or Box.whole(stored.shape)
            for file_name, piece in stored.parts.items() if target.numel() else ():
                if piece == wanted or piece.overlap(wanted):
                    window = Window(target, wanted, piece, DTYPES[stored.dtype])
                    placements.setdefault(file_name, []).append(Placement(self._start_of(stored, file_name), window))
        return {name: by_block(each, self.contents.manifest.block_size) for name, each in placements.items()}

    def _start_of(self, stored: StoredTensor, file_name: str) -> int:
        span = self.contents.spans_of(self.contents.files[file_name]).get(stored.name)
        expected = stored.dtype, stored.parts[file_name].size
        if span is None or (span.dtype, span.shape) != expected or span.start % DTYPES[span.dtype].itemsize:
            raise _impossible(file_name, stored.name)
        return span.start

    def _new(self, node: dict[str, Any], on_host: bool) -> Tensor:
        stored, stride = self.contents.tensor(node["name"]), node.get("stride")
        if stride is not None and not _is_layout(stored.shape, stride):
            raise _impossible(next(iter(stored.parts), names.MANIFEST), stored.name)
        if on_host:
            return allocate(stored.shape, DTYPES[stored.dtype], stride)
        return accelerator.empty(stored.shape, stride, DTYPES[stored.dtype], _META)


def _is_layout(shape: tuple[int, ...], stride: Any) -> bool:
    return type(stride) is list and len(stride) == len(shape) and all(map(is_count, stride)) and is_dense(shape, stride)


def _impossible(file_name: str, name: str) -> DamageError:
    return DamageError(Problem(file_name, f"tensor {name!r} has an impossible layout", (name,)))
