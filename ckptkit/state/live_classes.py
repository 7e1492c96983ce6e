"""The classes that a live state uses, which a restore may therefore build."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, get_args, get_origin, get_type_hints

from torch import nn

from ckptkit.state import instances, loaders
from ckptkit.state.walk import is_stateful, leaves


def classes_in(state: Mapping[str, Any]) -> dict[str, type]:
    found: dict[str, type] = {}
    pending: list[Any] = [state]
    seen: dict[int, Any] = {}
    while pending:
        for _, value in leaves(pending.pop(), containers=True):
            if id(value) in seen or isinstance(value, nn.Module):
                continue
            seen[id(value)] = value  # held, so that its id stays its own
            kind: type = type(value)
            if is_stateful(value):
                pending.append(loaders.present_state(value))
            elif instances.kind_of(kind):
                found |= {} if found.get(instances.name_of(kind)) is kind else _declared_by(kind)
                pending += [instances.take_apart(value).state] * instances.is_opaque(kind)
            if isinstance(value, set | frozenset):
                pending.append(list(value))
            elif isinstance(value, Mapping):
                pending.append([key for key in value if instances.kind_of(type(key))])
    return found


def _declared_by(kind: type) -> dict[str, type]:
    """The class, and those that its fields are annotated with. A field may be None until training fills it."""
    found: dict[str, type] = {}
    pending: list[Any] = [kind]
    while pending:
        pending += get_args(hint := pending.pop())
        is_class = isinstance(hint, type) and get_origin(hint) is None
        if is_class and instances.kind_of(hint) and found.get(instances.name_of(hint)) is not hint:
            found[instances.name_of(hint)] = hint
            with suppress(NameError, TypeError, SyntaxError, AttributeError):  # an annotation that can't be evaluated
                pending += get_type_hints(hint).values()
    return found | {instances.name_of(kind): kind}
