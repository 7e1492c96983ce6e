"""Repositories and buckets on Hugging Face's Hub. Like objects, their files appear whole, and make their folders."""

import errno
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO, TypeVar

from ckptkit.storage import scratch
from ckptkit.storage.base import BLOCK_SIZE, Writer
from ckptkit.storage.credentials import Url
from ckptkit.storage.remote import RemoteStorage
from ckptkit.storage.retries import Retrier

T = TypeVar("T")

# By name, since older releases of the library lack some.
_NO_SUCH_PLACE = {"RepositoryNotFoundError", "RevisionNotFoundError", "BucketNotFoundError", "HFValidationError"}


class HubStorage(RemoteStorage):
    requests_at_once = 1

    def __init__(self, url: Url, shown_as: str, options: dict[str, Any], retrier: Retrier) -> None:
        super().__init__(url, shown_as, {"block_size": 1, **options}, retrier)  # or each read fetches 5 MiB more
        self._has_buckets, self._has_directories, self._has_seen_bucket = True, False, True

    def request(self, path: str, call: Callable[[Any, str], T], *, repeatable: bool = True) -> T:
        def afresh(fs: Any, native: str) -> T:
            fs.dircache.clear()  # this driver ignores use_listings_cache
            try:
                return call(fs, native)
            except OSError as error:
                if _NO_SUCH_PLACE.isdisjoint(type(each).__name__ for each in (error, error.__cause__)):
                    raise
            fs.invalidate_cache()  # it would remember the refusal
            # The driver reports it like a missing file, which would make a wrong token look like a first run.
            raise OSError(errno.ENXIO, "the repository, branch or bucket does not exist, or the token may not see it")

        return super().request(path, afresh, repeatable=repeatable)

    @contextmanager
    def create(self, path: str, size: int | None = None) -> Iterator[Writer]:
        # The driver's own stream also goes through a local file, but cannot be retried, and leaves that file behind.
        with ExitStack() as stack:
            yield (staged := _Staged(stack))
            source = staged.finish()
            self.request(path, lambda fs, native: _upload(fs, native, source))
        try:
            self.stat(path)
        except FileNotFoundError:
            raise OSError(errno.EPERM, "The Hub left the file out: does a .gitignore there name it?", path) from None

    def _put_if_absent(self, fs: Any, native: str, data: bytes) -> None:
        try:
            fs.info(native)  # the driver's `exists` takes any error for a no
        except FileNotFoundError:
            _upload(fs, native, data)
        else:
            raise FileExistsError

    def remove_dir(self, path: str) -> None:
        """A folder goes with its last file."""


class _Staged:
    """Collects a file for an upload: in memory if it is less than a block, and otherwise on the local disk."""

    threads = 1

    def __init__(self, stack: ExitStack) -> None:
        self._stack, self._whole = stack, b""
        self._folder: scratch.ScratchFolder | None = None
        self._file: BinaryIO | None = None

    def write_block(self, offset: int, data: memoryview) -> None:
        if offset == 0 and len(data) < BLOCK_SIZE:
            self._whole = bytes(data)
            return
        if self._file is None:
            scratch.sweep(tempfile.gettempdir())
            folder = os.path.join(tempfile.gettempdir(), scratch.new_name())
            self._folder = scratch.ScratchFolder(folder, is_private=True)
            self._stack.callback(self._folder.remove)
            self._file = self._stack.enter_context(open(os.path.join(folder, "upload"), "wb"))  # noqa: SIM115
        self._file.write(data)

    def finish(self) -> bytes | str:
        """The bytes, or the path of the file that has them."""
        if self._file is None:
            return self._whole
        self._file.close()
        return self._file.name


def _upload(fs: Any, native: str, source: bytes | str) -> None:
    from huggingface_hub import HfApi

    api, to = HfApi(endpoint=fs.endpoint, token=fs.token), fs.resolve_path(native)
    if hasattr(to, "bucket_id"):
        api.batch_bucket_files(to.bucket_id, add=[(source, to.path)])
    else:
        where = {"repo_id": to.repo_id, "repo_type": to.repo_type, "revision": to.revision}
        api.upload_file(path_or_fileobj=source, path_in_repo=to.path_in_repo, **where)
