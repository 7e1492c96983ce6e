"""The part of `load_weights` that reads other tools' checkpoints."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from ckptkit.audit import opening
from ckptkit.errors import NoCheckpointError, UnsupportedStateError, abbreviate, warn
from ckptkit.foreign.interface import Format
from ckptkit.foreign.places import File, Folder
from ckptkit.foreign.tree import LazyTensor, is_tensor, tensors_in
from ckptkit.foreign.weights import is_extra_state
from ckptkit.formats import tree as own_tree
from ckptkit.state.decode import Decoder
from ckptkit.state.wrappers import without_wrapper_names
from ckptkit.tensors.deferred import Deferrer
from ckptkit.tensors.foreign_values import NeedsCodeError, ValueBuilder
from ckptkit.tensors.lazy import read_tensor
from ckptkit.weights.from_checkpoint import load_tree, select_keys
from ckptkit.weights.warm_start import Loaded, WarmStart


def read(place: File | Folder, request: WarmStart) -> Loaded:
    def read_found(found: Format) -> Loaded:
        path = found.place.path
        with opening.checked_weights(found, key) as (tree, state):
            if own_tree.WEIGHTS_TREE_KEY in tree.metadata:
                return _with_own_tree(state, tree.metadata, request, path)
            weights = _build(request.select(state, path), path, request)
            loaded = request.load_whole(weights, weights, Decoder({}), path)
        loaded.weights = None if request.sharded_keys else weights
        return loaded

    selected, key = opening.select(place, request.entry, weights=True)
    return opening.use_intact(selected, read_found)


def _with_own_tree(state: Mapping[Any, Any], metadata: Mapping[str, str], request: WarmStart, path: str) -> Loaded:
    """A weights file that was copied out of a checkpoint. The tree in its metadata has its ties and extra state."""
    node = select_keys(next(iter(own_tree.weights_tree(metadata).values()), None), request, path)
    names = {each["name"] for each in own_tree.tensor_nodes(node)}
    if absent := sorted(names - state.keys()):
        raise NoCheckpointError(
            f"{path} is one of several weights files, and lacks {abbreviate(absent)}: pass its checkpoint's directory"
        )
    return load_tree(node, {name: read_tensor(each) for name, each in state.items() if name in names}, request, path)


def _build(state: Mapping[Any, Any], path: str, request: WarmStart) -> dict[Any, Any]:
    """The tensors, and those other values that belong to the module. Stray values are left out."""
    deferrer, is_from_a_module = Deferrer(), hasattr(state, "_metadata")
    sliced = {
        node.identity
        for key, node in state.items()
        if isinstance(node, LazyTensor) and without_wrapper_names(str(key)) in request.sharded_keys
    }
    builder = ValueBuilder(lambda node: deferrer.defer(node) if node.identity in sliced else read_tensor(node))
    has_strays = not all(map(is_tensor, state.values()))
    wanted = set(map(without_wrapper_names, request.model_keys)) if has_strays else set()
    weights: dict[Any, Any] = OrderedDict() if isinstance(state, OrderedDict) else {}
    for key, node in state.items():
        is_needed = is_tensor(node) or without_wrapper_names(str(key)) in wanted
        if is_needed or is_extra_state(key) or (is_from_a_module and not request.loads):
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
