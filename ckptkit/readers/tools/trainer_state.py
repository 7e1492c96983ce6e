"""What Trainer's state and arguments say of its metrics and its best model, live or read from a folder."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ckptkit.run.rules import Best

_BEST_FOLDER = re.compile(r"(?:.*[/\\])?checkpoint-([0-9]{1,18})[/\\]?")


def metrics_at(step: int, history: Sequence[Any]) -> dict[str, float]:
    """The numbers that were logged at a step. It looks back from the end, so a long log costs nothing."""
    metrics: dict[str, float] = {}
    for entry in reversed(history):
        if not isinstance(entry, dict) or not isinstance(logged_at := entry.get("step"), int):
            continue
        if logged_at < step:
            break
        if logged_at == step and "train_runtime" not in entry:  # the summary after training
            metrics = {name: each for name, each in entry.items() if type(each) in (int, float)} | metrics
    metrics.pop("step", None)
    return metrics


def best_step(state: Mapping[str, Any]) -> int | None:
    """The step of the folder that a state names as its best model."""
    named = _BEST_FOLDER.fullmatch(str(state.get("best_model_checkpoint")))
    return int(named[1]) if named else None


def best_rule(arguments: Mapping[str, Any]) -> Best | None:
    """The rule that keeps what Trainer calls its best model."""
    if not isinstance(metric := arguments.get("metric_for_best_model"), str):
        return None
    return Best(f"eval_{metric.removeprefix('eval_')}", "max" if arguments.get("greater_is_better") else "min")
