"""A live state as trees and named tensors, ready to be written. Nothing is copied or changed."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ckptkit.formats.tree import WEIGHTS_NODE, Document, Node
from ckptkit.state import modules, optimizers, rng
from ckptkit.state.encode import Encoder
from ckptkit.state.walk import Path, is_stateful

RNG_PATH = ("$rng",)


@dataclass
class Part:
    """The weights, or everything else. The rest may refer to the weights' tensors, never the reverse."""

    document: Document
    tensors: dict[str, Tensor]


@dataclass
class Captured:
    weights: Part | None
    rest: Part | None
    watched: set[str]
    with_nan: list[str]


def check_state(state: Any) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f'state must be a dict such as {{"model": model}}, not a {type(state).__name__}')
    for name in state:
        if type(name) is not str:
            raise TypeError(f"the names in a state must be strings, not {name!r}")


def capture(state: Mapping[str, Any], weights_entry: str | None, *, weights_only: bool) -> Captured:
    encoder = _ObjectEncoder(state).encoder
    weights = rest = None
    if weights_entry is not None and weights_entry in state:
        encoder.watching = encoder.in_weights = True
        node = encoder.encode(state[weights_entry], (weights_entry,))
        encoder.watching = encoder.in_weights = False
        weights = Part({"entries": {weights_entry: node}}, dict(encoder.tensors))
    if not weights_only:
        entries = {
            name: WEIGHTS_NODE if name == weights_entry else encoder.encode(value, (name,))
            for name, value in state.items()
        }
        document = {"entries": entries, "rng": encoder.encode(rng.capture_globals(), RNG_PATH)}
        rest = Part(document, dict(islice(encoder.tensors.items(), len(weights.tensors) if weights else 0, None)))
    return Captured(weights, rest, encoder.watched, encoder.with_nan)


class _ObjectEncoder:
    def __init__(self, state: Mapping[str, Any]) -> None:
        self.encoder = Encoder(self._encode)
        self._names = optimizers.ParameterNames(state)
        self._inside_object = False

    def _encode(self, value: Any, path: Path) -> Node | None:
        # An object inside another's state_dict() must come back as an object, not as its state.
        if self._inside_object or not is_stateful(value):
            return None
        encoder, state = self.encoder, value.state_dict()
        about: dict[str, Any] = {"class": type(value).__name__}
        was_watching, self._inside_object = encoder.watching, True
        if isinstance(value, nn.Module) and modules.has_named_keys(state):
            node, about = modules.encode_module(encoder, value, state, path), {"kind": "module"}
        elif isinstance(value, Optimizer) and optimizers.is_optimizer_state(state):
            node, about = optimizers.encode_optimizer(encoder, value, state, path, self._names)
            about["kind"] = "optimizer"
        else:
            node = encoder.encode(state, path)
        encoder.watching, self._inside_object = was_watching, False
        return {"type": "object", "about": about, "state": node}
