"""`info` and `extras`: what a checkpoint records for people and other tools, and no restore reads."""

import json
import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ckptkit.catalog import extras
from ckptkit.formats import checksums, tree
from ckptkit.formats.manifest import EXTRAS, FileRecord, is_inside
from ckptkit.progress import Meter
from ckptkit.state import rng
from ckptkit.storage import BLOCK_SIZE, Storage

MAX_INFO_SIZE = 1 << 20

WriteExtras = Callable[[str], object]


def as_info(info: Mapping[Any, Any] | None) -> dict[str, Any]:
    """A copy as plain JSON. A value that JSON lacks becomes its text."""
    if not isinstance(info, Mapping | None):
        raise TypeError(f"info must be a dict, such as vars(args), not a {type(info).__name__}")
    room = MAX_INFO_SIZE

    def convert(value: Any, depth: int) -> Any:
        nonlocal room
        if isinstance(value, Mapping) and depth < tree.MAX_DEPTH:
            return {str(key): convert(each, depth + 1) for key, each in value.items()}
        if isinstance(value, Sequence) and not isinstance(value, str | bytes | range) and depth < tree.MAX_DEPTH:
            return [convert(each, depth + 1) for each in value]
        value = value.item() if getattr(value, "shape", None) == () and hasattr(value, "item") else value
        is_plain = type(value) in (type(None), bool, int, str) or (type(value) is float and math.isfinite(value))
        plain = value if is_plain else str(value)
        if (room := room - len(str(plain)) - 1) < 0:
            raise _too_large()
        return plain

    converted: dict[str, Any] = convert(info or {}, 0)
    if len(json.dumps(converted, separators=(",", ":"))) > MAX_INFO_SIZE:
        raise _too_large()
    return converted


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
        with extras.writing(storage, directory, list(self._files)):
            for name, path in self._files.items():
                size, blocks = path.stat().st_size, list[str]()
                with path.open("rb") as file, storage.create(extras.path_in(storage, directory, name), size) as writer:
                    for offset in range(0, size, BLOCK_SIZE):
                        blocks.append(checksums.describe(block := memoryview(file.read(BLOCK_SIZE))))
                        writer.write_block(offset, block)
                        meter.advance()
                records.append(FileRecord(name, "extras", size, tuple(blocks)))
        return tuple(records)


def _remove_folder(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def _too_large() -> ValueError:
    return ValueError(f"info is beyond its limit of {MAX_INFO_SIZE:,} bytes: put bulk data in the state or in extras")
