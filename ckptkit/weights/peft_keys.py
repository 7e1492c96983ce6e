"""peft's adapter files, whose keys lack the adapter's name that the keys of a live model have."""

import re
from collections.abc import Collection
from typing import Any

from ckptkit.state.libraries import is_instance


def live_keys_of_adapter(model: Any, model_keys: Collection[str], saved_keys: Collection[Any]) -> dict[str, str]:
    """The keys of the model's active adapter, by their names in a file. Empty unless `saved_keys` are such a file's."""
    name = re.compile(rf"\.(modules_to_save\.)?{re.escape(str(model.active_adapter))}(?=\.|$)")
    live = {name.sub("", key): key for key in model_keys if name.search(key)}
    is_adapter_file = not live.keys().isdisjoint(saved_keys) and set(live.values()).isdisjoint(saved_keys)
    return live if is_adapter_file else {}


def has_adapter(model: Any) -> bool:
    return is_instance(model, "peft", "PeftModel")
