"""Finding the epoch and the step that a training script recorded in its checkpoint."""

from collections.abc import Mapping
from typing import Any

from ckptkit.readers.tools import numpy_values
from ckptkit.readers.tools.file_names import EpochAndStep
from ckptkit.readers.tools.lazy_tree import ChunkedTensor, NumpyValue, StridedTensor, children_of
from ckptkit.storage.base import read_bytes

# In order of preference.
_GLOBAL_STEP_KEYS = ("global_step", "global_steps", "num_updates", "completed_steps")
_STEP_KEYS = (
    *_GLOBAL_STEP_KEYS,
    "step",
    "train_step",
    "current_step",
    "iteration",
    "iter",
    "iter_num",
    "n_iter",
)
_EPOCH_KEYS = ("epoch", "current_epoch")
_CONTAINER_KEYS = ("meta", "train_state", "trainer_state", "extra_state", "app")

KEYS = frozenset((*_STEP_KEYS, *_EPOCH_KEYS, *_CONTAINER_KEYS))
"""The entries that `position_in` looks at."""


def position_in(entries: Mapping[Any, Any]) -> EpochAndStep:
    """The position that the top-level entries of a tree record, by the names that scripts usually give it."""
    levels = [entries, *(children_of(entries[key]) for key in _CONTAINER_KEYS if key in entries)]

    def first(keys: tuple[str, ...]) -> int | None:
        counts = (_as_count(level[key]) for key in keys for level in levels if key in level)
        return next((count for count in counts if count is not None), None)

    if (step := first(_GLOBAL_STEP_KEYS)) is not None:
        return EpochAndStep(step=step)  # it never starts anew, so the epoch adds nothing to the order
    return EpochAndStep(first(_EPOCH_KEYS), first(_STEP_KEYS))


def _as_count(value: Any) -> int | None:
    if isinstance(value, ChunkedTensor) and len(value.chunks) == 1 and value.nbytes <= 8:
        value = value.chunks[0].open()
    if isinstance(value, StridedTensor) and value.shape in ((), (1,)) and value.dtype in ("int32", "int64"):
        value = int.from_bytes(read_bytes(value.reader, value.start, value.nbytes), "little", signed=True)
    if isinstance(value, NumpyValue):
        value = numpy_values.as_number(value)
    return value if type(value) is int and 0 <= value < 2**63 else None
