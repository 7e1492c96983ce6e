"""Which of a model's values `export` writes, and under which names."""

from collections.abc import Mapping
from typing import Any

import torch

from ckptkit.errors import UnsupportedStateError
from ckptkit.readers import own_tree
from ckptkit.readers.tools.lazy_tree import LazyTensor, OpaqueTensor, tensors_in
from ckptkit.readers.tools.saved_weights import SavedWeights, is_extra_state
from ckptkit.state.devices.lazy import check_growth
from ckptkit.state.wrappers import guess_plain_keys, without_average


def plain_tensors(saved: SavedWeights) -> tuple[dict[str, LazyTensor], list[str]]:
    """The model's tensors by their unwrapped names, and the keys of its other values. Tied tensors are one object."""
    if saved.is_rank_specific:
        raise UnsupportedStateError(
            f"the ranks that saved {saved.path} had different weights under the same names, as with PerRank, so "
            "there is no one model to export. Restore it on as many ranks, and let each save its own."
        )
    tensors, left_out, distinct = {}, [], dict[object, LazyTensor]()
    for name, value in saved.state.items():
        if isinstance(value, LazyTensor):
            tensors[str(name)] = distinct.setdefault(value.identity, value)
        elif _is_packed(name, value):
            raise UnsupportedStateError(
                f"{name} is sparse, quantized or otherwise no plain tensor, so it cannot be exported"
            )
        else:
            left_out.append(str(name))
    check_growth(distinct.values())
    if (about := own_tree.about(saved.node)) is not None:  # the save unwrapped the module's names, by their types
        return dict(without_average(tensors, about.get("averages"))), left_out
    tensors = dict(without_average(tensors))
    plain = guess_plain_keys(list(tensors))
    return {plain[name]: tensor for name, tensor in tensors.items()}, left_out


def ties_in(tensors: Mapping[str, LazyTensor]) -> dict[str, str]:
    """For each further name of a tied tensor, its first name."""
    first_names: dict[LazyTensor, str] = {}
    return {name: kept for name, each in tensors.items() if (kept := first_names.setdefault(each, name)) != name}


def can_convert(dtype: torch.dtype) -> bool:
    """Whether --dtype applies. torch cannot convert the dtypes that pack two numbers into a byte."""
    return dtype.is_floating_point and not str(dtype).endswith("_x2")


def _is_packed(name: Any, value: Any) -> bool:
    """Whether a value is a sparse or quantized weight, or the tuple in which a quantized layer keeps one."""
    if isinstance(value, tuple) and not is_extra_state(name):
        return any(isinstance(tensor, OpaqueTensor) for tensor in tensors_in(value))
    return isinstance(value, OpaqueTensor)
