"""Libraries that open files in native code. As each is imported, its functions get their paths from the overlay."""

import functools
import os
import sys
import zlib
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from typing import Any

from .calls import Call
from .overlay import Overlay
from .patching import standing_for

Use = Callable[[Overlay, str, tuple[Any, ...], dict[str, Any]], str]
"""Gives the path to pass on, from the script's path, the positional arguments after it, and the keywords."""


def _reads(overlay: Overlay, path: str, *unused: Any) -> str:
    return overlay.find(path).visible


def _replaces(overlay: Overlay, path: str, *unused: Any) -> str:
    return overlay.to_write(overlay.find(path), keeps_contents=False)


def _edits(overlay: Overlay, path: str, *unused: Any) -> str:
    return overlay.to_write(overlay.find(path), keeps_contents=True)


def _by_mode(overlay: Overlay, path: str, later: tuple[Any, ...], options: dict[str, Any]) -> str:
    mode = later[0] if later else options.get("mode", "r")
    return (_reads if mode in ("r", "rb") else _replaces if mode in ("w", "wb") else _edits)(overlay, path)


def _maps(overlay: Overlay, path: str, later: tuple[Any, ...], options: dict[str, Any]) -> str:
    return (_edits if (later[0] if later else options.get("shared")) else _reads)(overlay, path)


def _connects(overlay: Overlay, path: str, later: tuple[Any, ...], options: dict[str, Any]) -> str:
    if path in ("", ":memory:") or path.startswith("file:"):
        return path  # the guard looks at a URI
    for journal in (overlay.find(path + "-wal"), overlay.find(path + "-journal")):
        if journal.mode and not overlay.find(path).upper:
            overlay.to_change(journal)
    return _edits(overlay, path)


def _meets(overlay: Overlay, path: str, *unused: Any) -> str:
    """A place for a rendezvous that is new in each run, since the ranks of the one before were killed."""
    name = zlib.crc32(os.fsencode(os.path.abspath(path)))
    return os.path.join(os.environ.get("CKPTKIT_DRILL", overlay.scratch.path), f"store-{name}")


# By module: a function, the position and the keyword of its path, and what it does with that.
_FUNCTIONS: dict[str, Sequence[tuple[str, int, str, Use]]] = {
    "torch": (
        ("_C.PyTorchFileWriter.__init__", 1, "", _replaces),
        ("_C.PyTorchFileReader.__init__", 1, "", _reads),
        ("_C.ScriptModule.save", 1, "filename", _replaces),
        ("_C.ScriptModule._save_for_mobile", 1, "filename", _replaces),
        ("_C.ScriptFunction.save", 1, "filename", _replaces),
        ("_C.import_ir_module", 1, "", _reads),
        ("_C._autograd._ProfilerResult.save", 1, "", _replaces),
        ("_C._distributed_c10d.FileStore.__init__", 1, "file_name", _meets),
        ("UntypedStorage.from_file", 0, "filename", _maps),
        ("from_file", 0, "filename", _maps),
    ),
    "safetensors": (("serialize_file", 1, "filename", _replaces), ("safe_open", 0, "filename", _reads)),
    "sqlite3.dbapi2": (("connect", 0, "database", _connects),),
    "tokenizers": (("Tokenizer.save", 1, "path", _replaces), ("Tokenizer.from_file", 0, "path", _reads)),
    "h5py": (("File.__init__", 1, "name", _by_mode),),
    "pyarrow": (("memory_map", 0, "path", _by_mode),),
}


def patch_libraries(overlay: Overlay, others: dict[str, Callable[[Any], None]]) -> None:
    """Patch the libraries, now or when they are imported. `others` has further patches, by module."""
    patches = others | {name: functools.partial(_patch, overlay, rows) for name, rows in _FUNCTIONS.items()}
    for name in patches.keys() & sys.modules.keys():
        patches[name](sys.modules[name])
    sys.meta_path.insert(0, _PatchingFinder(patches))


class _PatchingFinder:
    def __init__(self, patches: dict[str, Callable[[Any], None]]) -> None:
        self._patches = patches

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._patches:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        loader: Any = spec and spec.loader
        if loader is not None:
            execute = loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                if module.__name__ == name:  # a zip file has one loader for all its modules
                    self._patches[name](module)

            loader.exec_module = execute_and_patch
        return spec


def _patch(overlay: Overlay, rows: Sequence[tuple[str, int, str, Use]], module: Any) -> None:
    for dotted, position, keyword, use in rows:
        *owners, name = dotted.split(".")
        owner = functools.reduce(lambda outer, inner: getattr(outer, inner, None), owners, module)
        if owner is None or (original := getattr(owner, name, None)) is None:
            continue  # this version or build lacks it
        replacement: Any = _redirected(overlay, original, position, keyword, use)
        if isinstance(original, type):
            replacement = _class_made_by(replacement, original)
        elif isinstance(owner, type) and position == 0:
            replacement = staticmethod(replacement)
        setattr(owner, name, replacement)


def _redirected(overlay: Overlay, call: Call, position: int, keyword: str, use: Use) -> Call:
    @functools.wraps(call, updated=())
    def redirected(*arguments: Any, **options: Any) -> Any:
        is_positional = len(arguments) > position
        path = arguments[position] if is_positional else options.get(keyword)
        if isinstance(path, str | bytes | os.PathLike):
            try:
                place = use(overlay, os.fsdecode(path), arguments[position + 1 :], options)
            except OSError as error:
                error.filename = os.fspath(path)
                raise
            if is_positional:
                arguments = (*arguments[:position], place, *arguments[position + 1 :])
            else:
                options[keyword] = place
        return call(*arguments, **options)

    return redirected


def _class_made_by(call: Call, original: type) -> Any:
    """A class in the place of a native one that allows no subclass."""
    members = {"__new__": lambda cls, *arguments, **options: call(*arguments, **options), "__doc__": original.__doc__}
    return standing_for(original)(original.__name__, (), members)
