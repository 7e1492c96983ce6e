"""Finding a model's weights in the tree of any checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from ckptkit.errors import StateMismatchError, UnsupportedStateError, abbreviate
from ckptkit.readers.tools.lazy_tree import Opaque, OpaqueModule, Tree, children_of, is_tensor
from ckptkit.run.contents import Contents
from ckptkit.run.formats.tree import Node
from ckptkit.run.records import Committed

USUAL_KEYS = ("model", "state_dict", "model_state_dict")

_SUGGESTION_DEPTH = 3
_MAX_LOOKED_AT = 100


@dataclass(frozen=True)
class SavedWeights:
    """One model of the checkpoint at `path`. `state` is its state dict, whose tensors have not been read."""

    path: str
    state: Mapping[Any, Any]
    node: Node = None
    """The model as ckptkit encoded it, if ckptkit wrote it. `state/decode.py` builds its ties and extra state."""
    contents: Contents | None = None
    """The open files of a checkpoint of ckptkit's, from which each `OwnTensor` is read."""
    is_rank_specific: bool = False
    """The ranks had different weights under the same names, and these are one rank's."""
    warnings: list[str] = field(default_factory=list)
    checkpoint: Committed | None = None
    """The checkpoint of ckptkit's that they come from, whichever tool wrote their files."""


def pick_weights(tree: Tree, path: str, key: str | None = None) -> Mapping[Any, Any]:
    """The entry `key`, the usual entry of a training checkpoint, or the top level: whichever is a state dict.

    `key` has dots between the levels. The result may have some values that are no tensors. `path` is for messages.
    """
    if tree.why_no_weights:
        raise UnsupportedStateError(f"{path} {tree.why_no_weights}")
    if key is None and tree.weights is not None:
        return children_of(tree.weights)
    top = children_of(tree.root) if _is_mapping(tree.root) else {}
    candidates = [_entry(tree.root, key)] if key is not None else [top.get(name) for name in USUAL_KEYS]
    if state_dicts := list(filter(_is_state_dict, candidates)):
        return children_of(min(state_dicts, key=_has_strays))
    if key is None and _is_bare_state_dict(tree.root):
        return top
    found = f"the keys {abbreviate([repr(name)[:80] for name in top])}" if top else "no dict with entries"
    wrong = "not a model's weights" if key is None else f"and no weights under {key!r}"
    if not (others := _keys_of_weights(tree.root)):
        raise StateMismatchError(f"{path} holds {found}, {wrong}")
    raise StateMismatchError(
        f"{path} holds {found}, {wrong}. There are weights under {abbreviate(others)}: "
        "pick one with `export --key`, or with load_weights(entry=...)"
    )


def is_extra_state(key: Any) -> bool:
    """Whether a key of a state dict is the one for a module's get_extra_state(), which may hold anything."""
    return str(key).endswith("_extra_state")


def _entry(node: Any, key: str) -> Any:
    """The value under a dotted key, whose levels may have dots of their own. None if there is none."""
    by_text = {str(name): child for name, child in children_of(node).items()}
    if key in by_text:
        return by_text[key]
    first = next((key[:end] for end, character in enumerate(key) if character == "." and key[:end] in by_text), None)
    return None if first is None else _entry(by_text[first], key[len(first) + 1 :])


def _is_mapping(node: Any) -> bool:
    return isinstance(node, dict | Opaque) and not is_tensor(node)


def _is_state_dict(node: Any) -> bool:
    """Whether an entry that should hold weights does. A few stray values beside the tensors do not matter."""
    if isinstance(node, OpaqueModule) or hasattr(node, "_metadata"):
        return True
    values = [value for key, value in children_of(node).items() if not is_extra_state(key)] if _is_mapping(node) else []
    return sum(map(is_tensor, values)) >= max(1, sum(map(_has_tensors_at_top, values)))


def _has_strays(node: Any) -> bool:
    """Whether a state dict has values that are no tensors, and that its module may not have put there."""
    others = (key for key, value in children_of(node).items() if not is_tensor(value))
    return not hasattr(node, "_metadata") and not all(map(is_extra_state, others))


def _is_bare_state_dict(root: Any) -> bool:
    """Tell a state dict from a training checkpoint that happens to have a tensor, such as its loss, at the top."""
    if not _is_state_dict(root):
        return False
    items = [(str(key), value) for key, value in children_of(root).items() if not is_extra_state(key)]
    if not _has_strays(root) or any("." in key and is_tensor(value) for key, value in items):
        return True
    has_array = any(is_tensor(value) and value.shape != () for _, value in items)
    return has_array and not _keys_of_weights(root)


def _has_tensors_at_top(node: Any) -> bool:
    return _is_mapping(node) and any(map(is_tensor, islice(children_of(node).values(), _MAX_LOOKED_AT)))


def _keys_of_weights(root: Any) -> list[str]:
    """The keys of the first few levels under which there are state dicts, leaving out optimizers' state."""
    found, level = [], [("", root)]
    for _ in range(_SUGGESTION_DEPTH):
        below = (
            (f"{prefix}{str(key)[:80]}", child)
            for prefix, node in level
            for key, child in islice(children_of(node).items(), _MAX_LOOKED_AT)
            if isinstance(child, dict | list | tuple | Opaque) and not is_tensor(child)
        )
        level = []
        for key, child in islice(below, _MAX_LOOKED_AT):
            if _has_tensors_at_top(child):
                found.append(key)
            elif not (isinstance(child, dict) and "param_groups" in child):
                level.append((f"{key}.", child))
    return found
