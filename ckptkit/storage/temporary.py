"""Files that are still being written, and the removal of those whose writer is provably dead.

A temporary file's name says which proof applies. If its writer holds a lock on it, the name has a tag for the
machine, and a free lock proves the writer dead. Otherwise the name has a tag for the writer's process ids, and only
a process that shares those ids can tell.
"""

import os
import re
import socket
import sys
import time
from contextlib import suppress
from functools import cache

import xxhash

from ckptkit.storage import system

_NAME = re.compile(r"\..*\.ckptkit-(?P<tag>[0-9a-f]{8})-(?P<pid>[0-9]{1,9})-[0-9a-f]{8}\.tmp", re.DOTALL)
_LONGEST_STEM = 200  # bytes; most file systems stop at 255
_SHARE_OF_TIME_LISTING = 0.05
_CREATE_NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)

_next_sweep: dict[str, float] = {}


class UnfinishedFile:
    """A new file that is to become `target`. Leaving its `with` block by an error removes it."""

    def __init__(self, target: str) -> None:
        self.target = target
        self.path = ""
        self.fd = -1
        self.is_locked = False

    def open(self, *, lock: bool) -> None:
        """Create the file under a temporary name beside the target, locked if that is asked for and possible."""
        directory, name = os.path.split(self.target)
        if lock:
            self._create(system.join(directory, temporary_name(name, locked=True)))
            # A sweep may get to the file before the lock does.
            self.is_locked = bool(system.try_flock(self.fd)) and os.path.exists(self.path)
            if self.is_locked:
                return
            self.discard()
        self._create(system.join(directory, temporary_name(name)))

    def open_in_place(self) -> None:
        """Create the file under the target's own name, for a file system that cannot rename."""
        self._create(self.target)

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    def discard(self) -> None:
        """Close and remove the file as far as possible. It raises no OSError, which would hide the first one."""
        with suppress(OSError):
            status = os.fstat(self.fd)
            if system.is_fuse(status.st_dev) and not status.st_size and self.path != self.target:
                os.write(self.fd, b"\0")  # an empty file would be uploaded late, after its removal
        with suppress(OSError):
            self.close()
        if self.path:
            with suppress(OSError):
                system.remove(self.path)

    def _create(self, path: str) -> None:
        self.path = path  # before the call, so that Ctrl-C right after it leaves nothing behind
        try:
            self.fd = os.open(path, _CREATE_NEW, 0o666)
        except OSError as error:
            self.path, error.filename = "", self.target
            raise

    def __enter__(self) -> "UnfinishedFile":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        else:
            self.discard()


def stem(name: str) -> str:
    """`name`, or a unique short form of it that leaves room for a suffix."""
    raw = os.fsencode(name)
    if len(raw) <= _LONGEST_STEM:
        return name
    return raw[: _LONGEST_STEM - 17].decode(errors="ignore") + "-" + xxhash.xxh3_64_hexdigest(raw)


def temporary_name(name: str, *, locked: bool = False) -> str:
    """A fresh name for an unfinished `name`. Its leading dot hides it from a script that resumes from `name*`."""
    tag = _machine_tag() if locked else _process_ids_tag()
    return f".{stem(name)}.ckptkit-{tag}-{os.getpid()}-{os.urandom(4).hex()}.tmp"


def is_temporary(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def remove_abandoned(directory: str) -> None:
    """Remove the temporary files in `directory` whose writers are provably dead."""
    started = time.monotonic()
    if started < _next_sweep.get(directory, 0):
        return
    names = [name for name in os.listdir(directory) if name.endswith(".tmp")]
    # Saving a million samples into one directory must not list it a million times.
    took = time.monotonic() - started
    _next_sweep.clear()
    if took > 0.001:
        _next_sweep[directory] = started + took / _SHARE_OF_TIME_LISTING
    for match in filter(None, map(_NAME.fullmatch, names)):
        path, pid = system.join(directory, match[0]), int(match["pid"])
        with suppress(OSError):  # another user's file, or another process was quicker
            if match["tag"] == _machine_tag():
                _remove_if_unlocked(path, pid)
            elif match["tag"] == _process_ids_tag() and not system.is_running(pid):
                os.remove(path)


def _remove_if_unlocked(path: str, pid: int) -> None:
    if sys.platform == "win32":
        return
    fd = os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    try:
        # A writer locks its file before the first byte. Unlike a pid, that proof holds in a restarted container.
        if system.try_flock(fd) and (os.fstat(fd).st_size or not system.is_running(pid)):
            os.remove(path)
    finally:
        os.close(fd)


@cache
def _machine_tag() -> str:
    """A tag for this machine, since the locks of some cluster file systems do not reach another."""
    return xxhash.xxh32_hexdigest(socket.gethostname().encode())


def _process_ids_tag() -> str:
    """A tag that processes share only if a pid means the same to them: the same machine, boot and container."""
    scope = ["process ids", _machine_tag()]
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        scope += [boot.read(), os.readlink("/proc/self/ns/pid")]
    return xxhash.xxh32_hexdigest(" ".join(scope).encode())
