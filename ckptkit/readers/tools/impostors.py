"""What arrives under a checkpoint's name when a save, a copy or a download goes wrong."""

import re

from ckptkit.readers.tools.listing import File
from ckptkit.storage.base import read_bytes

_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|!--)", re.IGNORECASE)
_STORE_ERROR = re.compile(rb"\s*(<\?xml[^>]*>\s*)?<Error>")
_SAMPLE_SIZE = 4096


def failed_download(file: File) -> str | None:
    """The cause, if the file is what a server or Git gives in place of the real one."""
    if file.opening.startswith((b"version https://git-lfs", b"version https://hawser")):
        return "it is a Git LFS pointer, not the checkpoint: run `git lfs pull`"
    if _WEB_PAGE.match(file.opening):
        return "it is an HTML page, not the checkpoint: download it again"
    if _STORE_ERROR.match(file.opening):
        return "it is an error message from a server, not the checkpoint: download it again"
    return None


def failed_copy(file: File) -> str | None:
    """The cause, if the file is a failed download, or is empty or blank as after a power cut."""
    if not file.opening:
        return "the file is empty"
    if any(file.opening[:512]):
        return failed_download(file)
    size = file.reader.size
    starts = (*(size * part // 16 for part in range(16)), max(0, size - _SAMPLE_SIZE))
    is_blank = not any(any(read_bytes(file.reader, start, _SAMPLE_SIZE)) for start in starts)
    return f"it {'is all' if is_blank else 'starts with'} zeros: its contents never reached the disk"
