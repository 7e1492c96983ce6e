"""Putting a function in another's place on one of a framework's objects, for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Within this block an attribute has another value. One that came from the class comes from there again."""
    earlier = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if earlier is _ABSENT else setattr(owner, name, earlier)
