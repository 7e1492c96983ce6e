"""Telling whether a `for` statement was left by an exception. Its iterator is only dropped, and is told nothing."""

import dis
import inspect
from types import FrameType

_DROPPING_ON_PURPOSE = ("POP_TOP", "POP_ITER")
"""The instructions with which `break` and `return` drop the iterator. An exception drops it at the one that raised."""


class ForStatement:
    """The statement that is asking an iterator for an item, from `frame` or through generators such as tqdm's."""

    def __init__(self, frame: FrameType | None) -> None:
        frame = _outside_generators(frame)
        # Not the frame itself, which would keep its variables alive.
        self._frame = (id(frame), frame.f_code) if frame and _instruction(frame) == "FOR_ITER" else None

    def is_left_by_exception(self, frame: FrameType | None) -> bool:
        """When `frame` drops the iterator. False wherever that can't be known, as when a variable held it."""
        frame = _outside_generators(frame)
        if frame is None or (id(frame), frame.f_code) != self._frame:
            return False
        instruction = _instruction(frame)
        is_of_a_variable = instruction.startswith(("STORE_", "DELETE_", "RETURN_"))
        return not (is_of_a_variable or instruction in (*_DROPPING_ON_PURPOSE, "FOR_ITER", "END_FOR"))


def _outside_generators(frame: FrameType | None) -> FrameType | None:
    while frame is not None and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame


def _instruction(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]
