"""The part of `load_weights` that reads other tools' checkpoints."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from ckptkit.audit import opening
from ckptkit.errors import UnsupportedStateError, abbreviate, warn
from ckptkit.foreign.interface import Format
from ckptkit.foreign.places import File, Folder
from ckptkit.foreign.tree import is_tensor, tensors_in
from ckptkit.foreign.weights import is_extra_state
from ckptkit.state.wrappers import without_wrapper_names
from ckptkit.tensors.foreign_values import NeedsCodeError, ValueBuilder


class ForeignWeights(NamedTuple):
    """A state dict, the file or folder that it came from, and the metadata there if that is a safetensors file."""

    weights: dict[Any, Any]
    path: str
    metadata: Mapping[str, str]


def read_weights(place: File | Folder, model_keys: Callable[[], Collection[str]] | None) -> ForeignWeights:
    """The weights in a file or folder. `model_keys` gives the keys of the module that will load them."""

    def read(found: Format) -> ForeignWeights:
        with opening.checked_weights(found, key) as (tree, state):
            return ForeignWeights(_build(state, found.place.path, model_keys), found.place.path, tree.metadata)

    selected, key = opening.select(place, weights=True)
    return opening.use_intact(selected, read)


def _build(state: Mapping[Any, Any], path: str, model_keys: Callable[[], Collection[str]] | None) -> dict[Any, Any]:
    """The tensors, and those other values that belong to the module. Stray values are left out."""
    builder, is_from_a_module = ValueBuilder(), hasattr(state, "_metadata")
    # Only asked for when it matters, since the state_dict() of a sharded module may involve every rank.
    has_strays = model_keys is not None and not all(map(is_tensor, state.values()))
    wanted = {without_wrapper_names(str(key)) for key in model_keys()} if model_keys and has_strays else set()
    weights: dict[Any, Any] = OrderedDict() if isinstance(state, OrderedDict) else {}
    for key, node in state.items():
        is_needed = is_tensor(node) or without_wrapper_names(str(key)) in wanted
        if is_needed or is_extra_state(key) or (is_from_a_module and model_keys is None):
            try:
                weights[key] = builder.build(node)
            except NeedsCodeError as error:
                if is_needed:
                    raise UnsupportedStateError(
                        f"{key} in {path} cannot be loaded without running code ({error})"
                    ) from None
    if lost := [key for key, node in state.items() if key not in weights and any(tensors_in(node))]:
        warn(f"these entries among the weights in {path} are not tensors, and were left out: {abbreviate(lost)}")
    if is_from_a_module:
        vars(weights)["_metadata"] = builder.build(vars(state)["_metadata"])
    return weights
