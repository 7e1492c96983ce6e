"""DTensors: which box of the whole a rank holds, and making one from a box."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ckptkit.errors import UnsupportedStateError
from ckptkit.run.formats.shards import Box
from ckptkit.state import torch_private
from ckptkit.state.libraries import is_instance


def is_dtensor(value: Any) -> bool:
    return type(value) is not Tensor and is_instance(value, "torch.distributed.tensor", "DTensor")


def local_box(like: Any, shape: Sequence[int] | None = None) -> Box | None:
    """The box that this rank holds of a tensor laid out like the DTensor `like`. None outside its mesh."""
    mesh, placements = like.device_mesh, _placements(like, shape)
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return None
    size = list(like.shape if shape is None else shape)
    offset = [0] * len(size)
    for axis in _cutting_order(mesh, placements):
        dim = placements[axis].dim
        chunk = -(-size[dim] // mesh.size(axis))  # as torch.chunk cuts: the last may be short or empty
        start = min(size[dim], chunk * coordinate[axis])
        offset[dim], size[dim] = offset[dim] + start, min(chunk, size[dim] - start)
    return Box(tuple(offset), tuple(size))


def local_part(dtensor: Any) -> tuple[Tensor, Box | None]:
    """This rank's elements and where they belong. The box is None if it has none."""
    box = local_box(dtensor)
    with torch.no_grad():
        local = dtensor.to_local()
    local = local.wait() if hasattr(local, "wait") else local
    is_plain = type(local) in (Tensor, torch.nn.Parameter)
    if not (is_plain or hasattr(local, "__tensor_flatten__")) or local.layout is not torch.strided:
        raise UnsupportedStateError(f"its local part is a {type(local).__name__}; convert it to a plain tensor")
    if (box is None or not math.prod(box.size)) and not local.numel():
        return local, None
    if box is None or tuple(local.shape) != box.size:
        raise UnsupportedStateError(
            f"its local part has the shape {tuple(local.shape)}, where its placements give {box and box.size}; "
            "cut it as distribute_tensor does"
        )
    return local, box


def from_local(local: Tensor, like: Any, shape: Sequence[int]) -> Tensor:
    """A DTensor laid out like `like`, with no communication."""
    stride = torch.empty(shape, device="meta").stride()
    with torch.no_grad():
        result: Tensor = type(like).from_local(
            local, like.device_mesh, _placements(like, shape), run_check=False, shape=torch.Size(shape), stride=stride
        )
    return result


def _placements(like: Any, shape: Sequence[int] | None) -> list[Any]:
    """The placements for a tensor of this shape.

    A tensor that is reduced along a dimension, as factored optimizer statistics are, is whole along it.
    """
    replicate = sys.modules["torch.distributed.tensor"].Replicate
    return [
        replicate() if shape and hasattr(each, "dim") and shape[each.dim] != like.shape[each.dim] else each
        for each in like.placements
    ]


def _cutting_order(mesh: Any, placements: list[Any]) -> list[int]:
    """The mesh's axes in the order in which they cut the tensor."""
    plain, strided = [], []
    for axis, placement in enumerate(placements):
        kind = type(placement).__name__
        if kind == "Shard":
            plain.append(axis)
        elif kind == torch_private.STRIDED_SHARD:
            strided.append(axis)
        elif kind != "Replicate":
            raise UnsupportedStateError(f"it is placed as {placement!r}; redistribute it to Shard or Replicate")
    for axis in strided:
        # FSDP over tensor parallelism cuts what the later axes have cut. Any other stride gives no single box.
        placement = placements[axis]
        later = [mesh.size(other) for other in plain if other > axis and placements[other].dim == placement.dim]
        if len(strided) > 1 or math.prod(later) != placement.split_factor:
            raise UnsupportedStateError(f"it is placed as {placement!r}; redistribute it to Shard or Replicate")
    return plain + strided
