"""The paths that another tool's files have within a checkpoint. Any disk or store can hold them."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

FILES = "files/"
TRAINER, LIGHTNING = FRAMEWORKS = "$trainer", "$lightning"
"""The entries of `attach`. Their files lie at the top of a checkpoint, where their frameworks expect them."""

_RESERVED = re.compile(
    r"files|extras|manifest\.json|state(-.*)?\.(json|tensors)"
    r"|\.(incomplete|thinned|damaged|pinned|part|extras|files|metrics-.*)"
)
_UNPORTABLE = re.compile(r'[%/\\:*?"<>|#\[\]\x00-\x1f\x7f\udc80-\udcff]|[. ]\Z')


def folder_of(entry: str) -> str:
    """The subfolder for the files of one entry of the state."""
    return FILES + (_escape(entry) or "%")


def stored_path(entry: str, parts: Iterable[str]) -> str:
    return "/".join([*([] if entry in FRAMEWORKS else [folder_of(entry)]), *map(_escape, parts)])


def original_parts(path: str) -> list[str]:
    """The names that the tool gave to a file and to the folders above it."""
    return [unquote(part, errors="surrogateescape") for part in path.split("/")[2 * path.startswith(FILES) :]]


def is_within(entry: str, path: object) -> bool:
    """Whether a save could have written this path for the entry. No such path leads out of the entry's folder."""
    if type(path) is not str or not (parts := original_parts(path)):
        return False
    is_plain = not any(part in ("", ".", "..") or "/" in part or "\0" in part for part in parts)
    return is_plain and stored_path(entry, parts) == path and not (entry in FRAMEWORKS and is_reserved(parts[0]))


def is_reserved(name: str) -> bool:
    """Whether a name at the top of a framework's checkpoint is one of ckptkit's."""
    return _RESERVED.fullmatch(name) is not None


def _escape(name: str) -> str:
    return _UNPORTABLE.sub(lambda match: f"%{ord(match[0]) & 0xFF:02X}", name)
