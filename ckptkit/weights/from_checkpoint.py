"""One module of a checkpoint of ckptkit's, for `load_weights` and `export`."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor

from ckptkit.catalog import names
from ckptkit.catalog.checked import damage_in
from ckptkit.catalog.choice import choose, read_one
from ckptkit.catalog.contents import Contents
from ckptkit.catalog.records import Committed, inspect
from ckptkit.catalog.run import Run, is_checkpoint_directory
from ckptkit.errors import NoCheckpointError, abbreviate
from ckptkit.formats import tree
from ckptkit.formats.tree import Node
from ckptkit.progress import Meter
from ckptkit.restore.frozen import FrozenSource, drop_unsaved, open_source
from ckptkit.restore.generators import resizing_notes
from ckptkit.restore.protocol import Prepared
from ckptkit.restore.source import Source
from ckptkit.state.decode import Decoder
from ckptkit.storage import Storage
from ckptkit.weights.warm_start import Loaded, WarmStart


class OpenModule(NamedTuple):
    """A module's tree, with every rank's part of it, and where its tensors come from."""

    node: Node
    source: Source
    frozen: FrozenSource
    warnings: list[str]
    is_rank_specific: bool


def open_module(record: Committed, entry: str | None, opened: ExitStack) -> OpenModule:
    """The weights entry, or the one of this dotted name. Its files stay open in `opened`."""
    weights_entry = record.manifest.weights_entry
    is_in_weights = entry is None or (weights_entry is not None and f"{entry}.".startswith(f"{weights_entry}."))
    if is_in_weights:
        record.require_weights()
    contents = opened.enter_context(Contents(record, weights_only=is_in_weights and entry in (None, weights_entry)))
    with damage_in(names.state_tree(0)):
        tree.check(list(contents.entries.values()))
    wanted = entry or next(iter(contents.entries), "model")
    name = max((each for each in contents.entries if f"{wanted}.".startswith(f"{each}.")), key=len, default="")
    holders = [each for each, node in contents.entries.items() if _holds_weights(node)]
    contents.entries = {name: contents.entries.get(name)}
    warnings = drop_unsaved(contents)
    node = _descend(contents.entries[name], wanted[len(name) + 1 :])
    if entry is not None and not _holds_weights(node):
        there_are = abbreviate([repr(each) for each in holders], 20) or "none"
        raise NoCheckpointError(f"{record.path} has no weights under {entry!r} (it has some under: {there_are})")
    if name not in contents.merged:
        warnings += resizing_notes(record.manifest, 1, [name])
    return OpenModule(node, *open_source(contents, Meter(), opened), warnings, name in contents.rank_specific)


def read(storage: Storage, directory: str, request: WarmStart, opened: ExitStack) -> Loaded:
    """Read the weights of one checkpoint, or of the newest good one of a run."""

    def read_record(record: Committed) -> Loaded:
        opened.close()  # the last candidate's files
        module = open_module(record, request.entry, opened)
        node, source = select_keys(module.node, request, record.path), module.source
        if request.sharded_keys:
            decoder = Decoder(source.stand_ins(node), keep_objects=True)
            plan = request.plan(decoder.decode(node, (request.entry or "model",)), decoder, record.path)
            source.read_into(plan.fresh, later=plan.in_place)
            loaded = Loaded(
                None, request.finish(plan, record.path), Prepared(source, module.frozen, plan, record.path).apply
            )
        else:
            requests = source.allocate(node)
            source.read_into(requests, every_block=request.entry is None)
            loaded = load_tree(node, {each.name: each.target for each in requests}, request, record.path)
        loaded.warnings[:0], loaded.checkpoint = module.warnings, record.path
        return loaded

    if is_checkpoint_directory(storage, directory):
        choice = read_one(inspect(storage, directory), read_record)
    else:
        run = Run(storage, directory)
        if (newest := choose(run, read_record, weights=needs_only_weights(run, request.entry))) is None:
            raise NoCheckpointError(f"there is no checkpoint in {directory}")
        choice = newest
    choice.contents.warnings[:0] = choice.warnings
    return choice.contents


def needs_only_weights(run: Run, entry: str | None) -> bool:
    """Whether a weights-only checkpoint of the run has this entry."""
    newest = None if entry is None else run.newest()
    return not isinstance(newest, Committed) or f"{entry}.".startswith(f"{newest.manifest.weights_entry}.")


def load_tree(node: Node, tensors: Mapping[str, Tensor], request: WarmStart, path: str) -> Loaded:
    """Build the weights from a tree whose tensors have been read, and plan their way into the model."""
    label, decoder = (request.entry or "model",), Decoder(tensors, keep_objects=True)
    plain = Decoder(tensors).decode(node, label)
    saved = decoder.decode(node, label) if request.loads else None
    return request.load_whole(plain if isinstance(plain, dict) else dict(tensors), saved, decoder, path)


def select_keys(node: Node, request: WarmStart, path: str) -> Node:
    keys, about = _keys_of(node), node.get("about", {}) if type(node) is dict else {}
    selected = request.select(keys, path, about.get("averages"))
    return node if selected is keys else _with_keys(node, selected)


def _descend(node: Node, dotted: str) -> Node:
    """The value that a dotted name leads to, or the part of a module whose keys start with it, or None."""
    if not dotted:
        return node
    keys = _keys_of(node)
    if first := max((key for key in keys if f"{dotted}.".startswith(f"{key}.")), key=len, default=None):
        return _descend(keys[first], dotted[len(first) + 1 :])
    part = {key[len(dotted) + 1 :]: child for key, child in keys.items() if key.startswith(f"{dotted}.")}
    return _with_keys(node, part) if part else None


def _keys_of(node: Node) -> Mapping[str, Node]:
    if type(node) is list:
        return {str(index): child for index, child in enumerate(node)}
    if type(node) is not dict:
        return {}
    inner = node.get({"object": "state", "instance": "attributes"}.get(str(node.get("type")), ""))
    return _keys_of(inner) if inner is not None else node["map"] if type(node.get("map")) is dict else {}


def _with_keys(node: Node, keys: Mapping[str, Node]) -> Node:
    """A module's node with other keys.

    Without `_metadata`, whose prefixes would no longer fit. A load then takes the live module's.
    """
    state: Any = {"type": "OrderedDict", "map": dict(keys)}
    is_object = type(node) is dict and node.get("type") == "object"
    return {"type": "object", "about": {"kind": node["about"].get("kind")}, "state": state} if is_object else state


def _holds_weights(node: Node) -> bool:
    keys = _keys_of(node)
    return "param_groups" not in keys and any(tree.tensor_nodes(list(keys.values())))
