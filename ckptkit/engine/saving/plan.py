"""Who writes what. Each rank outlines its state, and rank 0 turns the outlines into assignments.

The size of neither message depends on the number of ranks.
"""

import math
from collections import Counter
from collections.abc import Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import xxhash

from ckptkit.engine.saving import duplicates, replicas
from ckptkit.engine.saving.assignment import Assignment, Outline, spread_and_size
from ckptkit.errors import UnsupportedStateError, abbreviate
from ckptkit.ranks import Collective
from ckptkit.ranks.disks import Disks
from ckptkit.run import names
from ckptkit.run.formats import bounded_json
from ckptkit.run.formats.manifest import Role
from ckptkit.run.formats.safetensors import ITEM_SIZES
from ckptkit.run.formats.shards import Box, ShardGroup, tiles
from ckptkit.state.capture import Captured
from ckptkit.state.devices import fingerprints
from ckptkit.state.devices.memory import DTYPE_NAMES
from ckptkit.state.table import Spread, TensorEntry
from ckptkit.state.walk import show

MAX_FILE_SIZE = 32 << 30
"""Well within the 10,000 blocks that an object store allows an upload."""
SMALLEST_SHARE = 256 << 20
"""Replicated tensors are not spread more thinly than this."""

_BYTES_PER_TENSOR, _BYTES_PER_RANK = 256, 64 << 10


class WritePlan(NamedTuple):
    assignments: list[Assignment]
    shards: tuple[ShardGroup, ...]


def role_of(listed: TensorEntry) -> Role:
    return "weights" if listed.in_weights else "state"


def outline(captured: Captured, *, alone: bool) -> Outline:
    """What this rank holds, for the planner."""
    by_spread: dict[Spread, dict[str, Any]] = {spread: {} for spread in Spread}
    layouts: dict[Any, list[str]] = {}
    for name, listed in captured.tensors.items():
        by_spread[listed.spread][name] = listed.tensor
        if listed.shard_of:
            layouts.setdefault((role_of(listed), DTYPE_NAMES[listed.tensor.dtype], *listed.shard_of), []).append(name)
    result = Outline(
        shards=[[*layout, members] for layout, members in layouts.items()],
        per_rank={name: tensor.nbytes for name, tensor in by_spread[Spread.PER_RANK].items()},
        partitions={key: [each.pairs, each.held_here] for key, each in captured.partitions.items()},
        saves_parameters=captured.saves_parameters,
    )
    if not alone:
        result.entries = {
            name: xxhash.xxh3_128_hexdigest(bounded_json.dump(node)) for name, node in captured.entries.items()
        }
        result.on_accelerators = replicas.on_accelerators(captured, by_spread[Spread.REPLICATED])
        result.replicated_weights = [name for name in by_spread[Spread.REPLICATED] if captured.tensors[name].in_weights]
        digests = {name: fingerprints.with_shape(tensor) for name, tensor in by_spread[Spread.REPLICATED].items()}
        digests |= fingerprints.complete(by_spread[Spread.UNKNOWN] | by_spread[Spread.BUFFER])
        for name, digest in digests.items():
            listed = captured.tensors[name]
            result.fingerprints[name] = f"{listed.spread.value}:{listed.tensor.nbytes}:{digest}"
    return result


def divide(
    call: Collective, captured: Captured, outlines: list[Outline], stages: Mapping[tuple[int, ...], list[str]]
) -> WritePlan:
    """Give every tensor a writer. `captured` is rank 0's.

    stages: by the ranks that have them alike, the tensors that rank 0 lacks. Each is written once too.
    """
    if {each.saves_parameters for each in outlines} - {None} == {False}:
        raise UnsupportedStateError(
            f"{show((captured.weights_entry,))} has parameters, and its state_dict() gives no element of them. Under "
            "ZeRO-3, use ckptkit.Files(engine.save_checkpoint, engine.load_checkpoint); to leave out frozen ones, use "
            "ckptkit.Trainable(model)."
        )
    first = outlines[0]
    assignments = [Assignment() for _ in outlines]
    size = len(outlines) * _BYTES_PER_RANK
    movable, first_seen = set(first.fingerprints), dict(first.fingerprints)
    differing: dict[str, list[int]] = {}
    of_stages = {name for members in stages.values() for name in members}
    for rank, theirs in enumerate(outlines[1:], 1):
        own, assignment = dict(theirs.per_rank), assignments[rank]
        if theirs.fingerprints is not first.fingerprints and theirs.fingerprints != first.fingerprints:
            movable = {name for name in movable if theirs.fingerprints.get(name) == first.fingerprints[name]}
            for name, fingerprint in theirs.fingerprints.items():
                if fingerprint == first.fingerprints.get(name) or name in of_stages:
                    continue
                spread, own[name] = spread_and_size(fingerprint)
                earlier = first_seen.setdefault(name, fingerprint)
                if earlier != fingerprint and spread is spread_and_size(earlier)[0] is Spread.REPLICATED:
                    if name in first.fingerprints:
                        differing.setdefault(name, []).append(call.members[rank])
                    assignment.conflicting.append(name)
        size += sum(own.values())
        assignment.own = list(own)
        assignment.entries = [name for name, digest in theirs.entries.items() if digest != first.entries.get(name)]
        assignment.absent = [name for name in first.entries if name not in theirs.entries]
    replicas.refuse_differing(differing)
    if any(each.on_accelerators != first.on_accelerators for each in outlines):
        elsewhere = {name for each in outlines for name in each.fingerprints.keys() - each.on_accelerators}
        for assignment, theirs in zip(assignments, outlines, strict=True):
            assignment.compared_by_host = [name for name in theirs.on_accelerators if name in elsewhere]

    shards = _assign_shards(captured, outlines, assignments)
    sharded = {name for group in shards for name in group.names}
    whole = {name: listed for name, listed in captured.tensors.items() if name not in sharded}
    plain = {id(listed): listed for each in outlines for listed in (each.fingerprints, each.per_rank)}
    if clashing := sharded & set().union(*plain.values()):
        raise UnsupportedStateError(f"{abbreviate(sorted(clashing), 3)} are sharded on some ranks and plain on others")
    variant = captured.weights_variant or ("replicated" if any(group.role == "weights" for group in shards) else None)
    _assign_whole(captured, whole, movable, assignments, variant)
    size += _assign_stages(stages, outlines, assignments)
    partitions = _merge_partitions(outlines)
    for rank, assignment in enumerate(assignments):
        assignment.partitions = partitions if rank == 0 or assignment.entries else {}
    size += sum(listed.tensor.nbytes + _BYTES_PER_TENSOR for listed in whole.values())
    size += sum(group.size for group in shards)
    assignments[0].disk_size = size
    if call.disks.are_several:
        duplicates.assign(call.disks, outlines, assignments, movable)
        _estimate_disks(call.disks, outlines, assignments)
    return WritePlan(assignments, shards)


def _estimate_disks(disks: Disks, outlines: list[Outline], assignments: list[Assignment]) -> None:
    for owner, ranks in disks.ranks.items():
        size = len(outlines) * _BYTES_PER_RANK
        for rank in ranks:
            sizes = outlines[rank].sizes()
            size += sum(sizes[name] + _BYTES_PER_TENSOR for name in assignments[rank].tensor_names)
        assignments[owner].disk_size = size


def _assign_shards(
    captured: Captured, outlines: list[Outline], assignments: list[Assignment]
) -> tuple[ShardGroup, ...]:
    """Check that the shards cover each tensor, and pick one writer for a box that several ranks hold."""
    # Ranks that list the same tensors share that list, so this work does not grow with ranks times tensors.
    lists: dict[int, tuple[list[str], set[Any], list[tuple[int, Any]]]] = {}
    for rank, theirs in enumerate(outlines):
        for role, dtype, shape, box, members in theirs.shards:
            _, wholes, boxes = lists.get(id(members)) or lists.setdefault(id(members), (members, set(), []))
            wholes.add((role, dtype, tuple(shape)))
            boxes.append((rank, box))
    listed_in: dict[str, list[int]] = {}
    for key, (members, _, _) in lists.items():
        for name in members:
            listed_in.setdefault(name, []).append(key)
    cut_alike: dict[tuple[int, ...], list[str]] = {}
    for name, keys in listed_in.items():
        cut_alike.setdefault(tuple(keys), []).append(name)

    loads, groups = [0] * len(outlines), []
    for held_in, members in cut_alike.items():
        wholes = set().union(*(lists[key][1] for key in held_in))
        role, dtype, shape = min(wholes)
        ranks_by_box: dict[Box, list[int]] = {}
        for rank, box in sorted((each for key in held_in for each in lists[key][2]), key=itemgetter(0)):
            if box:
                ranks_by_box.setdefault(Box(tuple(box[0]), tuple(box[1])), []).append(rank)
        if len(wholes) > 1 or not tiles(ranks_by_box, shape):
            raise UnsupportedStateError(
                f"the ranks' shards of {abbreviate(members, 3)} do not add up to one tensor. Every rank that holds "
                "a part must be in the manager's group, and have it in its state under the same name."
            )
        if 0 in ranks_by_box.get(Box.whole(shape), ()):
            continue  # rank 0 has all of it, so it is stored like any plain tensor
        parts = {}
        for box, ranks in ranks_by_box.items():
            writer = min(ranks, key=loads.__getitem__)
            loads[writer] += math.prod(box.size) * ITEM_SIZES[dtype] * len(members)
            assignments[writer].own += members
            parts[writer] = box
        groups.append(ShardGroup(role, dtype, shape, tuple(members), parts))
    return tuple(groups)


def _assign_whole(
    captured: Captured,
    whole: dict[str, TensorEntry],
    movable: set[str],
    assignments: list[Assignment],
    variant: str | None,
) -> None:
    """Fill rank 0's share, then rank 1's, and so on, so that the weights stay in as few files as may be."""
    share = max(SMALLEST_SHARE, sum(listed.tensor.nbytes for listed in whole.values()) / len(assignments))
    rank = load = 0
    roles: dict[Role, bool] = {"weights": captured.weights_entry is not None, "state": captured.is_full}
    for role in filter(roles.__getitem__, roles):
        by_rank: dict[int, list[list[str]]] = {0: [[]]}
        last_file_size = Counter[int]()
        if rank == 0:  # what only rank 0 can write is part of its share
            load += sum(
                each.tensor.nbytes for name, each in whole.items() if role_of(each) == role and name not in movable
            )
        for name, listed in whole.items():
            if role_of(listed) != role:
                continue
            size, writer = listed.tensor.nbytes, 0
            if name in movable:
                if load and load + size / 2 > share and rank + 1 < len(assignments):
                    rank, load = rank + 1, 0
                writer, load = rank, load + size
            groups = by_rank.setdefault(writer, [[]])
            if groups[-1] and last_file_size[writer] + size > MAX_FILE_SIZE:
                groups.append([])
                last_file_size[writer] = 0
            groups[-1].append(name)
            last_file_size[writer] += size
        files = [(writer, group) for writer, groups in by_rank.items() for group in groups]
        weight_map: dict[str, str] = {}
        for index, (writer, group) in enumerate(files):
            file = names.tensor_file(role, index, len(files), variant=variant if role == "weights" else None)
            assignments[writer].shared[file] = role, group
            weight_map |= dict.fromkeys(group, file)
        if role == "weights" and len(files) > 1 and not variant:
            assignments[0].weight_map = weight_map


def _assign_stages(
    stages: Mapping[tuple[int, ...], list[str]], outlines: list[Outline], assignments: list[Assignment]
) -> int:
    """Let each stage's replicas share its writing, as all ranks do with rank 0's tensors. Returns the bytes."""
    total = 0
    for ranks, members in stages.items():
        sizes, in_weights = outlines[ranks[0]].sizes(), set(outlines[ranks[0]].replicated_weights)
        size, done = sum(sizes[name] for name in members), 0
        share = max(SMALLEST_SHARE, size / len(ranks))
        for name in members:
            writer, done = ranks[min(int(done / share), len(ranks) - 1)], done + sizes[name]
            role: Role = "weights" if name in in_weights else "state"
            assignments[writer].shared.setdefault(names.stage_file(role, writer), (role, []))[1].append(name)
        total += size
    return total


def _merge_partitions(outlines: list[Outline]) -> dict[str, list[Any]]:
    pairs: dict[str, dict[int, Any]] = {}
    covered: dict[str, list[bool]] = {}
    for theirs in outlines:
        for key, (own, held) in theirs.partitions.items():
            pairs.setdefault(key, {}).update(own)
            covered[key] = [one or other for one, other in zip(covered.get(key, held), held, strict=True)]
    if partial := [key for key, held in covered.items() if not all(held)]:
        raise UnsupportedStateError(
            f"{abbreviate(partial)} keeps part of its state on ranks outside the manager's group"
        )
    return {key: [[index, merged[index]] for index in sorted(merged)] for key, merged in pairs.items()}
