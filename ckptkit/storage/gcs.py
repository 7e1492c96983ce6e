"""Google Cloud Storage through gcsfs.

A hierarchical bucket has real folders. In a zonal bucket an object appears, and replaces the old one, as soon as its
upload starts, and nothing takes that back. So there a file gets a temporary name, and is moved once it is whole.
"""

import errno
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from typing import Any

import fsspec
import xxhash

from ckptkit.storage.base import Entry
from ckptkit.storage.remote import RemoteStorage
from ckptkit.storage.temporary import is_temporary

_LONGEST_UPLOAD = timedelta(days=1)
# Without it gcsfs only logs a failure to close an upload, and listings may give too small a size.
_FINALIZE = {"finalize_on_close": True}


class GoogleStorage(RemoteStorage):
    _may_move: bool | None = None

    def can_rename(self, directory: str) -> bool:
        if not self._shows_uploads(directory):
            return True
        if self._may_move is None:
            self._may_move = self.can_remove(directory)  # a move takes the right to delete
        return self._may_move

    def remove_abandoned(self, directory: str) -> None:
        """Remove temporary files that are a day old. A writer that still lived would fail, and publish nothing."""
        with suppress(OSError):
            if not self._shows_uploads(directory):
                return
            for info in self.request(directory, lambda fs, native: fs.ls(native, detail=True, prefix=".")):
                name = info["name"].rpartition("/")[2]
                if is_temporary(name) and datetime.now(timezone.utc) - info["mtime"] > _LONGEST_UPLOAD:
                    self.remove(self.join(directory, name))

    def _stat(self, path: str) -> Entry:
        if self._is_bucket(path):
            self.request(path, self._ask_for_bucket)
            return Entry(None, is_dir=True)
        return super()._stat(path)

    def _ask_for_bucket(self, fs: Any, bucket: str) -> None:
        # Not `info`: without storage.buckets.get, which the roles for objects lack, it calls an empty bucket missing.
        fs.call("GET", "b/{}/o", bucket.rstrip("/"), maxResults=1)

    def _remove_folder(self, path: str) -> None:
        # On a flat bucket this makes no request. On a hierarchical one the store refuses a folder that is not empty.
        self.request(path, lambda fs, native: fs.rmdir(native))

    def _shows_uploads(self, path: str) -> bool:
        return self.request(path, _shows_uploads)

    def _write_options(self, fs: Any, native: str) -> dict[str, Any]:
        return _FINALIZE if _shows_uploads(fs, native) else {}

    def _needs_temporary_name(self, path: str, size: int | None) -> bool:
        if not self._shows_uploads(path):
            return False
        if self.can_rename(self.split(path)[0]):
            return True
        if size is None or self.request(path, lambda fs, native: fs.exists(native)):
            reason = "A zonal bucket shows a file before it is whole, unless the key may also delete and so move it"
            raise PermissionError(errno.EACCES, reason, path)
        return False

    def _publish(self, temporary: str, path: str, size: int) -> None:
        uploaded = self.request(temporary, lambda fs, native: fs.info(native))
        if uploaded["size"] != size:
            raise OSError(errno.EIO, f"The store has only {uploaded['size']:,} of {size:,} bytes", path)

        def move(fs: Any, native: str) -> None:
            # Not `mv_file`, which answers any error with a copy, and so hides it behind a zonal bucket's refusal.
            bucket, source, _ = fs.split_path(self.native(temporary))
            try:
                fs.call("POST", "b/{}/o/{}/moveTo/o/{}", bucket, source, fs.split_path(native)[1])
            except FileNotFoundError:  # moved, if an earlier attempt only lost its reply
                found = fs.info(native)
                if found["size"] != size or found.get("crc32c", "") != uploaded.get("crc32c"):
                    raise

        self.request(path, move)

    def _drop_stream(self, stream: Any) -> None:
        if not hasattr(stream, "finalize_on_close"):
            super()._drop_stream(stream)
            return
        stream.finalize_on_close = False  # it cannot be discarded, and its connection stays until it is closed
        stream.close()

    def _put_if_absent(self, fs: Any, native: str, data: bytes) -> None:
        if not _shows_uploads(fs, native):
            super()._put_if_absent(fs, native, data)
            return
        # An attempt that fails can leave the marker empty. The next one knows it by its metadata, and fills it.
        metadata = {"ckptkit-marker": xxhash.xxh3_128_hexdigest(data)}
        try:
            found = fs.info(native)
        except FileNotFoundError:
            fs.pipe_file(native, data, mode="create", metadata=metadata, **_FINALIZE)
            return
        if found["size"] >= len(data) or found.get("metadata") != metadata:
            raise FileExistsError
        fs.pipe_file(native, data, metadata=metadata, **_FINALIZE)


def _shows_uploads(fs: Any, native: str) -> bool:
    """Whether gcsfs writes to this bucket by appending to a visible object. It asks the store once for each bucket."""
    # gcsfs has no public name for this. The first one also covers Rapid Cache, and only later versions have it.
    ask = getattr(fs, "_should_use_grpc_write_path", None) or getattr(fs, "_is_zonal_bucket", None)
    return ask is not None and bool(fsspec.asyn.sync(fs.loop, ask, native.partition("/")[0]))
