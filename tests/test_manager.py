"""Saving, listing and choosing checkpoints."""

import dataclasses
import json
import logging
import math
import os
import shutil
import stat
from datetime import datetime, timezone
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import ckptkit
from ckptkit import CheckpointError, CheckpointManager, CheckpointWarning, CorruptCheckpointError, NoCheckpointError
from ckptkit.engine.saving import plan
from ckptkit.engine.tensors.nan import has_nan
from ckptkit.state.devices.memory import DTYPES
from tests.support import (
    assert_same,
    damage,
    flip_bit,
    make_state,
    marked,
    plain,
    rewrite_manifest,
    step_dirs,
    steps_of,
    train,
    tree_of,
    with_nan,
)

FILES = ["manifest.json", "model.safetensors", "state.json", "state.safetensors"]


def test_only_the_designed_names_are_public():
    assert dir(ckptkit) == sorted([*ckptkit.__all__, "__version__"])
    assert all(getattr(ckptkit, name).__doc__ for name in ckptkit.__all__)


def test_a_first_run_gives_none_and_creates_nothing(manager, run):
    assert manager.restore(make_state()) is None
    assert (manager.checkpoints(), manager.best("loss", "min"), run.exists()) == ([], None, False)
    with pytest.raises(NoCheckpointError):
        manager.load()


def test_a_resumed_run_ends_like_an_uninterrupted_one(run):
    expected = plain(make_state(steps=9))
    for attempt in range(3):
        state = make_state(seed=attempt)
        with CheckpointManager(run) as manager:
            restored = manager.restore(state)
            train(state, 3)
            manager.save((restored.step if restored else 0) + 3, state)
    assert_same(plain(state), expected)


def test_what_a_save_leaves_and_returns(manager, run, caplog):
    state, before = make_state(steps=1), datetime.now(timezone.utc)
    with caplog.at_level(logging.INFO, "ckptkit"):
        checkpoint = manager.save(1000, state, metrics={"loss": 0.5})
    assert "saved step 1000" in caplog.text
    assert checkpoint.path == str(run / "step-00001000")
    assert sorted(os.listdir(checkpoint.path)) == FILES
    assert checkpoint.size == sum(os.path.getsize(Path(checkpoint.path, name)) for name in FILES[1:])
    assert (checkpoint.metrics, checkpoint.weights_only, checkpoint.has_nan) == ({"loss": 0.5}, False, False)
    assert before <= checkpoint.created <= datetime.now(timezone.utc)
    assert set(manager.checkpoints()) == {checkpoint}
    with pytest.raises(dataclasses.FrozenInstanceError):
        checkpoint.step = 1
    assert_same(manager.load(), plain(state))
    weights = load_file(Path(checkpoint.path, "model.safetensors"))
    assert_same(dict(sorted(weights.items())), dict(sorted(state["model"].state_dict().items())))


def test_the_umask_holds(manager):
    umask = os.umask(0o002)
    try:
        path = Path(manager.save(1, marked(1)).path)
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(file.stat().st_mode) for file in path.iterdir()} == {0o664}


@pytest.mark.parametrize("name", ["a b/[x] é 模型*", "~/home run", "./relative", "a::b", "step-00000001"])
def test_any_directory_name(tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    manager = CheckpointManager(name, keep=ckptkit.Last(1))
    monkeypatch.chdir("/")
    for step in (1, 2):
        manager.save(step, marked(step))
    directory = tmp_path / name.removeprefix("~/")
    assert step_dirs(directory) == ["step-00000002"]
    assert ckptkit.verify(directory).resume_from.step == 2


def test_a_copied_run_resumes_in_numeric_order_whatever_its_times(manager, run, tmp_path):
    for step in (9, 99_999_999, 100_000_000):
        manager.save(step, marked(step))
    copy = shutil.copytree(run, tmp_path / "copy")
    os.utime(copy / "step-100000000", (0, 0))
    with CheckpointManager(copy) as other:
        assert other.restore(marked(0)).path == str(copy / "step-100000000")
        other.save(100_000_001, marked(0))


def test_steps_and_metrics_may_be_numpy_or_torch_scalars(manager):
    metrics = {"a": np.float32(0.5), "b": torch.ones(1, requires_grad=True).sum(), "c": np.int64(3), "d": -math.inf}
    manager.save(np.int64(1), {}, metrics=metrics)
    manager.save(torch.tensor(2), {})
    assert_same(steps_of(manager), [1, 2])
    assert_same(manager.checkpoints()[0].metrics, {"a": 0.5, "b": 1.0, "c": 3, "d": -math.inf})


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"step": -1}, ValueError, "at least 0"),
        ({"step": 1.0}, TypeError, "integer"),
        ({"step": True}, TypeError, "integer"),
        ({"state": nn.Linear(1, 1)}, TypeError, "must be a dict"),
        ({"state": {1: 2}}, TypeError, "strings"),
        ({"metrics": {"loss": torch.ones(2)}}, TypeError, "'loss'"),
        ({"metrics": {"loss": "low"}}, TypeError, "'loss'"),
        ({"metrics": 0.5}, TypeError, "must be a dict"),
        ({"state": {"net": 1}, "weights_only": True}, ValueError, "needs the entry 'model'.*'net'"),
    ],
)
def test_bad_arguments(manager, run, arguments, error, cause):
    with pytest.raises(error, match=cause):
        manager.save(**{"step": 1, "state": marked(1), **arguments})
    assert not run.exists()


DAMAGE = {
    "first bit": lambda path: flip_bit(path, 0),
    "middle bit": lambda path: flip_bit(path, path.stat().st_size // 2, 3),
    "last bit": flip_bit,
    "cut": lambda path: os.truncate(path, path.stat().st_size - 1),
    "empty": lambda path: os.truncate(path, 0),
    "longer": lambda path: path.write_bytes(path.read_bytes() + b" "),
    "missing": os.remove,
    "a directory": lambda path: (path.unlink(), path.mkdir()),
}


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("file", FILES)
def test_damage_to_any_file_is_named_and_falls_back(manager, run, caplog, file, how):
    manager.save(1, marked(1))
    DAMAGE[how](Path(manager.save(2, marked(2)).path, file))
    report = ckptkit.verify(run)
    assert [item.status for item in report.items] == ["ok", "damaged"]
    assert ([problem.file for problem in report.items[1].problems], report.resume_from.step) == ([file], 1)
    state = marked(0)
    with pytest.raises(CorruptCheckpointError, match=file):
        manager.restore(state, 2)
    assert_same(state, marked(0))
    with pytest.warns(CheckpointWarning, match=f"step-00000002 is damaged.*{file}.*using step 1") as caught:
        assert manager.restore(state).step == 1
    assert [warning.filename for warning in caught] == [__file__]
    assert "is damaged" in caplog.text
    assert_same(state, marked(1))
    assert steps_of(manager) == [1]


def test_damage_is_found_even_in_an_entry_that_was_not_asked_for(manager):
    damage(manager.save(1, marked(1)), "state.safetensors")
    with pytest.raises(CorruptCheckpointError):
        manager.restore({"model": marked(0)["model"]})


def test_the_damage_note_is_only_a_hint(manager):
    manager.save(1, marked(1))
    newest = manager.save(2, marked(2))
    damage(newest)
    with pytest.warns(CheckpointWarning):
        manager.restore(marked(0))
    assert Path(newest.path, ".damaged").exists()
    damage(newest)  # flips the bit back
    assert manager.restore(marked(0)).step == 2
    assert steps_of(manager) == [1, 2]


def test_a_directory_with_nothing_usable_never_looks_like_a_first_run(manager):
    manager.save(1, marked(1), weights_only=True)
    with pytest.raises(NoCheckpointError, match="only weights-only"):
        manager.restore(marked(0))
    damage(manager.save(2, marked(2)))
    with pytest.raises(CorruptCheckpointError, match="no intact checkpoint"):
        manager.restore(marked(0))


def test_a_step_asked_for_is_never_swapped(manager):
    first = manager.save(1, marked(1))
    manager.save(2, marked(2), weights_only=True)
    manager.save(3, marked(3))
    assert manager.load(1)["mark"] == manager.load(first)["mark"] == 1
    assert list(manager.load(2)) == ["model"]
    with pytest.raises(ckptkit.StateMismatchError, match="weights-only"):
        manager.restore(marked(0), 2)
    with pytest.raises(NoCheckpointError, match=r"no checkpoint of step 7.*3, 2, 1"):
        manager.restore(marked(0), 7)


def test_nan_is_saved_flagged_and_skipped(manager):
    with pytest.warns(CheckpointWarning, match="has NaN in w"):
        assert manager.save(1, with_nan(1)).has_nan
        manager.save(2, with_nan(2))
    with pytest.warns(CheckpointWarning, match="no intact checkpoint is free"):
        assert manager.restore(marked(0)).step == 2
    manager.save(3, marked(3))
    with pytest.warns(CheckpointWarning):
        manager.save(4, with_nan(4))
    with pytest.warns(CheckpointWarning, match="step-00000004 has NaN.*using step 3"):
        assert manager.restore(marked(0)).step == 3
    with pytest.warns(CheckpointWarning, match="has NaN"):
        assert manager.restore(marked(0), 4).step == 4


@pytest.mark.filterwarnings("ignore::ckptkit.CheckpointWarning")
@pytest.mark.parametrize(
    ("pick", "counts"),
    [
        (lambda state: state["model"][3].bias, True),
        (lambda state: state["optimizer"].state[state["model"][0].weight]["exp_avg_sq"], True),
        (lambda state: state["critic"].weight, True),
        (lambda state: state["model"][1].running_mean, False),
        (lambda state: state["last_loss"], False),
    ],
)
def test_only_nan_in_parameters_and_optimizer_state_counts(manager, pick, counts):
    state = make_state(steps=1) | {"critic": nn.Linear(2, 2), "last_loss": torch.ones(1)}
    pick(state).data.view(-1)[0] = math.inf
    assert not manager.save(1, state).has_nan
    pick(state).data.view(-1)[-1] = math.nan
    assert manager.save(2, state).has_nan == counts


@pytest.mark.filterwarnings("ignore::ckptkit.CheckpointWarning")
@pytest.mark.parametrize("position", [0, 2_096_127, 2_096_128, 2_999_999])
def test_nan_is_found_anywhere_in_a_large_tensor(manager, position):
    weights = torch.ones(3_000_000)
    weights[position] = math.nan
    assert manager.save(1, {"model": {"w": weights}}).has_nan


@pytest.mark.parametrize(
    "name", [name for name, dtype in DTYPES.items() if dtype.is_floating_point and dtype.itemsize < 4]
)
def test_the_scan_agrees_with_torch_on_every_bit_pattern(name):
    size = DTYPES[name].itemsize
    patterns = np.arange(256**size, dtype=f"u{size}")
    expected = torch.from_numpy(patterns).view(DTYPES[name]).float().isnan().tolist()
    assert [has_nan(patterns[i : i + 1].data, name) for i in range(len(patterns))] == expected


def test_a_newer_format_raises_and_is_never_touched(run):
    with CheckpointManager(run) as manager:
        manager.save(1, marked(1))
        newest = manager.save(2, marked(2))
    rewrite_manifest(newest.path, lambda body: (body.clear(), body.update(format=3)))
    before = tree_of(newest.path)
    with CheckpointManager(run, keep=ckptkit.Last(1)) as manager:
        with pytest.raises(CheckpointError, match="upgrade ckptkit") as caught:
            manager.restore(marked(0))
        assert not isinstance(caught.value, CorruptCheckpointError)
        manager.save(3, marked(3))
    assert tree_of(newest.path) == before


@pytest.mark.parametrize("closed", ["", "manifest.json", "state.safetensors"])
def test_a_denied_permission_raises_instead_of_falling_back(shared_dir, unprivileged, closed):
    manager = CheckpointManager(shared_dir)
    manager.save(1, marked(1))
    Path(manager.save(2, marked(2)).path, closed).chmod(0)
    with unprivileged():
        with pytest.raises(PermissionError):
            manager.restore(marked(0))
        report = ckptkit.verify(shared_dir)
    assert (report.ok, report.items[1].status, report.resume_from) == (False, "unreadable", None)


def test_a_read_only_directory_can_be_restored_from(shared_dir, unprivileged):
    with CheckpointManager(shared_dir) as manager:
        manager.save(1, marked(1))
        damage(manager.save(2, marked(2)))
    for directory in (*shared_dir.glob("step-*"), shared_dir):
        directory.chmod(0o555)
    before, manager = tree_of(shared_dir), CheckpointManager(shared_dir)
    with unprivileged():
        with pytest.warns(CheckpointWarning, match="damaged"):
            assert manager.restore(marked(0)).step == 1
        with pytest.raises(PermissionError):
            manager.save(3, marked(3))
    shared_dir.chmod(0o777)
    assert tree_of(shared_dir) == before


def test_best(manager, run):
    for step, loss in enumerate([math.nan, 0.5, 0.2, 0.9, 0.2]):
        manager.save(step, {}, metrics={"loss": loss})
    manager.save(9, {})
    assert (manager.best("loss", "min").step, manager.best("loss", "max").step) == (2, 3)
    with pytest.warns(CheckpointWarning, match="no checkpoint has the metric 'other'.*saved metrics are: loss"):
        assert manager.best("other", "min") is None
    assert CheckpointManager(run, keep=ckptkit.Best("other", "min")).best("other", "min") is None


def test_a_large_state_takes_more_files_and_an_index(manager, monkeypatch):
    monkeypatch.setattr(plan, "MAX_FILE_SIZE", 200)
    state = make_state(steps=1)
    checkpoint = manager.save(1, state)
    index = json.loads(Path(checkpoint.path, "model.safetensors.index.json").read_text())
    assert sorted(set(index["weight_map"].values())) == [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    for key, tensor in state["model"].state_dict().items():
        assert_same(load_file(Path(checkpoint.path, index["weight_map"][key]))[key], tensor)
    assert_same(manager.load(), plain(state))
    assert_same(ckptkit.load_weights(checkpoint), state["model"].state_dict())
    manager.save(1, state)
    assert not Path(checkpoint.path).exists()
