"""Slips in a script or a notebook that `steps` warns of. Each would make the run differ from what its steps say."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ckptkit import torch_private
from ckptkit.catalog.records import Checkpoint
from ckptkit.errors import abbreviate
from ckptkit.state.identity import Identity, weights_names
from ckptkit.state.walk import leaves, show
from ckptkit.tensors import fingerprints
from ckptkit.tensors.memory import has_plain_storage
from ckptkit.tensors.sharded import is_dtensor

State = Mapping[str, Any]

_KEYS_OF_STATE_DICTS = (
    {"state", "param_groups"},
    {"last_epoch", "_last_lr"},
    {"scale", "_growth_tracker"},
    {"seed", "epoch", "batches"},
)
"""Of an optimizer, a scheduler, a scaler and a ResumableLoader. A module's shares the module's memory, and works."""
_SAMPLED_PARAMETERS = 16


class StateDictCopies:
    """The entries of a loop's state that are an object's `state_dict()` as it was before the first step."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._copies = {
            name: (value, dict(value))
            for name, value in state.items()
            if type(value) is dict and any(keys <= value.keys() for keys in _KEYS_OF_STATE_DICTS)
        }

    def never_renewed(self) -> str | None:
        """A warning at the first save, unless the script has replaced or updated each of them."""
        copies, self._copies = self._copies, {}
        stale = [
            show((name,))
            for name, (value, items) in copies.items()
            if self._state.get(name) is value and all(value.get(key) is item for key, item in items.items())
        ]
        return (
            f"{abbreviate(stale)}: a state_dict() is a copy, so it is saved as it was before the loop, and a restore "
            "does not reach its object. Put the object itself in the state."
            if stale
            else None
        )


class BetweenLoops:
    """How a manager's last loop left its objects, to compare with what the next loop is given."""

    def __init__(self, weights_entry: str | None) -> None:
        self._weights_entry = weights_entry
        self._step, self._is_saved = 0, False
        self._weights: list[Identity] = []
        self._optimizers: list[Identity] = []
        self._digests: dict[str, str] = {}

    def note_end(self, state: State, step: int, *, is_saved: bool) -> None:
        self._step, self._is_saved = step, is_saved
        self._weights = [Identity(state[name]) for name in weights_names(state, self._weights_entry)]
        own = {id(each) for each in _parameters(state)}
        self._optimizers = [Identity(each) for _, each in _optimizers(state) if own & _trained_by(each)]
        self._digests = self._sample(state) if is_saved else {}

    def note_restore(self) -> None:
        self._digests = {}

    def changed_weights(self, state: State, checkpoint: Checkpoint | None) -> str | None:
        """A warning if the loop goes on from the last one's end, with weights that were changed in place since."""
        before, self._digests = self._digests, {}
        if not (before and checkpoint and checkpoint.step == self._step):
            return None
        if all(before.get(name, digest) == digest for name, digest in self._sample(state).items()):
            return None
        return (
            f"the weights were changed since steps() saved step {self._step}, and it goes on with them as they are. To "
            "go on with the trained ones, call restore(state) first."
        )

    def unsaved_training(self, state: State) -> str | None:
        """A warning if a loop starts at step 1 with the weights that the last one trained and left without a save."""
        is_same = any(each.is_found_in(value) for each in self._weights for value in state.values())
        if self._is_saved or self._step < 2 or not is_same:
            return None
        return (
            f"an earlier steps() was left in step {self._step} before any save, so this one starts at step 1 with "
            "weights that are already trained. Build them anew, or end a loop with request_stop(), which saves."
        )

    def stale_optimizer(self, state: State) -> str | None:
        """A warning if an optimizer trained the last loop's modules, and has no parameter of this one's."""
        known = [pair for pair in _optimizers(state) if any(each.is_found_in(pair[1]) for each in self._optimizers)]
        own = {id(each) for each in _parameters(state)} if known else set()
        if not (stale := [where for where, each in known if own and not own & _trained_by(each)]):
            return None
        return f"{abbreviate(stale)} still belongs to an earlier model, and will not train this one: build it anew too."

    def _sample(self, state: State) -> dict[str, str]:
        """Digests of some parameters, by their identity, which is the same whatever wraps them."""
        found = _parameters({name: state[name] for name in weights_names(state, self._weights_entry)})
        local = {
            str(id(each)): torch_private.local_tensor(each) if is_dtensor(each) else each.detach()
            for each in found[:: len(found) // _SAMPLED_PARAMETERS + 1]
        }
        return fingerprints.sampled({name: each for name, each in local.items() if has_plain_storage(each)})


def _parameters(state: State) -> list[Tensor]:
    modules = (leaf for _, leaf in leaves(state) if isinstance(leaf, nn.Module))
    return [each for module in modules for each in module.parameters() if each.requires_grad and not is_lazy(each)]


def _optimizers(state: State) -> list[tuple[str, Optimizer]]:
    return [(show(path), leaf) for path, leaf in leaves(state) if isinstance(leaf, Optimizer)]


def _trained_by(optimizer: Optimizer) -> set[int]:
    return {id(each) for group in optimizer.param_groups for each in group["params"]}
