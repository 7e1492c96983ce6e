"""`verify` and `seal` on other tools' checkpoints."""

import json
import os
import shutil
import tarfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import ckptkit
from ckptkit import CorruptCheckpointError
from tests.support import command, flip_bit, marked, problems, tensor_range, tree_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

WEIGHTS = {"a": torch.ones(5000), "b": torch.arange(5000.0)}
WRITERS = {
    "torch": lambda path: torch.save(WEIGHTS, path),
    "legacy": lambda path: torch.save(WEIGHTS, path, _use_new_zipfile_serialization=False),
    "safetensors": lambda path: save_file(WEIGHTS, path),
}


class Bomb:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def statuses(path):
    return {os.path.relpath(item.path, path): item.status for item in ckptkit.verify(path).items}


def write_sharded(directory):
    directory.mkdir()
    shards = {name: f"model-0000{number}-of-00002.safetensors" for number, name in enumerate(WEIGHTS, 1)}
    for name, shard in shards.items():
        save_file({name: WEIGHTS[name]}, directory / shard)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    return [directory / shard for shard in shards.values()]


def test_a_tree_is_walked_and_files_are_known_by_their_contents(tmp_path):
    for kind, write in WRITERS.items():
        write(tmp_path / f"{kind}.anything")
    torch.save({"x": Bomb(tmp_path / "exploded")}, tmp_path / "bomb")
    ckptkit.CheckpointManager(tmp_path / "a/run").save(1, marked(1))
    dcp.save(WEIGHTS, checkpoint_id=tmp_path / "a/b")
    write_sharded(tmp_path / "release")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    (tmp_path / "last.ckpt").symlink_to("nothing")
    (tmp_path / "empty.pth.tar").touch()
    (tmp_path / ".venv").mkdir()
    for unrelated in ("notes.txt", "data.bin", "config.json", ".venv/paths.pth"):
        (tmp_path / unrelated).write_text("{}")
    np.savez(tmp_path / "arrays.npz", np.ones(3))
    with tarfile.open(tmp_path / "data.tar", "w") as archive:
        archive.add(tmp_path / "notes.txt")
    os.mkfifo(tmp_path / "pipe.pt")
    assert statuses(tmp_path) == {
        **dict.fromkeys(("torch.anything", "bomb", "a/run/step-00000001", "a/b"), "ok"),
        **dict.fromkeys(
            ("legacy.anything", "safetensors.anything", "release/model.safetensors.index.json"), "unchecked"
        ),
        **dict.fromkeys(("empty.pth.tar", "last.ckpt"), "damaged"),
    }
    assert command("inspect", tmp_path / "bomb")[0] == 0 and not (tmp_path / "exploded").exists()
    assert ckptkit.verify(tmp_path / "notes.txt").items[0].status == "damaged"


def test_several_paths_and_the_exit_status(tmp_path):
    for kind, write in WRITERS.items():
        write(tmp_path / kind)
    checked, unchecked, missing = tmp_path / "torch", tmp_path / "safetensors", tmp_path / "nowhere"
    code, output, _ = command("verify", checked, unchecked)
    assert code == 0 and [line.split()[:2] for line in output.splitlines()] == [
        [str(checked), "ok"],
        [str(unchecked), "unchecked"],
    ]
    assert [command("verify", "--strict", path)[0] for path in (checked, unchecked)] == [0, 1]
    code, output, error = command("verify", missing, checked, "--json")
    report = json.loads(output)
    assert (code, report["ok"], len(report["items"]), len(report["errors"]), error.count("\n")) == (2, False, 1, 1, 1)
    flip_bit(checked, 9000)
    assert command("verify", missing, checked)[0] == 1


SPOILERS = {
    "the file is empty": lambda data: b"",
    "it is all zeros": lambda data: bytes(len(data)),
    "Git LFS pointer, .*git lfs pull": lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
    "HTML page, .*download it again": lambda data: b"\n<!DOCTYPE html><title>403</title>",
    "cut short by (10,000|at least [89],...) bytes": lambda data: data[:-10_000],
    "cut short": lambda data: data[:60],
}


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("cause", SPOILERS)
def test_the_cause_is_named_alike_by_verify_and_both_loaders(tmp_path, kind, cause):
    WRITERS[kind](path := tmp_path / ("model.safetensors" if kind == "safetensors" else "model.pt"))
    path.write_bytes(SPOILERS[cause](path.read_bytes()))
    code, output, _ = command("verify", tmp_path)
    (problem,) = ckptkit.verify(path).items[0].problems
    assert code == 1 and problem.message in output and output.endswith("download this one again.\n")
    for load in (ckptkit.load, ckptkit.load_weights):
        with pytest.raises(CorruptCheckpointError, match=cause) as caught:
            load(path)
        assert problem.message in str(caught.value) and "Use an earlier checkpoint" in str(caught.value)


def test_a_shard_that_is_missing_cut_or_from_another_save(tmp_path):
    first, second = write_sharded(directory := tmp_path / "model")
    assert ckptkit.load_weights(directory).keys() == WEIGHTS.keys()
    shutil.copy(first, second)
    assert problems(directory) == [f"{second.name}: it lacks b, so it is from another save than the index"]
    os.truncate(first, 1000)
    second.unlink()
    assert [problem.split(": ")[1][:12] for problem in problems(directory)] == ["this shard i", "cut short by"]
    with pytest.raises(CorruptCheckpointError, match="shard is missing"):
        ckptkit.load_weights(directory)
    (directory / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../outside"}}')
    assert "shard is missing" in problems(directory)[1] and "outside its directory" in problems(directory)[2]


def test_a_folder_of_torch_distributed_checkpoint(tmp_path):
    dcp.save({"model": WEIGHTS, "step": 3}, checkpoint_id=tmp_path)
    data, metadata = tmp_path / "__0_0.distcp", tmp_path / ".metadata"
    assert statuses(tmp_path) == {".": "ok"}
    flip_bit(data, data.read_bytes().index(WEIGHTS["b"].numpy().tobytes()) + 99)
    assert problems(tmp_path) == ["__0_0.distcp: checksum mismatch in tensor model.b"]
    os.truncate(data, data.stat().st_size - 7)
    assert problems(tmp_path) == ["__0_0.distcp: cut short by 7 bytes"]
    data.rename(tmp_path / "other.distcp")
    assert problems(tmp_path) == ["__0_0.distcp: the file is missing"]
    os.truncate(metadata, 500)
    assert problems(tmp_path) == [".metadata: cut short or altered"]
    metadata.unlink()
    assert problems(tmp_path) == [".metadata: the file is missing, so the save never finished"]


@pytest.mark.parametrize(
    "pattern",
    ["gpt2-{}.pt", "model.{}", "epoch=3-step={}.ckpt", "{}_loss=0.5.pth", "step_{}/model.pt", "iter{}/a/b.pt"],
)
def test_the_newest_good_one_of_a_numbered_series_is_named(tmp_path, pattern):
    for step in (9, 10, 100, 1000):
        (path := tmp_path / pattern.format(step)).parent.mkdir(parents=True, exist_ok=True)
        torch.save(WEIGHTS, path)
    flip_bit(path, 9000)
    torch.save(WEIGHTS, tmp_path / "resnet50.pt")
    report, newest = ckptkit.verify(tmp_path), pattern.format(100).partition("/")[0]
    assert [item.step for item in report.items] == [None, 9, 10, 100, 1000] and report.resume_from.step == 100
    assert command("verify", tmp_path)[1].endswith(f"The newest good checkpoint is {newest}: resume from that.\n")


def test_a_seal_holds_a_folder_to_every_byte(tmp_path):
    first, _ = write_sharded(folder := tmp_path / "model")
    (folder / "inner").mkdir()
    torch.save(WEIGHTS, folder / "inner/optimizer.pt")
    (folder / "config.json").write_text("{}")
    (folder / "empty").touch()
    assert command("seal", folder)[1].startswith("Sealed 6 files") and command("verify", "--strict", folder)[0] == 0
    before = tree_of(folder)
    code, _, error = command("seal", folder)
    assert code == 2 and "--force" in error and tree_of(folder) == before

    flip_bit(first, tensor_range(first, "a")[0])
    flip_bit(folder / "inner/optimizer.pt", 9000)
    flip_bit(folder / "config.json")
    (folder / "empty").unlink()
    (folder / "later.pt").touch()
    assert problems(folder) == [
        "config.json: checksum mismatch",
        "empty: the file is missing",
        "inner/optimizer.pt: checksum mismatch in tensor a",
        f"{first.name}: checksum mismatch in tensor a",
        "later.pt: the file is empty",
    ]
    flip_bit(folder / "ckptkit.seal.json", 200)
    assert "ckptkit.seal.json: its checksum does not match" in problems(folder)[0]
    assert command("seal", "--force", folder)[0] == 0 and statuses(folder) == {".": "ok"}


def test_seal_refuses_what_is_damaged_empty_or_ckptkits_own(tmp_path, manager, run):
    manager.save(1, marked(1))
    (tmp_path / "nothing").mkdir()
    write_sharded(tmp_path / "model")[0].unlink()
    before = tree_of(tmp_path)
    assert [command("seal", tmp_path / name)[0] for name in ("model", "nothing", "run", "nowhere")] == [1, 2, 2, 2]
    assert tree_of(tmp_path) == before
