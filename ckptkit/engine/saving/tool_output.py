"""What another tool has left in a folder, as plain files that nothing else can change."""

import os
import shutil
import stat
from collections.abc import Iterator

from ckptkit.errors import UnsupportedStateError

Parts = tuple[str, ...]


def replace_links(folder: str) -> None:
    """Put a copy in the place of each link, and of each file that has a second name and so could change later."""
    for name in os.listdir(folder):
        status = os.lstat(path := os.path.join(folder, name))
        if stat.S_ISDIR(status.st_mode):
            replace_links(path)
        elif stat.S_ISLNK(status.st_mode) or status.st_nlink > 1:
            copy = os.path.join(folder, f".copy-{os.urandom(8).hex()}")
            _copy(path, copy)
            os.remove(path)
            os.rename(copy, path)


def contents(folder: str, above: Parts = ()) -> Iterator[tuple[Parts, int | None]]:
    """The path and the size of each file below a folder. An empty subfolder has no size."""
    listing = sorted(os.listdir(folder))
    if above and not listing:
        yield above, None
    for name in listing:
        status = os.lstat(path := os.path.join(folder, name))
        if stat.S_ISDIR(status.st_mode):
            yield from contents(path, (*above, name))
        elif stat.S_ISREG(status.st_mode):
            yield (*above, name), status.st_size
        else:
            raise _not_plain(path)


def _copy(source: str, target: str) -> None:
    if os.path.isfile(source):
        shutil.copyfile(source, target)
    elif not os.path.isdir(source):
        raise _not_plain(source)
    elif os.path.realpath(target).startswith(os.path.join(os.path.realpath(source), "")) or _is_in_itself(source):
        raise UnsupportedStateError(f"Files' save left {source}, which links to a folder that holds the link itself")
    else:
        os.mkdir(target)
        for name in os.listdir(source):
            _copy(os.path.join(source, name), os.path.join(target, name))


def _is_in_itself(path: str) -> bool:
    above = path
    while above != (above := os.path.dirname(above)):
        if os.path.samefile(above, path):
            return True
    return False


def _not_plain(path: str) -> UnsupportedStateError:
    return UnsupportedStateError(f"Files' save left {path}, which is no file or folder, nor a link to one")
