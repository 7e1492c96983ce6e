"""Saving the entries of another tool's checkpoint as a checkpoint of a run."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from ckptkit.engine.saving import protocol
from ckptkit.engine.saving.frozen import FrozenKeeper
from ckptkit.errors import DirectoryInUseError, UnsupportedStateError, abbreviate, warn
from ckptkit.ranks import Collective
from ckptkit.readers.tools.lazy_tree import children_of
from ckptkit.readers.tools.saved_weights import USUAL_KEYS, is_extra_state
from ckptkit.run.directory import Run
from ckptkit.run.order import Order
from ckptkit.run.place import Place
from ckptkit.run.places import Places
from ckptkit.run.records import Checkpoint, is_usable
from ckptkit.run.writer import RunWriter
from ckptkit.state.capture import Captured, capture
from ckptkit.state.wrappers import guess_plain_keys
from ckptkit.storage.progress import Meter


def rearranged(state: dict[str, Any], renames: Mapping[str, str], drops: Collection[str]) -> dict[str, Any]:
    for name in renames:
        state = _with_item_as_entry(state, name)
    _require_entries(state, *renames, *drops)
    kept = [(renames.get(name, name), value) for name, value in state.items() if name not in drops]
    if len(dict(kept)) < len(kept):
        raise ValueError("--rename would give two entries the same name")
    return dict(kept)


def _with_item_as_entry(state: dict[str, Any], name: str) -> dict[str, Any]:
    """Make "optimizer_states.0" an entry, if it names an item of one. An entry that had no other item goes."""
    outer, _, inner = name.rpartition(".")
    items = {str(key): value for key, value in children_of(state.get(outer)).items()}
    if name in state or inner not in items:
        return state
    return {key: value for key, value in state.items() if key != outer or len(items) > 1} | {name: items[inner]}


def save_into(
    run: Run,
    step: int,
    state: dict[str, Any],
    weights_entry: str | None,
    meter: Meter,
    bind: Callable[[Captured], None],
) -> Checkpoint:
    """Save the state without pruning, and without generators, since this process's are not the run's.

    `bind` gives the captured tensors their values: see `ForeignState`.
    """
    if weights_entry is not None:
        _require_entries(state, weights_entry)
    weights_entry = weights_entry or next((name for name in USUAL_KEYS if name in state), None)
    if weights_entry is None:
        warn("no entry looks like the weights, so there is no model.safetensors: name one with --weights")
    elif isinstance(state[weights_entry], dict) and _is_state_dict(state[weights_entry]):
        state = {**state, weights_entry: _unwrapped(state[weights_entry])}
    writer = RunWriter(Places(Place(run)), prunes=False)
    try:
        if (
            newest := next((each.checkpoint for each in Order.of(run) if is_usable(each)), None)
        ) and step <= newest.step:
            raise DirectoryInUseError(
                f"{run.path} has already reached step {newest.step}: import into another directory"
            )
        with Collective() as call:
            captured = capture(state, weights_entry, weights_only=False, alone=True, is_live=False)
            bind(captured)
            save = protocol.plan_save(call, step, captured, writer, FrozenKeeper(writer))
            saved = protocol.write_and_commit(save, writer, protocol.Remarks(), meter)
    except UnsupportedStateError as error:
        raise UnsupportedStateError(f"{str(error).partition('. ')[0]}. Leave its entry out with --drop.") from None
    finally:
        writer.lock.close()
    for message in saved.warnings:
        warn(message)
    return saved.checkpoint


def _require_entries(state: dict[str, Any], *names: str) -> None:
    for name in names:
        if name not in state:
            raise ValueError(f"the file has no entry {name!r} (it has: {abbreviate(list(state), 20)})")


def _unwrapped(state: dict[str, Any]) -> dict[str, Any]:
    plain = guess_plain_keys(list(state))
    if all(key == name for key, name in plain.items()):
        return state
    # Without `_metadata`, whose prefixes would no longer fit; a restore then takes the live module's.
    return OrderedDict((plain[key], value) for key, value in state.items())


def _is_state_dict(entry: dict[Any, Any]) -> bool:
    values = [value for key, value in entry.items() if not is_extra_state(key)]
    return all(type(key) is str for key in entry) and (hasattr(entry, "_metadata") or all(map(torch.is_tensor, values)))
