"""Undoing the flattening by which torch.distributed.checkpoint turns a nested state into items with dotted names."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from ckptkit.errors import FormatError
from ckptkit.readers.tools.lazy_tree import SCALARS, LazyTensor, TreeKeys
from ckptkit.readers.tools.saved_weights import USUAL_KEYS

_MAX_GAP = 1000


class _Branch(dict[Any, Any]):
    """A level of the state, as opposed to an item whose value is a dict."""


def nested(items: Iterable[tuple[TreeKeys, Any]]) -> dict[Any, Any]:
    """The state whose leaves have these keys. TreeKeys are strings in a dict, and integers in a list."""
    root = _Branch()
    for keys, value in items:
        level = root
        for key in keys[:-1]:
            if type(level := level.setdefault(key, _Branch())) is not _Branch:
                raise FormatError(f"its metadata has both a value and a container under {str(key)[:99]!r}")
        level[keys[-1]] = value
    return {key: _finished(child) for key, child in root.items()}


def _finished(node: Any) -> Any:
    if type(node) is not _Branch:
        return node
    children = {key: _finished(child) for key, child in node.items()}
    if all(type(key) is int for key in children) and max(children) < min(len(children) + _MAX_GAP, 8 * len(children)):
        return [children.get(index, {}) for index in range(max(children) + 1)]  # an empty dict leaves no item
    return children


def weights_in(root: dict[Any, Any]) -> Any:
    """The model's weights, if they lie in one of the places that are usual only in this format. Otherwise None."""
    state = _unwrapped(root)
    if state is not root:
        return next(state[key] for key in USUAL_KEYS if isinstance(state.get(key), dict))
    return _loose_weights(root) or None


def as_live_state(root: dict[Any, Any]) -> dict[Any, Any]:
    """The entries as their objects' own state_dict() would give them, so that the objects can load them."""
    state = _unwrapped(root)
    if loose := _loose_weights(state):
        state = {"model": loose, **{key: value for key, value in state.items() if key not in loose}}
    return {key: value if key in USUAL_KEYS else _restored(value) for key, value in state.items()}


def _unwrapped(root: dict[Any, Any]) -> dict[Any, Any]:
    """The state without a single wrapper such as "app", in which torch's tutorial keeps the model and the optimizer."""

    def has_model(node: Any) -> bool:
        return isinstance(node, dict) and any(isinstance(node.get(key), dict) for key in USUAL_KEYS)

    wrappers = [key for key, value in root.items() if has_model(value)]
    if has_model(root) or len(wrappers) != 1 or not (root.keys() - wrappers).isdisjoint(root[wrappers[0]]):
        return root
    return {**root[wrappers[0]], **{key: value for key, value in root.items() if key not in wrappers}}


def _loose_weights(state: dict[Any, Any]) -> dict[Any, Any]:
    """The model's tensors, if they lie at the top level beside the other entries, as torchtitan saves them."""
    if any(key in state for key in USUAL_KEYS):
        return {}
    tensors = {key: value for key, value in state.items() if isinstance(value, LazyTensor)}
    return tensors if any("." in str(key) for key in tensors) else {}


def _restored(node: Any, name: Any = None) -> Any:
    if isinstance(node, list):
        return node if all(type(each) in SCALARS for each in node) else list(map(_restored, node))
    if type(node) is not dict or not node:
        return node
    if all(str(key).startswith(("state.", "param_groups.")) for key in node):
        node = _regrouped(node)
    if _is_optimizer(node):
        return _numbered(node)
    restored = {key: _restored(child, key) for key, child in node.items()}
    # The flattening turns every key into a string, and a scheduler would not find its milestones under those.
    if all(type(key) is str and key.isdecimal() and len(key) < 19 and key == str(int(key)) for key in restored):
        restored = {int(key): child for key, child in restored.items()}
        return Counter(restored) if name == "milestones" else restored
    return restored


def _is_optimizer(node: dict[Any, Any]) -> bool:
    groups = node.get("param_groups")
    return (
        type(node.get("state", {})) is dict
        and type(groups) is list
        and all(type(group) is dict and type(group.get("params")) is list for group in groups)
        and all(type(parameter) in (int, str) for group in groups for parameter in group["params"])
    )


def _numbered(optimizer: dict[Any, Any]) -> dict[Any, Any]:
    """An optimizer's state with its parameters numbered in order, whether they were saved by name or by number."""
    groups = optimizer["param_groups"]
    numbers = {str(name): index for index, name in enumerate(name for group in groups for name in group["params"])}
    return {
        **optimizer,
        "state": {numbers.get(key, key): value for key, value in optimizer.get("state", {}).items()},
        "param_groups": [{**group, "params": [numbers[str(name)] for name in group["params"]]} for group in groups],
    }


def _regrouped(flat: dict[Any, Any]) -> dict[Any, Any]:
    """An optimizer that was saved with flatten_optimizer_state_dict, which repeats the settings for each parameter."""
    parts: dict[str, dict[str, dict[str, Any]]] = {"state": {}, "param_groups": {}}
    for key, value in flat.items():
        part, _, rest = key.partition(".")
        parameter, _, name = rest.rpartition(".")
        parts[part].setdefault(parameter, {})[name] = value
    groups: list[dict[str, Any]] = []
    previous = None
    for parameter, settings in parts["param_groups"].items():
        # A setting that is a tensor, as a learning rate may be, is not read here and so cannot tell groups apart.
        plain = {name: value for name, value in settings.items() if not isinstance(value, LazyTensor)}
        if plain != previous:
            groups.append({**settings, "params": []})
        groups[-1]["params"].append(parameter)
        previous = plain
    return {"state": parts["state"], "param_groups": groups}
