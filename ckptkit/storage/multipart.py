"""S3's protocol for an object that arrives in parts."""

import os
import threading
from collections.abc import Callable, Mapping
from typing import Any

MAX_PARTS = 10_000

_UPLOAD_TOKEN = "ckptkit-upload"


class Parts:
    """One multipart upload, which starts with its first part. Threads may share it.

    call: makes a request about the object, given the name of the client's method and its parameters.
    headers: further parameters of the object, such as `ContentType`.
    """

    def __init__(self, call: Callable[..., Any], metadata: Mapping[str, str], **headers: Any) -> None:
        self.metadata = {key: value for key, value in metadata.items() if key.lower() != _UPLOAD_TOKEN}
        self.metadata[_UPLOAD_TOKEN] = os.urandom(16).hex()
        self._call, self._headers = call, headers
        self._tags: dict[int, str] = {}
        self._id: str | None = None
        self._starting = threading.Lock()

    def __len__(self) -> int:
        return len(self._tags)

    def send(self, index: int, data: bytes) -> None:
        self._tags[index] = self._add("upload_part", index, Body=data)["ETag"]

    def copy(self, index: int, source: Mapping[str, str], start: int, end: int) -> None:
        """Have the store fill a part with a range of another object."""
        reply = self._add("upload_part_copy", index, CopySource=source, CopySourceRange=f"bytes={start}-{end - 1}")
        self._tags[index] = reply["CopyPartResult"]["ETag"]

    def complete(self) -> None:
        parts = [{"PartNumber": index + 1, "ETag": tag} for index, tag in sorted(self._tags.items())]
        try:
            self._call("complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": parts})
        except FileNotFoundError:  # the upload is gone: completed, if an earlier attempt only lost its reply
            stored = {key.lower(): value for key, value in self._call("head_object")["Metadata"].items()}
            if stored.get(_UPLOAD_TOKEN) != self.metadata[_UPLOAD_TOKEN]:
                raise

    def abort(self) -> None:
        if self._id is not None:
            self._call("abort_multipart_upload", UploadId=self._id)

    def _add(self, method: str, index: int, **parameters: Any) -> Any:
        with self._starting:
            if self._id is None:
                self._id = self._call("create_multipart_upload", Metadata=self.metadata, **self._headers)["UploadId"]
        return self._call(method, UploadId=self._id, PartNumber=index + 1, **parameters)
