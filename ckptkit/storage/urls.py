"""From a path or a URL to its storage, with no credential in the name that is shown."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from ckptkit.storage.base import Storage
from ckptkit.storage.local import LocalStorage

PathLike = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

LONGEST_OUTAGE = 120.0
"""Seconds for which a store's transient errors are retried."""

_URL = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]+)://")
_CHAINED = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://.*)?::[A-Za-z][A-Za-z0-9+.-]+://")
_PASSWORD = re.compile(r"(?<=://)([^/@:]*):([^/]*)@")
_QUERY = re.compile(r"\?[^\s/=?]+=[^\s'\"]*")
_SECRET_OPTION = re.compile("key|secret|token|pass|credential|connection_string|auth|cookie", re.IGNORECASE)
_SHORTEST_SECRET = 6


def locate(
    location: PathLike, options: StorageOptions = None, *, longest_outage: float = LONGEST_OUTAGE
) -> tuple[Storage, str]:
    """The storage that holds `location`, and its path there. A later chdir does not move it."""
    if not isinstance(options, Mapping | None):
        raise TypeError(f"storage_options must be a dict, not a {type(options).__name__}")
    path = os.fsdecode(location)
    if _CHAINED.match(path):
        raise ValueError("chained URLs are not supported, since a cache in between could serve or keep stale files")
    if url := _URL.match(path):
        if url["scheme"] not in ("file", "local"):
            return _open_store(url["scheme"], path, dict(options or {}), longest_outage)
        path = path[url.end() :]
        if sys.platform == "win32" and re.match("/[A-Za-z]:", path):  # file:///C:/runs
            path = path[1:]
    if not path:
        raise ValueError("the path is empty")
    if re.match("(s3a?|gc?s|abfss?|az|memory):[/\\\\]", path):
        raise ValueError(f"{without_credentials(path)} is a URL that has lost a slash: pass it as a str, not a Path")
    path = os.path.expanduser(path)
    # abspath folds "link/.." by text, which is not where the system would go.
    climbs = os.pardir in path.replace(os.sep, "/").split("/")
    storage = LocalStorage()
    return storage, storage.resolve(path) if climbs else os.path.abspath(path)


def without_credentials(text: str) -> str:
    """Remove the password and the query from a URL, or from a message that may quote one."""
    return _QUERY.sub("", _PASSWORD.sub(r"\1@", text)) if ":/" in text else text


def _open_store(scheme: str, url: str, options: dict[str, Any], longest_outage: float) -> tuple[Storage, str]:
    # Here, since these imports take longer than a whole `ckptkit verify` of a small directory.
    from ckptkit.storage.remote import RemoteStorage, check_driver
    from ckptkit.storage.retries import Retrier
    from ckptkit.storage.s3 import S3Storage

    check_driver(scheme)
    prefix, _, rest = without_credentials(url).partition("://")
    if not (rest := rest.strip("/") if scheme == "memory" else rest.rstrip("/")):
        raise ValueError(f"{prefix}:// needs a bucket or a path after it")
    secrets = [*_secrets_in(options), *(match[2] for match in _PASSWORD.finditer(url)), *_QUERY.findall(url)]
    secrets = sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True)

    def redact(text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, "***") if len(secret) >= _SHORTEST_SECRET else text
        return without_credentials(text)

    kind = S3Storage if scheme in ("s3", "s3a") else RemoteStorage
    return kind(url, f"{prefix}://{rest}", options, Retrier(longest_outage, redact)), f"{prefix}://{rest}"


def _secrets_in(value: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _secrets_in(inner, is_secret or bool(_SECRET_OPTION.search(str(key))))
    elif isinstance(value, str):
        yield from [value] if is_secret else (match[2] for match in _PASSWORD.finditer(value))
