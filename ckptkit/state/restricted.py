"""Leaves that JSON and safetensors can't carry, through torch's restricted loader."""

import io
import re
import warnings
from typing import Any

import torch

from ckptkit.errors import UnsupportedStateError
from ckptkit.state.instances import name_of
from ckptkit.state.walk import Path, show


def dump(value: Any, path: Path) -> memoryview:
    """The value's bytes, once they are proven to load without running code."""
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        buffer.seek(0)
        _load(buffer, "cpu")
    except MemoryError:
        raise
    except Exception as error:
        raise UnsupportedStateError(
            f"{show(path)} is a {name_of(type(value))}, which cannot be stored and loaded safely ({cause(error)}). "
            "Convert it to plain data, give it state_dict() and load_state_dict(), or allow its class with "
            "torch.serialization.add_safe_globals."
        ) from None
    return buffer.getbuffer()


def load(data: bytes, path: Path, map_location: Any) -> Any:
    try:
        return _load(io.BytesIO(data), map_location)
    except MemoryError:
        raise
    except Exception as error:
        raise UnsupportedStateError(
            f"{show(path)} cannot be loaded safely in this process ({cause(error)}). If the saving program "
            "allowed a class with torch.serialization.add_safe_globals, allow it here too."
        ) from None


def _load(buffer: io.BytesIO, map_location: Any) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "TypedStorage is deprecated")  # torch's own use of it
        return torch.load(buffer, map_location=map_location, weights_only=True)


def cause(error: Exception) -> str:
    """torch's message advises weights_only=False, which is not on offer."""
    if found := re.search(r"GLOBAL (\S+)", str(error)):
        return f"{found[1]} is not an allowed global"
    text = str(error).rpartition("WeightsUnpickler error:")[2].strip()
    return text.partition("\n")[0] or type(error).__name__
