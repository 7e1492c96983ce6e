"""The real gcsfs and adlfs, on stand-ins for flat, hierarchical and zonal buckets."""

import errno
import itertools
import json
from contextlib import ExitStack
from datetime import timedelta

import pytest
import torch

import ckptkit
from ckptkit import Last
from ckptkit.storage import BLOCK_SIZE
from ckptkit.storage.temporary import temporary_name
from tests.cloud_servers import Azure, Blob, Google, GoogleOverGrpc
from tests.places import Place
from tests.support import assert_same, command, marked

LARGE = {"model": {"w": torch.ones(BLOCK_SIZE + 9, dtype=torch.uint8)}}
WITH_FOLDERS = ["hierarchical google", "zonal google", "hierarchical azure"]
FLAT = ["flat google", "flat azure"]


@pytest.fixture
def kind():
    return "zonal google"


@pytest.fixture
def store(kind, monkeypatch):
    layout, cloud = kind.split()
    pytest.importorskip("gcsfs" if cloud == "google" else "adlfs")
    with (Google if cloud == "google" else Azure)(has_folders=layout != "flat") as store:
        if cloud == "google" and layout != "flat":
            store.grpc = GoogleOverGrpc(store, monkeypatch, is_zonal=layout == "zonal")
        yield store


@pytest.fixture
def place(store):
    return Place(store.root, store.options)


def contents(store):
    return {key: blob.data for key, blob in store.blobs.items()}


def failing(action, name, error=None, times=None):
    """A fault for each such action on a file with `name` in its name, or only for the first `times`."""
    count = itertools.count()

    def fault(this_action, key):
        if this_action == action and name in key and (times is None or next(count) < times):
            return error or OSError(errno.EIO, "injected")
        return None

    return fault


@pytest.mark.parametrize("kind", ["flat google"])
@pytest.mark.parametrize("name", ["", "run"])
def test_a_first_run_in_an_empty_bucket_that_the_role_may_not_ask_about(place, name):
    assert place.storage.stat(place.root).is_dir
    with pytest.raises(FileNotFoundError):
        place.load("model.pt")
    with place.manager(name) as manager:
        assert manager.restore({}) is None
        manager.save(1, marked(1))
    assert_same(place.manager(name).load(), marked(1))


@pytest.mark.parametrize("kind", FLAT)
def test_a_missing_bucket_is_no_first_run(store):
    place = Place(store.root.replace("bucket", "missing"), store.options)
    for call in (lambda: place.manager().restore({}), lambda: place.load("model.pt"), lambda: place.verify("")):
        with pytest.raises(OSError, match="bucket does not exist") as caught:
            call()
        assert caught.value.errno == errno.ENXIO


@pytest.mark.parametrize("kind", WITH_FOLDERS)
def test_pruning_removes_folders_unless_the_user_put_something_there(store, place):
    store.folders |= {"run", "run/step-00000000"}  # which an earlier job pruned
    with place.manager(keep=Last(1)) as manager:
        manager.save(1, marked(1))
        store.put("run/step-00000001/notes.txt", Blob(b"mine"))
        manager.save(2, marked(2))
        manager.save(3, marked(3))
        assert_same(manager.load(), marked(3))
    assert store.folders == {"run", "run/step-00000001", "run/step-00000003"}
    assert store.blobs["run/step-00000001/notes.txt"].data == b"mine"


@pytest.mark.parametrize("kind", ["hierarchical azure"])
def test_a_folder_that_was_already_gone_does_not_make_the_bucket_flat_for_good(store, place):
    place.storage.remove_dir(place / "gone")
    store.folders.add("empty")
    assert place.storage.entries(place / "empty") == {}
    place.storage.remove_dir(place / "empty")
    assert not store.folders


@pytest.mark.parametrize("kind", ["hierarchical google", "hierarchical azure"])
def test_a_key_with_no_right_to_folders_still_prunes(store, place):
    store.fault = lambda line: 403 if line.startswith("DELETE") and line.rstrip("/").endswith("00001") else None
    with place.manager(keep=Last(1)) as manager:
        for step in (1, 2, 3):
            manager.save(step, marked(step))
        assert [each.step for each in manager.checkpoints()] == [3]
    assert "run/step-00000001" in store.folders and store.is_empty("run/step-00000001")


@pytest.mark.parametrize("kind", FLAT + WITH_FOLDERS)
def test_removing_a_folder_spares_the_bucket_and_a_file_of_that_name(store, place):
    place.storage.remove_dir(place.root)
    assert not store.requests
    store.put("name", Blob())
    place.storage.remove_dir(place / "name")
    assert list(store.blobs) == ["name"]


@pytest.mark.parametrize("kind", FLAT)
def test_a_flat_bucket_pays_for_no_folders_and_no_moves(store, place, kind):
    place.storage.remove_dir(place / "first")
    assert len(store.requests) == (2 if "azure" in kind else 0)
    store.requests.clear()
    place.storage.remove_dir(place / "second")
    place.storage.remove_abandoned(place.root)
    place.storage.write_bytes(place / "file", b"data")
    assert len(store.requests) == 1 and contents(store) == {"file": b"data"}


@pytest.mark.parametrize("value", [marked(3), LARGE], ids=["small", "large"])
@pytest.mark.parametrize(
    ("action", "name", "error"),
    [
        *((action, name, None) for action in ("append", "flush") for name in ("model.pt", "backup")),
        ("append", "model.pt", "dropped"),
    ],
)
def test_a_failed_save_to_a_zonal_bucket_leaves_the_file_and_its_backups(store, place, value, action, name, error):
    for step in (1, 2):
        place.save(marked(step), "model.pt", backups=1)
    before, backups = contents(store), int(name == "backup")
    store.grpc.fault = failing(action, name, error)
    with pytest.raises(OSError, match=r"injected|has only"):
        place.save(value, "model.pt", backups=backups)
    assert contents(store) == before and not store.grpc.open_uploads


def test_a_zonal_bucket_shows_no_unfinished_file_at_any_moment(store, place):
    """What is there during each step of an upload is what a kill would leave."""
    place.save(marked(1), "model.pt")
    seen = []
    store.grpc.fault = lambda *_: seen.append(contents(store))
    place.save(LARGE, "model.pt", backups=1)
    place.manager(keep=Last(1)).save(1, LARGE)
    whole = contents(store)
    old = whole[".model.pt.backup-1"]
    assert {"run/.run.json", "run/step-00000001/manifest.json"} < whole.keys() and len(seen) > 10
    for key, data in itertools.chain.from_iterable(each.items() for each in seen):
        if key.endswith(".run.json"):  # it changes with the first commit
            assert json.loads(data).keys() == json.loads(whole[key]).keys()
            continue
        assert key.endswith((".tmp", ".incomplete")) or data == whole[key] or (key, data) == ("model.pt", old)
    assert_same((place.load("model.pt"), place.manager().load()), (LARGE, LARGE))


@pytest.mark.parametrize("name", ["model.safetensors", "manifest.json", ".run.json"])
def test_a_checkpoint_whose_upload_to_a_zonal_bucket_fails_does_not_count(store, place, name):
    place.manager(keep=Last(2)).save(1, marked(1))
    notes = store.blobs["run/.run.json"].data
    store.grpc.fault = failing("flush", name)
    with pytest.raises(OSError, match="injected"), place.manager(keep=Last(3 if "run" in name else 2)) as manager:
        manager.save(2, marked(2))
    assert store.blobs["run/.run.json"].data == notes and f"run/step-00000002/{name}" not in store.blobs
    assert place.manager().restore(marked(0)).step == 1


def test_a_failed_export_to_a_zonal_bucket_leaves_the_earlier_one(store, place, manager, run):
    options = [f"--storage-option={key}={value}" for key, value in store.options.items()]
    manager.save(1, marked(1))
    assert command("export", run, place / "release", *options)[0] == 0
    manager.save(2, LARGE)
    before, store.grpc.fault = contents(store), failing("flush", "safetensors")
    code, _, error = command("export", run, place / "release", "--force", *options)
    assert code != 0 and "injected" in error and contents(store) == before


def test_a_move_and_a_marker_get_over_a_lost_connection(store, place):
    store.fault = lambda line: "lost reply" if "manifest.json" in line and "moveTo" in line and once.pop() else None
    once, store.grpc.fault = [False, True], failing("append", ".incomplete", ConnectionResetError(), times=1)
    place.manager().save(1, marked(1))
    assert not once and place.verify().ok
    place.storage.create_exclusive(place / "marker", b"ours")
    store.blobs["marker"].data = b""  # as while its writer is still at work
    with pytest.raises(FileExistsError):
        place.storage.create_exclusive(place / "marker", b"theirs")


def test_the_errors_of_a_zonal_bucket_are_retried_or_named(store, place):
    from google.api_core.exceptions import PermissionDenied, ServiceUnavailable

    store.grpc.fault = failing("append", "file", ServiceUnavailable("injected"), times=1)
    place.storage.write_bytes(place / "file", b"data")
    store.grpc.fault = failing("append", "file", PermissionDenied("injected"))
    with pytest.raises(PermissionError):
        place.storage.write_bytes(place / "file", b"other")
    assert contents(store) == {"file": b"data"}


def test_an_upload_that_vanishes_before_its_move_is_not_taken_for_the_old_file(store, place):
    def remove_the_upload(line):
        if "moveTo" in line:
            store.blobs = {"file": store.blobs["file"]}

    place.storage.write_bytes(place / "file", b"old")
    store.fault = remove_the_upload
    with pytest.raises(FileNotFoundError):
        place.storage.write_bytes(place / "file", b"new")


def test_what_a_killed_save_left_in_a_zonal_bucket_goes_after_a_day(store, place):
    with ExitStack() as unfinished:
        unfinished.enter_context(place.storage.create(place / "live")).write_block(0, memoryview(bytes(BLOCK_SIZE)))
        for name in (temporary_name("model.pt"), ".mine.tmp"):
            store.put(name, Blob(updated=Blob().updated - timedelta(hours=25)))
        place.save(1, "model.pt")
    assert sorted(store.blobs) == [".mine.tmp", "live", "model.pt"]


def test_a_key_that_may_not_delete_in_a_zonal_bucket_saves_checkpoints_and_replaces_nothing(store, place):
    store.put("model.pt", Blob(b"old"))
    store.fault = lambda line: 403 if line.startswith("DELETE") or "moveTo" in line else None
    with place.manager(keep=None) as manager:
        manager.save(1, marked(1))
        store.grpc.fault = failing("flush", "manifest.json")
        with pytest.raises(OSError, match="injected"):
            manager.save(2, marked(2))
    assert place.manager().restore(marked(0)).step == 1
    with pytest.raises(PermissionError, match="may also delete"):
        ckptkit.save(1, place / "model.pt", storage_options=place.options)
    assert store.blobs["model.pt"].data == b"old"
