"""Names for files being written, and proof that the writer of one is dead."""

import os
import re
import socket
import sys
import time
from contextlib import suppress
from functools import cache

import xxhash

from ckptkit.storage import system

_NAME = re.compile(r"\..*\.ckptkit-(?P<host>[0-9a-f]{8})-(?P<pid>[0-9]{1,9})-[0-9a-f]{8}\.tmp", re.DOTALL)
_LONGEST_STEM = 200  # bytes; most file systems stop at 255
_SHARE_OF_TIME_LISTING = 0.05

_next_sweep: dict[str, float] = {}


def stem(name: str) -> str:
    """`name`, or a unique short form of it that leaves room for a suffix."""
    raw = os.fsencode(name)
    if len(raw) <= _LONGEST_STEM:
        return name
    return raw[: _LONGEST_STEM - 17].decode(errors="ignore") + "-" + xxhash.xxh3_64_hexdigest(raw)


def temporary_name(name: str) -> str:
    """It starts with a dot, so that a script which resumes from `name*` never finds it."""
    return f".{stem(name)}.ckptkit-{_host()}-{os.getpid()}-{os.urandom(4).hex()}.tmp"


def is_temporary(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def remove_abandoned(directory: str) -> None:
    started = time.monotonic()
    if started < _next_sweep.get(directory, 0):
        return
    names = [name for name in os.listdir(directory) if name.endswith(".tmp")]
    # Saving a million samples into one directory must not list it a million times.
    took = time.monotonic() - started
    _next_sweep.clear()
    if took > 0.001:
        _next_sweep[directory] = started + took / _SHARE_OF_TIME_LISTING
    for name in names:
        match = _NAME.fullmatch(name)
        if match and match["host"] == _host():
            with suppress(OSError):  # another user's file, or another process was quicker
                _remove_if_abandoned(os.path.join(directory, name), int(match["pid"]))


def _remove_if_abandoned(path: str, pid: int) -> None:
    if sys.platform == "win32":
        if os.path.getsize(path):
            os.remove(path)  # refused while its writer has it open
        return
    fd = os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    try:
        # A writer locks its file before the first byte. That outlives a reused pid, as in containers.
        unlocked = system.try_flock(fd)
        if (unlocked and os.fstat(fd).st_size) or (unlocked is not False and not _is_running(pid)):
            os.remove(path)
    finally:
        os.close(fd)


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


@cache
def _host() -> str:
    """Neither pids nor, on some cluster file systems, locks mean anything on another machine."""
    return xxhash.xxh32_hexdigest(socket.gethostname().encode())
