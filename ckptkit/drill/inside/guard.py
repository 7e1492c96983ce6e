"""An audit hook that stops the drill before a write or a launch that the redirection did not catch."""

import os
import stat
from typing import Any

from . import launchers, real
from .calls import WRITING, Calls
from .overlay import Overlay

# By audit event: the positions of the paths that it changes.
_CHANGES = {
    "os.chflags": (0,),
    "os.chmod": (0,),
    "os.chown": (0,),
    "os.link": (0, 1),
    "os.mkdir": (0,),
    "os.remove": (0,),
    "os.removexattr": (0,),
    "os.rename": (0, 1),
    "os.rmdir": (0,),
    "os.setxattr": (0,),
    "os.symlink": (1,),
    "os.truncate": (0,),
    "os.utime": (0,),
}
_LAUNCHES = ("subprocess.Popen", "os.exec", "os.posix_spawn")
_WATCHED = frozenset((*_CHANGES, *_LAUNCHES, "open", "sqlite3.connect", "os.system"))
_HARMLESS_IN_A_URI = ("mode=ro", "mode=memory", "immutable=1", ":memory:")


def hook_for(overlay: Overlay, calls: Calls) -> Any:
    direct = tuple(os.path.join(folder, "") for folder in overlay.direct)

    def check(path: Any) -> None:
        name = _path_of_open_file(path) if isinstance(path, int) else os.fsdecode(path)
        if name and not os.path.join(os.path.normpath(name), "").startswith(direct):
            overlay.scratch.stop(f"it was about to change {name} in a way that a drill cannot redirect")

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _WATCHED:
            return
        if event == "open":
            path, mode, flags = arguments
            has_opener = mode is not None and getattr(calls.opening, "file", None) is not None
            if flags & WRITING and not (has_opener or isinstance(path, int) or _is_device_or_pipe(path)):
                check(path)
        elif event == "sqlite3.connect":
            if not any(word in os.fsdecode(arguments[0]) for word in _HARMLESS_IN_A_URI):
                check(arguments[0])
        elif event in _CHANGES:
            for position in _CHANGES[event]:
                check(arguments[position])
        else:
            command = ["sh", "-c", arguments[0]] if event == "os.system" else arguments[1]
            words = [command] if isinstance(command, str | bytes | os.PathLike) else command
            if problem := launchers.objection_to([os.fsdecode(each) for each in words], is_helper=True):
                overlay.scratch.stop(problem)

    return hook


def _path_of_open_file(fd: int) -> str:
    """The path of a descriptor, if the system tells it and the file still has one."""
    try:
        return real.readlink(f"/proc/self/fd/{fd}") if os.fstat(fd).st_nlink and not _is_shared_memory(fd) else ""
    except OSError:
        return ""


def _is_shared_memory(fd: int) -> bool:
    """Whether `shm_open` gave this descriptor. A file there that Python opened for writing is a copy in the overlay."""
    return real.readlink(f"/proc/self/fd/{fd}").startswith("/dev/shm/")


def _is_device_or_pipe(path: Any) -> bool:
    try:
        mode = real.stat(path).st_mode
    except OSError:
        return False
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))
