"""What a pickle would build, as inert stand-ins. Nothing that it names is imported or called.

The standard library's unpickler could do this with stub classes, but a flipped bit can make it allocate gigabytes or
overflow the C stack. A loop over `pickletools.genops` is too slow for a file of many thousand tensors.
"""

import pickle
import pickletools
import struct
from typing import Any, NamedTuple

from ckptkit.errors import FormatError
from ckptkit.run.formats.bounded_json import LimitError
from ckptkit.storage.base import Reader, read_bytes

MAX_SIZE = 64 << 20
NONSENSE = (ValueError, LookupError, AttributeError, TypeError, OverflowError, struct.error)
"""What code raises that takes a stand-in for something that it is not."""
PERSISTENT = "persistent id"

# No protocol-2 pickle that Python writes comes near this density, however many objects it has.
_SPARE_OBJECTS = 250_000
_BYTES_PER_OBJECT = 4
_STACK_SLOTS_PER_OBJECT = 8

_MAX_SIZE_BESIDE_PAYLOADS = 2 << 20
_SHORTEST_PAYLOAD = 1 << 16

_FIRST_READ, _LARGEST_READ = 1 << 10, 1 << 18
_LONGEST_INLINE_OPCODE = 9
_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
_CONSTANTS = {pickle.NONE[0]: None, pickle.NEWTRUE[0]: True, pickle.NEWFALSE[0]: False, pickle.EMPTY_TUPLE[0]: ()}
_TUPLE_SIZES = {pickle.TUPLE1[0]: 1, pickle.TUPLE2[0]: 2, pickle.TUPLE3[0]: 3}
_PLAIN_KEYS = (str, bytes, float, bool, type(None))
_unsigned, _signed, _double = (struct.Struct(code).unpack_from for code in ("<I", "<i", ">d"))

_BINGET, _LONG_BINGET, _BINPUT, _LONG_BINPUT = pickle.BINGET + pickle.LONG_BINGET + pickle.BINPUT + pickle.LONG_BINPUT
_BININT1, _BININT2, _BININT, _BINFLOAT = pickle.BININT1 + pickle.BININT2 + pickle.BININT + pickle.BINFLOAT
_MEMOIZE, _MARK, _TUPLE, _REDUCE, _NEWOBJ = pickle.MEMOIZE + pickle.MARK + pickle.TUPLE + pickle.REDUCE + pickle.NEWOBJ
_BINUNICODE, _SHORT_BINUNICODE, _BINPERSID = pickle.BINUNICODE + pickle.SHORT_BINUNICODE + pickle.BINPERSID
_EMPTY_DICT, _EMPTY_LIST, _SETITEMS, _BUILD = pickle.EMPTY_DICT + pickle.EMPTY_LIST + pickle.SETITEMS + pickle.BUILD
_STOP = pickle.STOP[0]


class CutPickleError(FormatError):
    """The file ends before its pickle does."""


class Global(str):
    """A class or a function, as "module.name"."""


class OddKey:
    """A dict's key that is no small scalar. It hashes by identity, since hashing nested tuples can take for ever."""

    def __init__(self, value: Any) -> None:
        self.value = value


class PickleNode:
    """An object that a pickle would build. `kind` is PERSISTENT, or the name of what is called with `arguments`."""

    __slots__ = ("arguments", "elements", "items", "kind", "state")

    def __init__(self, kind: str, arguments: tuple[Any, ...] = ()) -> None:
        self.kind, self.arguments = kind, arguments
        self.items: dict[Any, Any] | None = None
        self.elements: list[Any] | None = None
        self.state: Any = None


class Trace(NamedTuple):
    """What a pickle would build, found without running it.

    `value` is made of scalars, bytes, tuples, lists, dicts and the classes here. It may have cycles.
    """

    value: Any
    end: int
    persistent_ids: list[PickleNode]


def trace(reader: Reader, start: int = 0, max_size: int = MAX_SIZE) -> Trace:
    """Follow the opcodes of the pickle that begins at `start`. It raises FormatError if they make no sense."""
    return _Tracer(_Window(reader, start, max_size, skips_payloads=False)).trace()


def trace_oversized(reader: Reader, start: int = 0) -> Trace:
    """Follow a pickle that is beyond MAX_SIZE only because of long strings, such as the bytes of NumPy arrays.

    Each of those becomes an object of the kind "bytes". Any other oversized pickle is refused within a second.
    """
    try:
        return _Tracer(_Window(reader, start, _MAX_SIZE_BESIDE_PAYLOADS, skips_payloads=True)).trace()
    except LimitError:
        raise size_error(MAX_SIZE) from None


def trace_whole(reader: Reader) -> Trace:
    """Follow a pickle that is all of `reader`."""
    return trace(reader) if reader.size <= MAX_SIZE else trace_oversized(reader)


def contents(value: Any) -> dict[Any, Any]:
    """The items of a dict or of an object like one, or else the attributes of an object."""
    if not isinstance(value, PickleNode):
        return value if type(value) is dict else {}
    if value.items:
        return value.items
    if value.kind == "collections.OrderedDict":  # Python 2 passes the pairs to the constructor
        pairs = value.arguments[0] if value.arguments and type(value.arguments[0]) is list else []
        return {_as_key(pair[0]): pair[1] for pair in pairs if type(pair) in (list, tuple) and len(pair) == 2}
    # An object with __slots__ has two dicts of attributes.
    parts = value.state if type(value.state) is tuple and len(value.state) == 2 else (value.state,)
    dicts = [part.items if isinstance(part, PickleNode) else part for part in parts]
    found = [each for each in dicts if type(each) is dict]
    return found[0] | found[1] if len(found) == 2 else next(iter(found), {})


def as_bytes(value: Any) -> bytes:
    """A bytes object in any of the ways in which pickle writes one. It raises one of NONSENSE for anything else."""
    if type(value) is bytes:
        return value
    if type(value) is str:  # Python 2's
        return value.encode(errors="surrogateescape")
    if value.kind == "_codecs.encode" and value.arguments[1] == "latin1":
        return str.encode(value.arguments[0], "latin1")
    if value.kind in ("__builtin__.bytes", "builtins.bytes") and not value.arguments:
        return b""
    raise TypeError


def size_error(limit: int) -> LimitError:
    return LimitError(f"its pickle is beyond the limit of {limit:,} bytes")


class _SkippedPayloadError(Exception):
    """The window has moved past a long string without reading it."""


class _Window:
    """A pickle's bytes, read forward a piece at a time. The next one is `data[index]`."""

    def __init__(self, reader: Reader, start: int, max_size: int, *, skips_payloads: bool) -> None:
        self._reader, self._max_size, self._skips_payloads = reader, max_size, skips_payloads
        self.start = self._data_start = start
        self.data, self.index = b"", 0

    @property
    def position(self) -> int:
        return self._data_start + self.index

    def fill(self, wanted: int) -> None:
        """Have the next `wanted` bytes at hand, or as many as the file has."""
        done = self.position - self.start
        if done + wanted > self._max_size + _LONGEST_INLINE_OPCODE:
            raise size_error(self._max_size)
        if (missing := self.index + wanted - len(self.data)) > 0:
            count = max(missing, min(_LARGEST_READ, _FIRST_READ + done))
            more = read_bytes(self._reader, self._data_start + len(self.data), count)
            self._data_start, self.data, self.index = self.position, self.data[self.index :] + more, 0

    def read(self, count: int) -> bytes:
        if self.index + count > len(self.data):
            if self.position + count <= self._reader.size:
                if self._skips_payloads and count >= _SHORTEST_PAYLOAD:
                    self._data_start, self.data, self.index = self.position + count, b"", 0
                    self.start += count  # so that it counts toward no limit
                    raise _SkippedPayloadError
                self.fill(count)
            if self.index + count > len(self.data):
                raise CutPickleError("cut short inside its pickle")
        self.index += count
        return self.data[self.index - count : self.index]

    def readline(self) -> bytes:
        while (end := self.data.find(b"\n", self.index)) < 0:
            at_hand = len(self.data) - self.index
            self.fill(2 * at_hand + 1)
            if len(self.data) - self.index == at_hand:
                raise CutPickleError("cut short inside its pickle")
        return self.read(end + 1 - self.index)


class _Tracer:
    def __init__(self, window: _Window) -> None:
        self.window = window
        self.persistent_ids: list[PickleNode] = []
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: list[Any] = []

    def trace(self) -> Trace:
        try:
            value = self._run()
        except NONSENSE:
            raise FormatError("its pickle is altered, and cannot be followed") from None
        return Trace(value, self.window.position, self.persistent_ids)

    def _run(self) -> Any:
        """Follow the pickle's opcodes.

        The opcodes that every tensor needs are handled in this loop, roughly in order of frequency.
        """
        window, stack, marks, memo = self.window, self._stack, self._marks, self._memo
        data, at, refill_at, objects = b"", 0, 0, 0
        while True:
            if at >= refill_at:
                window.index = at
                self._refill(objects)
                data, at = window.data, window.index
                refill_at = len(data) - _LONGEST_INLINE_OPCODE + 1
            code = data[at]
            at += 1
            if code == _LONG_BINPUT:
                if (slot := _unsigned(data, at)[0]) == len(memo):
                    memo.append(stack[-1])
                else:
                    self._remember(slot)
                at += 4
            elif code == _MEMOIZE:
                memo.append(stack[-1])
            elif code == _BINGET:
                stack.append(memo[data[at]])
                at += 1
            elif code == _BININT1:
                stack.append(data[at])
                at += 1
            elif code == _MARK:
                marks.append(len(stack))
            elif code in _TUPLE_SIZES or code == _TUPLE:
                first = marks.pop() if code == _TUPLE else -_TUPLE_SIZES[code]
                stack[first:] = (tuple(stack[first:]),)
                objects += 1
            elif code in _CONSTANTS:
                stack.append(_CONSTANTS[code])
            elif code in (_REDUCE, _NEWOBJ):
                arguments = stack.pop()
                stack[-1] = _call(stack[-1], arguments)
                objects += 1
            elif code in (_BINUNICODE, _SHORT_BINUNICODE):
                size, at = (_unsigned(data, at)[0], at + 4) if code == _BINUNICODE else (data[at], at + 1)
                if at + size <= len(data):
                    stack.append(data[at : at + size].decode("utf-8", "surrogatepass"))
                    at += size
                else:
                    window.index = at
                    self._push_text(size, "surrogatepass")
                    at, refill_at = window.index, 0
            elif code in (_EMPTY_LIST, _EMPTY_DICT):
                stack.append([] if code == _EMPTY_LIST else {})
                objects += 1
            elif code == _LONG_BINGET:
                stack.append(memo[_unsigned(data, at)[0]])
                at += 4
            elif code == _BININT2:
                stack.append(data[at] | data[at + 1] << 8)
                at += 2
            elif code == _BININT:
                stack.append(_signed(data, at)[0])
                at += 4
            elif code == _BINFLOAT:
                stack.append(_double(data, at)[0])
                at += 8
            elif code == _BINPERSID:
                self._persist()
                objects += 1
            elif code == _SETITEMS:
                self._set_items(self._pop_to_mark())
            elif code == _BUILD:
                stack[-1].state = stack.pop()
            elif code == _STOP:
                window.index = at
                return stack.pop()
            else:
                window.index = at
                objects += self._follow_rare(_OPCODES[code])
                at = window.index
                if window.data is not data:
                    refill_at = 0

    def _refill(self, objects: int) -> None:
        window = self.window
        limit = _SPARE_OBJECTS + (window.position - window.start) // _BYTES_PER_OBJECT
        stack_size = (len(self._stack) + len(self._marks)) // _STACK_SLOTS_PER_OBJECT
        if max(objects, len(self._memo), stack_size) > limit:
            raise LimitError(f"its pickle has more objects than the limit of {limit:,} for its size")
        window.fill(_LONGEST_INLINE_OPCODE)
        if (at_hand := len(window.data) - window.index) < _LONGEST_INLINE_OPCODE:
            opcode = _OPCODES.get(window.data[window.index]) if at_hand else None
            if not at_hand or (opcode and opcode.arg and at_hand <= _fixed_size(opcode.arg.n)):
                raise CutPickleError("cut short inside its pickle")

    def _follow_rare(self, opcode: pickletools.OpcodeInfo) -> int:
        """Follow any opcode that `_run` does not, and return how many objects it made."""
        name, stack, window = opcode.name, self._stack, self.window
        if name in ("BINSTRING", "SHORT_BINSTRING"):  # Python 2's, which may be text or bytes
            size = int.from_bytes(window.read(4 if name == "BINSTRING" else 1), "little")
            self._push_text(size, "surrogateescape")
            return 0
        try:
            argument: Any = opcode.arg.reader(window) if opcode.arg else None  # type: ignore[arg-type]
        except _SkippedPayloadError:
            argument = PickleNode("bytes")
        if name in ("BINPUT", "PUT"):
            self._remember(argument)
        elif name == "GET":
            stack.append(self._memo[argument])
        elif name == "SETITEM":
            self._set_items([stack.pop(-2), stack.pop()])
        elif name in ("APPEND", "APPENDS", "ADDITEMS"):
            self._append([stack.pop()] if name == "APPEND" else self._pop_to_mark())
        elif name == "POP":  # it also takes a mark off the stack
            (self._marks if self._marks and self._marks[-1] == len(stack) else stack).pop()
        elif name == "POP_MARK":
            self._pop_to_mark()
        elif name == "DUP":
            stack.append(stack[-1])
        elif name not in ("PROTO", "FRAME", "READONLY_BUFFER"):
            self._push(name, argument)
            return int(type(stack[-1]) not in (int, float, str, bool))
        return 0

    def _push_text(self, size: int, errors: str) -> None:
        try:
            self._stack.append(self.window.read(size).decode("utf-8", errors))
        except _SkippedPayloadError:
            self._stack.append(PickleNode("bytes"))

    def _push(self, name: str, argument: Any) -> None:
        stack = self._stack
        if name == "GLOBAL":
            stack.append(Global(argument.replace(" ", ".")))
        elif name == "STACK_GLOBAL":
            stack[-2:] = [Global(".".join(str.__getitem__(part, slice(256)) for part in (stack[-2], stack[-1])))]
        elif name == "NEWOBJ_EX":
            stack[-3:] = [_call(stack[-3], stack[-2])]
        elif name in ("INST", "OBJ"):
            operands = ([Global(argument.replace(" ", "."))] if argument else []) + self._pop_to_mark()
            stack.append(_call(operands[0], tuple(operands[1:])))
        elif name == "LIST":
            stack.append(self._pop_to_mark())
        elif name == "DICT":
            values = self._pop_to_mark()
            stack.append({})
            self._set_items(values)
        elif name in ("EMPTY_SET", "FROZENSET"):
            elements = self._pop_to_mark() if name == "FROZENSET" else []
            stack.append(PickleNode(name.removeprefix("EMPTY_").lower()))
            self._append(elements)
        elif name == "PERSID":
            stack.append(argument)
            self._persist()
        elif name == "BYTEARRAY8":
            stack.append(PickleNode("bytearray", (bytes(argument),) if type(argument) is bytearray else ()))
        elif name.startswith("EXT") or argument is None:
            stack.append(PickleNode("object"))
        else:
            stack.append(argument)

    def _pop_to_mark(self) -> list[Any]:
        first = self._marks.pop()
        values = self._stack[first:]
        del self._stack[first:]
        return values

    def _remember(self, slot: int) -> None:
        if not 0 <= slot <= self.window.position - self.window.start + _LARGEST_READ:
            raise ValueError  # a pickler numbers its objects in order, so this one's bits have flipped
        self._memo += [None] * (slot + 1 - len(self._memo))
        self._memo[slot] = self._stack[-1]

    def _persist(self) -> None:
        identifier = self._stack[-1]
        self._stack[-1] = node = PickleNode(PERSISTENT, identifier if type(identifier) is tuple else (identifier,))
        self.persistent_ids.append(node)

    def _set_items(self, values: list[Any]) -> None:
        target = self._stack[-1]
        if type(target) is PickleNode:
            target.items = target.items or {}
        items = target.items if type(target) is PickleNode else target
        dict.update(items, zip(map(_as_key, values[::2]), values[1::2], strict=True))  # type: ignore[arg-type]

    def _append(self, values: list[Any]) -> None:
        target = self._stack[-1]
        if type(target) is PickleNode:
            target.elements = target.elements or []
        list.extend(target.elements if type(target) is PickleNode else target, values)  # type: ignore[arg-type]


def _fixed_size(code: int) -> int:
    """The bytes that follow an opcode at the least, from pickletools' code for the size of its argument."""
    return code if code > 0 else 4 if code == pickletools.TAKEN_FROM_ARGUMENT4U else 1


def _as_key(key: Any) -> Any:
    return key if type(key) in _PLAIN_KEYS or (type(key) is int and abs(key) < 2**60) else OddKey(key)


def _call(called: Any, arguments: Any) -> PickleNode:
    if type(arguments) is not tuple:
        raise TypeError
    if called == "copy_reg._reconstructor" and arguments:  # how protocols 0 and 1 make an instance
        called, arguments = arguments[0], ()
    if (
        type(called) is PickleNode and called.kind == PERSISTENT
    ):  # old torch files keep a module's source with its class
        called = next((each for each in called.arguments[:2] if type(each) is Global), None)
    return PickleNode(called if type(called) is Global else "object", arguments)
