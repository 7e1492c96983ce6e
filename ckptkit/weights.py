"""load_weights: only the weights, from wherever they are."""

import torch
from torch import Tensor, nn

from ckptkit.audit import Scope
from ckptkit.audit.ownership import own_directory
from ckptkit.audit.report import ADVICE
from ckptkit.catalog.choice import choose, read_one
from ckptkit.catalog.records import Checkpoint, Record
from ckptkit.catalog.run import Run, is_checkpoint_directory
from ckptkit.errors import CorruptCheckpointError, FormatError, NoCheckpointError, StateMismatchError, abbreviate, warn
from ckptkit.foreign_weights import ForeignWeights, read_weights
from ckptkit.formats import tree
from ckptkit.progress import Meter
from ckptkit.ranks import Collective
from ckptkit.snapshot.apply import resizing_notes
from ckptkit.snapshot.read import Contents, read_checkpoint, tensor_strides
from ckptkit.state.decode import Decoder
from ckptkit.state.devices import Placer
from ckptkit.state.match import match
from ckptkit.state.walk import is_stateful
from ckptkit.storage import PathLike, Storage, StorageOptions, locate
from ckptkit.tensors import cuda
from ckptkit.tensors.read import Parts


def load_weights(
    source: PathLike | Checkpoint,
    model: nn.Module | None = None,
    *,
    strict: bool = True,
    storage_options: StorageOptions = None,
) -> dict[str, Tensor]:
    """The weights of a run's newest good checkpoint, of one checkpoint, or of any tool's file or folder, on the CPU.

    With `model`, they are also loaded into it, once they are known to fit. `strict` is as in `restore`.
    """
    if model is not None and not is_stateful(model):
        raise TypeError(f"model must have load_state_dict(), and a {type(model).__name__} does not")
    storage, path = locate(source.path if isinstance(source, Checkpoint) else source, storage_options)
    with torch.inference_mode(False):
        found = _read(storage, path, model)
        if isinstance(found, Contents):
            decoder = Decoder(found.tensors, keep_objects=True)
            entry, saved = next(iter(found.decode(decoder).items()), ("model", {}))
            placer = Placer(decoder.saved_devices, found.parts)
            plain = found.decode(Decoder(found.tensors)).get(entry)
            weights = plain if isinstance(plain, dict) else found.tensors
        else:
            entry, saved, placer, weights = "model", found, Placer({}, Parts()), found
        if model is not None:
            plan = match({entry: model}, {entry: saved}, placer, strict, entry)
            plan.check(path)
            for message in plan.warnings(path, conversions=False):
                warn(message)
            with cuda.pinned_uploads():
                plan.apply()
    return weights


def _read(storage: Storage, path: str, model: nn.Module | None) -> Contents | dict[str, Tensor]:
    with Scope(storage).session(loading=True) as session:
        place = session.place(path)
        if (directory := own_directory(place)) is None:
            found = read_weights(place, None if model is None else model.state_dict)
            return _with_own_tree(found) if tree.WEIGHTS_TREE_KEY in found.metadata else found.weights
    if directory != path and storage.split(storage.resolve(path))[1].startswith("state"):
        raise StateMismatchError(f"{path} holds a checkpoint's other state, not its weights: pass {directory}")
    return _read_directory(storage, directory)


def _read_directory(storage: Storage, path: str) -> Contents:
    def read(record: Record) -> Contents:
        record.require_weights()
        return read_checkpoint(storage, record, Collective(), Meter(), weights_only=True)

    if is_checkpoint_directory(storage, path):
        choice = read_one(storage, path, read)
    elif (newest := choose(Run(storage, path), read, weights=True)) is not None:
        choice = newest
    else:
        raise NoCheckpointError(f"there is no checkpoint in {path}")
    assert choice.record.manifest is not None
    for message in choice.warnings + resizing_notes(choice.record.manifest, 1, list(choice.contents.entries)):
        warn(message)
    return choice.contents


def _with_own_tree(found: ForeignWeights) -> Contents:
    """A weights file that was copied out of a checkpoint. The tree in its metadata has its ties and extra state."""
    try:
        entries = tree.weights_tree(found.metadata)
        absent = sorted(tensor_strides(list(entries.values())).keys() - found.weights.keys())
    except FormatError as error:
        raise CorruptCheckpointError(f"{found.path} is damaged ({error}). {ADVICE}") from None
    if absent:
        raise NoCheckpointError(f"{found.path} is one of several weights files, and lacks {abbreviate(absent)}")
    return Contents(entries, found.weights)
