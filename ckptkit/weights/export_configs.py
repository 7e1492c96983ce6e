"""Keeping an export's weights and Hugging Face's config.json beside them true to each other."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from ckptkit.errors import DamageError, FormatError, UnsupportedStateError
from ckptkit.readers.bundles import Companion
from ckptkit.readers.tools.json_files import MAX_SIZE
from ckptkit.run.formats import bounded_json

_WRAPPED = re.compile(r"(^|\.)base_model\.model\.")
_ADAPTER_PART = re.compile(r"(^|\.)base_model\.model\..*\.default(\.|$)|^prompt_encoder\.[^.]+\.embedding\b")
_INJECTED = re.compile(r"\.(base_layer|lora_(embedding_)?[AB]\.[^.]+)(\.|$)")
_DTYPE_KEYS = ("dtype", "torch_dtype")


def read_config(file: Companion | None) -> dict[str, Any] | None:
    """The contents of a config.json, if transformers wrote it and it can be read."""
    with suppress(DamageError, FormatError):
        if file and "model_type" in (config := bounded_json.parse_object(_whole(file), MAX_SIZE, allow_nan=True)):
            return config
    return None


def has_pefts_names(names: Collection[str], config: dict[str, Any]) -> bool:
    """Whether these are the names of a peft model, of which the model that `config` describes would miss some."""
    # A model that brings its own code may have peft's layers by design.
    may_be_its_own = "auto_map" in config and not any(map(_WRAPPED.search, names))
    return any(map(_ADAPTER_PART.search, names)) or (not may_be_its_own and any(map(_INJECTED.search, names)))


def peft_beside_base(path: str) -> UnsupportedStateError:
    return UnsupportedStateError(
        f"{path} holds a peft model, whose names are not its base's: beside the base's config.json, from_pretrained "
        "would give random weights. Save with extras=model.save_pretrained, and export then gives the adapter. Or "
        "export to a file such as peft.safetensors, which ckptkit.load_weights loads into the peft model."
    )


def with_dtype(file: Companion, dtype: str) -> Companion:
    """A config.json that names the export's dtype, since from_pretrained converts to the one that it names."""
    if (config := read_config(file)) is None:
        return file
    text = json.dumps(_renamed(config, dtype), indent=2).encode() + b"\n"
    return file._replace(read=lambda: iter([text]))


def _renamed(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """The config with the new dtype, also in the configs of its parts."""
    return {
        key: _renamed(value, dtype)
        if key.endswith("_config") and isinstance(value, dict) and "model_type" in value
        else (dtype if key in _DTYPE_KEYS and value else value)
        for key, value in config.items()
    }


def _whole(file: Companion) -> bytearray:
    data = bytearray()
    for block in file.read():
        data += block
        if len(data) > MAX_SIZE:
            raise FormatError("it is too long for a config")
    return data
