"""A torch.save file as a checkpoint of a run."""

import pickle
from argparse import Namespace
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from ckptkit import dropin, weights
from ckptkit.catalog.records import Checkpoint, is_usable
from ckptkit.catalog.run import Run
from ckptkit.catalog.writer import RunWriter
from ckptkit.errors import DirectoryInUseError, StateMismatchError, UnsupportedStateError, abbreviate, warn
from ckptkit.progress import Meter
from ckptkit.ranks import Collective
from ckptkit.saving import protocol
from ckptkit.saving.frozen import FrozenKeeper
from ckptkit.state import restricted
from ckptkit.state.capture import capture, check_state
from ckptkit.state.wrappers import guess_plain_keys
from ckptkit.storage import Storage


def read_state(storage: Storage, path: str, *, trust: bool) -> dict[str, Any]:
    """A bare state dict becomes the entry "model"."""
    try:
        with torch.serialization.safe_globals(_harmless_globals()):
            loaded = dropin.load_checked(storage, path, "cpu", weights_only=not trust)
    except pickle.UnpicklingError as error:
        raise UnsupportedStateError(
            f"{path} cannot be loaded safely ({restricted.cause(error)}). If you trust it to run code, pass --trust."
        ) from None
    except (ImportError, AttributeError) as error:
        raise UnsupportedStateError(f"{path} holds a class that cannot be found here ({error})") from None
    if not isinstance(loaded, Mapping):
        raise StateMismatchError(f"{path} holds a {type(loaded).__name__}, not a dict of entries")
    check_state(loaded)
    return {"model": loaded} if weights.is_state_dict(loaded) else dict(loaded)


def rearranged(state: dict[str, Any], renames: Mapping[str, str], drops: Collection[str]) -> dict[str, Any]:
    _require_entries(state, *renames, *drops)
    kept = [(renames.get(name, name), value) for name, value in state.items() if name not in drops]
    if len(dict(kept)) < len(kept):
        raise ValueError("--rename would give two entries the same name")
    return dict(kept)


def save_into(run: Run, step: int, state: dict[str, Any], weights_entry: str | None, meter: Meter) -> Checkpoint:
    """It prunes nothing, and stores no generators: this process's are not the run's."""
    if weights_entry is not None:
        _require_entries(state, weights_entry)
    weights_entry = weights_entry or next((name for name in weights.USUAL_KEYS if name in state), None)
    if weights_entry is None:
        warn("no entry looks like the weights, so there is no model.safetensors: name one with --weights")
    elif isinstance(state[weights_entry], dict) and weights.is_state_dict(state[weights_entry]):
        state = {**state, weights_entry: _unwrapped(state[weights_entry])}
    writer = RunWriter(run, (), prunes=False)
    try:
        if (
            newest := max((slot for slot, each in run.records().items() if is_usable(each)), default=None)
        ) and step <= newest.step:
            raise DirectoryInUseError(
                f"{run.path} has already reached step {newest.step}: import into another directory"
            )
        with Collective() as call:
            captured = capture(state, weights_entry, weights_only=False, alone=True, is_live=False)
            saved = protocol.write_and_commit(
                protocol.plan_save(call, step, captured, writer, FrozenKeeper(writer)),
                writer,
                protocol.Remarks(),
                meter,
            )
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


def _harmless_globals() -> list[Any]:
    """Plain data that training checkpoints often hold, and that torch's restricted loader does not know."""
    rebuilders = np.zeros(1).__reduce__()[0], np.float64(0).__reduce__()[0]
    older_names = [(function, f"numpy.core.multiarray.{function.__name__}") for function in rebuilders]  # type: ignore[union-attr]
    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefdFD"}
    return [Namespace, defaultdict, np.ndarray, np.dtype, *dtypes, *rebuilders, *older_names]
