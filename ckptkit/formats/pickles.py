"""What a pickle would build, as inert stand-ins. Nothing in it is imported or called."""

import pickletools
from dataclasses import dataclass, field
from typing import IO, Any

MAX_SIZE = 64 << 20
NONSENSE = (ValueError, IndexError, KeyError, AttributeError, TypeError, MemoryError, OverflowError)
"""What `trace` raises for bytes that it can't follow, and what using its result may."""
PERSISTENT = "persistent id"

_MARK = object()
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_TUPLE_SIZES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class Global(str):
    """A class or function, as "module.name"."""


@dataclass(eq=False, repr=False)
class PickleNode:
    """A container or object. `kind` is "dict", "list", "set", PERSISTENT or what was called with `arguments`."""

    kind: str
    arguments: tuple[Any, ...] = ()
    items: list[tuple[Any, Any]] = field(default_factory=list)
    state: Any = None


def contents(value: Any) -> dict[Any, Any]:
    """A container's items or an object's attributes, as far as their keys are strings or integers."""
    if isinstance(value, tuple):
        return dict(enumerate(value))
    if not isinstance(value, PickleNode):
        return {}
    items = value.items or (value.state.items if isinstance(value.state, PickleNode) else [])
    return {key: item for key, item in items if isinstance(key, str | int)}


def trace(data: bytes | IO[bytes], persistent: list[PickleNode] | None = None) -> Any:
    """Follow one pickle's opcodes. A stream is left just after it. `persistent` collects its persistent ids."""
    stack: list[Any] = []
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
            stack[-2].state = stack[-1]
            stack.pop()
        elif name == "BINPERSID":
            stack.append(PickleNode(PERSISTENT, tuple(stack.pop())))
            if persistent is not None:
                persistent.append(stack[-1])
        elif name in ("GLOBAL", "STACK_GLOBAL"):
            stack.append(Global(".".join(pop(2) if argument is None else argument.split(" "))))
        elif name in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
            called, arguments, *_ = pop(len(opcode.stack_before))
            stack.append(PickleNode(called if isinstance(called, Global) else "object", tuple(arguments)))
        elif argument is not None and opcode.stack_after:
            stack.append(argument)
        else:
            marked = pickletools.markobject in opcode.stack_before
            operands = pop_to_mark() if marked else pop(len(opcode.stack_before))
            if opcode.stack_after:
                stack.append(PickleNode(name.removeprefix("EMPTY_").lower(), items=list(enumerate(operands))))
    return stack[-1]
