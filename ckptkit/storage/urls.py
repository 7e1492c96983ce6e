"""From a path or a URL to its storage, with no credential in the name that is shown."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

from ckptkit.storage.base import Storage
from ckptkit.storage.credentials import BUCKET_SCHEMES, LOST_SLASH, Url
from ckptkit.storage.credentials import without_credentials as without_credentials
from ckptkit.storage.local import LocalStorage

PathLike = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

LONGEST_OUTAGE = 120.0
"""Seconds for which a store's transient errors are retried."""

_URL = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]+)://")
_CHAINED = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://.*)?::[A-Za-z][A-Za-z0-9+.-]+://")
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
            return _open_store(url["scheme"], Url.parse(path), dict(options or {}), longest_outage)
        path = path[url.end() :]
        if sys.platform == "win32" and re.match("/[A-Za-z]:", path):  # file:///C:/runs
            path = path[1:]
    if not path:
        raise ValueError("the path is empty")
    if re.match(LOST_SLASH, path):
        raise ValueError(f"{Url.parse(path)} is a URL that has lost a slash: pass it as a str, not a Path")
    path = os.path.expanduser(path)
    # abspath folds "link/.." by text, which is not where the system would go.
    climbs = os.pardir in path.replace(os.sep, "/").split("/")
    storage = LocalStorage()
    return storage, storage.resolve(path) if climbs else os.path.abspath(path)


def _open_store(scheme: str, url: Url, options: dict[str, Any], longest_outage: float) -> tuple[Storage, str]:
    # Here, since these imports take longer than a whole `ckptkit verify` of a small directory.
    from ckptkit.storage.azure import AzureStorage
    from ckptkit.storage.gcs import GoogleStorage
    from ckptkit.storage.hub import HubStorage
    from ckptkit.storage.remote import RemoteStorage, check_driver
    from ckptkit.storage.retries import Retrier
    from ckptkit.storage.s3 import S3Storage

    if url.login and scheme in BUCKET_SCHEMES:  # the driver would send it to the store as the bucket's name
        raise ValueError(f"{scheme}:// URLs take no credentials before the bucket: give them in storage_options")
    if url.is_ambiguous:
        raise ValueError(
            f"it is unclear where this {scheme}:// URL's password ends and its path begins: give the password in "
            "storage_options, and put no ':' after a host that has no port"
        )
    check_driver(scheme)
    if not (address := url.address.strip("/") if scheme == "memory" else url.address.rstrip("/")):
        raise ValueError(f"{scheme}:// needs a bucket or a path after it")
    given = [*_secrets_in(options), *url.secrets]
    secrets = sorted({*given, *map(unquote, given), quote(url.password, safe="%")}, key=len, reverse=True)

    def redact(text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, "***") if len(secret) >= _SHORTEST_SECRET else text
        return without_credentials(text)

    kinds: dict[str, type[RemoteStorage]] = {
        **dict.fromkeys(("s3", "s3a"), S3Storage),
        **dict.fromkeys(("gs", "gcs"), GoogleStorage),
        **dict.fromkeys(("abfs", "abfss", "az"), AzureStorage),
        "hf": HubStorage,
    }
    path = url.shown_start + address
    return kinds.get(scheme, RemoteStorage)(url, path, options, Retrier(longest_outage, redact)), path


def _secrets_in(value: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _secrets_in(inner, is_secret or bool(_SECRET_OPTION.search(str(key))))
    elif isinstance(value, str):
        yield from [value] if is_secret else Url.parse(value).secrets if _URL.match(value) else ()
