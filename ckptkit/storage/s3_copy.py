"""A copy inside S3, made of requests that are each short enough to time out and to repeat."""

import errno
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlencode

from ckptkit.storage import parallel
from ckptkit.storage.multipart import MAX_PARTS, Parts
from ckptkit.storage.remote import CONNECTIONS
from ckptkit.storage.retries import is_transient

PART_SIZE = 64 << 20

# A copy in one request keeps these by itself.
_HEADERS = ("CacheControl", "ContentDisposition", "ContentEncoding", "ContentLanguage", "ContentType", "Expires")


class SourceReplacedError(Exception):
    """The source changed between two parts, so the copy was dropped."""


def copy_object(source: Mapping[str, str], on_source: Callable[..., Any], on_target: Callable[..., Any]) -> None:
    """Copy one version of an object, with its metadata and tags.

    source: its `Bucket`, its `Key`, and perhaps a `VersionId`.
    on_source, on_target: make a request about that object, given the client's method and its parameters.
    """
    head = on_source("head_object")
    size = head["ContentLength"]
    if size <= PART_SIZE:
        on_target("copy_object", CopySource=source)
        return
    headers = {name: head[name] for name in _HEADERS if head.get(name)}
    if head.get("TagCount"):
        tags = on_source("get_object_tagging")["TagSet"]
        headers["Tagging"] = urlencode({tag["Key"]: tag["Value"] for tag in tags})
    parts, part_size = Parts(on_target, head["Metadata"], **headers), max(PART_SIZE, -(-size // MAX_PARTS))

    def copy_part(start: int, _: memoryview) -> None:
        parts.copy(start // part_size, source, start, min(size, start + part_size))

    def require_same_source() -> None:
        # Asked afterwards, since not every store takes a condition on the copy of a part.
        now = on_source("head_object")
        if any(now.get(name) != head.get(name) for name in ("ETag", "LastModified", "Metadata")):
            raise SourceReplacedError

    try:
        try:
            parallel.for_each(range(0, size, part_size), copy_part, 0, CONNECTIONS)
        except OSError as error:
            if not is_transient(error):  # a range may lie beyond the end of a new version
                require_same_source()
            raise
        require_same_source()
        parts.complete()
    except BaseException as error:
        with suppress(OSError):
            parts.abort()
        if isinstance(error, FileNotFoundError):
            on_source("head_object")  # callers take FileNotFoundError to mean that there was nothing to copy
            raise OSError(errno.ECANCELED, "Another process aborted the copy", error.filename) from error
        raise
