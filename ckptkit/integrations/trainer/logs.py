"""The metrics in Trainer's log."""

from collections.abc import Mapping, Sequence
from typing import Any


def metrics_at(step: int, history: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """The numbers that were logged at a step. It looks back from the end, so a long log costs nothing."""
    metrics: dict[str, float] = {}
    for entry in reversed(history):
        if entry.get("step", step) < step:
            break
        if entry.get("step") == step and "train_runtime" not in entry:  # the summary after training
            metrics = {name: each for name, each in entry.items() if type(each) in (int, float)} | metrics
    metrics.pop("step", None)
    return metrics
