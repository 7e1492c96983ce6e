"""What Windows needs done differently. This module is imported only there."""

import ctypes
import sys
import time
from collections.abc import Callable
from typing import TypeVar

assert sys.platform == "win32"

T = TypeVar("T")

SECONDS_TO_WAIT_FOR_A_READER = 5.0
SECONDS_TO_WAIT_FOR_A_WRITER = 0.5

_MAX_DIRECTORY_PATH = 247  # MAX_PATH, less the room for a short name in it
_REPLACE_EXISTING, _WRITE_THROUGH = 0x1, 0x8
_QUERY_LIMITED_INFORMATION, _STILL_ACTIVE, _NO_SUCH_PROCESS = 0x1000, 259, 87

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.MoveFileExW.argtypes = ctypes.c_wchar_p, ctypes.c_wchar_p, ctypes.c_ulong
_kernel32.OpenProcess.restype = ctypes.c_void_p


def retry_while_denied(call: Callable[[], T], seconds: float) -> T:
    deadline, pause = time.monotonic() + seconds, 0.001
    while True:
        try:
            return call()
        except PermissionError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, 0.05)


def wait_until_closed(call: Callable[[], None]) -> None:
    """Rename or remove something, which Windows denies while a reader or a virus scanner has it open."""
    try:
        retry_while_denied(call, SECONDS_TO_WAIT_FOR_A_READER)
    except PermissionError as error:
        error.strerror = f"{error.strerror}. If it is open or mapped in any program, close it there"
        raise


def replace(source: str, target: str) -> None:
    """Rename, and return once that is on the disk. Windows documents no way to sync a directory afterwards."""
    if not _kernel32.MoveFileExW(source, target, _REPLACE_EXISTING | _WRITE_THROUGH):
        code = ctypes.get_last_error()
        raise OSError(None, ctypes.FormatError(code).rstrip(". "), source, code, target)


def without_length_limit(path: str) -> str:
    """An absolute path in the form that may pass 260 characters, if it comes near that."""
    if len(path) <= _MAX_DIRECTORY_PATH or path.startswith(("\\\\?\\", "\\\\.\\")):
        return path
    path = path.replace("/", "\\")
    return "\\\\?\\UNC" + path[1:] if path.startswith("\\\\") else "\\\\?\\" + path


def is_running(pid: int) -> bool:
    """Whether a process may be alive. On Windows `os.kill(pid, 0)` would send Ctrl-C."""
    handle = ctypes.c_void_p(_kernel32.OpenProcess(_QUERY_LIMITED_INFORMATION, False, pid))
    if not handle:
        return ctypes.get_last_error() != _NO_SUCH_PROCESS
    try:
        status = ctypes.c_ulong()
        return not _kernel32.GetExitCodeProcess(handle, ctypes.byref(status)) or status.value == _STILL_ACTIVE
    finally:
        _kernel32.CloseHandle(handle)
