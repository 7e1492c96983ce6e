"""Noticing in which steps of a loop an optimizer steps. The drill saves halfway in one of those."""

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from ckptkit.state import torch_private
from ckptkit.state.walk import leaves


class GradientWatch:
    """Within its `with` block it follows the steps of the optimizers in a state."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        found = (leaf for _, leaf in leaves(state) if isinstance(leaf, Optimizer))
        # A wrapper that skips Optimizer's constructor has no hooks, so its steps can't be seen.
        self._optimizers = list(filter(torch_private.has_step_hooks, found))
        self._hooks: list[Any] = []
        self._has_stepped = self.stepped_in_last_step = False

    @property
    def has_optimizers(self) -> bool:
        return bool(self._optimizers)

    def __enter__(self) -> "GradientWatch":
        self._hooks = [optimizer.register_step_post_hook(self._note_step) for optimizer in self._optimizers]
        return self

    def __exit__(self, *exception: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def end_step(self) -> None:
        self.stepped_in_last_step, self._has_stepped = self._has_stepped, False

    def _note_step(self, *arguments: Any) -> None:
        self._has_stepped = True
