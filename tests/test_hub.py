"""hf:// as a place, through the real HfFileSystem and against a stand-in for the Hub."""

import errno
import itertools
import os
import shutil
import sys
import tempfile
from subprocess import run as run_program

import pytest
import torch
from safetensors.torch import load

import ckptkit
from ckptkit import CheckpointManager, CheckpointWarning, Last, Mirror
from ckptkit.storage import BLOCK_SIZE, locate
from tests.cloud_servers import Blob
from tests.hub_server import TOKEN, Hub
from tests.support import ROOT, assert_same, make_state, marked, plain, train

REPOSITORY, BUCKET = "me/model", "buckets/me/runs"

everywhere = pytest.mark.parametrize("root", [REPOSITORY, BUCKET])


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub(REPOSITORY, BUCKET) as hub:
        hub.connect(monkeypatch, tmp_path / "home")
        yield hub


def steps_in(hub, root):
    return sorted({path.split("/")[1] for path in hub.files(root) if path.startswith("run/step")})


@everywhere
def test_a_new_machine_resumes_from_the_mirror_past_damage(hub, run, root):
    state, expected, mirror = make_state(), {}, Mirror(f"hf://{root}/run", keep=Last(2))
    for step in (1, 2, 3):
        with CheckpointManager(run, mirror=mirror) as manager:
            manager.restore(state)
            train(state, 1)
            expected[step] = ckptkit.load_weights(manager.save(step, state))
    assert steps_in(hub, root) == ["step-00000002", "step-00000003"]
    assert not [path for path in hub.files(root) if "tmp" in path or path.endswith(".incomplete")]
    shutil.rmtree(run)
    with CheckpointManager(run, mirror=mirror) as manager:
        resumed = make_state(seed=1)
        assert manager.restore(resumed).step == 3
    assert_same(plain(resumed), plain(state))
    blob = hub.blobs[f"{root}/run/step-00000003/model.safetensors"]
    blob.data = blob.data[:-1] + bytes([blob.data[-1] ^ 1])
    with pytest.warns(CheckpointWarning, match="using step 2"), CheckpointManager(run, mirror=mirror) as manager:
        manager.restore(resumed)
    assert_same(dict(resumed["model"].state_dict()), dict(expected[2]))


@everywhere
def test_a_reader_sees_what_another_has_written_since(hub, root):
    reader = CheckpointManager(f"hf://{root}/run")
    with CheckpointManager(f"hf://{root}/run", keep=Last(1)) as writer:
        for step in (1, 2):
            writer.save(step, marked(step))
            assert [each.step for each in reader.checkpoints()] == [step]


@everywhere
def test_a_wrong_token_or_name_does_not_look_like_a_first_run(hub, root):
    for url, options in [(f"hf://{root}/run", {"token": "hf_a-wrong-token"}), (f"hf://{root}-typo/run", None)]:
        with pytest.raises(OSError, match="does not exist, or the token") as raised:
            CheckpointManager(url, storage_options=options).restore(marked(0))
        assert raised.value.errno == errno.ENXIO and "hf_a-" not in str(raised.value)
    assert CheckpointManager(f"hf://{root}/run", storage_options={"token": TOKEN}).restore(marked(0)) is None


@pytest.mark.parametrize("fault", [500, 429, "lost reply"])
def test_a_commit_or_a_listing_that_fails_is_retried_also_for_a_large_file(hub, fault, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(staging := tmp_path / "staging"))
    staging.mkdir()
    counts = {"/commit/": itertools.count(), "/tree/": itertools.count()}
    hub.fault = lambda line: next((fault for key in counts if key in line and next(counts[key]) % 4 == 0), None)
    storage, path = locate(f"hf://{REPOSITORY}/file")
    for data in (b"small", bytes(BLOCK_SIZE + 1), b"", b"again", b"and again"):
        storage.write_bytes(path, data)
        assert hub.files(REPOSITORY) == {"file": data}
    assert not os.listdir(staging)


@everywhere
def test_a_write_that_fails_leaves_the_old_file(hub, root):
    storage, path = locate(f"hf://{root}/file.pt")
    ckptkit.save(value := torch.arange(BLOCK_SIZE // 7), path)
    with pytest.raises(KeyError), storage.create(path) as writer:
        writer.write_block(0, memoryview(bytes(BLOCK_SIZE)))
        raise KeyError
    assert list(hub.files(root)) == ["file.pt"]
    assert_same(ckptkit.load(path), value)


def test_a_file_that_the_repository_ignores_fails_the_save(hub):
    hub.put(f"{REPOSITORY}/.gitignore", Blob(b"*.safetensors"))
    with pytest.raises(OSError, match="gitignore"), CheckpointManager(f"hf://{REPOSITORY}/run") as manager:
        manager.save(1, marked(1))
    assert not any(path.endswith("manifest.json") for path in hub.files(REPOSITORY))


PUSH = """
import sys
from tests.trainer_jobs import job
settings = {"push_to_hub": True, "hub_strategy": "all_checkpoints", "hub_always_push": True, "max_steps": 5}
options = {"attach": {"mirror": sys.argv[2]}, "after": lambda trainer: trainer.push_to_hub() and None}
assert not job(0, 1, sys.argv[1], **settings, **options).error
"""


@pytest.mark.slow
def test_an_attached_trainer_pushes_finished_files_and_none_of_the_runs_records(tmp_path):
    run = tmp_path / "tuned"
    with Hub() as hub:
        environment = os.environ | hub.environment(tmp_path / "home")
        line = [sys.executable, "-c", PUSH, run, tmp_path / "mirror"]
        run_program(line, env=environment, cwd=ROOT, check=True, timeout=300)
    pushed = hub.files("me/tuned")
    assert load(pushed["model.safetensors"]).keys() == load(pushed["checkpoint-5/model.safetensors"]).keys()
    for name in ("checkpoint-2/model.safetensors", "checkpoint-4/optimizer.pt", "checkpoint-5/model.safetensors"):
        assert pushed[name] == (run / name).read_bytes()
    assert (run / ".run.json").exists() and not [name for name in pushed if name.startswith((".", "_"))]
