"""Damage in one place is rewritten from the other: by a restore, by a copy, and by `ckptkit repair`."""

import json
import os
import shutil

import pytest
import torch

import ckptkit
from ckptkit import CheckpointManager, CheckpointWarning, Trainable
from tests import file_systems
from tests.support import command, flip_bit, marked, tree_of
from tests.test_extras import write_files
from tests.test_trainable import build as fine_tuned

FIRST = "step-00000001"


@pytest.fixture
def far(tmp_path):
    return tmp_path / "far"


def checkpoints_of(directory):
    return {name: data for name, data in tree_of(directory).items() if name[0] != "."}


def repair(*places):
    code, output, _ = command("repair", *places, "--json")
    return code, [each["result"] for each in json.loads(output)["checkpoints"]]


@pytest.fixture
def renames():
    return True


@pytest.fixture
def two_blocks(run, far, renames, monkeypatch):
    if not renames:
        file_systems.without_renames(monkeypatch)
    with CheckpointManager(run, mirror=far) as manager:
        manager.save(1, {"model": {"w": torch.arange(3_000_000.0)}})
    return checkpoints_of(run)


def test_each_is_mended_from_the_other_block_by_block(place):
    options = [f"-o{key}={json.dumps(value)}" for key, value in (place.options or {}).items()]
    with place.manager(mirror=place / "far") as manager:
        manager.save(1, {"model": {"w": torch.arange(3_000_000.0)}})
    whole = place.files()
    place.flip_bit(f"run/{FIRST}/model.safetensors", 5000), place.flip_bit(f"far/{FIRST}/model.safetensors")
    place.remove(f"far/{FIRST}/state.json"), place.write(f"far/{FIRST}/.damaged", b"a restore's note")
    assert repair(place / "run", place / "far", *options) == (0, ["mended", "mended"])
    assert place.files() == place.files("far") == whole
    assert repair(place / "run", place / "far", *options) == (0, ["ok", "ok"])


def test_one_block_that_is_damaged_in_both_is_pieced_together(two_blocks, run, far):
    for each, offsets in ((run, [2000, 900_000]), (far, [30_000])):
        for offset in offsets:
            flip_bit(each / FIRST / "model.safetensors", offset)
    assert repair(run, far) == (0, ["mended", "mended"]) and checkpoints_of(run) == checkpoints_of(far) == two_blocks


def test_what_neither_has_exits_with_1_and_stays_as_it_is(two_blocks, run, far):
    for each in (run, far):
        flip_bit(each / FIRST / "model.safetensors")
    before = checkpoints_of(run)
    (run / FIRST / "state.json").unlink()
    assert repair(run, far) == (1, ["damaged", "damaged"]) and checkpoints_of(run) == before
    assert "checksum mismatch in tensor w" in command("repair", run, far)[1]


def test_extras_frozen_tensors_and_manifests_are_mended_too(run, far):
    with CheckpointManager(run, mirror=far, extras=write_files) as manager:
        manager.save(1, {"model": Trainable(fine_tuned(0))})
    whole = checkpoints_of(run)
    shutil.rmtree(run / FIRST / "extras"), flip_bit(far / FIRST / "manifest.json", 100)
    flip_bit(next(run.glob("frozen-*/*.safetensors")))
    assert repair(run, far) == (0, ["mended", "mended", "mended", "ok"])
    shutil.rmtree(next(far.glob("frozen-*")))
    assert repair(run, far) == (0, ["ok", "ok", "ok", "mended"]) and checkpoints_of(run) == checkpoints_of(far) == whole


def test_another_save_under_the_same_name_lends_nothing(run, far):
    with CheckpointManager(run, mirror=far) as manager:
        manager.save(0, marked(0))
    for number, directory in enumerate((run, far)):
        with CheckpointManager(directory) as manager:
            manager.save(1, marked(number))
    (run / FIRST / "manifest.json").unlink()
    before = checkpoints_of(run)
    assert repair(run, far) == (1, ["ok", "damaged", "ok", "ok"]) and checkpoints_of(run) == before


def test_it_refuses_another_run_an_empty_place_and_the_same_place(two_blocks, run, tmp_path):
    CheckpointManager(tmp_path / "other").save(1, {})
    for other, cause in (("other", "two different runs"), ("empty", "no checkpoint"), ("run", "place of its own")):
        code, _, error = command("repair", run, tmp_path / other)
        assert code == 2 and cause in error


@pytest.mark.parametrize("renames", [True, False])
@pytest.mark.parametrize(("place", "file"), [("run", "manifest.json"), ("run", "state.json"), ("far", "state.json")])
def test_a_restore_mends_what_it_finds_in_either_place(two_blocks, run, far, tmp_path, place, file, renames):
    os.truncate(tmp_path / place / FIRST / file, 20)
    with pytest.warns(CheckpointWarning, match="damaged"):
        CheckpointManager(run, mirror=far).restore({"model": {"w": torch.zeros(3_000_000)}})
    assert checkpoints_of(run) == checkpoints_of(far) == two_blocks


def test_a_copy_mends_the_mirror_and_its_own_source(two_blocks, run, far):
    flip_bit(run / FIRST / "model.safetensors", 5000), os.truncate(far / FIRST / "model.safetensors", 9 << 20)
    with CheckpointManager(run, mirror=far) as manager:
        manager.save(2, {})
    assert ckptkit.verify(run).ok and ckptkit.verify(far).ok
