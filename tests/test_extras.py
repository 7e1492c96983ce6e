"""`info` and `extras`."""

import errno
import logging
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import ckptkit
from ckptkit import CheckpointManager, CheckpointWarning, Last
from ckptkit.storage.files import FileWriter
from tests.support import flip_bit, marked, step_dirs, tree_of


def write_files(folder):
    assert not list(Path(folder).iterdir())
    Path(folder, "tokenizer").mkdir()
    Path(folder, "tokenizer", "vocabulary é.txt").write_text(f"a b {random.random() + torch.rand(1).item() > 0}")
    Path(folder, "empty").touch()


def test_info_is_read_at_each_save_and_comes_back_as_plain_values(run, caplog):
    caplog.set_level(logging.DEBUG, "ckptkit")
    info = {"token": "secret", "path": Path("data"), "betas": (0.9, np.float32(0.5)), "best": math.inf, 3: {"a": None}}
    manager = CheckpointManager(run, info=info)
    first = manager.save(1, {})
    info["token"] = "another"
    manager.save_async(2, {})
    expected = {"token": "secret", "path": "data", "betas": [0.9, 0.5], "best": "inf", "3": {"a": None}}
    assert [each.info for each in (first, *manager.checkpoints())] == [
        expected,
        expected,
        expected | {"token": "another"},
    ]
    assert CheckpointManager(run).restore({}, 1).info == expected and len({first, manager.checkpoints()[0]}) == 1
    assert "secret" not in caplog.text + repr(first)


def test_info_beyond_its_limit_is_refused_at_the_start_and_costs_no_later_save(run):
    with pytest.raises(ValueError, match="limit of 1,048,576 bytes"):
        CheckpointManager(run, info={"log": "x" * (1 << 20)})
    manager = CheckpointManager(run, info=(info := {}))
    info["log"] = "x" * (1 << 20)
    with pytest.warns(CheckpointWarning, match="saved without its info"):
        assert manager.save(1, {}).info == {}


@pytest.mark.parametrize("method", ["save", "save_async"])
def test_extras_stay_when_thinned_go_when_pruned_and_draw_no_random_numbers(place, method):
    manager = place.manager(keep=[Last(1), Last(2, weights_only=True)], extras=write_files)
    before = random.getstate(), torch.get_rng_state().tolist()
    for step in (1, 2, 3):
        getattr(manager, method)(step, marked(step))
    manager.wait()
    assert (random.getstate(), torch.get_rng_state().tolist()) == before
    assert place.steps() == ["step-00000002", "step-00000003"] and place.verify().ok
    assert place.files("run/step-00000002/extras") == {"empty": b"", "tokenizer/vocabulary é.txt": b"a b True"}


def test_a_file_that_the_user_adds_to_extras_stays(run):
    manager = CheckpointManager(run, keep=Last(1), extras=write_files)
    Path(manager.save(1, {}).path, "extras", "mine.txt").write_text("mine")
    manager.save(2, {})
    assert tree_of(run / "step-00000001") == {"extras": None, "extras/mine.txt": b"mine"}


def test_extras_that_fail_raise_before_the_first_step_and_later_only_warn(run, monkeypatch):
    def no_space(self, *arguments):
        if "extras" in Path(self.path).parts:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_block(self, *arguments)

    manager, write_block = CheckpointManager(run, extras=lambda folder: 1 / 0), FileWriter.write_block
    with pytest.raises(ZeroDivisionError):
        next(manager.steps({}, 9, every=1))
    with pytest.warns(CheckpointWarning, match="without its extras: ZeroDivisionError"):
        manager.save(1, {})
    monkeypatch.setattr(FileWriter, "write_block", no_space)
    with pytest.warns(CheckpointWarning, match="without its extras.*No space"):
        CheckpointManager(run, extras=write_files).save(2, {})
    assert step_dirs(run) == ["step-00000001", "step-00000002"] and not list(run.glob("*/extras"))


def test_damaged_extras_warn_and_cause_no_fallback(run):
    manager = CheckpointManager(run, extras=write_files)
    manager.save(1, {})
    flip_bit(Path(manager.save(2, {}).path, "extras", "tokenizer", "vocabulary é.txt"))
    with pytest.warns(CheckpointWarning, match=r"extras of .* are damaged \(extras/tokenizer/vocabulary"):
        assert manager.restore({}).step == 2
    report = ckptkit.verify(run)
    assert report.resume_from.step == 2 and "extras/tokenizer" in report.items[1].note
