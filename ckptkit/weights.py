"""load_weights: only the weights, from wherever they are."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ckptkit import dropin
from ckptkit.audit import Scope
from ckptkit.audit.files import kind_of, verify_file
from ckptkit.audit.report import ADVICE
from ckptkit.audit.torch_files import is_safetensors
from ckptkit.catalog.choice import choose, read_one
from ckptkit.catalog.contents import Contents
from ckptkit.catalog.records import Checkpoint, Committed, inspect
from ckptkit.catalog.run import Run, is_checkpoint_directory, owning_checkpoint
from ckptkit.errors import CorruptCheckpointError, FormatError, NoCheckpointError, StateMismatchError, abbreviate, warn
from ckptkit.formats import tree, weight_index
from ckptkit.progress import Meter
from ckptkit.restore.generators import resizing_notes
from ckptkit.restore.source import Source
from ckptkit.state.decode import Decoder
from ckptkit.state.match import match
from ckptkit.state.plan import Plan
from ckptkit.state.walk import is_stateful
from ckptkit.storage import PathLike, Storage, StorageOptions, locate
from ckptkit.tensors.plain_files import read_safetensors

T = TypeVar("T")

USUAL_KEYS = ("model", "state_dict", "model_state_dict")

_USUAL_FILES = [
    name + suffix for name in ("model.safetensors", "pytorch_model.bin") for suffix in ("", weight_index.SUFFIX)
]


class _Trees(NamedTuple):
    entries: dict[str, Any]
    tensors: dict[str, Tensor]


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
        file = plain_weights_in(storage, path) if storage.stat(path).is_dir else path
        found = _read_directory(storage, path) if file is None else _read_file(storage, file)
        if isinstance(found, _Trees):
            decoder = Decoder(found.tensors, keep_objects=True)
            entry, saved = next(iter(decoder.decode_entries(found.entries).items()), ("model", {}))
            plain = Decoder(found.tensors).decode_entries(found.entries).get(entry)
            weights = plain if isinstance(plain, dict) else found.tensors
        else:
            entry, saved, decoder, weights = "model", found, Decoder({}), found
        if model is not None:
            plan = match(Plan(strict), {entry: model}, {entry: saved}, decoder, entry)
            plan.compare_values()
            plan.check(path, "Pass strict=False to load the parts that match.")
            for message in plan.warnings(path, conversions=False):
                warn(message)
            plan.apply()
    return weights


def plain_weights_in(storage: Storage, directory: str) -> str | None:
    """The weights file or index of a directory that is not ckptkit's, such as an export."""
    listing = storage.names(directory)
    name = next(filter(listing.__contains__, _USUAL_FILES), None)
    is_ours = is_checkpoint_directory(storage, directory) or Run(storage, directory).slots()
    return None if name is None or is_ours else storage.join(directory, name)


def checked_files(storage: Storage, path: str, meter: Meter) -> list[str]:
    """The file itself, or an index's shards. Damage is raised in `verify`'s words."""
    directory, name = storage.split(path)
    scope = Scope(storage, meter=meter)
    item, shards = verify_file(scope, path, name, expected=True)
    if item and item.problems:
        causes = (each.message if each.file == name else each for each in item.problems)
        raise CorruptCheckpointError(f"{path} is damaged ({abbreviate(list(causes), 3, '; ')}). {ADVICE}")
    return [scope.below(directory, shard) for shard in sorted(shards)] or [path]


def with_ties(tensors: dict[str, T], metadata: Mapping[str, str]) -> dict[str, T]:
    """safetensors' own save_model, and `ckptkit export`, note each tied name that they leave out."""
    ties = {name: kept for name, kept in metadata.items() if name not in tensors and name != "format"}
    return tensors | {name: tensors[kept] for name, kept in ties.items() if kept in tensors}


def pick(
    loaded: Any,
    path: str,
    key: str | None = None,
    as_dict: Callable[[Any], Any] = lambda value: value if isinstance(value, dict) else None,
    is_tensor: Callable[[Any], Any] = torch.is_tensor,
) -> dict[str, Any]:
    """A file's weights: the entry `key`, the usual entry of a training checkpoint, or the file's own keys."""
    top = as_dict(loaded)
    candidates = [*(as_dict((top or {}).get(name)) for name in USUAL_KEYS), top]
    if key is not None:
        candidates = [top]
        for part in [key] if key in (top or {}) else key.split("."):
            candidates = [as_dict((candidates[0] or {}).get(part))]
    for candidate in candidates:
        if candidate is not None and is_state_dict(candidate, is_tensor):
            return candidate  # type: ignore[no-any-return]
    found = "no dict" if top is None else f"the keys {abbreviate([repr(name) for name in top])}"
    wrong = "not a model's weights" if key is None else f"and no weights under {key!r}"
    raise StateMismatchError(f"{path} holds {found}, {wrong}: pick them out with ckptkit.load, or export with --key")


def is_state_dict(candidate: Mapping[Any, Any], is_tensor: Callable[[Any], Any] = torch.is_tensor) -> bool:
    if hasattr(candidate, "_metadata"):
        return True
    tensors = [is_tensor(value) for key, value in candidate.items() if not str(key).endswith("_extra_state")]
    return bool(tensors) and all(tensors)


def _read_directory(storage: Storage, path: str) -> _Trees:
    def read(record: Committed) -> _Trees:
        record.require_weights()
        with Contents(record, weights_only=True) as contents:
            source = Source(contents, Meter())
            requests = source.allocate(list(contents.entries.values()))
            source.read_into(requests, every_block=True)
        return _Trees(contents.entries, {each.name: each.target for each in requests})

    if is_checkpoint_directory(storage, path):
        choice = read_one(inspect(storage, path), read)
    elif (newest := choose(Run(storage, path), read, weights=True)) is not None:
        choice = newest
    else:
        raise NoCheckpointError(f"there is no checkpoint in {path}")
    for message in choice.warnings + resizing_notes(choice.record.manifest, 1, list(choice.contents.entries)):
        warn(message)
    return choice.contents


def _read_file(storage: Storage, path: str) -> _Trees | dict[str, Tensor]:
    if directory := owning_checkpoint(storage, path):
        if storage.split(storage.resolve(path))[1].startswith("state"):
            raise StateMismatchError(f"{path} holds a checkpoint's other state, not its weights: pass {directory}")
        return _read_directory(storage, directory)
    with storage.open(path) as reader:
        kind = kind_of(reader, storage.split(path)[1])
    if kind != "sharded" and not path.endswith(weight_index.SUFFIX):
        return _read_safetensors(storage, path) if kind == "safetensors" else _read_torch_file(storage, path)
    tensors: dict[str, Tensor] = {}
    for shard in checked_files(storage, path, Meter()):
        with storage.open(shard) as reader:
            tensors |= (
                with_ties(*read_safetensors(reader)) if is_safetensors(reader) else _read_torch_file(storage, shard)
            )
    return tensors


def _read_torch_file(storage: Storage, path: str) -> dict[str, Tensor]:
    return pick(dropin.load_checked(storage, path, "cpu", weights_only=True), path)


def _read_safetensors(storage: Storage, path: str) -> _Trees | dict[str, Tensor]:
    try:
        with storage.open(path) as reader:
            tensors, metadata = read_safetensors(reader)
        if tree.WEIGHTS_TREE_KEY not in metadata:
            return with_ties(tensors, metadata)
        entries = tree.weights_tree(metadata)
        if absent := sorted({node["name"] for node in tree.tensor_nodes(list(entries.values()))} - tensors.keys()):
            raise NoCheckpointError(f"{path} is one of several weights files, and lacks {abbreviate(absent)}")
    except FormatError as error:
        raise CorruptCheckpointError(f"{path} is damaged ({error}). {ADVICE}") from None
    return _Trees(entries, tensors)
