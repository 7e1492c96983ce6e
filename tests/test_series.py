"""Which of a folder's checkpoints `verify` says to resume from."""

import os
import shutil

import pytest
import torch

import ckptkit
from tests.support import command, marked

UNCLEAR = "unclear"


def advice(directory, files):
    """The names that `verify` recommends. `files` has each file's entries, or None for an empty file."""
    for name, entries in (files if isinstance(files, dict) else {name: {} for name in files}).items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch() if entries is None else torch.save({"w": torch.ones(1), **entries}, path)
    output = command("verify", directory)[1]
    names = [os.path.basename(item.path) for item in ckptkit.verify(directory).newest_good]
    assert output.count("resume from that") == len(names)
    return names + [UNCLEAR] * ("order of its series is unclear" in output)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["loss0.91_epoch1.pt", "loss0.35_epoch2.pt"], ["loss0.35_epoch2.pt"]),
        (["epoch1_iter900.pt", "epoch2_iter100.pt"], ["epoch2_iter100.pt"]),
        (["iter900_epoch1.pt", "iter100_epoch2.pt"], ["iter100_epoch2.pt"]),
        (["acc91_9.pt", "acc88_10.pt"], ["acc88_10.pt"]),
        (["net_1_100.pt", "net_2_200.pt"], ["net_2_200.pt"]),
        (["model9.pt", "model10.pt"], ["model10.pt"]),
        (["G_1.pt", "G_2.pt", "D_1.pt", "D_2.pt"], ["D_2.pt", "G_2.pt"]),
        (["seed1_epoch3.pt", "seed1_epoch4.pt", "seed2_epoch1.pt"], ["seed1_epoch4.pt", "seed2_epoch1.pt"]),
        (["resnet18.pt", "resnet50.pt", "fold_0.pt", "fold_1.pt"], []),
        (["loss0.91.pt", "loss0.35.pt"], [UNCLEAR]),
        (["net_1_900.pt", "net_2_100.pt"], [UNCLEAR]),
        (["epoch2_loss0.4.pt", "epoch2_loss0.3.pt"], [UNCLEAR]),
        (["model_1.pt", "optimizer_1.pt", "model_2.pt", "optimizer_2.pt", "model_3.pt"], ["model_2.pt"]),
        (["net_1.pt", "net_2.pt", "optimizer_5.pt", "optimizer_6.pt"], ["net_2.pt"]),
        (["steps100/a/ckpt_1.pt", "steps100/a/ckpt_2.pt"], ["ckpt_2.pt"]),
        (["step_1/net.pt", "step_1/optimizer.bin", "step_2/net.pt", "step_2/optimizer.bin"], ["step_2"]),
        (["step_1/ckpt_1.pt", "step_2/ckpt_2.pt"], ["step_2"]),
        (["step_1/model.pt", "step_1/optimizer.pt", "step_2/model.pt"], ["step_1"]),
        (["step_1/pytorch_model.bin", "step_2/pytorch_model.bin"], []),
        ({"ckpt_0.pt": {"step": 300}, "ckpt_1.pt": {"step": 200}}, ["ckpt_0.pt"]),
        ({"step_1/a.pt": {"step": 300}, "step_2/a.pt": {"step": 200}}, ["step_1"]),
        ({"loss0.9.pt": {"epoch": 1}, "loss0.3.pt": {"epoch": 2}}, ["loss0.3.pt"]),
        ({"a_1.pt": {"epoch": 2, "step": 1}, "a_2.pt": {"epoch": 1, "step": 9}}, ["a_1.pt"]),
        ({"a_9.pt": {"step": 0}, "a_10.pt": {"step": 0}}, ["a_10.pt"]),
        ({"ckpt_500.pt": {"step": 500}, "last.pt": {"step": 900}, "best.pt": {"step": 700}}, ["last.pt"]),
        ({"best.pt": {"epoch": 3}, "last.pt": {"epoch": 5}}, ["last.pt"]),
        ({"best.pt": {"epoch": 3}, "last.pt": None}, ["best.pt"]),
        ({"ckpt_1.pt": {}, "ckpt_2.pt": {}, "last.pt": {}}, ["ckpt_2.pt"]),
        ({"loss0.91.pt": {}, "loss0.35.pt": None}, ["loss0.91.pt"]),
    ],
)
def test_what_is_recommended(tmp_path, files, expected):
    assert advice(tmp_path, files) == expected


def test_a_damaged_file_keeps_its_place_in_the_order(tmp_path):
    assert advice(tmp_path, {"a_8.pt": {"step": 800}, "a_9.pt": None, "a_10.pt": {"step": 1000}}) == ["a_10.pt"]
    assert [item.status for item in ckptkit.verify(tmp_path).items] == ["ok", "damaged", "ok"]


def test_a_copy_of_a_checkpoint_in_its_run_gets_no_verdict_of_its_own(manager, run):
    for step in (1, 2):
        shutil.copytree(manager.save(step, marked(step)).path, run / f"step-0000000{step}-keep")
    lines = command("verify", run)[1].splitlines()
    assert len(lines) == 5 and lines[-1] == "A resume will use step 2 (step-00000002)."
