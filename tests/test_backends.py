"""The same behaviour on a disk, in memory, on S3 and on mounts; and URLs themselves."""

import gc
import http.server
import json
import os
import re
import sys
import threading
import traceback
from functools import partial

import fsspec
import pytest
import s3fs
import torch
from safetensors.torch import save as safetensors_bytes

import ckptkit
from ckptkit import Best, CheckpointManager, CheckpointWarning, DirectoryInUseError, Last
from ckptkit.run.commit import Claim
from ckptkit.storage import BLOCK_SIZE, remote
from ckptkit.storage.base import read_bytes
from tests import mounts
from tests.places import Place
from tests.support import assert_same, command, make_state, marked, plain, train

LARGE = {"model": {"w": torch.arange(5_000_001, dtype=torch.int32)}, "other": torch.arange(1_000_003)}


class AnotherBucket(s3fs.S3FileSystem):
    """A real driver with buffered files, which takes the way that Google's and Azure's take."""

    protocol = "az"


STORES = ["memory", *(pytest.param(name, marks=pytest.mark.s3) for name in ("s3", "other bucket"))]


@pytest.fixture(params=["disk", *STORES, *(pytest.param(name, marks=mounts.MARKS) for name in mounts.REAL)])
def place(request, make_place):
    if request.param != "other bucket":
        return make_place(request.param)
    fsspec.register_implementation("az", AnotherBucket, clobber=True)
    bucket = make_place("s3")
    return Place(bucket.root.replace("s3", "az", 1), bucket.options)


@pytest.mark.parametrize("size", [0, 5, BLOCK_SIZE, BLOCK_SIZE + 1])
def test_a_file_is_written_and_read_in_ranges(place, size):
    storage, data = place.storage, (bytes(range(251)) * 40_000)[:size]
    storage.write_bytes(place / "file", data)
    assert place.read("file") == data and storage.entries(place.root)["file"].size == size
    for once in (True, False):
        with storage.open(place / "file", once=once) as reader:
            for start, count in ((0, 0), (0, 9), (3, 300_000), (262_140, 9), (size - 2, 9), (size + 5, 9)):
                assert read_bytes(reader, max(0, start), count) == data[max(0, start) :][:count]


@pytest.mark.parametrize("blocks", [0, 2])
def test_a_write_that_fails_leaves_the_old_file(place, blocks):
    place.write("dir/file", b"old")
    with pytest.raises(ZeroDivisionError), place.storage.create(place / "dir/file") as writer:
        for index in range(blocks):
            writer.write_block(index * BLOCK_SIZE, memoryview(bytes(BLOCK_SIZE)))
        raise ZeroDivisionError
    del writer
    gc.collect()
    assert place.files("dir") == {"file": b"old"}


@pytest.mark.parametrize("data", [b"", b"token"])
def test_a_marker_is_exclusive(place, data):
    place.storage.create_exclusive(place / "marker", data)
    with pytest.raises(FileExistsError):
        place.storage.create_exclusive(place / "marker", data.upper())


def test_a_run_saves_prunes_thins_falls_back_and_resumes(place, uploads_take_no_time):
    keep, state = [Last(2), Best("loss", "min", weights_only=True)], make_state()
    with place.manager(keep=keep) as manager:
        for step in manager.steps(state, 4, every=1):
            train(state, 1)
            manager.request_save({"loss": step})
            if step == 3:
                expected = plain(state)
        assert [(each.step, each.weights_only) for each in manager.checkpoints()] == [(1, True), (3, False), (4, False)]
    best = manager.best("loss", "min")
    assert best.path == place / "run/step-00000001"
    assert place.names("run/step-00000001") == [".thinned", "manifest.json", "model.safetensors"]
    assert ckptkit.load_weights(best, storage_options=place.options).keys() == state["model"].state_dict().keys()
    place.flip_bit("run/step-00000004/state.safetensors")
    assert [item.status for item in place.verify().items] == ["ok", "ok", "damaged"]
    with pytest.warns(CheckpointWarning, match="using step 3"):
        place.manager().restore(state)
    assert_same(plain(state), expected)


def test_large_files_and_a_copy_to_a_disk_and_back(place, tmp_path):
    place.manager().save_async(1, LARGE).result()
    disk = Place(str(tmp_path / "elsewhere"))
    disk.fill("run", place.files())
    with disk.manager() as manager:
        assert_same(manager.load(), LARGE)
        manager.save(2, LARGE | {"more": 1})
    place.fill("back", disk.files())
    assert_same(place.manager("back").load(), LARGE | {"more": 1})


def test_names_are_taken_literally(place):
    is_limited = place.kind == "exfat" or (place.is_local and sys.platform == "win32")  # neither allows * or ?
    names = ("r1", "r[1]", *(("r[!x]", "ü #%20") if is_limited else ("r*", "ü ?#%20")))
    for name in names:
        with place.manager(name, keep=Last(1)) as manager:
            assert manager.restore({}) is None
            manager.save(1, marked(1))
    with place.manager("r[1]", keep=Last(1)) as manager:
        manager.save(2, marked(2))
    assert [place.manager(name).load()["mark"] for name in names] == [1, 2, 1, 1]


def test_the_drop_in_with_backups(place):
    place.write("dir/notes", b"")
    for value in (1, 2, LARGE, LARGE):
        place.save(value, "dir/model.pt", backups=2)
    assert place.names("dir") == [".model.pt.backup-2", ".model.pt.backup-3", "model.pt", "notes"]
    assert_same(place.load("dir/model.pt"), LARGE)
    assert_same(ckptkit.load_weights(place / "dir/model.pt", storage_options=place.options), LARGE["model"])
    place.flip_bit("dir/model.pt", 9_000_000)
    with pytest.warns(CheckpointWarning, match="tensor model/w"):
        assert_same(place.load("dir/model.pt"), LARGE)
    place.save(marked(1), "dir/old.pt", _use_new_zipfile_serialization=False)
    assert_same(place.load("dir/old.pt"), marked(1))
    place.write("dir/plain.safetensors", safetensors_bytes(LARGE["model"]))
    assert_same(place.load("dir/plain.safetensors"), LARGE["model"])
    for missing in (partial(place.load, "dir/nothing.pt"), partial(place.verify, "nothing")):
        with pytest.raises(FileNotFoundError):
            missing()


def test_every_command(place, uploads_take_no_time):
    place.manager().save(1, marked(1))
    options = [f"--storage-option={key}={json.dumps(value)}" for key, value in (place.options or {}).items()]
    place.write("old/notes.txt", b"")
    place.save(marked(2), "old/model.pt")
    for arguments, expected in (
        (["seal", place / "old"], "Sealed 2 files"),
        (["import", place / "old/model.pt", place / "run", "--step=2"], "Imported step 2"),
        (["verify", place.root], "resume will use step 2"),
        (["ls", place / "run"], "full"),
        (["inspect", place / "run"], "float32 [4]"),
        (["prune", place / "run", "--last=1", "--yes"], "Deleted or thinned 1"),
        (["export", place / "run", place / "release"], "Exported 1 tensors"),
    ):
        code, output, error = command(*arguments, *options)
        assert (code, error) == (0, "") and expected in output
    assert place.steps() == ["step-00000002"]
    assert_same(ckptkit.load_weights(place / "release", storage_options=place.options), marked(2)["model"])


def test_a_writer_that_no_lock_kept_out_does_not_write_into_a_checkpoint(place):
    checkpoint, before = place.manager().save(1, marked(1)), place.files()
    with pytest.raises(DirectoryInUseError, match="has just saved"):
        Claim(place.storage, checkpoint.path).take()
    assert place.files() == before


@pytest.mark.parametrize("name", ["run?x=secret", "run/?x=secret", "run?x=secret/inner", "run?versionId=secret"])
@pytest.mark.parametrize("place", STORES, indirect=True)
def test_a_run_whose_url_has_a_query_never_looks_like_a_first_run(place, name):
    place.manager("run").save(1, marked(1))
    manager, before = place.manager(name), place.names("")
    calls = [
        partial(manager.restore, {}),
        manager.checkpoints,
        partial(manager.save, 2, {}),
        partial(place.verify, name),
    ]
    for call in calls:
        with pytest.raises((ValueError, OSError), match="has a query") as caught:
            call()
        assert "secret" not in str(caught.value)
    assert place.names("") == before


@pytest.mark.parametrize("place", STORES, indirect=True)
def test_a_single_file_whose_url_has_a_query(place):
    place.save(marked(1), "model.pt?x=1")
    assert_same(place.load("model.pt?x=1"), marked(1))
    assert_same(ckptkit.load_weights(place / "model.pt?x=1", storage_options=place.options), marked(1)["model"])
    assert place.verify("model.pt?x=1").ok


class WithSettingsInItsUrls(fsspec.implementations.local.LocalFileSystem):
    """Like the drivers for SFTP and SMB, it takes no query or fragment for a part of the path."""

    @classmethod
    def _strip_protocol(cls, path):
        return re.sub("^settings://|[?#].*", "", path).replace(os.sep, "/")


def test_a_query_that_the_driver_takes_for_its_settings(tmp_path):
    fsspec.register_implementation("settings", WithSettingsInItsUrls, clobber=True)
    CheckpointManager(f"settings://{tmp_path.as_posix()}/run?x=1").save(1, marked(1))
    assert CheckpointManager(f"settings://{tmp_path.as_posix()}/run?x=1").restore(marked(0)).step == 1
    for ending in ("?flag", "#part"):  # the names below these would be cut off with them
        with pytest.raises(ValueError, match="has a query or a fragment"):
            CheckpointManager(f"settings://{tmp_path.as_posix()}/run{ending}").restore({})


def test_a_file_url_is_a_local_path(tmp_path):
    manager = CheckpointManager(f"file://{tmp_path}/a b")
    path = manager.save(1, {}).path
    assert path == str(tmp_path / "a b" / "step-00000001") and (tmp_path / "a b" / ".lock").exists()


@pytest.mark.parametrize(
    ("url", "error", "message"),
    [
        ("gs://bucket/run", ImportError, "pip install gcsfs"),
        ("abfs://container/run", ImportError, "pip install adlfs"),
        ("nonsense://a/b", ValueError, "no fsspec driver for nonsense://"),
        ("s3://", ValueError, "needs a bucket"),
        ("s3:/bucket/run", ValueError, "lost a slash"),
        ("simplecache::s3://bucket/run", ValueError, "chained"),
    ],
)
def test_a_url_that_cannot_work_says_why(monkeypatch, url, error, message):
    for driver in ("gcsfs", "adlfs"):
        monkeypatch.setitem(sys.modules, driver, None)
    for scheme in ("gs", "abfs"):  # fsspec remembers the drivers that other tests have used
        monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, scheme, raising=False)
    with pytest.raises(error, match=message):
        CheckpointManager(url)


class Talkative(fsspec.AbstractFileSystem):
    protocol = "talkative"

    def ls(self, path, **options):
        raise PermissionError(f"refused {self.storage_options}, talkative://me:url-password@host/run?sig=signature")


def test_credentials_stay_out_of_names_and_errors():
    fsspec.register_implementation("talkative", Talkative, clobber=True)
    options = {"token": "top-token", "client": {"secret_key": "inner-secret"}, "region": "north"}
    manager = CheckpointManager("talkative://me:url-password@host/run?sig=signature", storage_options=options)
    with pytest.raises(PermissionError, match="north") as caught:
        manager.restore({})
    text = "".join(traceback.format_exception(caught.value)) + repr(manager)
    assert "talkative://me@host/run" in text and caught.value.__context__ is None
    assert not [secret for secret in ("top-token", "inner-secret", "url-password", "signature") if secret in text]


def test_a_driver_with_real_directories(tmp_path):
    class Mounted(fsspec.implementations.local.LocalFileSystem):
        @classmethod
        def _strip_protocol(cls, path):
            return path.removeprefix("mounted://").replace(os.sep, "/")

    fsspec.register_implementation("mounted", Mounted, clobber=True)
    with CheckpointManager(f"mounted://{tmp_path.as_posix()}/run", keep=Last(1)) as manager:
        for step in (1, 2):
            manager.save(step, LARGE)
        assert_same(manager.load(), LARGE)
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == [".run.json", "step-00000002"]


def test_a_signed_link_loads(tmp_path):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            first, last = map(int, self.headers.get("Range", f"bytes=0-{len(data) - 1}")[6:].split("-"))
            self.send_response(403 if self.path != "/model.pt?sig=abc" else 206 if "Range" in self.headers else 200)
            self.send_header("Content-Length", last + 1 - first)
            self.end_headers()
            self.command == "GET" and self.wfile.write(data[first : last + 1])

        do_HEAD = do_GET

    torch.save(big := torch.arange(remote.PAGE_SIZE), tmp_path / "model.pt")
    data = (tmp_path / "model.pt").read_bytes()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        assert_same(ckptkit.load(f"http://127.0.0.1:{server.server_port}/model.pt?sig=abc"), big)
        server.shutdown()
