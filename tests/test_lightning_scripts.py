"""Whole Lightning scripts under `attach`: the example, ranks that Lightning launches by itself, and the drill."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

import ckptkit
from tests.ranks import NO_NAME_LOOKUPS
from tests.support import ROOT, assert_same, command, tree_of


def start(directory, *more):
    line = [sys.executable, ROOT / "examples/lightning_train.py", directory, "--epochs=4", *more]
    environment = os.environ | NO_NAME_LOOKUPS | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment)


def await_checkpoint(process, directory):
    while not list(directory.glob("*/manifest.json")):
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.01)


def newest(directory):
    return ckptkit.CheckpointManager(directory).checkpoints()[-1]


def weights_of(directory):
    return torch.load(os.path.join(newest(directory).path, "lightning.ckpt"))["state_dict"]


@pytest.mark.examples
def test_the_example_is_killed_moved_and_resumed(run, tmp_path):
    start(tmp_path / "unbroken").communicate()
    process = start(tmp_path / "first machine", "--mirror", mirror := tmp_path / "mirror")
    await_checkpoint(process, mirror)
    process.kill()
    assert "finished" not in process.communicate()[0]
    shutil.rmtree(tmp_path / "first machine")
    output = start(run, "--mirror", mirror).communicate()[0]
    assert "Restored all states" in output and "finished step 512" in output, output
    assert_same(weights_of(mirror), weights_of(tmp_path / "unbroken"))


@pytest.mark.examples
def test_ranks_that_lightning_launches_stop_together_at_a_signal_to_the_first(run, tmp_path):
    start(tmp_path / "unbroken", "--devices=2").communicate()
    await_checkpoint(process := start(run, "--devices=2"), run)
    process.terminate()
    output = process.communicate()[0]  # the pipe ends with the last rank
    assert process.returncode == 128 + signal.SIGTERM and f"step {newest(run).step} is saved" in output, output
    assert "Traceback" not in output and "finished step 256" in start(run, "--devices=2").communicate()[0]
    assert_same(weights_of(run), weights_of(tmp_path / "unbroken"))


@pytest.mark.drills
def test_a_script_is_drilled_unchanged(run, tmp_path, monkeypatch):
    def drill(*flags):
        status, output, errors = command("drill", "--json", "--", *script, *flags)
        assert output, errors
        return status, json.loads(output)

    monkeypatch.chdir(ROOT)
    script = [sys.executable, "-m", "tests.drilled_lightning", run]
    subprocess.run([*script, "short"], check=True, capture_output=True)
    before = tree_of(tmp_path)
    status, verdict = drill()
    assert status == 0 and "Resumed from step 7" in verdict["headline"] and tree_of(tmp_path) == before, verdict
    status, verdict = drill("counter")
    assert status == 1 and "`seen`" in str(verdict["causes"]), verdict
