"""Checkpoints that earlier releases wrote."""

import random
import shutil

import pytest
import torch

import ckptkit
from ckptkit.run.formats.manifest import FORMAT_VERSION
from tests.fixtures import DIRECTORY, build, build_fine_tune
from tests.fixtures.tool_files import CONTENTS, Tool
from tests.proofs.scenarios import quietly
from tests.support import assert_same, plain


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("kind", ["one-process", "sharded", "weights-only"])
def test_it_opens_whole_and_the_run_goes_on(run, version, kind):
    shutil.copytree(DIRECTORY / f"format-{version}" / kind, run)
    expected, state, manager = plain(build(True)), build(False), ckptkit.CheckpointManager(run)
    assert [(item.status, item.checkpoint.metrics) for item in ckptkit.verify(run).items] == [("ok", {"loss": 0.5})]
    assert_same(ckptkit.load_weights(run), expected["model"])
    if kind != "weights-only":
        with quietly():  # of the number of ranks
            assert manager.restore(state).step == 7
        restored = plain(state)
        if torch.__version__ < "2.7":  # its optimizers have other settings
            groups = [each["optimizer"].pop("param_groups")[0] for each in (restored, expected)]
            assert groups[0]["lr"] == groups[1]["lr"]
        assert_same(restored, expected)
        assert random.random() == random.Random(1).random()
    assert manager.save(8, state).step == 8


@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
def test_a_fine_tune_opens_with_its_frozen_part_extras_pin_rules_and_roll_back(run, version):
    shutil.copytree(DIRECTORY / f"format-{version}" / "fine-tune", run)
    expected, state, manager = build_fine_tune(True), build_fine_tune(False), ckptkit.CheckpointManager(run)
    assert [(item.status, item.note) for item in ckptkit.verify(run).items] == [
        ("ok", "the frozen tensors"),
        *[("ok", "")] * 3,
    ]
    restored = manager.restore(state)
    assert (restored.step, restored.info) == (7, {"commit": "abc"}) and restored.path.endswith("-r1")
    assert (run / "step-00000007-r1/extras/config.json").read_text() == "{}"
    assert_same(state["model"].obj.state_dict(), expected["model"].obj.state_dict())
    assert_same(vars(state["progress"]), vars(expected["progress"]))
    for step in (8, 9, 10):
        manager.save(step, state)
    assert [(each.step, each.pinned) for each in manager.checkpoints() if each.step != 2] == [
        (1, True),
        *((step, False) for step in (7, 8, 9, 10)),
    ]


def build_mid_step(filled):
    """The features `gradients` and `packed-lists`."""
    state = build(filled)
    if filled:
        state["model"][0].bias.grad, state["model"][2].bias.grad = torch.arange(3.0), torch.zeros(3)
    return {**state, "values": [*range(4096), None, *(each / 4 for each in range(8192))] if filled else []}


def test_waiting_gradients_and_a_packed_list_open(run):
    shutil.copytree(DIRECTORY / "gradients-and-packed-lists", run)
    expected, state = build_mid_step(True), build_mid_step(False)
    with quietly():  # of the learning rate
        assert ckptkit.verify(run).ok and ckptkit.CheckpointManager(run).restore(state).step == 7
    assert_same(state["values"], expected["values"])
    assert_same(*([each.grad for each in side["model"].parameters()] for side in (state, expected)))


def test_the_files_of_another_tool_open(run):
    shutil.copytree(DIRECTORY / "format-2-files", run)
    tool, manager = Tool(), ckptkit.CheckpointManager(run)
    state = {"engine": ckptkit.Files(tool.save, tool.load), "epoch": 0}
    assert ckptkit.verify(run).ok and manager.restore(state).step == 7
    assert (tool.loaded, state["epoch"]) == (CONTENTS, 3)
    assert_same(ckptkit.load_weights(run), {"weight": torch.arange(4.0)})
    assert manager.save(8, state).step == 8
