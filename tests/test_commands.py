"""`ls`, `inspect` and `prune`, and what all commands share."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys
from argparse import Namespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import ckptkit
from ckptkit import Best, CheckpointManager, Last
from ckptkit.cli import main
from ckptkit.storage import progress
from tests.fixtures import DIRECTORY
from tests.support import command, damage, make_state, marked, plain, step_dirs, tree_of, with_nan

LOSSES = {10: 0.9, 20: 0.3, 30: 0.5, 40: 0.6, 50: 0.7}


@pytest.fixture
def saved(run):
    with CheckpointManager(run, keep=[Last(9), Best("loss", "min")]) as manager:
        return {step: manager.save(step, marked(step), metrics={"loss": loss}) for step, loss in LOSSES.items()}


def cells(output):
    return [re.split(r"  +", line.strip()) for line in output.splitlines()]


@pytest.mark.parametrize("name", main.commands)
def test_help_has_an_example_and_an_error_is_one_line(name, tmp_path):
    assert f"Example:\n    ckptkit {name} " in command(name, "--help")[1]
    more = {"export": [tmp_path / "out"], "import": [tmp_path / "out", "--step=1"], "prune": ["--last=1"]}.get(name, [])
    for arguments in (
        [],
        [tmp_path / "no\x1b[2Jwhere", *more],
        ["nonsense://x", *more],
        [tmp_path, *more],
        ["--wrong"],
    ):
        code, output, error = command(name, *arguments)
        assert (code, output, error.count("\n")) == (2, "", 1) and "\x1b" not in error
    assert json.loads(command(name, "--json", tmp_path / "nowhere", *more)[1])["ok"] is False
    assert not os.listdir(tmp_path)


def test_colour_is_for_a_terminal_only(saved, run):
    def on_a_terminal(**settings):
        ours, theirs = pty.openpty()
        line = [sys.executable, "-m", "ckptkit", "verify", run]
        subprocess.run(line, stdout=theirs, env=os.environ | settings, check=True)
        return os.read(ours, 9999)

    assert b"\x1b[32mok" in on_a_terminal(NO_COLOR="") and b"\x1b" not in on_a_terminal(NO_COLOR="1")
    assert "\x1b" not in command("verify", run)[1]


def test_long_work_shows_a_bar_on_a_terminal(saved, run, tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    assert command("verify", run)[2] == ""
    monkeypatch.setattr(progress, "_is_terminal", lambda: True)
    assert "Checking" in command("verify", run)[2] and "Exporting" in command("export", run, tmp_path / "out")[2]


def test_ls(saved, run):
    with CheckpointManager(run, keep=None) as manager, pytest.warns(ckptkit.CheckpointWarning):
        manager.save(60, with_nan(60), metrics={"loss": 0.1, "[bold]\x1b": 7}, weights_only=True)
    os.remove(f"{saved[30].path}/state.json")
    os.remove(f"{saved[40].path}/manifest.json")
    rows = cells(re.sub(r"\d+ s|\d+\.\d kB", "_", command("ls", run)[1]))
    assert rows == [
        ["STEP", "AGE", "SIZE", "KIND", "METRICS", "MARKS"],
        ["10", "_", "_", "full", "loss=0.9"],
        ["20", "_", "_", "full", "loss=0.3", "best loss"],
        ["30", "_", "_", "full", "loss=0.5", "damaged"],
        ["40", "damaged"],
        ["50", "_", "_", "full", "loss=0.7"],
        ["60", "_", "_", "weights", "loss=0.1 [bold]\\x1b=7", "NaN"],
    ]
    listed = json.loads(command("ls", run, "--json", "--best", "loss:max")[1])["checkpoints"]
    assert (listed[0]["step"], listed[0]["metrics"], listed[0]["marks"]) == (10, {"loss": 0.9}, ["best loss"])
    assert "loss:min or loss:max" in command("ls", run, "--best", "loss")[2]


def test_ls_shows_one_checkpoint(saved, tmp_path):
    renamed = shutil.copytree(saved[30].path, tmp_path / "golden")
    for path in (saved[30].path, renamed, renamed / "model.safetensors"):
        _, row = cells(command("ls", path)[1])
        assert [row[0], *row[3:]] == ["30", "full", "loss=0.5"]
    assert json.loads(command("ls", renamed, "--json")[1])["checkpoints"][0]["step"] == 30


def test_inspect_takes_the_best(saved, run, tmp_path):
    for option, step in (("--best", "20"), ("--best=loss:max", "10")):
        assert ["mark", step] in cells(command("inspect", run, option)[1])
    torch.save({}, tmp_path / "model.pt")
    assert "not a ckptkit run" in command("inspect", tmp_path / "model.pt", "--best")[2]


@pytest.mark.parametrize("kind", ["checkpoint", "zip", "legacy", "protocol 4"])
def test_inspect(tmp_path, kind):
    extras = {"args": Namespace(lr=0.1), "array": np.ones((2, 3)), "loss": float("nan"), "big": 2**70}
    state = make_state(steps=1) | extras | {"half": torch.ones(7, dtype=torch.bfloat16), "\x1b[31m": [1, "two"]}
    if kind == "checkpoint":
        CheckpointManager(tmp_path / "it").save(1, state)
    else:
        options = {"_use_new_zipfile_serialization": kind != "legacy", "pickle_protocol": 4 if "4" in kind else 2}
        torch.save(plain(state), tmp_path / "it", **options)
    rows = cells(command("inspect", tmp_path / "it")[1])
    for row in (
        ["0.weight", "float32 [8, 4], 128 B"],
        ["1.num_batches_tracked", "int64 [], 8 B"],
        ["exp_avg", "float32 [2, 8], 64 B"],
        ["half", "bfloat16 [7], 14 B"],
        ["betas", "[0.9, 0.999]"],
        ["tokens", "6"],
        ["lr", "0.1"],
        ["big", str(2**70)],
        ["\\x1b[31m", "[1, 'two']"],
    ):
        assert row in rows
    nodes = json.loads(command("inspect", tmp_path / "it", "--json", "--depth=1")[1])["nodes"]
    assert [node["path"] for node in nodes] == [[], *([name] for name in state)]
    assert nodes[1]["size"] == sum(tensor.nbytes for tensor in state["model"].state_dict().values())
    assert (nodes[6]["shape"], nodes[7]["value"]) == ([2, 3], "nan")


def test_inspect_on_shards_safetensors_cycles_and_damage(tmp_path, saved, run):
    for kind in ("sharded", "weights-only"):
        assert ["2.weight", "float32 [3, 3], 36 B"] in cells(command("inspect", DIRECTORY / "format-1" / kind)[1])
    assert ["mark", "20"] in cells(command("inspect", run, "--step=20")[1])
    save_file({"w": torch.ones(2, dtype=torch.float16)}, tmp_path / "a", {"by": "me"})
    assert cells(command("inspect", tmp_path / "a")[1])[1:] == [["w", "float16 [2], 4 B"], ["__metadata__.by", "'me'"]]
    (loop := []).append(loop)
    torch.save(loop, tmp_path / "b")
    assert cells(command("inspect", tmp_path / "b")[1])[1:] == [["0", "..."]]
    os.truncate(tmp_path / "b", 200)
    code, _, error = command("inspect", tmp_path / "b")
    assert code == 1 and "cut short" in error


def test_prune_gives_its_reasons_asks_and_then_acts(saved, run):
    rules, before = ["--last=1", "--every=40", "--weights-best=loss:min"], tree_of(run)
    code, output, _ = command("prune", run, *rules, "--dry-run")
    assert code == 0 and [row[1:] for row in cells(output)[:-1]] == [
        ["delete", "no rule keeps it, but the run's own rules would keep it (last 9)"],
        ["thin", "best loss (weights), but the run's own rules would keep it (last 9, best loss)"],
        ["delete", "no rule keeps it, but the run's own rules would keep it (last 9)"],
        ["keep", "every 40"],
        ["keep", "last 1"],
    ]
    for answer in ("n\n", ""):
        code, _, error = command("prune", run, *rules, input=answer)
        assert code == 2 and "Delete or thin 3 checkpoints?" in error and tree_of(run) == before
    assert command("prune", run, *rules, input="y\n")[0] == 0
    assert [(each.step, each.weights_only) for each in CheckpointManager(run).checkpoints()] == [
        *((20, True), (40, False), (50, False))
    ]
    decisions = json.loads(command("prune", run, "--every=1d", "--yes", "--json")[1])["decisions"]
    assert [each["action"] for each in decisions] == ["delete", "keep", "keep"], "a milestone is a full checkpoint"


def test_prune_verifies_what_it_keeps_first(saved, run):
    for step in (20, 50):
        damage(saved[step])
    os.remove(f"{saved[40].path}/manifest.json")
    output = command("prune", run, "--last=1", "--yes")[1]
    assert "checksum mismatch in tensor w); --damaged deletes it" in output
    assert step_dirs(run) == ["step-00000030", "step-00000040", "step-00000050"]
    assert command("prune", run, "--damaged", "--yes")[0] == 0 and step_dirs(run) == ["step-00000030"]
    damage(saved[30])
    assert "no good checkpoint is left" in command("prune", run, "--damaged", "--yes")[1] and step_dirs(run)


def test_prune_refuses_beside_a_writer_and_without_a_rule(saved, run):
    assert "say what to keep" in command("prune", run)[2]
    assert all(command("prune", run, wrong)[0] == 2 for wrong in ("--last=0", "--every=0", "--every=soon", "--best=x"))
    with CheckpointManager(run, keep=None) as manager:
        manager.save(60, marked(60))
        assert "another process is saving" in command("prune", run, "--last=1", "--yes")[2]
        assert command("prune", run, "--last=1", "--dry-run")[0] == 0 and len(step_dirs(run)) == 6


@pytest.mark.parametrize("place", ["memory"], indirect=True)
def test_where_nothing_can_lock_an_unfinished_save_stands_for_a_writer(place):
    for step in (1, 2):
        place.manager().save(step, marked(step))
    place.write("run/step-00000003/.incomplete", b"token")
    assert "--no-writer" in command("prune", place / "run", "--last=1", "--yes")[2]
    assert command("prune", place / "run", "--last=1", "--yes", "--no-writer")[0] == 0
    assert place.steps() == ["step-00000002", "step-00000003"]
