"""Stand-ins on loopback for Google's and Azure's stores, with as much of their protocols as gcsfs and adlfs use."""

import base64
import json
import os
import re
import threading
import zlib
from dataclasses import dataclass, field
from datetime import datetime, timezone
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from tests.loopback import LoopbackServer

# Whatever its token, gcsfs would ask the metadata address what kind of machine this is.
os.environ.update(NO_GCE_CHECK="true", GCSFS_NO_TELEMETRY="true")

BUCKET = "bucket"


@dataclass
class Blob:
    data: bytes = b""
    metadata: dict = field(default_factory=dict)
    updated: datetime = field(default_factory=lambda: datetime.now(timezone.utc))


class Store(LoopbackServer):
    """One bucket. With `has_folders`, a file makes the folders above it, and they stay when it goes."""

    def __init__(self, has_folders):
        super().__init__(_Handler)
        self.has_folders, self.blobs, self.folders = has_folders, {}, set()
        self.requests = []
        self.fault = lambda line: None
        """Gives a status to refuse a request with, or "lost reply", or None."""
        self.turn = threading.RLock()

    def put(self, key, blob):
        with self.turn:
            self.blobs[key] = blob
            while self.has_folders and (key := key.rpartition("/")[0]):
                self.folders.add(key)

    def is_empty(self, folder):
        with self.turn:
            return not any(key.startswith(f"{folder}/") for key in (*self.blobs, *self.folders))

    def listing(self, prefix, delimiter, with_folders=True):
        """The keys and the common prefixes that begin with `prefix`."""
        keys = [*self.blobs, *(f"{folder}/" for folder in self.folders if with_folders)]
        tails = [key.removeprefix(prefix) for key in sorted(keys) if key.startswith(prefix)]
        deeper = {tail for tail in tails if delimiter and delimiter in tail}
        return (
            [prefix + tail for tail in tails if tail not in deeper and prefix + tail in self.blobs],
            sorted({prefix + tail.partition("/")[0] + "/" for tail in deeper}),
        )


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        store, url = self.server, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        store.requests.append(line := f"{self.command} {unquote(self.path)}")
        fault = store.fault(line)
        if isinstance(fault, int):
            status, headers, data = fault, {}, b""
        else:
            with store.turn:
                status, headers, data = store.answer(
                    self.command, url.path, dict(parse_qsl(url.query)), self.headers, body
                )
        if fault == "lost reply":
            self.close_connection = True
            return
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(data)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer


def byte_range(data, header):
    first, last = map(int, header.removeprefix("bytes=").split("-"))
    piece = data[first : last + 1]
    return 206, {"Content-Range": f"bytes {first}-{first + len(piece) - 1}/{len(data)}"}, piece


class Google(Store):
    """The JSON API, for a role that has every right to objects and none to the bucket itself."""

    root = f"gs://{BUCKET}"

    @property
    def options(self):
        return {"token": "anon", "project": "none", "endpoint_url": self.endpoint}

    def answer(self, method, path, query, headers, body):
        bucket, *rest = map(unquote, path.partition("/v1/b/")[2].split("/"))
        if bucket != BUCKET:
            return 404, {}, b""
        if not rest:
            return 403, {}, b"no storage.buckets.get"
        if query.get("uploadType") == "multipart":
            _, description, content = body.split(b"\n\n", 2)
            described = json.loads(description.partition(b"\n")[0])
            if query.get("ifGenerationMatch") == "0" and described["name"] in self.blobs:
                return 412, {}, b""
            self.put(described["name"], Blob(content.rpartition(b"\n--")[0]))
            return self._json(self._describe(described["name"]))
        if rest == ["o"]:
            with_folders = query.get("includeFoldersAsPrefixes") == "true"
            keys, prefixes = self.listing(query.get("prefix", ""), query.get("delimiter"), with_folders)
            return self._json({"kind": "storage#objects", "items": [*map(self._describe, keys)], "prefixes": prefixes})
        if (key := rest[1]) not in self.blobs:
            return 404, {}, b""
        if method == "DELETE":
            del self.blobs[key]
            return 204, {}, b""
        if "moveTo" in rest:
            self.put(rest[-1], self.blobs.pop(key))
            return self._json(self._describe(rest[-1]))
        if query.get("alt") == "media":
            return byte_range(self.blobs[key].data, headers["Range"])
        return self._json(self._describe(key))

    def _describe(self, key):
        blob = self.blobs[key]
        return {
            "bucket": BUCKET,
            "name": key,
            "size": str(len(blob.data)),
            "metadata": blob.metadata,
            "crc32c": str(zlib.crc32(blob.data)),
            "updated": blob.updated.strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        }

    def _json(self, value):
        return 200, {}, json.dumps(value).encode()


class GoogleOverGrpc:
    """What gcsfs asks a hierarchical or zonal bucket over gRPC, answered in this process.

    That channel needs TLS. So its clients are replaced, and the rest of gcsfs runs as it is.
    """

    def __init__(self, store, monkeypatch, *, is_zonal):
        from gcsfs import extended_gcsfs, zb_hns_utils

        self.store, self.is_zonal = store, is_zonal
        self.open_uploads = set()
        self.fault = lambda action, key: None
        """Gives an error to raise, or "dropped" for an append that is lost without one, or None."""

        def returning(value):
            async def method(*arguments):
                return value

            return method

        driver = extended_gcsfs.ExtendedGcsFileSystem
        monkeypatch.setattr(driver, "_serves_control_api", lambda _: True)
        monkeypatch.setattr(driver, "_get_control_plane_client", returning(self))
        monkeypatch.setattr(driver, "_get_grpc_client", returning(self))
        monkeypatch.setattr(driver, "grpc_client", self)
        monkeypatch.setattr(driver, "_uses_grpc_data_path", returning(False))  # reads take the JSON API
        monkeypatch.setattr(zb_hns_utils, "init_aaow", self.start_upload)

    def check(self, action, key):
        if isinstance(fault := self.fault(action, key), BaseException):
            raise fault
        return fault

    async def get_storage_layout(self, **_):
        from google.cloud.storage_control_v2 import StorageLayout

        location_type = "zone" if self.is_zonal else "region"
        return StorageLayout(location_type=location_type, hierarchical_namespace={"enabled": True})

    async def get_folder(self, request, **_):
        from google.api_core.exceptions import NotFound
        from google.cloud.storage_control_v2 import Folder

        if request.name.partition("/folders/")[2] not in self.store.folders:
            raise NotFound(request.name)
        return Folder(name=request.name)

    async def delete_folder(self, request, **_):
        from google.api_core.exceptions import FailedPrecondition

        self.check("delete folder", folder := request.name.partition("/folders/")[2])
        await self.get_folder(request)
        if not self.store.is_empty(folder):
            raise FailedPrecondition("not empty")
        self.store.folders.remove(folder)

    async def start_upload(self, client, bucket, key, *_, if_generation_match=None, metadata=None, **options):
        if if_generation_match == 0 and key in self.store.blobs:
            raise FileExistsError(key)
        return _AppendableObject(self, key, metadata or {})


class _AppendableObject:
    """An upload to a zonal bucket. It replaces the old object at once, and shows whatever has arrived."""

    bucket_name = BUCKET

    def __init__(self, service, key, metadata):
        self.service, self.object_name, self.blob = service, key, Blob(metadata=metadata)
        self._is_stream_open, self.unsent = True, b""
        service.store.put(key, self.blob)
        service.open_uploads.add(self)

    async def append(self, data):
        if self.service.check("append", self.object_name) != "dropped":
            self.blob.data, self.unsent = self.blob.data + self.unsent, bytes(data)

    async def flush(self):
        self.service.check("flush", self.object_name)
        self.blob.data, self.unsent = self.blob.data + self.unsent, b""

    async def close(self, finalize_on_close=False):
        self._is_stream_open = False
        self.service.open_uploads.remove(self)
        await self.flush()


class Azure(Store):
    """The Blob API. With `has_folders` it is that of ADLS Gen2, where a folder answers as a blob."""

    root = f"abfs://{BUCKET}@account.dfs.core.windows.net"
    _DATE = "Mon, 01 Jan 2024 00:00:00 GMT"

    @property
    def options(self):
        key = base64.b64encode(b"dummy-key").decode()
        return {"connection_string": f"AccountName=account;AccountKey={key};BlobEndpoint={self.endpoint}/account"}

    def answer(self, method, path, query, headers, body):
        container, key = re.fullmatch("/account/([^/]*)/?(.*)", unquote(path)).groups()
        found = {"ETag": '"1"', "Last-Modified": self._DATE, "x-ms-blob-type": "BlockBlob"}
        if container != BUCKET:
            return 404, {"x-ms-error-code": "ContainerNotFound"}, b""
        if query.get("comp") == "list":
            return 200, {"Content-Type": "application/xml"}, self._list(query.get("prefix", ""), query.get("delimiter"))
        if not key:
            assert method != "DELETE", "the container itself"
            return 200, found | {"x-ms-meta-owner": "me"}, b""
        if method == "PUT":
            if headers["If-None-Match"] and key in self.blobs:
                return 409, {"x-ms-error-code": "BlobAlreadyExists"}, b""
            self.put(key, Blob(body))
            return 201, found, b""
        if key in self.folders:
            if method != "DELETE":
                return 200, found | {"x-ms-meta-hdi_isfolder": "true"}, b""
            if not self.is_empty(key):
                return 409, {"x-ms-error-code": "DirectoryIsNotEmpty"}, b""
            self.folders.remove(key)
            return 202, {}, b""
        if key not in self.blobs:
            return 404, {"x-ms-error-code": "BlobNotFound"}, b""
        if method == "DELETE":
            del self.blobs[key]
            return 202, {}, b""
        if method == "HEAD":
            return 200, found | {"x-ms-meta-is_directory": "false"}, self.blobs[key].data
        status, where, piece = byte_range(self.blobs[key].data, headers["x-ms-range"])
        return status, found | where, piece

    def _list(self, prefix, delimiter):
        keys, prefixes = self.listing(prefix, delimiter)
        items = [f"<BlobPrefix><Name>{escape(each)}</Name></BlobPrefix>" for each in prefixes if each != prefix]
        items += (
            f"<Blob><Name>{escape(key)}</Name><Properties><Last-Modified>{self._DATE}</Last-Modified><Etag>1</Etag>"
            f"<Content-Length>{len(self.blobs[key].data)}</Content-Length><BlobType>BlockBlob</BlobType>"
            "</Properties></Blob>"
            for key in keys
        )
        return (
            f'<?xml version="1.0" encoding="utf-8"?><EnumerationResults ServiceEndpoint="{self.endpoint}" '
            f'ContainerName="{BUCKET}"><Prefix>{escape(prefix)}</Prefix><Delimiter>{delimiter or ""}</Delimiter>'
            f"<Blobs>{''.join(items)}</Blobs><NextMarker/></EnumerationResults>"
        ).encode()
