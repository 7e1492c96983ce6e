"""The classes that a live state uses, which a restore may therefore build."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ckptkit.state import instances, loaders
from ckptkit.state.walk import children, is_stateful, leaves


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
                found[instances.name_of(kind)] = kind
                pending += [instances.take_apart(value).state] * instances.is_opaque(kind)
            if isinstance(value, set | frozenset):
                pending.append(list(value))
            elif keys := [key for key in children(value) or () if instances.kind_of(type(key))]:
                pending.append(keys)
    return found
