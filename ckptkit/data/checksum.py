"""A checksum of a batch, which is the same in any process that makes the same batch."""

import marshal
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from ckptkit.state.libraries import is_instance
from ckptkit.state.walk import SCALARS, SEQUENCES, holds_only_scalars

_DEEPEST = 8
_MARSHAL_VERSION = 2  # later ones write equal values in more than one way
_LOCATIONS = ("__url__", "__local_path__")  # webdataset's, which differ when a job stages its shards elsewhere


def checksum(value: Any, earlier: int) -> int:
    """A checksum of `value` and of all that `earlier` covers."""
    digest = xxhash.xxh3_64(earlier.to_bytes(8, "little"))
    _add(digest, value, ())
    return digest.intdigest() >> 11  # small enough for JSON


def _add(digest: Any, value: Any, ancestors: tuple[int, ...]) -> None:
    kind = type(value)
    if isinstance(value, torch.Tensor):
        _add_tensor(digest, value)
    elif kind in SCALARS or kind is bytes or (kind in (list, tuple) and holds_only_scalars(value)):
        digest.update(marshal.dumps(value, _MARSHAL_VERSION))
    elif _is_array_of_numbers(value) or is_instance(value, "PIL.Image", "Image"):
        digest.update(value.tobytes())
    elif len(ancestors) < _DEEPEST and id(value) not in ancestors:
        for each in _contents(value):
            _add(digest, each, (*ancestors, id(value)))


def _is_array_of_numbers(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject


def _add_tensor(digest: Any, tensor: torch.Tensor) -> None:
    if tensor.is_nested:
        for each in tensor.unbind():
            _add_tensor(digest, each)
    elif tensor.layout is not torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        _add_tensor(digest, sparse.indices())
        _add_tensor(digest, sparse.values())
    else:
        try:
            values = tensor.numpy(force=True)
        except TypeError:  # a dtype that NumPy lacks
            values = tensor.float().numpy(force=True)
        digest.update(np.ascontiguousarray(values).data)


def _contents(value: Any) -> Any:
    """The values inside a container or an object, in an order that does not depend on the process."""
    if isinstance(value, Mapping):
        return [value[key] for key in sorted(value, key=str) if key not in _LOCATIONS]
    if isinstance(value, SEQUENCES):
        return value
    if isinstance(value, np.ndarray):
        return [value.tolist()]
    if isinstance(value, set | frozenset):
        return sorted(checksum(each, 0) for each in value)
    if is_instance(value, "pyarrow", "Table"):
        return [value.to_pydict()]
    if is_instance(value, "pandas", "DataFrame"):
        return [value.to_numpy()]
    slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
    return [*slots, *_contents(dict(getattr(value, "__dict__", {})))]
