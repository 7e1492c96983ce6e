"""Which tensors a torch file's records belong to, read from its pickle without running it."""

import pickletools
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

MAX_SIZE = 64 << 20

_MARK = object()
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_TUPLE_SIZES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_MAX_NAME_PARTS = 64


@dataclass(eq=False)
class _Thing:
    """Any container or object: what it holds by key, and what it was built from."""

    items: list[tuple[Any, Any]] = field(default_factory=list)
    parts: list[Any] = field(default_factory=list)
    storage_key: str | None = None


class Trace(NamedTuple):
    root: Any
    storage_types: dict[str, str]
    """By key, as "torch FloatStorage"."""

    @property
    def elements(self) -> list[Any]:
        return [value for _, value in self.root.items]


NONSENSE = (ValueError, IndexError, KeyError, AttributeError, TypeError, MemoryError, OverflowError)
"""What `trace` raises for bytes that it can't follow."""


def tensor_names(data: bytes) -> dict[str, list[str]]:
    """For each storage key, the key paths of its tensors. Empty if the pickle makes no sense."""
    with suppress(*NONSENSE):
        return _name_storages(trace(data).root)
    return {}


def trace(data: bytes | IO[bytes]) -> Trace:
    """Follow one pickle's opcodes, building stand-ins. A stream is left just after it."""
    stack: list[Any] = []
    storage_types: dict[str, str] = {}
    memo: dict[Any, Any] = {}

    def pop(count: int) -> list[Any]:
        return [stack.pop() for _ in range(count)][::-1]

    def pop_to_mark() -> list[Any]:
        return list(iter(stack.pop, _MARK))[::-1]

    for opcode, argument, _ in pickletools.genops(data):
        name = opcode.name
        if name == "STOP":
            break
        if name == "MARK":
            stack.append(_MARK)
        elif name.endswith("PUT") or name == "MEMOIZE":
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name.endswith("GET"):
            stack.append(memo[argument])
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name in _TUPLE_SIZES or name == "TUPLE":
            stack.append(tuple(pop_to_mark() if name == "TUPLE" else pop(_TUPLE_SIZES[name])))
        elif name in ("SETITEM", "SETITEMS"):
            values = pop(2) if name == "SETITEM" else pop_to_mark()
            stack[-1].items += zip(values[::2], values[1::2], strict=True)
        elif name in ("APPEND", "APPENDS", "ADDITEMS"):
            values = pop(1) if name == "APPEND" else pop_to_mark()
            stack[-1].items += enumerate(values, len(stack[-1].items))
        elif name == "BUILD":
            state = stack.pop()
            stack[-1].parts.append(state)
        elif name == "BINPERSID":
            what, kind, key = stack.pop()[:3]
            if what == "storage" and isinstance(kind, str) and isinstance(key, str):
                storage_types[key] = kind
            stack.append(_Thing(storage_key=key if isinstance(key, str) else None))
        elif name == "STACK_GLOBAL":
            stack.append(" ".join(pop(2)))
        elif argument is not None and opcode.stack_after:
            stack.append(argument)
        else:
            marked = pickletools.markobject in opcode.stack_before
            operands = pop_to_mark() if marked else pop(len(opcode.stack_before))
            if opcode.stack_after:
                # A call's arguments add nothing to a name: a tensor is a call on its storage.
                parts = [part for operand in operands for part in (operand if type(operand) is tuple else [operand])]
                stack.append(_Thing(parts=parts))
    return Trace(stack[-1], storage_types)


def _name_storages(root: Any) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    seen: set[int] = set()
    pending: list[tuple[Any, tuple[str, ...]]] = [(root, ())]
    while pending:
        value, path = pending.pop()
        if not isinstance(value, _Thing | tuple) or id(value) in seen or len(path) > _MAX_NAME_PARTS:
            continue
        seen.add(id(value))
        if isinstance(value, _Thing) and value.storage_key is not None:
            if path:
                names.setdefault(value.storage_key, []).append("/".join(path))
            continue
        items, parts = (list(enumerate(value)), []) if isinstance(value, tuple) else (value.items, value.parts)
        children = [(child, (*path, str(key) if isinstance(key, str | int) else "?")) for key, child in items]
        pending += reversed(children + [(part, path) for part in parts])
    return names
