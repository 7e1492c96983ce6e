import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from ckptkit import (
    CheckpointManager,
    CheckpointWarning,
    CorruptCheckpointError,
    NoCheckpointError,
    StateMismatchError,
    load_weights,
)
from tests.support import assert_same, damage, make_model, make_state, marked, plain
from tests.test_training_state import tied_model


def test_every_kind_of_source(manager, run, tmp_path):
    manager.save(1, make_state(seed=1))
    state = make_state(steps=2)
    checkpoint, expected = manager.save(2, state), state["model"].state_dict()
    alone = shutil.copy(Path(checkpoint.path, "model.safetensors"), tmp_path / "any name")
    renamed = shutil.copytree(checkpoint.path, tmp_path / "best", ignore=shutil.ignore_patterns("state.*"))
    torch.save(expected, tmp_path / "weights.pt")
    torch.save(plain(state), tmp_path / "training.pt")
    files = [Path(checkpoint.path, "model.safetensors"), alone, tmp_path / "weights.pt", tmp_path / "training.pt"]
    for source in (run, str(run), checkpoint, checkpoint.path, renamed, *files):
        model = nn.DataParallel(make_model(5))
        assert_same(load_weights(source, model), expected)
        assert_same(model.module.state_dict(), expected)


def test_ties_are_stored_once_and_every_reader_gets_them_back(manager, tmp_path):
    source = tied_model()
    file = Path(manager.save(1, {"model": source}).path, "model.safetensors")
    assert list(safetensors.torch.load_file(file)) == ["0.weight"]
    safetensors.torch.load_model(tied_model(), file)
    safetensors.torch.save_model(source, tmp_path / "theirs.safetensors")
    for path in (shutil.copy(file, tmp_path), tmp_path / "theirs.safetensors"):
        weights = load_weights(path, tied_model())
        assert weights["0.weight"] is weights["1.weight"]


def test_a_run_gives_its_newest_weights_and_falls_back(manager, run):
    manager.save(1, marked(1))
    newest = manager.save(2, marked(2), weights_only=True)
    assert_same(load_weights(run), marked(2)["model"])
    damage(newest)
    with pytest.warns(CheckpointWarning, match="damaged"):
        assert_same(load_weights(run), marked(1)["model"])
    for source in (newest, Path(newest.path, "model.safetensors")):
        with pytest.raises(CorruptCheckpointError, match="tensor w"):
            load_weights(source)


def test_a_file_is_not_trusted_beside_a_garbled_manifest(manager):
    checkpoint = manager.save(1, marked(1))
    damage(checkpoint, "manifest.json")
    with pytest.raises(CorruptCheckpointError, match=r"manifest\.json"):
        load_weights(Path(checkpoint.path, "model.safetensors"))


def test_a_wrong_model_is_left_unchanged(manager):
    checkpoint, model = manager.save(1, make_state()), make_model(1).append(nn.Linear(2, 2))
    with pytest.raises(StateMismatchError, match=r"missing: model\.4\.weight"):
        load_weights(checkpoint, model)
    assert_same(model[0].weight, make_model(1)[0].weight)
    with pytest.warns(CheckpointWarning, match=r"4\.weight"):
        load_weights(checkpoint, model, strict=False)
    assert_same(model[0].weight, make_model()[0].weight)


def test_another_entry_can_be_the_weights(run):
    CheckpointManager(run, weights="ema").save(1, {"model": make_model(1), "ema": make_model(2)})
    assert_same(load_weights(run), make_model(2).state_dict())


def test_sources_without_weights_say_so(manager, run, tmp_path):
    with pytest.raises(FileNotFoundError):
        load_weights(run)
    with pytest.raises(NoCheckpointError):
        load_weights(tmp_path)
    checkpoint = manager.save(1, {"net": make_model()})
    for source in (run, checkpoint):
        with pytest.raises(NoCheckpointError, match="weights entry"):
            load_weights(source)
    with pytest.raises(StateMismatchError, match="not its weights"):
        load_weights(Path(checkpoint.path, "state.safetensors"))
    torch.save({"epoch": 1, "net": {}}, tmp_path / "other.pt")
    with pytest.raises(StateMismatchError, match="'epoch', 'net'"):
        load_weights(tmp_path / "other.pt")
