"""Recognising the objects of other libraries without importing them."""

import sys
from typing import Any


def loaded_class(module: str, name: str) -> Any:
    """The class, or None if the program has not imported its module. Nothing can be an instance before that."""
    return getattr(sys.modules.get(module), name, None)


def is_instance(value: Any, module: str, name: str) -> bool:
    kind = loaded_class(module, name)
    return kind is not None and isinstance(value, kind)
