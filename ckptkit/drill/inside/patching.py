"""Putting the redirected calls in the place of Python's own."""

import builtins
import io
import os
import sys
from importlib import _bootstrap_external
from types import SimpleNamespace
from typing import Any

from . import real
from .calls import Call, Calls

_ABILITIES = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids)
_KEEPING_THE_ORIGINALS = (real.__name__, "posix", "nt", "_io")
_WITH_TWO_PATHS = ("rename", "replace", "link", "symlink")


class _Builtin:
    """A replacement that acts as a built-in function does: it pickles by name, and a class does not bind it."""

    def __init__(self, module: str, original: Call, call: Call) -> None:
        self.__module__, self.__doc__, self.__wrapped__, self._call = module, original.__doc__, original, call
        self.__name__ = self.__qualname__ = original.__name__

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        try:
            return self._call(*arguments, **options)
        except OSError as error:  # it must name the script's path, not the scratch directory's
            paths = [os.fspath(each) for each in arguments[:2] if isinstance(each, str | bytes | os.PathLike)]
            if paths and error.errno:
                error.filename = paths[0]
                if self.__name__ in _WITH_TWO_PATHS:
                    error.filename2 = paths[-1]
            raise

    def __reduce__(self) -> str:
        return self.__name__


def standing_for(original: type) -> type:
    """A metaclass for a class that replaces `original`, whose instances then count as its own."""

    class StandIn(type(original)):  # type: ignore[misc]
        def __instancecheck__(cls, value: Any) -> bool:
            is_replacement = type(cls.__base__) is not StandIn
            return isinstance(value, original) if is_replacement else bool(super().__instancecheck__(value))

    return StandIn


def patch_python(calls: Calls) -> None:
    replacements: dict[int, Any] = {}
    for name, call in calls.of_os().items():
        original = getattr(os, name)
        replacement = replacements[id(original)] = _Builtin("os", original, call)
        for functions in _ABILITIES:
            if original in functions:
                functions.add(replacement)
    replacements[id(io.open)] = _Builtin("io", builtins.open, calls.open_file)
    replacements[id(io.open_code)] = _Builtin("io", io.open_code, lambda path: calls.open_file(path, "rb"))
    replacements[id(io.FileIO)] = _redirected_file_class(calls)
    # Modules that a .pth file imported may hold the originals under other names, as may Python 3.10's pathlib.
    holders: list[Any] = [module for name, module in sys.modules.items() if name not in _KEEPING_THE_ORIGINALS]
    for holder in [*holders, getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)]:
        for name, value in list(getattr(holder, "__dict__", {}).items()):
            if id(value) in replacements:
                setattr(holder, name, replacements[id(value)])
    _patch_imports()


def _redirected_file_class(calls: Calls) -> type:
    original = io.FileIO

    def initialize(self: Any, file: Any, mode: str = "r", closefd: bool = True, opener: Call | None = None) -> None:
        calls.with_opener(original.__init__.__get__(self), file, mode, closefd, opener or calls.opener)

    made: type = standing_for(original)("FileIO", (original,), {"__init__": initialize, "__module__": "io"})
    return made


def _patch_imports() -> None:
    """Let the script import a module that it wrote. Installed ones are read directly, which keeps imports quick."""
    machinery: Any = _bootstrap_external
    installed = tuple(os.path.join(prefix, "lib", "") for prefix in (sys.prefix, sys.base_prefix))

    def either(original: Call, redirected: Call) -> Call:
        return lambda path: (original if str(path).startswith(installed) else redirected)(path)

    system, files = machinery._os, machinery._io
    changed = {"stat": either(system.stat, os.stat), "listdir": either(system.listdir, os.listdir), "getcwd": os.getcwd}
    machinery._os = SimpleNamespace(**vars(system) | changed)
    machinery._io = SimpleNamespace(**vars(files) | {"open_code": either(files.open_code, io.open_code)})
