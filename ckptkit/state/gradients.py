"""Gradients that wait for their optimizer's next step: which they are, and whether a save can reach them.

One hook sees the step of every optimizer in the process, and notes which gradients it used. Any other gradient is
waiting. So where a step could not be seen, as in compiled code, a gradient is saved that need not have been.
"""

import sys
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from ckptkit.errors import UnsupportedStateError, warn
from ckptkit.state import torch_private
from ckptkit.state.devices.memory import has_plain_storage
from ckptkit.state.devices.sharded import is_dtensor
from ckptkit.state.libraries import loaded_class
from ckptkit.state.walk import leaves, show

_FSDP = "torch.distributed.fsdp"

_Version = tuple[Any, ...]

_used: Any = WeakIdKeyDictionary()
"""For each optimizer, by the id of each parameter, the version of the gradient that its last step used."""
_steps_seen = 0
_may_lose: ContextVar[bool] = ContextVar("may_lose_gradients", default=False)


class Reach:
    """Tells a loop whether a save of this state must be put off. It walks the state once, so each answer is cheap."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        found = list(leaves(state, tensors=False)) if _FSDP in sys.modules else []
        modules = ((path, leaf) for path, leaf in found if isinstance(leaf, nn.Module))
        has_optimizer = any(isinstance(leaf, Optimizer) for _, leaf in found)
        self._sharded = [(path, each) for path, leaf in modules if has_optimizer for each in _sharded_modules(leaf)]

    def must_wait(self) -> bool:
        """Whether this rank has gradients that no save can reach. It involves no other rank, and no device."""
        return self.blocked_at() is not None

    def blocked_at(self) -> str | None:
        return next((show(path) for path, each in self._sharded if any(torch_private.unsynced_gradients(each))), None)


@contextmanager
def saving_without_those_out_of_reach() -> Iterator[None]:
    """Inside this `with`, a save that cannot reach some gradients warns, where it would otherwise raise."""
    token = _may_lose.set(True)
    try:
        yield
    finally:
        _may_lose.reset(token)


def check_reach(state: Mapping[str, Any]) -> list[str]:
    """Raise if a save would lose gradients, or give the warning for a save that can't be put off."""
    if (where := Reach(state).blocked_at()) is None:
        return []
    problem = f"{where} has gradients that FSDP2 has not synced, which no save can reach"
    if _may_lose.get():
        return [f"{problem}. This save could not wait, so a run that goes on from it lacks those micro-batches."]
    raise UnsupportedStateError(f"{problem}. Save after the optimizer's step, or after a backward pass with the sync.")


def drop_out_of_reach(module: nn.Module) -> None:
    for each in _sharded_modules(module):
        for holder, attribute in list(torch_private.unsynced_gradients(each)):
            setattr(holder, attribute, None)


def drop_if_not_finite(parameters: list[Tensor]) -> None:
    """Zero these parameters' gradients if any has overflowed. They would lead each resume into the same NaN."""
    found = [elements_of(each.grad) for each in parameters if each.grad is not None]
    if not all(each.isfinite().all() for each in found):
        for each in found:
            each.detach().zero_()
        warn("the gradients that waited in this checkpoint had overflowed too, so the run goes on without them")


def steps_seen() -> int:
    """How many steps all optimizers of this process have made."""
    return _steps_seen


def note_as_used(optimizer: Optimizer, but: Mapping[int, Any] = {}) -> None:
    """Note that the optimizer's present gradients are not waiting, `but` for those of the parameters with these ids."""
    _used[optimizer] = {
        id(parameter): _version_of(gradient)
        for group in optimizer.param_groups
        for parameter in group["params"]
        if (gradient := parameter.grad) is not None and id(parameter) not in but
    }


def waiting(optimizer: Optimizer) -> dict[int, Tensor]:
    """By the position of its parameter, each gradient that has changed since the optimizer's last step."""
    # A wrapper that skips Optimizer's constructor has no hooks, and leaves its steps to an optimizer inside.
    records = [_used.get(optimizer, {})] if torch_private.has_step_hooks(optimizer) else list(_used.values())
    found = {}
    for position, parameter in enumerate(parameters_of(optimizer)):
        if (gradient := parameter.grad) is not None:
            version = _version_of(gradient)
            if version is None or not any(record.get(id(parameter)) == version for record in records):
                found[position] = gradient
    return found


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def elements_of(gradient: Tensor) -> Tensor:
    """The dense tensor in which this rank keeps a gradient's values."""
    if is_dtensor(gradient):
        return torch_private.local_tensor(gradient)
    return torch_private.sparse_parts(gradient)[1] if gradient.is_sparse else gradient


def _version_of(gradient: Tensor) -> _Version | None:
    """Equal as long as a gradient is the same memory, unchanged. It keeps no gradient alive. None if it can't tell."""
    elements = elements_of(gradient)
    if not has_plain_storage(elements) or elements.is_inference():
        return None
    storage = weakref.ref(elements.untyped_storage())
    return storage, torch_private.version_of(gradient), torch_private.version_of(elements)


def _sharded_modules(module: nn.Module) -> list[nn.Module]:
    kind = loaded_class(_FSDP, "FSDPModule")
    return [each for each in module.modules() if isinstance(each, kind)] if kind else []


def _after_step(optimizer: Optimizer, *arguments: Any) -> None:
    global _steps_seen
    if not torch.compiler.is_compiling():  # tracing this would break the graph
        _steps_seen += 1
        note_as_used(optimizer)


register_optimizer_step_post_hook(_after_step)
