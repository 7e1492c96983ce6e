"""A stand-in on loopback for Hugging Face's Hub, with as much of its protocol as HfFileSystem and `push_to_hub` use.

A child process reaches it with `env=os.environ | hub.environment(folder)`, and this one after `hub.connect(...)`.
It asks for every file of a repository inside the commit itself, so neither LFS nor Xet takes part.
"""

import base64
import contextlib
import hashlib
import json
import re
from fnmatch import fnmatch
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl, unquote

from tests.cloud_servers import Blob, Store, byte_range

USER, TOKEN = "me", "hf_a-token-for-the-stand-in"

_API = re.compile(r"/api/(?P<kind>model|dataset|bucket)s/(?P<name>[^/]+/[^/]+)(/(?P<action>[^/]+)(/(?P<rest>.*))?)?")
_DOWNLOAD = re.compile(r"/((?P<kind>dataset|bucket)s/)?(?P<name>[^/]+/[^/]+)/(?P<action>resolve)/(?P<rest>.*)")


class Hub(Store):
    """Private repositories and buckets, by roots such as "me/model", "datasets/me/data" and "buckets/me/runs".

    `commits` has the root, the message and the changed paths of each commit. A repository has only the branch "main".
    """

    def __init__(self, *roots):
        super().__init__(has_folders=False)
        self.roots, self.commits, self._xet_files = set(roots), [], {}

    def environment(self, home):
        """The variables that keep huggingface_hub to this server, and its caches in the folder `home`."""
        switches = {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        online = {"HF_HUB_OFFLINE": "0", "TRANSFORMERS_OFFLINE": "0", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        return {"HF_ENDPOINT": self.endpoint, "HF_TOKEN": TOKEN, "HF_HOME": str(home), **switches, **online}

    def connect(self, monkeypatch, home):
        """Send this process's huggingface_hub here, although it has read the environment already.

        A bucket's bytes go through Xet's native client, which is replaced. The rest of the library runs as it is.
        """
        from huggingface_hub import constants, hf_api
        from huggingface_hub.utils import _xet

        for name, value in self.environment(home).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, "ENDPOINT", self.endpoint)
        template = self.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(hf_api.api, "endpoint", self.endpoint)
        commit = SimpleNamespace(start_upload_file=self._upload_to_xet, start_upload_bytes=self._upload_to_xet)
        session = SimpleNamespace(new_upload_commit=lambda **_: contextlib.nullcontext(commit))
        monkeypatch.setattr(_xet, "get_xet_session", lambda: session)

    def files(self, root):
        """The contents of a repository or a bucket, by path."""
        with self.turn:
            keys = (key for key in sorted(self.blobs) if key.startswith(f"{root}/"))
            return {key[len(root) + 1 :]: self.blobs[key].data for key in keys}

    def answer(self, method, path, query, headers, body):
        is_known = headers["Authorization"] == f"Bearer {TOKEN}"
        if path == "/api/validate-yaml":
            return _json({})
        if path == "/api/whoami-v2" and is_known:
            return _json({"type": "user", "name": USER, "orgs": [], "auth": {"accessToken": {"role": "write"}}})
        if path == "/api/repos/create" and is_known:
            return self._create(json.loads(body))
        asked = _API.fullmatch(path) or _DOWNLOAD.fullmatch(path)
        if not (asked and is_known and (root := _root(asked["kind"], asked["name"])) in self.roots):
            return _error(404 if is_known else 401, "RepoNotFound")
        action, rest, is_bucket = asked["action"], asked["rest"] or "", asked["kind"] == "bucket"
        if action and not is_bucket:
            revision, _, rest = rest.partition("/")
            if revision != "main":
                return _error(404, "RevisionNotFound")
        if action in (None, "revision"):
            about = {"private": True, "createdAt": "2024-01-01T00:00:00.000Z", "size": 0, "totalFiles": 0}
            return _json({"id": asked["name"], "sha": self._head, **about})
        if action == "tree":
            return self._tree(root, unquote(rest), query.get("recursive", "").lower() == "true", is_bucket)
        if action == "resolve":
            return self._download(root, unquote(rest), headers["Range"])
        handlers = {"paths-info": self._info, "preupload": self._plan, "commit": self._commit, "batch": self._batch}
        return handlers[action](root, body) if action in handlers else (501, {}, b"")

    @property
    def _head(self):
        return f"{len(self.commits):040x}"

    def _create(self, asked):
        root = _root(asked.get("type"), f"{asked['organization'] or USER}/{asked['name']}")
        status = 409 if root in self.roots else 200
        self.roots.add(root)
        return status, *_json({"url": f"{self.endpoint}/{root}"})[1:]

    def _tree(self, root, folder, is_recursive, is_bucket):
        keys, prefixes = self.listing(f"{root}/{folder}".rstrip("/") + "/", None if is_recursive else "/")
        if is_bucket and f"{root}/{folder}" in self.blobs:  # a bucket lists by prefix
            keys.append(f"{root}/{folder}")
        if folder and not (keys or prefixes or is_bucket):
            return _error(404, "EntryNotFound")
        folders = [{"type": "directory", "path": each[len(root) + 1 : -1], "oid": "0"} for each in prefixes]
        return _json(folders + [self._describe(root, key[len(root) + 1 :]) for key in keys])

    def _describe(self, root, path):
        data = self.blobs[f"{root}/{path}"].data
        return {"type": "file", "path": path, "size": len(data), "oid": _git_id(data), "xetHash": None}

    def _download(self, root, path, wanted):
        if (blob := self.blobs.get(f"{root}/{path}")) is None:
            return _error(404, "EntryNotFound")
        status, headers, data = byte_range(blob.data, wanted) if wanted else (200, {}, blob.data)
        return status, headers | {"ETag": f'"{_git_id(blob.data)}"', "X-Repo-Commit": self._head}, data

    def _info(self, root, body):
        is_json = body.startswith(b"{")
        paths = json.loads(body)["paths"] if is_json else [v for key, v in parse_qsl(body.decode()) if key == "paths"]
        return _json([self._describe(root, path) for path in paths if f"{root}/{path}" in self.blobs])

    def _plan(self, root, body):
        files = self.files(root)
        patterns = files.get(".gitignore", b"").decode().split()

        def plan(path):
            is_ignored = any(fnmatch(path.rpartition("/")[2], each) for each in patterns)
            oid = _git_id(files[path]) if path in files else None
            return {"path": path, "uploadMode": "regular", "shouldIgnore": is_ignored, "oid": oid}

        return _json({"files": [plan(each["path"]) for each in json.loads(body)["files"]]})

    def _commit(self, root, body):
        header, *changes = map(json.loads, body.splitlines())
        if any(
            each["key"] == "deletedFile" and f"{root}/{each['value']['path']}" not in self.blobs for each in changes
        ):
            return _error(404, "EntryNotFound")
        for change in changes:
            key = f"{root}/{change['value']['path']}"
            if change["key"] == "file":
                self.put(key, Blob(base64.b64decode(change["value"]["content"])))
            else:
                for each in [key] if change["key"] == "deletedFile" else self.listing(key.rstrip("/") + "/", None)[0]:
                    del self.blobs[each]
        self.commits.append((root, header["value"]["summary"], [each["value"]["path"] for each in changes]))
        return _json({"commitUrl": f"{self.endpoint}/{root}/commit/{self._head}", "commitOid": self._head})

    def _batch(self, root, body):
        for change in map(json.loads, body.splitlines()):
            if change["type"] == "deleteFile":
                self.blobs.pop(f"{root}/{change['path']}", None)
            else:
                self.put(f"{root}/{change['path']}", Blob(self._xet_files[change["xetHash"]]))
        return _json({})

    def _upload_to_xet(self, source, **_):
        data = source if isinstance(source, bytes) else Path(source).read_bytes()
        self._xet_files[digest := hashlib.sha256(data).hexdigest()] = data
        result = SimpleNamespace(xet_info=SimpleNamespace(hash=digest, file_size=len(data)))
        return SimpleNamespace(result=lambda: result)


def _root(kind, name):
    return name if kind in (None, "model") else f"{kind}s/{name}"


def _git_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def _json(value):
    return 200, {"Content-Type": "application/json"}, json.dumps(value).encode()


def _error(status, code):
    return status, {"X-Error-Code": code}, b""
