"""Checking what a user passes to a save."""

import numbers
from collections.abc import Mapping
from typing import Any


def as_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    if not isinstance(metrics, Mapping | None):
        raise TypeError(f'metrics must be a dict such as {{"val_loss": 0.3}}, not a {type(metrics).__name__}')
    converted: dict[str, float] = {}
    for name, value in (metrics or {}).items():
        is_array_of_one = hasattr(value, "item") and all(size == 1 for size in getattr(value, "shape", ()))
        number = value.item() if is_array_of_one else value
        if not isinstance(name, str) or not isinstance(number, numbers.Real):
            raise TypeError(f"metrics map names to single real numbers, and {name!r} is {value!r:.80}")
        converted[str(name)] = int(number) if isinstance(number, int) and abs(number) < 2**63 else float(number)
    return converted
