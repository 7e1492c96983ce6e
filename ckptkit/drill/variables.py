"""During a drill: the numbers, tensors and arrays that the script's own variables hold."""

import inspect
import sys
import sysconfig
import time
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
import psutil
import xxhash
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ckptkit.state import torch_private
from ckptkit.state.devices import fingerprints
from ckptkit.state.devices.memory import has_plain_storage
from ckptkit.state.devices.sharded import is_dtensor

_DEEPEST = 3
_MOST_ITEMS = 64
"""Of a longer container, only so many at the start count."""
_MOST_VALUES = 20_000
_MOST_BYTES = 64 << 20
"""A larger tensor or array, such as a whole data set, is sampled."""
_SAMPLES = 4096


def of_the_script() -> dict[str, Any]:
    """The variables of the script's own frames, by name."""
    found: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame is not None:
        is_ours = frame.f_globals.get("__name__", "").partition(".")[0] in ("ckptkit", "runpy")
        found = found if is_ours else {**frame.f_globals, **frame.f_locals, **found}
        frame = frame.f_back
    return {name: value for name, value in found.items() if not name.startswith("__")}


def readings(variables: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """The text of each number and a digest of each tensor or array, by the expression that gives it."""
    found: dict[str, dict[str, str]] = {"numbers": {}, "tensors": {}}
    age = time.time() - psutil.Process().create_time()
    for name, value in islice(_values_in(variables), _MOST_VALUES):
        if issubclass(type(value), Tensor):
            value = torch_private.local_tensor(value) if is_dtensor(value) else value
            if is_lazy(value) or not has_plain_storage(value):
                continue
            if value.dim():
                digest = fingerprints.sampled if value.nbytes > _MOST_BYTES else fingerprints.complete
                found["tensors"] |= digest({name: value.detach()})
                continue
            value = value.item()
        elif issubclass(type(value), np.ndarray):
            elements = value if value.nbytes <= _MOST_BYTES else value.flat[:: value.size // _SAMPLES or 1]
            if not value.dtype.hasobject:
                found["tensors"][name] = xxhash.xxh3_64_hexdigest(np.asarray(elements).tobytes())
            continue
        if isinstance(value, int) and value.bit_length() > 64:  # Python refuses to print a very long one
            value = hash(value)
        if not (isinstance(value, float) and _is_clock_reading(value, age)):
            found["numbers"][name] = str(value)
    return found


def _is_clock_reading(value: float, age: float) -> bool:
    """Whether a clock has shown this value since the process started. No resume brings such a one back."""
    return any(0 <= clock() - value <= age + 1 for clock in (time.time, time.monotonic, time.perf_counter))


def _values_in(variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Variables first, then what lies in containers and in objects of the script's own classes, level by level."""
    level, seen = list(variables.items()), set()
    for _ in range(_DEEPEST + 1):
        below: list[tuple[str, Any]] = []
        for name, value in level:
            kind = type(value)  # isinstance would run a proxy's `__class__`
            if issubclass(kind, int | float | np.number | np.ndarray | Tensor):
                if not issubclass(kind, nn.Parameter):
                    yield name, value
            elif id(value) not in seen:
                seen.add(id(value))
                below += _contents(name, value)
        level = below


def _contents(name: str, value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        items = list(islice(dict.items(value), _MOST_ITEMS))
        return [(f"{name}[{key!r}]", each) for key, each in items if type(key) in (str, int)]
    if issubclass(kind, list | tuple | deque):
        return [(f"{name}[{index}]", each) for index, each in enumerate(list(islice(value, _MOST_ITEMS)))]
    if kind.__dictoffset__ and not issubclass(kind, type) and _is_the_scripts(str(kind.__module__)):
        attributes = list(vars(value).items())
        return [(f"{name}.{key}", each) for key, each in attributes if key not in ("_buffers", "_parameters")]
    return []


@cache
def _is_the_scripts(module: str) -> bool:
    """Whether a module is the user's own code, and not an installed library."""
    file = str(getattr(sys.modules.get(module), "__file__", None) or "")
    is_installed = file.startswith(sysconfig.get_path("stdlib")) or "-packages" in file
    return module == "__main__" or bool(file and not is_installed and module.partition(".")[0] != "ckptkit")
