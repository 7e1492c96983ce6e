"""Lightning's own file in a checkpoint: writing it, loading it, and knowing early that it can be loaded."""

import io
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch

from ckptkit import dropin
from ckptkit.errors import UnsupportedStateError
from ckptkit.integrations.deferred import DeferredWrites, tensors_of
from ckptkit.integrations.lightning.loadable import entries_of, refusal_of
from ckptkit.integrations.lightning.private import Internals
from ckptkit.integrations.replacing import replaced

NAME = "lightning.ckpt"
_SHARDED = ("state_dict", "optimizer_states")


class _Plugin:
    """A checkpoint plugin for a folder that ckptkit syncs and checks."""

    def __init__(self, save: Callable[[Any, str], None], weights_only: bool | None) -> None:
        self._save, self._weights_only = save, weights_only

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        self._save(checkpoint, os.fspath(path))

    def load_checkpoint(self, path: Any, *arguments: Any, **options: Any) -> Any:
        # The restore has checked it. This reads on several threads, which torch.load does not.
        return dropin.load(path, "cpu", weights_only=self._weights_only, check=False)


class LightningFiles:
    """weights_only: as the resume will give it to `torch.load`."""

    def __init__(self, trainer: Any, internals: Internals, weights_only: bool | None) -> None:
        self._trainer, self._internals, self._weights_only = trainer, internals, weights_only
        self._has_saved = False

    def write(self, folder: str, deferred: DeferredWrites | None) -> None:
        """A sharded strategy goes past the plugin, and writes its folder now."""
        strategy = self._trainer.strategy
        plugin = _Plugin(torch.save if deferred is None else deferred.torch_save, self._weights_only)
        save = strategy.save_checkpoint if self._has_saved else partial(self._first_save, strategy.save_checkpoint)
        with self._using(plugin, folder) as path, replaced(strategy, "save_checkpoint", save):
            self._trainer.save_checkpoint(path, weights_only=False)
        self._has_saved = True

    def loading_from(self, folder: str) -> AbstractContextManager[str]:
        return self._using(_Plugin(torch.save, self._weights_only), folder)

    @contextmanager
    def _using(self, plugin: _Plugin, folder: str) -> Iterator[str]:
        """Gives the file's path. A sharded strategy would take rank 0's, though each machine may have its own."""
        strategy, path = self._trainer.strategy, os.path.join(folder, NAME)

        def broadcast(own: Callable[..., Any], obj: Any, src: int = 0) -> Any:
            return obj if obj is path else own(obj, src)

        with (
            self._internals.replaced("plugin", plugin),
            replaced(strategy, "broadcast", partial(broadcast, strategy.broadcast)),
        ):
            yield path

    def tensors_to_defer(self) -> list[torch.Tensor]:
        if self._is_sharded():
            return []
        module, moments = self._trainer.lightning_module, map(tensors_of, self._trainer.optimizers)
        return [*module.parameters(), *module.buffers(), *(tensor for each in moments for tensor in each)]

    def require_loadable_start(self) -> None:
        """Raise for what the resume would refuse, as far as it can be had without a save's hooks and collectives."""
        trainer, data = self._trainer, self._trainer.datamodule
        parts = {"the module's hyperparameters": _as_saved(trainer.lightning_module.hparams)}
        if data is not None:
            parts |= {"the data module's hyperparameters": _as_saved(data.hparams), "its state": data.state_dict()}
        for each in (*trainer.callbacks, *(config.scheduler for config in trainer.lr_scheduler_configs)):
            parts[f"the state of {type(each).__name__}"] = each.state_dict()
        self._require_loadable(parts)

    @contextmanager
    def keeping_state(self) -> Iterator[None]:
        """After this block, put back what a checkpoint holds. Of sharded tensors, only the buffers are put back."""
        trainer, internals, is_sharded = self._trainer, self._internals, self._is_sharded()
        kept = io.BytesIO()
        torch.save(self._unsharded(internals["dump"](False)), kept)
        buffers = {name: each.clone() for name, each in trainer.lightning_module.named_buffers() if is_sharded}
        groups = [(group, dict(group)) for each in trainer.optimizers for group in each.param_groups if is_sharded]
        yield
        kept.seek(0)
        with internals.replaced("loaded", torch.load(kept, "cpu", weights_only=False)):
            for part in ("model", "datamodule", "callbacks", "optimizers"):
                internals[f"restore_{part}"]()
        for name, buffer in buffers.items():
            trainer.lightning_module.get_buffer(name).copy_(buffer)
        for group, settings in groups:
            group.update(settings)

    def _is_sharded(self) -> bool:
        return not self._trainer.strategy.lightning_restore_optimizer

    def _unsharded(self, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in checkpoint.items() if not (key in _SHARDED and self._is_sharded())}

    def _first_save(self, own: Callable[..., None], checkpoint: Any, *arguments: Any, **options: Any) -> None:
        self._require_loadable(entries_of(self._unsharded(checkpoint)))
        own(checkpoint, *arguments, **options)

    def _require_loadable(self, parts: Mapping[str, Any]) -> None:
        if (refusal := refusal_of(parts, self._weights_only)) is not None:
            raise UnsupportedStateError(refusal)


def _as_saved(hyperparameters: Any) -> Any:
    return dict(hyperparameters) if isinstance(hyperparameters, dict) else hyperparameters
