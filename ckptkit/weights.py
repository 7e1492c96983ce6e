"""load_weights: only the weights, from wherever they are."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ckptkit import dropin
from ckptkit.audit.torch_files import is_safetensors
from ckptkit.catalog.choice import choose, read_one
from ckptkit.catalog.records import Checkpoint, Record
from ckptkit.catalog.run import Run, is_checkpoint_directory, owning_checkpoint
from ckptkit.errors import CorruptCheckpointError, FormatError, NoCheckpointError, StateMismatchError, some, warn
from ckptkit.formats import tree
from ckptkit.progress import Meter
from ckptkit.ranks import Call
from ckptkit.snapshot.apply import resizing_notes
from ckptkit.snapshot.read import Contents, read_checkpoint, tensor_strides, weights_tree
from ckptkit.state.decode import Decoder
from ckptkit.state.devices import Placer
from ckptkit.state.match import match
from ckptkit.state.walk import is_stateful
from ckptkit.storage import PathLike, Storage, StorageOptions, locate
from ckptkit.tensors import cuda
from ckptkit.tensors.plain_files import read_safetensors
from ckptkit.tensors.read import Parts

_USUAL_KEYS = ("model", "state_dict", "model_state_dict")


def load_weights(
    source: PathLike | Checkpoint,
    model: nn.Module | None = None,
    *,
    strict: bool = True,
    storage_options: StorageOptions = None,
) -> dict[str, Tensor]:
    """The weights of a run's newest good checkpoint, of one checkpoint, or of a file; on the CPU.

    With `model`, they are also loaded into it, once they are known to fit. `strict` is as in `restore`.
    """
    if model is not None and not is_stateful(model):
        raise TypeError(f"model must have load_state_dict(), and a {type(model).__name__} does not")
    storage, path = locate(source.path if isinstance(source, Checkpoint) else source, storage_options)
    with torch.inference_mode(False):
        found = _read_directory(storage, path) if storage.stat(path).is_dir else _read_file(storage, path)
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


def _read_directory(storage: Storage, path: str) -> Contents:
    def read(record: Record) -> Contents:
        if not any(file.role == "weights" for file in record.files):
            raise NoCheckpointError(f"{record.path} was saved without a weights entry")
        return read_checkpoint(storage, record, Call(), Meter(), weights_only=True)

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


def _read_file(storage: Storage, path: str) -> Contents | dict[str, Tensor]:
    if directory := owning_checkpoint(storage, path):
        if storage.split(storage.resolve(path))[1].startswith("state"):
            raise StateMismatchError(f"{path} holds a checkpoint's other state, not its weights: pass {directory}")
        return _read_directory(storage, directory)
    with storage.open(path) as reader:
        is_torch_file = not is_safetensors(reader)
    if is_torch_file:
        return _pick_weights(dropin.load_checked(storage, path, "cpu", weights_only=True), path)
    return _read_safetensors(storage, path)


def _read_safetensors(storage: Storage, path: str) -> Contents | dict[str, Tensor]:
    try:
        with storage.open(path) as reader:
            tensors, metadata = read_safetensors(reader)
        if tree.WEIGHTS_TREE_KEY not in metadata:
            # safetensors' own save_model notes each tied name that it left out.
            return tensors | {
                name: tensors[kept] for name, kept in metadata.items() if kept in tensors and name not in tensors
            }
        entries = weights_tree(metadata)
        if absent := sorted(tensor_strides(list(entries.values())).keys() - tensors.keys()):
            raise NoCheckpointError(f"{path} is one of several weights files, and lacks {some(absent)}")
    except FormatError as error:
        raise CorruptCheckpointError(f"{path} is damaged ({error})") from None
    return Contents(entries, tensors)


def _pick_weights(loaded: Any, path: str) -> dict[str, Tensor]:
    """The file's own keys, or the usual entry of a training checkpoint."""
    if isinstance(loaded, dict):
        for candidate in (*(loaded.get(key) for key in _USUAL_KEYS), loaded):
            if isinstance(candidate, dict) and _looks_like_weights(candidate):
                return candidate
    found = (
        f"the keys {some([repr(key) for key in loaded])}"
        if isinstance(loaded, Mapping)
        else f"a {type(loaded).__name__}"
    )
    raise StateMismatchError(f"{path} holds {found}, not a model's weights: use ckptkit.load and pick them out")


def _looks_like_weights(candidate: dict[Any, Any]) -> bool:
    if hasattr(candidate, "_metadata"):
        return True
    tensors = [isinstance(value, Tensor) for key, value in candidate.items() if not str(key).endswith("_extra_state")]
    return bool(tensors) and all(tensors)
