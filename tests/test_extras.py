"""`info` and `extras`."""

import errno
import logging
import math
import random
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

import ckptkit
from ckptkit import CheckpointManager, CheckpointWarning, Last
from ckptkit.storage.files import FileWriter
from tests.support import flip_bit, marked, run_python, step_dirs, tree_of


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


@pytest.mark.skipif(sys.platform != "linux", reason="needs limits on memory and processor time")
@pytest.mark.slow
def test_info_that_is_too_deep_or_shares_its_children_is_refused_quickly(run):
    code = """
        import argparse, dataclasses, resource, sys, time, psutil
        from ckptkit import CheckpointManager

        Pair = dataclasses.make_dataclass("Pair", ["left", "right"])
        class Opaque:
            def __init__(self, inner): self.inner = inner
            def __repr__(self): return f"<{self.inner!r}>"

        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (256 << 20),) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 30,) * 2)
        deep = [lambda x: [x], lambda x: {"a": x}, lambda x: frozenset([x]), lambda x: Pair(x, 0), Opaque]
        shared = [lambda x: [x, x], lambda x: {"": x, " ": x}, lambda x: Pair(x, x)]
        shared += [lambda x: argparse.Namespace(a=x, b=x)]
        for wraps, levels in ((deep, 5000), (shared, 40)):
            for wrap in wraps:
                value = ()
                for _ in range(levels):
                    value = wrap(value)
                try:
                    CheckpointManager(sys.argv[1], info={"value": value})
                except ValueError as error:
                    print(str(error).partition(" limit")[0])
    """
    assert run_python(code, run).splitlines() == ["info nests deeper than its"] * 5 + ["info is beyond its"] * 4


def test_info_may_share_children_refer_to_itself_and_hold_objects(run):
    @dataclass
    class Config:
        sizes: list
        parent: object = None

    sizes = [1, 2]
    info = {"a": sizes, "b": sizes, "config": (config := Config(sizes)), (1, 2): {3}}
    info["all"], config.parent = info, config
    expected = {"a": [1, 2], "b": [1, 2], "config": str(config), "(1, 2)": "{3}", "all": "..."}
    assert CheckpointManager(run, info=info).save(1, {}).info == expected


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
