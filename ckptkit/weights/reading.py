"""Reading the tensors of an open checkpoint, and planning their way into a model."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from ckptkit.engine.restoring.frozen import open_source
from ckptkit.engine.restoring.protocol import Prepared
from ckptkit.errors import NoCheckpointError, UnsupportedStateError, abbreviate, warn
from ckptkit.readers import own_tree
from ckptkit.readers.tools.lazy_tree import LazyTensor, is_tensor, tensors_in
from ckptkit.readers.tools.saved_weights import SavedWeights, is_extra_state
from ckptkit.run.contents import Contents
from ckptkit.run.formats.tree import Node, tensor_nodes
from ckptkit.state.decode import Decoder
from ckptkit.state.devices.deferred import Deferrer
from ckptkit.state.devices.lazy import read_tensor
from ckptkit.state.wrappers import without_wrapper_names
from ckptkit.storage.progress import Meter
from ckptkit.weights.value_builder import NeedsCodeError, ValueBuilder
from ckptkit.weights.warm_start import Loaded, WarmStart

ReadTensors = Callable[[list[Any]], list[Tensor]]
"""Reads lazy tensors of one checkpoint, whole and on the CPU."""


def tensor_reader(contents: Contents | None, opened: ExitStack) -> ReadTensors:
    """The reader for a tree with these `contents`. Tensors of ckptkit's that share a block cost one read of it."""
    if contents is None:
        return lambda tensors: list(map(read_tensor, tensors))
    source = open_source(contents, Meter(), opened)[0]
    return lambda tensors: source.read([each.name for each in tensors])


def read_weights(saved: SavedWeights, request: WarmStart, opened: ExitStack) -> Loaded:
    """Read and check the wanted keys. The model is not changed until the result is applied."""
    if saved.node is not None:
        return _decode(saved, request, opened)
    weights = _build(request.select(saved.state, saved.path), saved.path, request)
    loaded = request.load_whole(weights, weights, Decoder({}), saved.path)
    loaded.weights = None if request.sharded_keys else weights
    return loaded


def _decode(saved: SavedWeights, request: WarmStart, opened: ExitStack) -> Loaded:
    """Read a model that ckptkit encoded, from its checkpoint or from a weights file that was copied out of one."""
    path, label, node = saved.path, (request.entry or "model",), _select_keys(saved.node, request, saved.path)
    if saved.contents is None:
        names = {each["name"] for each in tensor_nodes(node)}
        if absent := sorted(names - saved.state.keys()):
            raise NoCheckpointError(
                f"{path} is one of several weights files, and lacks {abbreviate(absent)}: "
                "pass its checkpoint's directory"
            )
        tensors = {name: read_tensor(each) for name, each in saved.state.items() if name in names}
    else:
        source, frozen = open_source(saved.contents, Meter(), opened)
        if request.sharded_keys:
            decoder = Decoder(source.stand_ins(node), keep_objects=True)
            plan = request.plan(decoder.decode(node, label), decoder, path)
            source.read_into(plan.fresh, later=plan.in_place)
            return Loaded(None, request.finish(plan, path), Prepared(source, frozen, plan, path, ExitStack()).apply)
        requests = source.allocate(node)
        source.read_into(requests, every_block=request.entry is None)
        tensors = {each.name: each.target for each in requests}
    plain, decoder = Decoder(tensors).decode(node, label), Decoder(tensors, keep_objects=True)
    for_matching = decoder.decode(node, label) if request.loads else None
    return request.load_whole(plain if isinstance(plain, dict) else tensors, for_matching, decoder, path)


def _select_keys(node: Node, request: WarmStart, path: str) -> Node:
    keys = own_tree.keys_of(node)
    selected = request.select(keys, path, (own_tree.about(node) or {}).get("averages"))
    return node if selected is keys else own_tree.with_keys(node, selected)


def _build(state: Mapping[Any, Any], path: str, request: WarmStart) -> dict[Any, Any]:
    """The tensors of another tool's state dict, and its other values that belong to the module.

    Stray values are left out.
    """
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
