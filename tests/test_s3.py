"""A real S3 server, behind a proxy that fails."""

import errno
import itertools
import json
import logging
import random
import re
import signal
import subprocess
import threading
import time
import traceback
import warnings
from urllib.parse import parse_qs, urlsplit

import pytest
import torch

import ckptkit
from ckptkit import CheckpointManager, Last
from ckptkit.engine import copies
from ckptkit.run import copier
from ckptkit.storage import BLOCK_SIZE, locate, s3, s3_copy
from tests import s3_server
from tests.places import Place
from tests.proxy import FAULTS
from tests.ranks import on_ranks
from tests.support import assert_same, marked, start_python, step_dirs
from tests.test_backends import LARGE
from tests.test_file_systems import check_a_run_where_nothing_is_removed
from tests.test_mirror import has_news, is_at_rest, until
from tests.test_sharding import build, gathered, train

pytestmark = pytest.mark.s3


@pytest.fixture
def flaky(bucket, proxy):
    """The same bucket, through the proxy."""
    return Place(bucket.root, s3_server.options(proxy.port))


def uploads_of(bucket, key):
    return bucket.fs.call_s3("list_multipart_uploads", Bucket=bucket.root[5:], Prefix=key).get("Uploads", [])


def is_part(request):
    return "partNumber" in request.path


@pytest.mark.parametrize("fault", FAULTS)
def test_every_request_may_fail_once(bucket, flaky, proxy, fault, tally):
    failing = set()

    def first_attempt_only(request):
        identity = (request.command, request.path, request.headers["Range"])
        failing.symmetric_difference_update({identity})
        return fault if identity in failing else None

    proxy.fault = first_attempt_only
    with flaky.manager(keep=Last(1)) as manager:
        manager.save(1, marked(1))
        manager.save(2, LARGE)
        assert_same(manager.load(), LARGE)
    for value in (1, marked(2)):
        flaky.save(value, "model.pt", backups=1)
    assert_same(flaky.load("model.pt"), marked(2))
    assert bucket.steps() == ["step-00000002"] and len(bucket.names()) == 4 and bucket.verify().ok
    assert bucket.load(".model.pt.backup-1") == 1
    tally("requests to S3 that failed once", len(proxy.requests) // 2)


@pytest.mark.parametrize("fault", ["flipped upload", "flipped download"])
def test_a_bit_that_flips_on_the_way_is_not_damage(bucket, flaky, proxy, fault):
    seen = set()

    def once_for_each_block(request):
        identity = (request.command, request.path, request.headers["Range"])
        is_block = is_part(request) if fault == "flipped upload" else f"={BLOCK_SIZE}-" in (identity[2] or "")
        return fault if is_block and identity not in seen and not seen.add(identity) else None

    proxy.fault = once_for_each_block
    flaky.manager().save(1, LARGE)
    assert_same(flaky.manager().load(), LARGE)
    assert seen and bucket.verify().ok


def test_parts_and_ranges_travel_side_by_side(flaky, proxy):
    manager, state = flaky.manager(), {"model": torch.zeros(6 * BLOCK_SIZE - 9000, dtype=torch.uint8)}
    proxy.fault = lambda request: time.sleep(0.5 * ("model" in request.path))
    manager.save(1, state)
    uploading, proxy.most_at_once = proxy.most_at_once, 0
    assert_same(manager.load(), state)
    assert uploading >= 5 and proxy.most_at_once >= 5


@pytest.mark.parametrize("fault", ["503", "403", "507", "silence"])
def test_an_upload_that_keeps_failing_is_aborted_within_one_deadline(bucket, flaky, proxy, fault):
    manager = flaky.manager(timeout=4)
    manager.save(1, marked(1))
    flaky.save(1, "model.pt")
    proxy.fault, before = lambda request: fault if "partNumber=2" in request.path else None, bucket.files()
    with pytest.raises(OSError) as caught:
        manager.save(2, LARGE)
    expected = {"503": errno.EBUSY, "403": errno.EACCES, "507": errno.ENOSPC, "silence": errno.ETIMEDOUT}
    assert caught.value.errno == expected[fault] and "step-00000002/model.safetensors" in str(caught.value)
    assert (sum("partNumber=2" in line for line in proxy.requests) > 1) == (fault == "503")
    assert bucket.files() == before and not uploads_of(bucket, "run/step-00000002/model.safetensors")
    if fault == "403":
        with pytest.raises(PermissionError):
            flaky.save(LARGE, "model.pt")
        assert bucket.load("model.pt") == 1 and not uploads_of(bucket, "model.pt")
    proxy.fault = lambda request: None
    manager.save(2, LARGE)


def test_only_our_retries_count_and_clearing_up_does_not_wait_again(flaky, proxy, caplog):
    caplog.set_level(logging.INFO, "ckptkit")
    manager = flaky.manager(timeout=3)
    manager.save(1, marked(1))
    start = len(proxy.requests) + 4
    proxy.fault = lambda request: "500" if request.number >= start else None
    with pytest.raises(OSError, match="keeps failing"):
        manager.save(2, marked(2))
    retries = sum("retrying" in message for message in caplog.messages)
    assert retries > 3 and len(proxy.requests) - start == retries + 2


def test_denied_missing_and_unreachable_are_not_an_empty_directory(bucket, minio, caplog):
    caplog.set_level(logging.DEBUG, "ckptkit")
    bucket.manager().save(1, marked(1))
    cases = [
        (Place(bucket.root, s3_server.options(minio, secret="wrong-secret")), PermissionError, "Permission denied"),
        (Place("s3://no-such-bucket", bucket.options), OSError, "bucket does not exist"),
        (Place(bucket.root, s3_server.options(s3_server.free_port())), ConnectionError, "cannot be reached"),
    ]
    for place, kind, message in cases:
        manager = place.manager(timeout=1)
        calls = [lambda m=manager: m.restore({}), manager.checkpoints, lambda m=manager: m.save(2, {})]
        if kind is not ConnectionError:
            calls += [place.verify, lambda p=place: p.load("model.pt"), lambda p=place: p.save(1, "model.pt")]
        for call in calls:
            with pytest.raises(kind, match=message) as caught:
                call()
            assert not isinstance(caught.value, FileNotFoundError)
            text = "".join(traceback.format_exception(caught.value)) + caplog.text
            assert not [secret for secret in (s3_server.KEY, s3_server.SECRET, "wrong-secret") if secret in text]
    assert not bucket.fs.exists("no-such-bucket") and b"dummy" not in b"".join(bucket.files().values())


def test_a_store_without_conditional_writes(flaky, proxy):
    proxy.fault = lambda request: "501" if request.headers["If-None-Match"] else None
    flaky.manager().save(1, marked(1))
    with pytest.raises(FileExistsError):
        flaky.storage.create_exclusive(flaky / "run/step-00000001/manifest.json", b"")


def test_a_key_that_may_not_delete(flaky, proxy):
    proxy.fault = lambda request: "403" if request.command == "DELETE" else None
    check_a_run_where_nothing_is_removed(flaky)


def test_a_mirror_whose_key_may_not_delete_gets_over_a_copy_that_was_cut_short(bucket, flaky, proxy, run):
    proxy.fault = lambda request: "403" if request.command == "DELETE" else None
    bucket.fill("run/step-00000001", {".incomplete": b"token", "state.json": b"{}"})
    manager = ckptkit.CheckpointManager(
        run, mirror=ckptkit.Mirror(flaky / "run", keep=None, storage_options=flaky.options)
    )
    with warnings.catch_warnings(), manager:
        warnings.filterwarnings("ignore", "could not clear")
        manager.save(1, marked(1))
    (copy,) = bucket.manager().checkpoints()  # beside the remains, which might be another job's copy in flight
    assert copy.path == bucket / "run/step-00000001-r1" and bucket.verify().ok


def test_a_mirror_catches_up_after_an_outage_of_its_store(bucket, flaky, proxy, run, monkeypatch):
    monkeypatch.setattr(copier, "LONGEST_RETRY", 0.05)
    mirror = ckptkit.Mirror(flaky / "run", keep=[ckptkit.Last(1), ckptkit.Every(20)], storage_options=flaky.options)
    manager = ckptkit.CheckpointManager(run, keep=ckptkit.Last(1), mirror=mirror, timeout=1)
    with pytest.warns(ckptkit.CheckpointWarning, match="is failing"):
        for step in manager.steps(marked(0), 50, every=1, background=False):
            proxy.fault = lambda request, step=step: "503" if step < 50 else None
            until(lambda step=step: step != 2 or has_news(manager))
            assert len(step_dirs(run)) <= 5
    assert [each.step for each in bucket.manager().checkpoints()] == [20, 40, 50]


def test_a_notice_with_the_mirrors_store_down_is_answered_at_once_and_the_job_ends(flaky, proxy, run, monkeypatch):
    def fail(request):
        told_by_then.append(told[:])
        return "503"

    told, told_by_then = [], []
    monkeypatch.setattr(copies, "tell", told.append)
    monkeypatch.setattr(copies, "_OUTAGE_AT_A_NOTICE", 1.0)
    manager = ckptkit.CheckpointManager(run, mirror=ckptkit.Mirror(flaky / "run", storage_options=flaky.options))
    next(steps := manager.steps(marked(0), 9)), until(is_at_rest)
    proxy.fault = fail
    signal.raise_signal(signal.SIGTERM)
    with pytest.warns(ckptkit.CheckpointWarning, match="has been failing for"), pytest.raises(ckptkit.Preempted):
        next(steps)
    assert any("step 1 is saved, but not in the mirror" in "".join(each) for each in told_by_then)
    proxy.fault = lambda request: None
    manager.close()
    assert [each.step for each in flaky.manager().checkpoints()] == [1]


@pytest.mark.parametrize("refusal", ["400", "501"])
def test_a_refused_listing_of_uploads_does_not_keep_a_killed_save_from_being_swept(bucket, flaky, proxy, refusal):
    """A directory bucket answers 400 to any prefix that does not end in a slash."""

    def refuse_listing(request):
        query = parse_qs(urlsplit(request.path).query, keep_blank_values=True)
        is_listing = request.command == "GET" and "uploads" in query
        return refusal if is_listing and (refusal == "501" or not query["prefix"][0].endswith("/")) else None

    bucket.fill("run/step-00000001", {".incomplete": b"token", "state.json": b"{}"})
    proxy.fault = refuse_listing
    flaky.manager().save(2, marked(2))
    assert bucket.steps() == ["step-00000002"]
    assert any("uploads" in line for line in proxy.requests) and bucket.verify().ok


def test_a_store_that_needs_equal_parts(bucket, flaky, proxy, monkeypatch):
    """R2 refuses to complete an upload whose parts, but for the last, differ in size."""
    sizes = {}

    def require_equal_parts(request):
        query = parse_qs(urlsplit(request.path).query)
        parts = sizes.setdefault(query.get("uploadId", [""])[0], {})
        if is_part(request):
            parts[int(query["partNumber"][0])] = int(request.headers["Content-Length"])
        elif request.command == "POST" and parts:
            *others, last = (size for _, size in sorted(parts.items()))
            return "400" if len(set(others)) > 1 or last > others[0] else None
        return None

    monkeypatch.setattr(s3, "MAX_PARTS", 4)
    proxy.fault, state = require_equal_parts, {"model": torch.arange(11_000_000, dtype=torch.int32)}
    flaky.manager().save(1, state)
    with pytest.raises(OSError, match="fixed_upload_size"):
        flaky.save(state, "model.pt")
    Place(flaky.root, flaky.options | {"fixed_upload_size": True}).save(state, "model.pt")
    assert_same(bucket.load("model.pt"), state)
    assert s3.is_r2("https://account.eu.r2.cloudflarestorage.com") and not s3.is_r2(flaky.options["endpoint_url"])


def test_an_earlier_version_loads_by_its_id(bucket):
    bucket.fs.make_bucket_versioned(bucket.root[5:])
    bucket.save(marked(1), "model.pt")
    version = bucket.fs.call_s3("head_object", Bucket=bucket.root[5:], Key="model.pt")["VersionId"]
    bucket.save(marked(2), "model.pt")
    versioned = Place(bucket.root, bucket.options | {"version_aware": True})
    assert_same(versioned.load(f"model.pt?versionId={version}"), marked(1))
    assert versioned.verify(f"model.pt?versionId={version}").ok


def test_a_file_that_is_replaced_while_it_is_read_gives_one_version(bucket, flaky, proxy):
    bucket.save({"w": torch.zeros(3_000_000)}, "model.pt")
    replacement = {"w": torch.ones(3_000_000)}
    proxy.fault = lambda request: bucket.save(replacement, "model.pt") if request.number == 4 else None
    assert_same(flaky.load("model.pt"), replacement)


@pytest.mark.parametrize("known_size", [True, False])
def test_a_file_with_more_blocks_than_an_upload_has_parts(bucket, flaky, proxy, monkeypatch, known_size):
    monkeypatch.setattr(s3, "MAX_PARTS", 4)
    state = {"model": torch.arange(11_000_000, dtype=torch.int32)}
    if known_size:
        flaky.manager().save(1, state)
    else:
        flaky.save(state, "model.pt")
    assert_same(bucket.manager().load() if known_size else bucket.load("model.pt"), state)
    assert sum("partNumber" in line for line in proxy.requests) == 3


@pytest.fixture
def original(bucket, monkeypatch):
    """The bytes of `model.pt`, which is copied in three parts."""
    monkeypatch.setattr(s3_copy, "PART_SIZE", 5 << 20)
    data = random.Random(0).randbytes(11 << 20)
    headers = {"Metadata": {"owner": "me"}, "ContentType": "application/x-torch", "Tagging": "team=a%20b"}
    bucket.fs.call_s3("put_object", Bucket=bucket.root[5:], Key="model.pt", Body=data, **headers)
    return data


def test_a_backup_is_copied_in_parts_side_by_side_with_its_metadata(bucket, flaky, proxy, original):
    together = threading.Barrier(3, timeout=60)
    proxy.fault = lambda request: is_part(request) and together.wait() and None
    flaky.save(1, "model.pt", backups=1)
    assert not together.broken and sum("partNumber" in line for line in proxy.requests) == 3
    assert bucket.read(".model.pt.backup-1") == original and bucket.load("model.pt") == 1
    head = bucket.fs.call_s3("head_object", Bucket=bucket.root[5:], Key=".model.pt.backup-1")
    assert (head["Metadata"]["owner"], head["ContentType"]) == ("me", "application/x-torch")
    assert bucket.fs.get_tags(bucket / ".model.pt.backup-1") == {"team": "a b"}


@pytest.mark.parametrize("fault", ["503", "lost reply"])
def test_each_request_of_a_copy_is_retried_by_itself(bucket, flaky, proxy, original, fault):
    proxy.fault = lambda request: (
        fault if "uploadId" in request.path and proxy.requests.count(proxy.requests[request.number]) == 1 else None
    )
    flaky.save(1, "model.pt", backups=1)
    assert sum("partNumber" in line for line in proxy.requests) == 6
    assert bucket.read(".model.pt.backup-1") == original and not uploads_of(bucket, ".model.pt.backup-1")


@pytest.mark.parametrize(("fault", "error"), [("403", PermissionError), ("Ctrl-C", KeyboardInterrupt)])
def test_a_copy_that_fails_is_aborted_and_the_file_stays(bucket, flaky, proxy, original, fault, error):
    def fail_one_part(request):
        if "partNumber=2" in request.path:
            return signal.pthread_kill(threading.main_thread().ident, signal.SIGINT) if fault == "Ctrl-C" else fault
        return None

    proxy.fault = fail_one_part
    with pytest.raises(error):
        flaky.save(1, "model.pt", backups=1)
    assert bucket.names("") == ["model.pt"] and bucket.read("model.pt") == original
    assert not uploads_of(bucket, ".model.pt.backup-1")


def test_a_copy_that_another_process_aborts_is_not_taken_for_a_missing_file(bucket, flaky, proxy, original):
    def abort_before_the_end(request):
        if request.command == "POST" and "uploadId" in request.path:
            bucket.storage.call(
                bucket / ".model.pt.backup-1",
                "abort_multipart_upload",
                UploadId=parse_qs(urlsplit(request.path).query)["uploadId"][0],
            )

    proxy.fault = abort_before_the_end
    with pytest.raises(OSError, match="aborted the copy"):
        flaky.save(1, "model.pt", backups=1)
    assert bucket.read("model.pt") == original


@pytest.mark.parametrize("size", [9, 11 << 20])
def test_a_file_that_is_replaced_while_it_is_copied_gives_one_version(bucket, flaky, proxy, original, size):
    replacements = [bytes(size)]

    def replace_once(request):
        if "partNumber=3" in request.path and replacements:
            bucket.write("model.pt", replacements.pop())

    proxy.fault = replace_once
    flaky.save(1, "model.pt", backups=1)
    assert bucket.read(".model.pt.backup-1") == bytes(size) and not uploads_of(bucket, ".model.pt.backup-1")


def test_a_file_that_is_replaced_during_every_copy_fails_the_save(bucket, flaky, proxy, original):
    proxy.fault = lambda request: (
        bucket.write("model.pt", original + bytes(request.number)) if "partNumber=3" in request.path else None
    )
    with pytest.raises(OSError, match="keeps replacing"):
        flaky.save(1, "model.pt", backups=1)
    assert bucket.names("") == ["model.pt"] and not uploads_of(bucket, ".model.pt.backup-1")


def test_a_store_that_cannot_copy_parts(bucket, flaky, proxy, original):
    proxy.fault = lambda request: "501" if request.headers["x-amz-copy-source"] else None
    flaky.save(1, "model.pt", backups=1)
    assert bucket.read(".model.pt.backup-1") == original and not uploads_of(bucket, ".model.pt.backup-1")


def test_a_listing_of_more_than_one_page(bucket):
    bucket.fs.pipe({bucket / f"many/{number}": b"" for number in range(1005)})
    assert len(locate(bucket.root, bucket.options)[0].names(bucket / "many")) == 1005


SAVE = """
    import json, sys, torch, ckptkit
    manager = ckptkit.CheckpointManager(sys.argv[1], storage_options=json.loads(sys.argv[2]))
    getattr(manager, sys.argv[3])(1, {"model": torch.arange(3_000_000)})
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_the_upload_of_a_writer_that_is_stopped_does_not_stay(bucket, flaky, proxy, number):
    parts = itertools.count()
    proxy.fault = lambda request: is_part(request) and next(parts) == 2 and (process.send_signal(number) or "silence")
    with start_python(SAVE, flaky / "run", json.dumps(flaky.options), "save", stderr=subprocess.DEVNULL) as process:
        process.wait(60)
    key = "run/step-00000001/model.safetensors"
    assert process.returncode == -number and bool(uploads_of(bucket, key)) == (number == signal.SIGKILL)
    assert bucket.manager().restore({}) is None
    bucket.manager().save(2, {})
    assert bucket.steps() == ["step-00000002"] and not uploads_of(bucket, key)


@pytest.mark.parametrize("fault", ["silence", "503"])
@pytest.mark.parametrize("action", ["save", "drop-in", "load"])
def test_ctrl_c_does_not_wait_for_threads_that_the_store_holds_up(bucket, flaky, proxy, action, fault):
    state, held_up = {"model": torch.arange(5_000_000)}, itertools.count(1)
    bucket.manager().save(1, state)
    before = bucket.names("")

    def hold_up_blocks(request):
        if is_part(request) or re.match("bytes=[1-9]", request.headers["Range"] or ""):
            if next(held_up) == 3:  # so at least two are not the main thread's
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return fault
        return None

    proxy.fault, started = hold_up_blocks, time.monotonic()
    with pytest.raises(KeyboardInterrupt), flaky.manager() as manager:
        actions = {"save": lambda: manager.save(2, state), "drop-in": lambda: flaky.save(state, "model.pt")}
        actions.get(action, manager.load)()
    assert time.monotonic() - started < 30, "neither a request's timeout nor the retries' deadline may apply"
    assert bucket.names("") == before
    assert not uploads_of(bucket, "model.pt") and not uploads_of(bucket, "run/step-00000002/model.safetensors")


def test_ctrl_c_lets_parts_on_their_way_land_before_the_abort(bucket, flaky, proxy):
    parts, on_their_way, at_the_abort = itertools.count(1), set(), []

    def delay_parts(request):
        if is_part(request):
            on_their_way.add(request)
            if next(parts) == 3:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.5)
            on_their_way.remove(request)
        elif request.command == "DELETE" and "uploadId" in request.path:
            at_the_abort.append(len(on_their_way))

    proxy.fault = delay_parts
    with pytest.raises(KeyboardInterrupt), flaky.manager() as manager:
        manager.save(1, {"model": torch.arange(3_000_000)})
    assert at_the_abort == [0] and not uploads_of(bucket, "run/step-00000001/model.safetensors")


def test_a_script_that_just_ends_finishes_its_upload(bucket, minio):
    options = bucket.options | {"endpoint_url": f"http://localhost:{minio}"}  # a name needs the driver's thread pool
    assert start_python(SAVE, bucket / "run", json.dumps(options), "save_async").wait() == 0
    assert_same(bucket.manager().load(), {"model": torch.arange(3_000_000)})


def on_a_bucket(rank, url, options, background=True):
    state = build("fsdp", 0)
    with CheckpointManager(url, storage_options=options, keep=Last(1)) as manager:
        for _ in manager.steps(state, 3, every=1, background=background):
            train(state, 1)
        resumed = build("fsdp", 1)
        manager.restore(resumed)
    assert_same(gathered(resumed), gathered(state))
    return gathered(state)["weights"]


def test_many_ranks(bucket):
    weights = on_ranks(2, on_a_bucket, bucket / "run", bucket.options)[0]
    assert bucket.steps() == ["step-00000003"]
    assert_same(list(ckptkit.load_weights(bucket / "run", storage_options=bucket.options).values()), weights)
