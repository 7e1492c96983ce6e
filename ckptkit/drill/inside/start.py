"""Setting up the redirection in one process."""

import functools
import os
import sys
from typing import Any

from . import guard
from .calls import Calls
from .libraries import patch_libraries
from .overlay import Overlay
from .patching import patch_python
from .scratch import COMPILER_CACHES, VARIABLE, Scratch


def start() -> None:
    scratch = Scratch(os.environ[VARIABLE])
    try:
        with open(scratch.shared_caches, "rb") as file:
            overlay = Overlay(scratch, os.fsdecode(file.read()).splitlines())
    except FileNotFoundError:
        raise RuntimeError(
            f"no drill is under way in {scratch.path}. If this process is on another machine than the drill, set "
            f"TMPDIR to a directory that both share. Outside a drill, unset {VARIABLE}."
        ) from None
    sys.dont_write_bytecode = True
    calls = Calls(overlay)
    patch_python(calls)
    patch_libraries(overlay, {"subprocess": functools.partial(_patch_subprocess, calls, _variables_of_the_drill())})
    _keep_compiler_caches(scratch)
    sys.addaudithook(guard.hook_for(overlay, calls))


def _variables_of_the_drill() -> dict[str, str]:
    names = ("CKPTKIT_DRILL", VARIABLE, "PYTHONWARNINGS", "PYTHONPATH", "TMPDIR", *COMPILER_CACHES)
    return {name: os.environ[name] for name in names if name in os.environ}


def _patch_subprocess(calls: Calls, variables: dict[str, str], subprocess: Any) -> None:
    """Keep a child in the drill though it gets an environment of its own, and let it start in a new directory."""
    initialize = subprocess.Popen.__init__

    @functools.wraps(initialize)
    def redirected(*arguments: Any, **options: Any) -> None:
        if options.get("env") is not None:
            options["env"] = variables | {os.fsdecode(name): value for name, value in options["env"].items()}
        if options.get("cwd") is not None and os.path.isdir(options["cwd"]):
            options["cwd"] = calls.to_enter(options["cwd"])
        initialize(*arguments, **options)

    subprocess.Popen.__init__ = redirected


def _keep_compiler_caches(scratch: Scratch) -> None:
    """Keep the script from moving a compiler's cache into the overlay, where the compiler would not find it."""
    environment: Any = type(os.environ)
    assign = environment.__setitem__

    def assign_unless_cache(self: Any, name: Any, value: Any) -> None:
        is_moved = name in COMPILER_CACHES and not str(value).startswith(scratch.path)
        assign(self, name, os.path.join(scratch.caches, name) if is_moved else value)

    environment.__setitem__ = assign_unless_cache
