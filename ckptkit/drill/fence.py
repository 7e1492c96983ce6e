"""Linux's Landlock around a drilled command: it denies the writes of native code and of other programs."""

import ctypes
import os
import struct
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

# From linux/landlock.h. The calls have these numbers on every architecture that torch runs on.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_FOR_VERSION = _PATH_BENEATH = 1
_NO_NEW_PRIVILEGES = 38
_WRITE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_REMOVE = 1 << 4 | 1 << 5
_MAKE_FILE = 1 << 6 | 1 << 8 | 1 << 11 | 1 << 12
"""Devices, files and links. A new directory, pipe or socket harms nothing, and job scripts begin with `mkdir -p`."""

_DEVICES = ("/dev", "/proc", "/sys")
_SHARED_MEMORY = "/dev/shm"


def is_available() -> bool:
    return _version() >= 2  # the first version denies every rename between directories


def fenced(start: Callable[[], T], writable: Sequence[str]) -> T:
    """Call `start` so that the processes it starts can change files only below `writable`, if the system allows."""

    def restrict_and_start() -> T:
        _restrict_this_thread(writable)
        return start()

    if not is_available():
        return start()
    with ThreadPoolExecutor(1) as thread:  # the restriction is for good, but binds only one thread and its children
        return thread.submit(restrict_and_start).result()


def _restrict_this_thread(writable: Sequence[str]) -> None:
    writing = _WRITE | (_TRUNCATE if _version() >= 3 else 0)
    everything = writing | _REMOVE | _MAKE_FILE | _REFER
    ruleset = _call("syscall", _CREATE_RULESET, struct.pack("=Q", everything), 8, 0)
    try:
        rights_by_path = dict.fromkeys(_DEVICES, writing) | dict.fromkeys((*writable, _SHARED_MEMORY), everything)
        for path, rights in rights_by_path.items():
            with suppress(FileNotFoundError):
                fd = os.open(path, os.O_PATH)
                try:
                    _call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, fd), 0)
                finally:
                    os.close(fd)
        _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
        _call("syscall", _RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _version() -> int:
    try:
        return _call("syscall", _CREATE_RULESET, 0, 0, _ASK_FOR_VERSION) if sys.platform == "linux" else 0
    except OSError:  # an old kernel, or a container that forbids it
        return 0


def _call(function: str, *arguments: int | bytes) -> int:
    values = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    if (result := int(getattr(ctypes.CDLL(None, use_errno=True), function)(*values))) < 0:
        raise OSError(ctypes.get_errno(), f"Landlock failed: {os.strerror(ctypes.get_errno())}")
    return result
