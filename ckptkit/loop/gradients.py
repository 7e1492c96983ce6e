"""Noticing a save between the micro-batches of one optimizer step. A resume would lack their gradients."""

import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ckptkit import torch_private
from ckptkit.state.walk import leaves, show
from ckptkit.tensors.memory import has_plain_storage
from ckptkit.tensors.sharded import is_dtensor

_SAMPLED_PARAMETERS = 4


class GradientWatch:
    """Within its `with` block it follows the steps of the optimizers in a state."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        found = ((path, leaf) for path, leaf in leaves(state) if isinstance(leaf, Optimizer))
        # A wrapper that skips Optimizer's constructor has no hooks, so its steps can't be seen.
        self._optimizers = {show(path): leaf for path, leaf in found if torch_private.has_step_hooks(leaf)}
        trained = {name: _parameters(optimizer) for name, optimizer in self._optimizers.items()}
        self._samples = {name: each[:: len(each) // _SAMPLED_PARAMETERS + 1] for name, each in trained.items()}
        self._used_gradients = self._versions()
        self._hooks: list[Any] = []
        self._has_stepped = False
        self._last_to_step: tuple[str, list[tuple[Any, int] | None]] | None = None
        """The optimizer that stepped last, and the gradients that it used."""
        self.stepped_in_last_step = False

    @property
    def has_optimizers(self) -> bool:
        return bool(self._optimizers)

    def __enter__(self) -> "GradientWatch":
        self._hooks = [
            optimizer.register_step_post_hook(partial(self._note_step, name))
            for name, optimizer in self._optimizers.items()
        ]
        return self

    def __exit__(self, *exception: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def end_step(self) -> None:
        self.stepped_in_last_step, self._has_stepped = self._has_stepped, False
        if self.stepped_in_last_step:
            self._used_gradients = self._versions()

    def waiting_optimizer(self) -> str | None:
        """The name of an optimizer that has new, finite gradients that came after its last step."""
        used = self._used_gradients
        # In a GAN, one network's backward pass leaves gradients in the other, which nobody is going to use.
        if self.stepped_in_last_step:
            used = dict([self._last_to_step]) if self._last_to_step else {}
        for name, versions in self._versions().items():
            if name not in used or (versions == used[name] and (any(versions) or self.stepped_in_last_step)):
                continue  # a loop that zeroes them just before its next backward pass
            gradients = [_values(each.grad) for each in _parameters(self._optimizers[name]) if each.grad is not None]
            # A scaler skips the step if any gradient has overflowed.
            if any(each.any() for each in gradients) and all(each.isfinite().all() for each in gradients):
                return name
        return None

    def _note_step(self, name: str, *arguments: Any) -> None:
        self._has_stepped, self._last_to_step = True, None
        if not torch.compiler.is_compiling():
            self._last_to_step = name, list(map(_version_of_gradient, self._samples[name]))

    def _versions(self) -> dict[str, list[tuple[Any, int] | None]]:
        return {name: list(map(_version_of_gradient, sample)) for name, sample in self._samples.items()}


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]


def _version_of_gradient(parameter: Tensor) -> tuple[Any, int] | None:
    """Equal as long as the parameter's gradient is the same tensor, unchanged. It keeps no gradient alive."""
    if (gradient := parameter.grad) is None or not has_plain_storage(_values(gradient)):
        return None
    return weakref.ref(_values(gradient).untyped_storage()), torch_private.version_of(gradient)


def _values(gradient: Tensor) -> Tensor:
    if is_dtensor(gradient):
        return torch_private.local_tensor(gradient)
    return torch_private.sparse_parts(gradient)[1] if gradient.is_sparse else gradient
