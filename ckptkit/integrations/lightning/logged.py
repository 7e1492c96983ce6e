"""What a module has logged. Lightning saves none of it, though plateau schedulers and early stopping go by it."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ckptkit.integrations.lightning import private
from ckptkit.state.libraries import is_instance

_SUMS = ("value", "cumulated_batch_size")


class Logged:
    def __init__(self, trainer: Any, internals: private.Internals) -> None:
        self._trainer, self._internals = trainer, internals
        self._before_step: dict[str, Any] = {}
        self._awaited: dict[str, dict[str, Tensor]] = {}
        """The restored sums of the values that have not been logged since. Lightning has no entry for them yet."""

    def begin_step(self) -> None:
        self._before_step = dict(self._internals["latest_metrics"])

    def of_step(self) -> dict[str, Any]:
        """The single numbers that were logged in this step, and so belong to its weights."""
        latest = self.latest().items()
        return {name: each for name, each in latest if each is not self._before_step.get(name) and each.numel() == 1}

    def latest(self) -> dict[str, Tensor]:
        return {name: each for name, each in self._internals["latest_metrics"].items() if isinstance(each, Tensor)}

    def names_at_epoch_end(self) -> set[str]:
        """The names under which what the batches have logged will appear."""
        metas = [each.meta for each in self._internals["results"].values() if each.meta.on_epoch]
        return {name for meta in metas for name in (meta.name, meta.forked_name(False))}

    def running(self) -> dict[str, Any]:
        """The epoch's sums so far, and the states of the module's torchmetrics."""
        results = self._internals["results"].items()
        sums = {
            key: {name: _copy(getattr(each, name)) for name in _SUMS if hasattr(each, name)}
            for key, each in results
            if each.is_tensor and each.meta.on_epoch and not each.has_reset
        }
        states = {
            path: {name: _copy(getattr(metric, name)) for name in private.state_names_of(metric)}
            for path, metric in self._metrics().items()
            if metric.update_called
        }
        return {"sums": self._awaited | sums, "torchmetrics": states}

    def restore_latest(self, latest: Mapping[str, Tensor]) -> None:
        self._internals["latest_metrics"].update(_copy(latest, self._trainer.strategy.root_device))

    def restore_running(self, running: Mapping[str, Any]) -> None:
        device, metrics = self._trainer.strategy.root_device, self._metrics()
        self._awaited = _copy(running["sums"], device)
        for path in metrics.keys() & running["torchmetrics"].keys():
            for name, value in running["torchmetrics"][path].items():
                setattr(metrics[path], name, _copy(value, metrics[path].device))

    def end_epoch(self) -> None:
        self._awaited = {}

    def update_result(self, own: Callable[..., None], key: str, *arguments: Any, **options: Any) -> None:
        for name, value in self._awaited.pop(key, {}).items():
            setattr(self._internals["results"][key], name, value)
        own(key, *arguments, **options)

    def _metrics(self) -> dict[str, Any]:
        modules = self._trainer.lightning_module.named_modules()
        return {path: each for path, each in modules if is_instance(each, "torchmetrics.metric", "Metric")}


def _copy(value: Any, device: Any = None) -> Any:
    if isinstance(value, Mapping):
        return {key: _copy(each, device) for key, each in value.items()}
    if isinstance(value, list):
        return [_copy(each, device) for each in value]
    return value.detach().to(device, copy=True) if isinstance(value, Tensor) else value
