"""bitsandbytes' layers, whose `state_dict()` has scales that their own `load_state_dict` refuses."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ckptkit.state.libraries import is_instance
from ckptkit.state.wrappers import Unwrapped

LIBRARY = "bitsandbytes"

_MODULES = "bitsandbytes.nn.modules"
_SCALES_OF_8_BITS = ("SCB", "weight_format")


class QuantizedLayer(NamedTuple):
    module: nn.Module
    prefix: str
    """What its keys start with, wrappers aside."""

    @property
    def weight_key(self) -> str:
        return f"{self.prefix}weight"

    def scales_among(self, keys: Iterable[str]) -> list[str]:
        """The keys without which its weight's bytes mean nothing."""
        plain = [self.prefix + name for name in _SCALES_OF_8_BITS]
        return [key for key in keys if key in plain or key.startswith(f"{self.weight_key}.")]

    def load_scales(self, live: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
        weight: Any = self.module.weight
        if all(saved[key].shape == each.shape and torch.equal(saved[key], each.cpu()) for key, each in live.items()):
            return
        if is_instance(weight, _MODULES, "Int8Params"):
            live[f"{self.prefix}SCB"].copy_(saved[f"{self.prefix}SCB"])
            return
        stats = {key.removeprefix(f"{self.weight_key}."): value for key, value in saved.items()}
        state = sys.modules["bitsandbytes.functional"].QuantState.from_dict(stats, weight.device)
        weight.quant_state, weight.blocksize = state, state.blocksize
        self.module.quant_state = state


def is_packed(parameter: Any) -> bool:
    """Whether it is one of bitsandbytes' weights. Their bytes may look like any dtype's, NaN included."""
    return is_instance(parameter, _MODULES, "Params4bit") or is_instance(parameter, _MODULES, "Int8Params")


def layers_of(module: nn.Module, names: Unwrapped) -> list[QuantizedLayer]:
    if _MODULES not in sys.modules:
        return []
    weights = (key for key, parameter in names.parameters() if is_packed(parameter) and key.endswith("weight"))
    by_prefix = {names.prefix(prefix): child for prefix, child in module.named_modules(remove_duplicate=False)}
    return [QuantizedLayer(by_prefix[key.rpartition(".")[0]], key.removesuffix("weight")) for key in weights]


def scales_by_layer(layers: list[QuantizedLayer], keys: Iterable[str]) -> dict[str, list[str]]:
    """For each layer's weight key, its scales among `keys`."""
    near: dict[str, list[str]] = {layer.prefix: [] for layer in layers}
    for key in keys if layers else ():
        prefix = key[: key.rfind(".weight.") + 1] if "weight." in key else key[: key.rfind(".") + 1]
        near.get(prefix, []).append(key)
    return {layer.weight_key: layer.scales_among(near[layer.prefix]) for layer in layers}
