"""A module's own loading code: which tensors it gets to see, and which state dicts it would accept."""

import copy
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ckptkit.state import quantized, torch_private
from ckptkit.state.devices.memory import has_plain_storage
from ckptkit.state.devices.sharded import is_dtensor
from ckptkit.state.torch_private import METADATA
from ckptkit.state.wrappers import Unwrapped

# FSDP's and activation checkpointing's hooks only reshard or rename keys. bitsandbytes' only look at the scales.
_HARMLESS = ("torch.distributed.", f"{quantized.LIBRARY}.")
# These loaders only convert the keys of old versions.
_NORMS = ("torch.nn.modules.batchnorm", "torch.nn.modules.instancenorm")


class LoadingCode:
    """Where a module has loaders or hooks of its own. Tensors that none of them sees can be filled in place."""

    def __init__(self, module: nn.Module, names: Unwrapped) -> None:
        self._names = names
        has_own_loader = getattr(module.load_state_dict, "__func__", None) is not nn.Module.load_state_dict
        self.prefixes = {""} if has_own_loader or torch.__future__.get_swap_module_params_on_conversion() else set()
        self.may_convert_keys = self.must_run = bool(self.prefixes)
        """Whether it may accept other keys; and whether it has work to do even if every tensor is filled in place."""
        for prefix, child in module.named_modules(remove_duplicate=False):
            self.must_run = self.must_run or torch_private.has_load_post_hooks(child)
            for home in _homes_of_loaders(child):
                self.may_convert_keys = self.may_convert_keys or not home.startswith(_HARMLESS)
                self.must_run = self.must_run or not home.startswith(_NORMS)
                if not home.startswith(_HARMLESS + _NORMS):
                    self.prefixes.add(names.prefix(prefix))

    def is_unobserved(self, key: str, value: Any) -> bool:
        """Whether no loading code sees this tensor, so that it can be filled in place.

        It is also false if `value`, from state_dict(), is a copy and not the module's own memory.
        """
        owner, name = self._names.owner(key), key.rpartition(".")[2]
        above = accumulate(self._names.key(key).split(".")[:-1], "{}.{}".format)
        if owner is None or (self.prefixes and not self.prefixes.isdisjoint(["", *above])):
            return False
        own: Any = torch_private.own_parameters(owner).get(name, torch_private.own_buffers(owner).get(name))
        if is_dtensor(own) and is_dtensor(value):
            own, value = torch_private.local_tensor(own), torch_private.local_tensor(value)
        elif type(own) not in (Tensor, nn.Parameter) and quantized.is_packed(own):
            own = own.data
        return has_plain_storage(own) and has_plain_storage(value) and _view_of(own) == _view_of(value)

    def resizes_itself(self, key: str) -> bool:
        """Observers and the like fit their buffers to what they are given, in loading code of their own."""
        owner = self._names.owner(key)
        if owner is None or key.rpartition(".")[2] in torch_private.own_parameters(owner):
            return False
        return not all(each.startswith(_HARMLESS + _NORMS) for each in _homes_of_loaders(owner))


class Trial(NamedTuple):
    missing: list[str]
    unexpected: list[str]
    has_loaded: bool
    moved: dict[str, str]
    """For each saved tensor that a parameter takes unchanged, that parameter's key."""


class NeedsValuesError(Exception):
    """A module's loading code has asked a stand-in for its values."""


def try_loading(module: nn.Module, saved: Mapping[str, Any]) -> Trial | None:
    """Load into a copy of the module that has no memory, so that its hooks can convert the keys. None if that fails."""
    tensors = [each for child in module.modules() for each in vars(child).values() if isinstance(each, Tensor)]
    originals = [*module.parameters(), *module.buffers(), *tensors]
    if any(is_dtensor(each) or is_lazy(each) for each in originals):
        return None
    hollow = {id(each): torch.empty(each.shape, dtype=each.dtype, device="meta") for each in originals}
    hollow |= {id(each): nn.Parameter(hollow[id(each)], requires_grad=False) for each in module.parameters()}
    saved_keys, moved = {id(value): key for key, value in saved.items()}, {}

    def note_moves(child: nn.Module, state: Mapping[str, Any], prefix: str, *others: Any) -> None:
        for key in (prefix + name for name in torch_private.own_parameters(child)):
            if key not in saved and key in state and id(state[key]) in saved_keys:
                moved[saved_keys[id(state[key])]] = key

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a copy onto the meta device does nothing
            twin = copy.deepcopy(module, hollow)
            for child in twin.modules():
                child.register_load_state_dict_pre_hook(note_moves)
            keys = twin.load_state_dict(as_state_dict(saved), strict=False)
    except Exception as error:  # the module's own code may raise anything, and plain matching then says what differs
        if "meta" in str(error).lower() and any(isinstance(each, Tensor) and each.is_meta for each in saved.values()):
            raise NeedsValuesError from error
        return None
    missing, unexpected = (list(keys.missing_keys), list(keys.unexpected_keys)) if keys else ([], [])
    return Trial(missing, unexpected, not set(missing).issuperset(twin.state_dict()), moved)


def as_state_dict(saved: Mapping[str, Any]) -> Any:
    """A copy that a loader may change."""
    state: Any = OrderedDict(saved)
    if hasattr(saved, METADATA):
        setattr(state, METADATA, copy.deepcopy(getattr(saved, METADATA)))
    return state


def _homes_of_loaders(module: nn.Module) -> list[str]:
    return [getattr(each, "__module__", None) or "" for each in torch_private.module_loaders(module)]


def _view_of(tensor: Tensor) -> Any:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
