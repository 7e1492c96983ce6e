"""The gradients that no optimizer has used yet.

Under manual optimization one optimizer may step while another accumulates, and a stop may come between two steps.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from ckptkit.state import torch_private
from ckptkit.state.devices.sharded import is_dtensor


class PendingGradients:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._used: set[Tensor] = set()
        """The parameters that have had no backward pass since their optimizer's last step."""
        self._is_accumulating = False

    @contextmanager
    def watching(self, optimizers: list[Any]) -> Iterator[None]:
        with ExitStack() as hooks:
            if not self._module.automatic_optimization:
                for optimizer in filter(torch_private.has_step_hooks, optimizers):
                    hooks.enter_context(optimizer.register_step_post_hook(self._note_step))
                for parameter in (each for each in self._module.parameters() if each.requires_grad):
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._used.discard))
            yield

    def end_batch(self, *, has_stepped: bool) -> None:
        self._is_accumulating = not has_stepped

    def progress(self) -> dict[str, Tensor]:
        if self._module.automatic_optimization and not self._is_accumulating:
            return {}
        unused = ((name, each.grad) for name, each in self._module.named_parameters() if each not in self._used)
        return {name: _local(gradient) for name, gradient in unused if gradient is not None}

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        for name, parameter in self._module.named_parameters():
            if name in saved and saved[name].shape == _local(parameter).shape:  # a shard changes with the ranks
                parameter.grad = torch.zeros_like(parameter)
                _local(parameter.grad).add_(saved[name].to(parameter.device))

    def _note_step(self, optimizer: Any, *arguments: Any) -> None:
        self._used.update(each for group in optimizer.param_groups for each in group["params"])


def _local(tensor: Tensor) -> Tensor:
    local: Tensor = torch_private.local_tensor(tensor) if is_dtensor(tensor) else tensor
    return local.detach()
