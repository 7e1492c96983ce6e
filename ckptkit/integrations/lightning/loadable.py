"""Finding out before a resume whether Lightning's loader will take what a checkpoint holds."""

import io
import pickle
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def entries_of(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    return {f"the entry {key!r}": value for key, value in checkpoint.items()}


def refusal_of(parts: Mapping[str, Any], weights_only: bool | None) -> str | None:
    """Why one of these values, each under its description, could not be saved and loaded again. None if all could."""
    for name, value in parts.items():
        file = io.BytesIO()
        try:
            torch.save(_without_tensors(value), file)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            return f"Lightning cannot save {name}: {error}"
        try:
            if weights_only is not False:
                torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=weights_only)
        except pickle.UnpicklingError as error:
            refused = re.search(r"GLOBAL ([\w.]+)|got <class '([\w.]+)'", str(error))
            return (
                f"Lightning could not resume from this run's checkpoints, since its safe loader refuses {name}"
                f"{f' ({refused[1] or refused[2]})' if refused else ''}. Keep only plain values there, allow the "
                "class with torch.serialization.add_safe_globals, or call fit(..., weights_only=False)"
            )
    return None


def _without_tensors(value: Any) -> Any:
    """The value with the same classes, and none of its tensors' bytes."""
    if isinstance(value, dict):
        inner = [_without_tensors(each) for pair in value.items() for each in pair]
        if type(value) is dict:
            return inner
        empty = value.copy()
        empty.clear()
        return [empty, inner] if type(empty) is type(value) else value
    if type(value) in (list, tuple):
        return list(map(_without_tensors, value))
    return None if isinstance(value, Tensor) else value
