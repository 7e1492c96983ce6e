"""A live state as trees and named tensors, ready to be written. Nothing is copied or changed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer
from torch.optim.swa_utils import SWALR

from ckptkit.formats.tree import Node
from ckptkit.state import loaders, modules, optimizers, parallelism, rng
from ckptkit.state.encode import Encoder
from ckptkit.state.parameter_names import ParameterNames
from ckptkit.state.table import Spread, TensorEntry
from ckptkit.state.walk import Path, PerRank, is_stateful, show

RNG_PATH = ("$rng",)


class Partition(NamedTuple):
    """A ZeRO optimizer's state. `node` stays empty until every rank's `pairs` have been put together."""

    node: dict[str, Any]
    pairs: list[Node]
    held_here: list[bool]


@dataclass
class Captured:
    """`weights_entry` is None if the state has none."""

    is_full: bool = False
    entries: dict[str, Node] = field(default_factory=dict)
    weights_entry: str | None = None
    rng: Node | None = None
    accelerator_seed: str | None = None
    tensors: dict[str, TensorEntry] = field(default_factory=dict)
    partitions: dict[str, Partition] = field(default_factory=dict)
    with_nan: list[str] = field(default_factory=list)


def check_state(state: Any) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f'state must be a dict such as {{"model": model}}, not a {type(state).__name__}')
    for name in state:
        if type(name) is not str:
            raise TypeError(f"the names in a state must be strings, not {name!r}")


def capture(
    state: Mapping[str, Any], weights_entry: str | None, *, weights_only: bool, alone: bool, with_rng: bool = True
) -> Captured:
    objects = _ObjectEncoder(state, alone)
    encoder, table = objects.encoder, objects.encoder.table
    captured = Captured(
        not weights_only, tensors=table.listed, partitions=objects.partitions, with_nan=encoder.with_nan
    )
    # The weights first: the rest may refer to their tensors, and they must stand alone.
    if weights_entry is not None and weights_entry in state:
        table.scan_for_nan = table.in_weights = True
        captured.entries[weights_entry] = encoder.encode(state[weights_entry], (weights_entry,))
        table.scan_for_nan = table.in_weights = False
        captured.weights_entry = weights_entry
    if not weights_only:
        captured.entries = {
            name: captured.entries[name] if name == weights_entry else encoder.encode(value, (name,))
            for name, value in state.items()
        }
    if with_rng and not weights_only:
        table.spread = Spread.PER_RANK
        states = rng.capture_globals()
        captured.rng, captured.accelerator_seed = encoder.encode(states, RNG_PATH), rng.accelerator_seed(states)
    return captured


class _ObjectEncoder:
    def __init__(self, state: Mapping[str, Any], alone: bool) -> None:
        self.encoder = Encoder(self._encode, device_indices=alone)
        self.partitions: dict[str, Partition] = {}
        self._names = ParameterNames(state)
        self._inside_object = False

    def _encode(self, value: Any, path: Path) -> Node | None:
        loaders.refuse_bare(value, path)
        # An object inside another's state_dict() must come back as an object, not as its state.
        if self._inside_object or not (isinstance(value, PerRank) or is_stateful(value)):
            return None
        table = self.encoder.table
        outer = table.scan_for_nan, table.spread
        if isinstance(value, PerRank):
            table.spread = Spread.PER_RANK
            node = self.encoder.encode(value.obj, path)
        else:
            self._inside_object = True
            state, about = self._encode_state(value, path)
            self._inside_object = False
            node = {"type": "object", "about": about, "state": state}
        table.scan_for_nan, table.spread = outer
        return node

    def _encode_state(self, value: Any, path: Path) -> tuple[Node, dict[str, Any]]:
        parallelism.refuse_unsupported(value, path)
        if parallelism.is_zero(value):
            self.encoder.table.spread = Spread.SHARD
            state = parallelism.zero_state_dict(value)
            node, about = optimizers.encode_optimizer(self.encoder, value, state, path, self._names)
            own, node["map"]["state"] = node["map"]["state"], {"type": "dict", "pairs": []}
            partition = Partition(node["map"]["state"], own.get("pairs", []), parallelism.held_here(value))
            self.partitions[show(path)] = partition
            return node, about
        state = loaders.state_dict_of(value)
        if isinstance(value, nn.Module) and modules.has_named_keys(state):
            return modules.encode_module(self.encoder, value, state, path), {"kind": "module"}
        if isinstance(value, Optimizer) and optimizers.is_optimizer_state(state):
            return optimizers.encode_optimizer(self.encoder, value, state, path, self._names)
        if isinstance(value, SWALR):  # in torch 2.6 it holds a function, which the live one has too
            state = {key: each for key, each in state.items() if not callable(each)}
        return self.encoder.encode(state, path), {"class": type(value).__name__}
