"""What `from_pretrained` needs of a folder that Hugging Face's libraries wrote: its models, and the files beside them.

Everything here takes a `Folder`, which may be a checked view of a checkpoint of ckptkit's.
"""

import re
from typing import NamedTuple

from ckptkit.errors import DamageError, Problem
from ckptkit.readers import tool_entries
from ckptkit.readers.tools import file_names, parts
from ckptkit.readers.tools.composite import TRAINING_STATE, usual_model
from ckptkit.readers.tools.interface import Format, identify
from ckptkit.readers.tools.listing import File, Folder
from ckptkit.readers.tools.parts import ADAPTER_CONFIG
from ckptkit.readers.tools.trainer_folder import ARGUMENTS_FILE, STATE_FILE, TrainerFolder
from ckptkit.run import names
from ckptkit.run.formats import seal

MODEL, ADAPTER, CONFIG = "model", "adapter_model", "config.json"

_TEMPLATES = "additional_chat_templates"
_NOT_FOR_SHARING = {
    *(STATE_FILE, "checkpoint-is-incomplete.txt", "latest", "zero_to_fp32.py"),  # Trainer's and DeepSpeed's
    *(seal.NAME, names.MANIFEST),
}
_ANY_CONFIG = re.compile(r"(.*_)?config\.json")


class Layout(NamedTuple):
    """The parts of a folder that are for sharing, by their paths with "/" in an export.

    The path of a model has no ending, as in "fast/adapter_model". Its value is a format and a key within that.
    """

    models: dict[str, tuple[Format, str | None]]
    files: dict[str, File]


def is_trainers(folder: Folder) -> bool:
    """Whether a folder is a checkpoint of Trainer's, or a model that Trainer's `save_model` wrote."""
    return TrainerFolder.detect(folder) or (ARGUMENTS_FILE in folder.entries and has_config(folder))


def has_config(folder: Folder) -> bool:
    """Whether a folder has the configuration of a model or of an adapter."""
    return CONFIG in folder.entries or any(ADAPTER_CONFIG in each.entries for each in (folder, *folder.subfolders))


def layout_of(folder: Folder, key: str | None) -> Layout | None:
    """All the folder's models, or the adapter that `key` names. None if `key` names anything else.

    An adapter that stands alone goes to the top, where `PeftModel.from_pretrained` looks for it.
    """
    inner = {each.name: each for each in folder.subfolders if _is_for_sharing(each)}
    adapters = {"default": folder} if ADAPTER_CONFIG in folder.entries else {}
    adapters |= {name: each for name, each in inner.items() if ADAPTER_CONFIG in each.entries}
    if key is None and len(adapters) == 1 and usual_model(folder) is None:
        (key,) = adapters
    if key is not None and key in adapters:
        others = [(f"{name}/", each) for name, each in inner.items() if name not in adapters]
        models, files = _parts_of([("", adapters[key]), *others])
        shared = {name: file for name, file in _files_in(folder).items() if name != ADAPTER_CONFIG}
        return Layout(models, shared | files)
    if key not in (None, MODEL):
        return None
    if problems := [_lacks(name, ADAPTER_CONFIG) for name in _adapters_without_config(folder)]:
        raise DamageError(*problems)
    layout = _parts_of([("", folder), *((f"{name}/", each) for name, each in inner.items())])
    if not adapters and usual_model(folder) is None:  # FSDP's or DeepSpeed's own files, or a name of the user's
        layout.models[MODEL] = tool_entries.select_model(folder, None)
    return layout


def is_shared_file(name: str) -> bool:
    """Whether a file goes beside the weights: any that is no weights or training state, as tokenizers' names vary."""
    is_weights = file_names.is_checkpoint_file(name) or file_names.SHARD.fullmatch(name)
    return not (is_weights or name in _NOT_FOR_SHARING or TRAINING_STATE.fullmatch(name))


def _parts_of(folders: list[tuple[str, Folder]]) -> Layout:
    """The models and the files of some folders, each under its prefix."""
    layout = Layout({}, {})
    for prefix, folder in folders:
        if problems := parts.with_prefix(prefix, parts.layout_problems(folder, needs_index=True)):
            raise DamageError(*problems)
        if (found := usual_model(folder)) and (name := file_names.model_name(found.place.name)):
            layout.models[prefix + name.stem.removeprefix("pytorch_")] = found, None
        if ADAPTER_CONFIG in folder.entries:
            if not (
                weights := [each for each in (f"{ADAPTER}.safetensors", f"{ADAPTER}.bin") if folder.has_file(each)]
            ):
                raise DamageError(_lacks(folder.name, f"{ADAPTER}.safetensors"))
            layout.models[prefix + ADAPTER] = identify(folder.file(weights[0])), None
        layout.files.update((prefix + name, file) for name, file in _files_in(folder).items())
    return layout


def _files_in(folder: Folder) -> dict[str, File]:
    return {name: folder.file(name) for name in filter(is_shared_file, folder.file_names)}


def _is_for_sharing(subfolder: Folder) -> bool:
    is_described = subfolder.name == _TEMPLATES or any(map(_ANY_CONFIG.fullmatch, subfolder.file_names))
    return is_described and not TrainerFolder.detect(subfolder)


def _adapters_without_config(folder: Folder) -> list[str]:
    with_weights = (each for each in (folder, *folder.subfolders) if f"{ADAPTER}.safetensors" in each.entries)
    return [each.name for each in with_weights if ADAPTER_CONFIG not in each.entries]


def _lacks(folder_name: str, file_name: str) -> Problem:
    return Problem(f"{folder_name}/{file_name}", "the file is missing, so this adapter cannot be loaded")
