"""Slips in a script that are certain to spoil its run, and that a loop therefore refuses."""

import weakref
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ckptkit.errors import StateMismatchError, UnsupportedStateError, abbreviate
from ckptkit.state.loaders import present_state
from ckptkit.state.walk import is_stateful, leaves, show

State = Mapping[str, Any]

_KEYS_OF_STATE_DICTS = (
    {"state", "param_groups"},
    {"last_epoch", "_last_lr"},
    {"scale", "_growth_tracker"},
    {"seed", "epoch", "batch", "batches"},
)
"""Keys that mark a `state_dict()` that goes stale. A module's does not, since it shares the module's memory."""


class StateDictCopies:
    """The entries of a loop's state that are an object's `state_dict()` as it was before the first step."""

    def __init__(self, state: State) -> None:
        self._state = state
        copies = {name: value for name, value in state.items() if _kind_of(value)}
        # Beside a live object of its kind, a copy is a snapshot that the script keeps on purpose.
        objects = [leaf for _, leaf in leaves(state) if is_stateful(leaf) and not isinstance(leaf, nn.Module)]
        live_kinds = [_kind_of(present_state(each)) for each in objects] if copies else []
        self._copies = {name: (each, dict(each)) for name, each in copies.items() if _kind_of(each) not in live_kinds}

    def refuse_stale(self) -> None:
        """Before a loop's first save: raise unless the script has replaced or updated each copy."""
        copies, self._copies = self._copies, {}
        stale = [
            show((name,))
            for name, (value, items) in copies.items()
            if all(value.get(key) is item for key, item in items.items()) and self._state.get(name) is value
        ]
        if stale:
            raise UnsupportedStateError(
                f"{abbreviate(stale)}: a state_dict() is a copy, so it would be saved as it was before the loop, and a "
                "restore would not reach its object. Put the object itself in the state."
            )


class KnownOptimizers:
    """The optimizers that had parameters of their state's modules when one of a manager's loops began."""

    def __init__(self) -> None:
        self._known: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()

    def refuse_stale(self, state: State) -> None:
        """Raise if such an optimizer has none of this state's parameters, as when only the model was built again."""
        found = list(leaves(state))
        own = {id(each) for _, leaf in found if isinstance(leaf, nn.Module) for each in leaf.parameters()}
        for path, optimizer in found if own else ():
            if not isinstance(optimizer, Optimizer):
                continue
            if any(id(each) in own for group in optimizer.param_groups for each in group["params"]):
                self._known[id(optimizer)] = optimizer
            elif id(optimizer) in self._known:
                raise StateMismatchError(
                    f"{show(path)} still belongs to an earlier model, and would not train this one: build it anew too"
                )


def _kind_of(value: Any) -> set[str] | None:
    return next((keys for keys in _KEYS_OF_STATE_DICTS if type(value) is dict and keys <= value.keys()), None)
