"""A URL's secrets reach its driver and nothing else, and names that only look like secrets stay."""

import base64
import http.server
import logging
import os
import threading
import traceback
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_storage_options

import ckptkit
from ckptkit import CheckpointManager, Mirror
from ckptkit.storage.credentials import without_credentials
from tests.support import assert_same, command, marked

PASSWORDS = ["SEKRET", "SEKRET/pw", "pw/SEKRET/SEKRET", "a/b@SEKRET", "a@SEKRET", "a?SEKRET", "a#SEKRET", "a'b /SEKRET"]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        *((f"sftp://me:{password}@host:22/run", "sftp://me@host:22/run") for password in PASSWORDS),
        *((f"https://{login}@host/run", "https://host/run") for login in ("SEKRET", ":SEKRET", "SEKRET:", "SEKRET:x")),
        *(
            (f"https://host/m.pt{end}", "https://host/m.pt")
            for end in ("?SEKRET", "?a/SEKRET=1", "?a&b=SEKRET", "#SEKRET")
        ),
        ("ftp://me@corp.org:a/SEKRET@host/run", "ftp://me@corp.org@host/run"),
        ("sftp://me:/SEKRET@host/run", "sftp://me@host/run"),
        ("sftp://me:SEKRET@host/run@2", "sftp://me@host/run@2"),
        ("webdav://SEKRET@host/run?SEKRET", "webdav://host/run"),
        ("s3://key:12/SEKRET@bucket/run", "s3://key@bucket/run"),
        ("http://host:80?mail=SEKRET@b", "http://host:80"),
        ("https:/me:SEKRET@host/run", "https:/host/run"),
    ],
)
def test_a_secret_is_left_out(url, shown):
    assert repr(Mirror(url, keep=None)) == f"Mirror({shown!r}, keep=None)"
    message = "could not copy {0} to '{0}': refused"
    assert without_credentials(message.format(url)) == message.format(shown)


@pytest.mark.parametrize(
    "url",
    [
        "abfs://container@account.dfs.core.windows.net/run",
        "s3://bucket/12:30/me@corp.org/run",
        "s3://arn:aws:s3:us-east-1:123456789012:accesspoint/name/run@2",
        "gs://bucket/why?not/run",
        "hf://datasets/org/name@refs/pr/1/model.pt",
        "hf://gpt2@main/model.pt",
        "sftp://user@host/run",
        "sftp://user@host:/run@2",
        "http://host:8080/run@2/a:b",
        "http://[::1]:8080/run@2",
        "file://C:/runs/a@b",
        "/runs/a:b@c?d=e",
    ],
)
def test_a_url_without_secrets_is_shown_as_it_is(url):
    assert repr(Mirror(url, keep=None)) == f"Mirror({url!r}, keep=None)"
    assert without_credentials(f"{url}: ask me@corp.org") == f"{url}: ask me@corp.org"


@pytest.mark.parametrize("name", ["me:SEKRET@host/run", "me:SEKRET/pw@host/run", "a/12:30/me@corp.org", "a/why?not"])
def test_a_run_resumes_whatever_its_url_holds(make_place, caplog, name):
    caplog.set_level(logging.DEBUG, "ckptkit")
    make_place("memory")
    checkpoint = CheckpointManager(f"memory://{name}").save(1, marked(1))
    manager = CheckpointManager(f"memory://{name}")
    assert manager.restore(marked(0)) == checkpoint == manager.restore(marked(0), checkpoint)
    assert "SEKRET" not in f"{checkpoint!r} {checkpoint.path} {manager!r} {caplog.text}"
    assert "SEKRET" in name or checkpoint.path == f"memory://{name}/step-00000001"


@pytest.mark.parametrize("password", PASSWORDS)
def test_a_driver_that_logs_in_gets_the_whole_password(tmp_path, password):
    class LoggingIn(LocalFileSystem):
        """Reads its URLs as the drivers for SFTP, FTP and SMB do."""

        @staticmethod
        def _get_kwargs_from_urls(url):
            return {key: value for key, value in infer_storage_options(url).items() if key not in ("protocol", "path")}

        def __init__(self, **options):
            super().__init__()
            assert (options["username"], options["password"], options["host"]) == ("me", password, "host")

        @classmethod
        def _strip_protocol(cls, path):
            is_url = "://" in path
            return tmp_path.as_posix() + infer_storage_options(path)["path"] if is_url else path.replace(os.sep, "/")

    fsspec.register_implementation("login", LoggingIn, clobber=True)
    url = f"login://me:{password}@host/run"
    assert CheckpointManager(url).save(1, marked(1)).path == "login://me@host/run/step-00000001"
    assert CheckpointManager(url).restore(marked(0)).step == 1 and (tmp_path / "run/step-00000001").is_dir()


@pytest.mark.parametrize(("login", "query"), [("me:SEKRET/pw", ""), ("SEKRET", ""), ("", "?SEKRET")])
def test_a_web_server_gets_the_secret_and_its_refusal_does_not_show_it(tmp_path, caplog, login, query):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            given = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
            is_allowed = (given.removesuffix(":"), self.path) == (login, f"/model.pt{query}")
            first, last = map(int, self.headers.get("Range", f"bytes=0-{len(data) - 1}")[6:].split("-"))
            self.send_response_only(403 if not is_allowed else 206 if "Range" in self.headers else 200)
            self.send_header("Content-Length", last + 1 - first)
            self.end_headers()
            self.command == "GET" and self.wfile.write(data[first : last + 1])

        do_HEAD = do_GET

    caplog.set_level(logging.DEBUG, "ckptkit")
    torch.save(marked(1), tmp_path / "model.pt")
    data = (tmp_path / "model.pt").read_bytes()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        root = f"http://{login and login + '@'}127.0.0.1:{server.server_port}"
        assert_same(ckptkit.load(f"{root}/model.pt{query}"), marked(1))
        if login:  # a file below the URL, which must get the login too
            storage, path = ckptkit.storage.locate(root)
            assert storage.stat(storage.join(path, "model.pt")).size == len(data)
        with pytest.raises(OSError, match=r"other\.pt") as caught:
            ckptkit.load(f"{root}/other.pt{query}")
        outputs = [command(*words, f"{root}/other.pt{query}") for words in (["verify", "--json"], ["inspect"], ["ls"])]
        server.shutdown()
    assert "SEKRET" not in f"{traceback.format_exception(caught.value)} {outputs} {caplog.text}"


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s3://key:SEKRET/x@bucket/run", "no credentials before the bucket"),
        ("gs://SEKRET@bucket/run", "no credentials before the bucket"),
        ("memory://me:a/b@SEKRET/c@host/run", "where this memory:// URL's password ends"),
        ("memory://me:/SEKRET@host/run", "where this memory:// URL's password ends"),
        (Path("https://SEKRET@host/run"), "lost a slash"),
        (Path("s3://key:SEKRET/x@bucket/run"), "lost a slash"),
    ],
)
def test_a_url_that_is_refused_is_not_quoted_with_its_secret(url, message):
    with pytest.raises(ValueError, match=message) as caught:
        CheckpointManager(url)
    assert "SEKRET" not in str(caught.value)
