"""S3 through s3fs's client, one request at a time.

s3fs's file objects upload their parts in turn and publish what they have after an error, and its
listings take some errors for an empty directory.
"""

import asyncio
import errno
import os
import threading
from collections.abc import Coroutine, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

from ckptkit.errors import logger
from ckptkit.storage import parallel
from ckptkit.storage.base import BLOCK_SIZE, Entry, Reader, Writer
from ckptkit.storage.multipart import MAX_PARTS, Parts
from ckptkit.storage.remote import CONNECTIONS, PAGE_SIZE, RangeReader, RemoteStorage
from ckptkit.storage.retries import is_transient, status_of
from ckptkit.storage.s3_copy import SourceReplacedError, copy_object

T = TypeVar("T")

_BLOCKS_IN_LATE_PARTS = 8
_BLOCKS_IN_EQUAL_PARTS = 5  # the fewest with which equal parts hold as large a file as growing ones
_ATTEMPTS_TO_COPY = 3
_SHORTEST_LIMIT_ON_A_REQUEST = 30.0
# A part that is cancelled after the store has received it may land after the abort, and keep the upload alive.
_SECONDS_TO_LAND = 3.0


class S3Storage(RemoteStorage):
    def _connect(self, **overrides: Any) -> Any:
        config = {
            "max_pool_connections": 2 * CONNECTIONS,
            "read_timeout": min(60.0, self.retrier.longest_outage),
            **self._options.get("config_kwargs", {}),
            "retries": {"total_max_attempts": 1},  # ours alone, or the deadlines would multiply
        }
        fs = super()._connect(config_kwargs=config)
        fs.retries = 1
        return fs

    def call(self, path: str, method: str, **parameters: Any) -> Any:
        return self.request(path, lambda fs, native: self._run(_call(fs, native, method, **parameters)))

    def _stat(self, path: str) -> Entry:
        if "/" in self.native(path):
            with suppress(FileNotFoundError), self.open(path, once=True) as reader:
                return Entry(reader.size)
        if self._list(path, MaxKeys=1).get("Contents") or "/" not in self.native(path):
            return Entry(None, is_dir=True)
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)

    def _entries(self, directory: str) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        following: dict[str, str] = {}
        while True:
            page = self._list(directory, Delimiter="/", **following)
            for each in page.get("CommonPrefixes", ()):
                entries[each["Prefix"][:-1].rpartition("/")[2]] = Entry(None, is_dir=True)
            for each in page.get("Contents", ()):
                entries[each["Key"].rpartition("/")[2]] = Entry(each["Size"])
            if not page.get("IsTruncated"):
                return {name: entry for name, entry in entries.items() if name}  # some tools mark folders so
            following = {"ContinuationToken": page["NextContinuationToken"]}

    def open(self, path: str, *, once: bool = False) -> AbstractContextManager[Reader]:
        """Open an object with a GET, since the answer to a HEAD does not tell a missing bucket from a missing key."""

        def fetch(offset: int, buffer: memoryview) -> None:
            self.request(path, lambda fs, native: self._run(_get(fs, native, offset, buffer, IfMatch=version)))

        start = memoryview(bytearray(1 if once else PAGE_SIZE))
        size, version = self.request(path, lambda fs, native: self._run(_get(fs, native, 0, start)))
        return nullcontext(RangeReader(size, fetch, cached=not once, start=bytes(start[:size])))

    @contextmanager
    def create(self, path: str, size: int | None = None) -> Iterator[Writer]:
        upload = _MultipartUpload(self, path, size)
        try:
            yield upload
            upload.finish()
        except BaseException:
            with suppress(OSError):
                upload.abort()
            raise

    def duplicate(self, source: str, target: str) -> None:
        bucket, key, version = self.request(source, lambda fs, native: fs.split_path(native))
        original = {"Bucket": bucket, "Key": key} | ({"VersionId": version} if version else {})
        try:
            for _ in range(_ATTEMPTS_TO_COPY):
                with suppress(SourceReplacedError):
                    copy_object(original, partial(self.call, source), partial(self.call, target))
                    return
        except OSError as error:
            if error.errno != errno.ENOSYS:
                raise
            super().duplicate(source, target)  # a store that cannot copy, or not in parts
            return
        raise OSError(errno.ESTALE, "Another process keeps replacing the file while it is being copied", source)

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self.call(path, "delete_object")

    def abort_uploads(self, directory: str, likely_names: list[str]) -> None:
        key = self.native(directory).partition("/")[2]
        # MinIO lists an upload only under its whole key, and directory buckets refuse a prefix that ends in no slash.
        for prefix in (f"{key}/{name}" for name in ("", *likely_names)):
            try:
                self._abort_uploads_below(directory, prefix)
            except OSError as error:
                if is_transient(error):
                    raise  # the next save tries again
                # A refusal will never pass, and must not keep the directory from being swept.
                logger.info("could not abort the unfinished uploads below %s: %s", directory, error)

    def _abort_uploads_below(self, directory: str, prefix: str) -> None:
        following: dict[str, str] = {}
        while True:
            page = self.call(directory, "list_multipart_uploads", Prefix=prefix, **following)
            for upload in page.get("Uploads", ()):
                path = self.join(directory, upload["Key"][prefix.rindex("/") + 1 :])
                with suppress(FileNotFoundError):
                    self.call(path, "abort_multipart_upload", UploadId=upload["UploadId"])
            following = {
                name: page[f"Next{name}"] for name in ("KeyMarker", "UploadIdMarker") if page.get(f"Next{name}")
            }
            if not (page.get("IsTruncated") and following):
                return

    def needs_equal_parts(self) -> bool:
        """Whether all parts of an upload but the last must have one size. A store says so only after the upload."""
        return bool(getattr(self.fs, "fixed_upload_size", False)) or is_r2(self.fs.s3.meta.endpoint_url)

    def _list(self, directory: str, **parameters: Any) -> Any:
        key = self.native(directory).partition("/")[2]
        return self.call(directory, "list_objects_v2", Prefix=key and f"{key}/", **parameters)

    def _put_if_absent(self, fs: Any, native: str, data: bytes) -> None:
        try:
            self._run(_call(fs, native, "put_object", Body=data, IfNoneMatch="*"))
        except OSError as error:
            status = status_of(error)[0]
            if status == 412:
                raise FileExistsError from None
            if status != 501:
                raise
            with suppress(FileNotFoundError):  # a store without conditional writes
                self._run(_call(fs, native, "head_object"))
                raise FileExistsError from None
            self._run(_call(fs, native, "put_object", Body=data))

    def _check_bucket(self, path: str) -> None:
        """Nothing to check: S3's own error says whether the bucket or the key is missing."""

    def _run(self, request: Coroutine[Any, Any, T]) -> T:
        """Run a request on the driver's event loop. Ctrl-C cancels it, and waits until it has let go of its buffer."""
        limit = max(_SHORTEST_LIMIT_ON_A_REQUEST, 2 * self.retrier.longest_outage)
        loop, is_over = self.fs.loop, threading.Event()
        tasks: list[asyncio.Task[T]] = []

        def start() -> None:
            tasks.append(loop.create_task(asyncio.wait_for(request, limit)))
            tasks[0].add_done_callback(lambda _: is_over.set())

        loop.call_soon_threadsafe(start)
        try:
            parallel.wait(is_over, grace=_SECONDS_TO_LAND)
        except BaseException:
            loop.call_soon_threadsafe(lambda: tasks[0].cancel())
            is_over.wait()
            raise
        return tasks[0].result()


def is_r2(endpoint: str) -> bool:
    return (urlsplit(endpoint).hostname or "").endswith(".r2.cloudflarestorage.com")


async def _call(fs: Any, native: str, method: str, **parameters: Any) -> Any:
    bucket, key, version = fs.split_path(native)
    where = {"Bucket": bucket} | ({} if "Prefix" in parameters else {"Key": key})
    return await fs._call_s3(method, **where, **({"VersionId": version} if version else {}), **parameters)


async def _get(fs: Any, native: str, offset: int, buffer: memoryview, **condition: str) -> tuple[int, str]:
    """Fill the buffer as far as the object reaches. Returns the object's size and version."""
    try:
        reply = await _call(fs, native, "get_object", Range=f"bytes={offset}-{offset + len(buffer) - 1}", **condition)
    except OSError as error:
        status = status_of(error)[0]
        if status == 416 and not condition:  # an empty object has no range
            return 0, ""
        if status in (412, 416):
            raise FileNotFoundError("replaced while it was being read") from None
        raise
    done = 0
    try:
        while chunk := await reply["Body"].read(len(buffer)):
            buffer[done : done + len(chunk)] = chunk
            done += len(chunk)
    finally:
        reply["Body"].close()
    size = int(reply.get("ContentRange", f"/{reply['ContentLength']}").rpartition("/")[2])
    if done != min(len(buffer), size - offset):
        raise ConnectionError("the reply was cut short")
    return size, reply["ETag"]


class _MultipartUpload:
    """An upload whose parts are one block each, or several where there would be too many. `finish` publishes it."""

    threads = 12  # each costs about 28 MiB, with the copies that the client makes

    def __init__(self, storage: S3Storage, path: str, size: int | None) -> None:
        self._call = partial(storage.call, path)
        self._parts = Parts(self._call, storage.fs.s3_additional_kwargs.get("Metadata", {}))
        # Blocks up to `_single_blocks` are a part each; later ones go in groups.
        if size is not None:
            self._single_blocks, self._group = 0, max(1, -(-size // (BLOCK_SIZE * MAX_PARTS)))
        elif storage.request(path, lambda *_: storage.needs_equal_parts()):
            self._single_blocks, self._group = 0, _BLOCKS_IN_EQUAL_PARTS
            self.threads = 4  # each holds a larger part
        else:
            self._single_blocks, self._group = MAX_PARTS // 2, _BLOCKS_IN_LATE_PARTS
        self._waiting: dict[int, dict[int, bytes]] = {}
        self._turn = threading.Lock()

    def write_block(self, offset: int, data: memoryview) -> None:
        index = offset // BLOCK_SIZE
        late = index - self._single_blocks
        part, count = (index, 1) if late < 0 else (self._single_blocks + late // self._group, self._group)
        block = bytes(data)
        with self._turn:
            blocks = self._waiting.setdefault(part, {})
            blocks[index] = block
            is_ready = len(blocks) == count and (offset > 0 or len(data) == BLOCK_SIZE)
        if is_ready:
            self._parts.send(part, self._take(part))

    def finish(self) -> None:
        if len(self._parts) == 0 and set(self._waiting) <= {0}:
            self._call("put_object", Body=self._take(0), Metadata=self._parts.metadata)
            return
        for part in list(self._waiting):
            self._parts.send(part, self._take(part))
        try:
            self._parts.complete()
        except OSError as error:
            if error.errno == errno.EINVAL and 0 < self._single_blocks < len(self._parts):
                hint = "If the store needs parts of equal size, pass storage_options={'fixed_upload_size': True}"
                error.strerror = f"{error.strerror}. {hint}"
            raise

    def abort(self) -> None:
        self._parts.abort()

    def _take(self, part: int) -> bytes:
        return b"".join(block for _, block in sorted(self._waiting.pop(part, {}).items()))
