"""Saving an nn.Module under unwrapped names."""

import math
import re
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim.swa_utils import AveragedModel

from ckptkit.errors import UnsupportedStateError, abbreviate
from ckptkit.run.formats.tree import Node
from ckptkit.state import quantized, torch_private
from ckptkit.state.devices.memory import has_plain_storage
from ckptkit.state.encode import Encoder
from ckptkit.state.table import Freezing, Spread
from ckptkit.state.torch_private import EXTRA_STATE, METADATA
from ckptkit.state.walk import Path, check_sharing, show
from ckptkit.state.wrappers import Unwrapped

# torch's, timm's and ema-pytorch's averaging wrappers, and the child in which they keep the model.
AVERAGING_CLASS = re.compile("EMA|Ema(?![a-z])")
_AVERAGED_CHILDREN = ("module", "ema_model", "ema")


def has_named_keys(state: Any) -> bool:
    """Whether a module's state is a mapping with string keys. A subclass's state_dict() may be anything."""
    return isinstance(state, Mapping) and all(isinstance(key, str) for key in state)


def encode_module(
    encoder: Encoder, module: nn.Module, state: Mapping[str, Any], path: Path, freezing: Freezing | None
) -> Node:
    names = Unwrapped(module)
    plain: Any = OrderedDict() if isinstance(state, OrderedDict) else {}
    plain.update((names.key(key), value) for key, value in state.items())
    if len(plain) != len(state):
        raise UnsupportedStateError(f"{show(path)} has a wrapper with keys of its own that its module has too")
    if isinstance(state, OrderedDict) and (metadata := getattr(state, METADATA, None)) is not None:
        # A wrapper comes before its module, so the module's entry wins.
        setattr(plain, METADATA, OrderedDict((names.prefix(prefix), about) for prefix, about in metadata.items()))
    parameters = dict(names.parameters())
    if hollow := [key for key, each in parameters.items() if _is_placeholder(each, plain.get(key))]:
        raise UnsupportedStateError(
            f"{show(path)} has ZeRO-3's placeholders for {abbreviate(hollow, 3)}, and its state_dict() gives no "
            "element of them. Let DeepSpeed save it: ckptkit.Files(engine.save_checkpoint, engine.load_checkpoint)."
        )
    # A hook may have renamed a parameter; it is still the same memory.
    addresses = set(map(address_of, parameters.values())) - {0} if parameters.keys() - plain.keys() else set()
    table, outer = encoder.table, encoder.table.spread
    scales = quantized.scales_by_layer(quantized.layers_of(module, names), plain)
    frozen = {key for key, parameter in parameters.items() if not parameter.requires_grad} if freezing else set()
    frozen.update(key for weight_key, keys in scales.items() if weight_key in frozen for key in keys)

    def encode_value(key: str, value: Any) -> Node:
        is_parameter = key in parameters or (bool(addresses) and address_of(value) in addresses)
        other = Spread.UNKNOWN if key.endswith(EXTRA_STATE) else Spread.BUFFER
        table.treat_as(Spread.REPLICATED if is_parameter else other, outer)
        table.scan_for_nan = is_parameter and key not in scales
        table.freezing = (freezing, len(path)) if freezing and key in frozen else None
        if not isinstance(value, Tensor):
            check_sharing(value, (*path, key))
        node = encoder.encode(value, (*path, key))
        table.freezing = None
        return node

    return encoder.mapping(plain, path, encode_value)


def _is_placeholder(parameter: Tensor, saved: Any) -> bool:
    is_cut_up = math.prod(getattr(parameter, "ds_shape", (0,))) > 0
    return is_cut_up and isinstance(saved, Tensor) and not saved.numel()


def modules_in(found: Iterable[tuple[Path, Any]]) -> Iterator[tuple[str, nn.Module]]:
    """Each module at or below these leaves of a state, under its entry's name and its unwrapped path.

    A wrapper has the name of the module inside it, and comes first.
    """
    for path, leaf in found:
        if isinstance(leaf, nn.Module):
            entry, names = ".".join(map(str, path)), Unwrapped(leaf)
            for prefix, module in leaf.named_modules():
                yield f"{entry}.{plain}" if (plain := names.prefix(prefix)) else entry, module


def about_module(module: nn.Module) -> dict[str, Any]:
    """What a reader needs to know of a module beside its state."""
    inner = Unwrapped(module).inner
    is_average = isinstance(inner, AveragedModel) or AVERAGING_CLASS.search(type(inner).__name__)
    children = torch_private.child_modules(inner)
    child = next((name for name in _AVERAGED_CHILDREN if is_average and name in children), None)
    return {"kind": "module"} | ({"averages": child} if child else {})


def saves_no_parameter(module: nn.Module, state: Any) -> bool:
    """Whether a module has parameters, and its state has no element of them, as with ZeRO-3's placeholders."""
    if not isinstance(state, Mapping):
        return False
    if (first := address_of(next(module.parameters(), None))) and first in map(address_of, state.values()):
        return False  # the usual case, which needs no look at the others
    parameters = list(module.parameters())
    if not parameters or any(map(is_lazy, parameters)):
        return False
    names = Unwrapped(module)
    buffers = {names.key(key) for key, _ in module.named_buffers(remove_duplicate=False)}
    # A module of buffers may have one empty parameter, only to learn its device.
    if buffers and not any(each.numel() or hasattr(each, "ds_shape") for each in parameters):
        return False
    others = (value for key, value in state.items() if names.key(str(key)) not in buffers)
    return all(isinstance(value, Tensor) and not value.numel() for value in others)


def address_of(value: Any) -> int:
    """Where an ordinary tensor's elements start. 0 for anything else."""
    return int(value.data_ptr()) if has_plain_storage(value) and value.numel() else 0
