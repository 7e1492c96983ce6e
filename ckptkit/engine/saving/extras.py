"""`info` and `extras`: what a checkpoint records for people and other tools, and no restore reads."""

import dataclasses
import json
import math
import os
import shutil
import tempfile
import weakref
from argparse import Namespace
from collections import UserString
from collections.abc import Callable, Iterable, Mapping, Sequence, Set, ValuesView
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ckptkit.run import subfolders
from ckptkit.run.formats import checksums, tree
from ckptkit.run.formats.manifest import EXTRAS, FileRecord, is_inside
from ckptkit.state import rng
from ckptkit.storage import BLOCK_SIZE, Storage
from ckptkit.storage.progress import Meter

MAX_INFO_SIZE = 1 << 20

WriteExtras = Callable[[str], object]


def as_info(info: Mapping[Any, Any] | None) -> dict[str, Any]:
    """A copy as plain JSON. A value that JSON lacks becomes its text."""
    if not isinstance(info, Mapping | None):
        raise TypeError(f"info must be a dict, such as vars(args), not a {type(info).__name__}")
    try:
        converted: dict[str, Any] = _InfoConverter().convert(info or {}, ())
    except RecursionError:  # in the text of a class that is unknown here
        raise _too_deep() from None
    if len(json.dumps(converted, separators=(",", ":"))) > MAX_INFO_SIZE:
        raise _too_large()
    return converted


class _InfoConverter:
    """Counts the bytes as it goes, since a few containers that share their children can stand for terabytes."""

    def __init__(self) -> None:
        self._room = MAX_INFO_SIZE

    def convert(self, value: Any, ancestors: tuple[int, ...]) -> Any:
        if id(value) in ancestors:
            return self._counted("...")
        if len(ancestors) > tree.MAX_DEPTH:
            raise _too_deep()
        inner = (*ancestors, id(value))
        if isinstance(value, Mapping):
            self._counted(" ")
            return {self._text(key, inner): self.convert(each, inner) for key, each in value.items()}
        if isinstance(value, Sequence) and not isinstance(value, str | bytes | range | UserString):
            self._counted(" ")
            return [self.convert(each, inner) for each in value]
        value = value.item() if getattr(value, "shape", None) == () and hasattr(value, "item") else value
        is_plain = type(value) in (type(None), bool, int, str) or (type(value) is float and math.isfinite(value))
        return self._counted(value) if is_plain else self._text(value, inner)

    def _text(self, value: Any, ancestors: tuple[int, ...]) -> str:
        """The value's text, once what it will show is known to be within the limits."""
        room = self._room
        for part in _parts_in_text(value):
            self.convert(part, ancestors)
        self._room = room
        return str(self._counted(str(value)))

    def _counted(self, plain: Any) -> Any:
        self._room -= len(str(plain)) + 1
        if self._room < 0:
            raise _too_large()
        return plain


class ExtraFiles:
    """What the user's function has written into an empty local folder, which lasts as long as this object."""

    def __init__(self, write: WriteExtras) -> None:
        self._folder = tempfile.mkdtemp(prefix="ckptkit-extras-")
        self.discard = weakref.finalize(self, _remove_folder, self._folder, os.getpid())
        try:
            with rng.left_alone():
                write(self._folder)
            found = (Path(root, name) for root, _, names in os.walk(self._folder, followlinks=True) for name in names)
            self._files = {EXTRAS + path.relative_to(self._folder).as_posix(): path for path in sorted(found)}
            if odd := [name for name, path in self._files.items() if not (is_inside(name) and path.is_file())]:
                raise ValueError(f"extras wrote {odd[0]!r}, which is no plain file, or has a name that Windows lacks")
        except BaseException:
            self.discard()
            raise

    def write(self, storage: Storage, directory: str, meter: Meter) -> tuple[FileRecord, ...]:
        records = []
        subfolders.note(storage, directory, self._files)
        with subfolders.writing(storage, directory, list(self._files)):
            for name, path in self._files.items():
                size, blocks, target = path.stat().st_size, list[str](), subfolders.path_in(storage, directory, name)
                with path.open("rb") as file, storage.create(target, size) as writer:
                    for offset in range(0, size, BLOCK_SIZE):
                        blocks.append(checksums.describe(block := memoryview(file.read(BLOCK_SIZE))))
                        writer.write_block(offset, block)
                        meter.advance()
                records.append(FileRecord(name, "extras", size, tuple(blocks)))
        return tuple(records)


def _parts_in_text(value: Any) -> Iterable[Any]:
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value).values()
    if dataclasses.is_dataclass(type(value)):
        return (getattr(value, each.name, None) for each in dataclasses.fields(value) if each.repr)
    return value if isinstance(value, tuple | Set | ValuesView) else ()


def _remove_folder(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def _too_deep() -> ValueError:
    return ValueError(f"info nests deeper than its limit of {tree.MAX_DEPTH} levels")


def _too_large() -> ValueError:
    return ValueError(f"info is beyond its limit of {MAX_INFO_SIZE:,} bytes: put bulk data in the state or in extras")
