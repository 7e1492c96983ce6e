"""What torchmetrics' metrics have added up so far. Their `state_dict()` leaves it out unless they are persistent."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ckptkit.state.libraries import is_instance

KIND = "tallies"
_COUNTERS = ("_update_count", "_num_vals_seen")
"""The calls of any metric, and the place in a running window."""


def of(module: nn.Module) -> dict[str, dict[str, Any]]:
    """The tallies of each metric in `module`, by the metric's name there."""
    for each in module.modules():
        if is_instance(each, "torchmetrics.collections", "MetricCollection"):
            each.values(copy_state=False)  # type: ignore[operator]  # Of metrics that share their work, it updates one.
    return {name: _undeclared(metric) | metric.metric_state for name, metric in _metrics(module).items()}


def names(tallies: Mapping[str, Mapping[str, Any]]) -> set[str]:
    return {f"{metric}.{key}".lstrip(".") for metric, each in tallies.items() for key in each}


def load(module: nn.Module, tallies: Mapping[str, Mapping[str, Any]]) -> None:
    for name, metric in _metrics(module).items():
        metric.reset()  # which forgets the last result of `compute`
        for key, value in tallies[name].items():
            setattr(metric, key, _on_device(value, metric.device))


def _undeclared(metric: Any) -> dict[str, Any]:
    """What a metric keeps beside its declared state, as `MinMaxMetric` keeps its extremes."""
    own = {key: value for key, value in vars(metric).items() if not key.startswith("_") or key in _COUNTERS}
    return {key: value for key, value in own.items() if key in _COUNTERS or isinstance(value, Tensor)}


def _metrics(module: nn.Module) -> dict[str, Any]:
    return {name: each for name, each in module.named_modules() if is_instance(each, "torchmetrics.metric", "Metric")}


def _on_device(value: Any, device: Any) -> Any:
    if isinstance(value, list):
        return [_on_device(each, device) for each in value]
    return value.to(device, copy=True) if isinstance(value, Tensor) else value
