"""`ckptkit drill`, on a real script with planted faults."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time

import numpy as np
import psutil
import pytest
import torch

import ckptkit
from ckptkit.drill.variables import readings
from tests.ranks import TORCHRUN
from tests.support import ROOT, command, tree_of

PYTHON = [sys.executable, str(ROOT / "tests/drilled_job.py")]
ON_TWO_RANKS = [*TORCHRUN, "--nproc-per-node=2", PYTHON[1]]

slow = pytest.mark.drills


@pytest.fixture(autouse=True)
def scratch(tmp_path_factory, monkeypatch):
    """No drill leaves a file in it."""
    monkeypatch.setattr(tempfile, "tempdir", str(directory := tmp_path_factory.mktemp("scratch")))
    yield directory
    assert not list(directory.glob("ckptkit*"))


def drill(run, *flags, launcher=PYTHON, options=()):
    status, output, _ = command("drill", "--json", *options, "--", *launcher, run, *flags)
    return status, json.loads(output)


@pytest.mark.slow
def test_a_correct_script_passes_and_nothing_real_changes(run, tmp_path):
    subprocess.run([*PYTHON, run, "short", "mirror"], check=True)
    (tmp_path / "after the loop").unlink()
    ckptkit.save("precious", tmp_path / "old.pt")
    (tmp_path / "log.txt").write_text("1 2 3 4\n")
    run.rename(tmp_path / "lost with its machine")
    script = tmp_path / "job.sh"
    script.write_text(f'"$@"\nmkdir "{tmp_path}/next line"\n')
    before = tree_of(tmp_path)
    status, output, _ = command("drill", "--", "sh", script, *PYTHON, run, "mirror", "files")
    assert status == 0 and "Resumed from step 7, the script reached step 10 bit for bit" in output
    assert "A checkpoint takes" in output and "did not bring back `seen`" in output
    named = {line.split(maxsplit=1)[1] for line in output.splitlines() if line.startswith("  written")}
    assert named == {"memory://drilled/old.pt", *(str(tmp_path / name) for name in ("log.txt", "old.pt", "new.pt"))}
    assert tree_of(tmp_path) == before


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        pytest.param(["ema"], "`ema` (AveragedModel) changed", marks=slow),
        pytest.param(["ema", "late ema"], "`ema` (AveragedModel) changed", marks=slow),
        pytest.param(["own ema"], "`own_ema` (EMA) changed", marks=slow),
        pytest.param(["average"], "`average` (dict) changed", marks=slow),
        pytest.param(["scheduler"], "`scheduler` (StepLR) changed", marks=slow),
        pytest.param(["scaler"], "`scaler` (GradScaler) changed", marks=slow),
        pytest.param(["optimizer"], "`optimizer` (AdamW) changed", marks=slow),
        pytest.param(["loader"], "put `loader` into the state", marks=slow),
        pytest.param(["generator"], "add `generator`", marks=slow),
        pytest.param(["counter"], "`seen` was 3 at halfway, and 0 in the resume", marks=slow),
        pytest.param(["counter", "noisy"], "`seen` was 3 at halfway, and 0 in the resume", marks=slow),
        pytest.param(["fetches ahead"], "other values in `ahead` than", marks=slow),
        pytest.param(["center"], "other values in `center` than", marks=slow),
        pytest.param(["temperature"], "`temperature` (Parameter) changed", marks=slow),
        pytest.param(["best"], "`best` was 1.0 at halfway, and 1000000000.0 in the resume", marks=slow),
        pytest.param(["warm-up"], "a warm-up starts again", marks=slow),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_planted_fault_is_caught(run, flags, cause):
    status, result = drill(run, *flags)
    assert status == 1 and cause in result["causes"][0], result
    assert not run.exists()


@slow
@pytest.mark.parametrize(("flags", "status"), [(("files", "workers"), 0), (("loader",), 1)])
def test_on_two_ranks(run, flags, status):
    found, result = drill(run, *flags, launcher=ON_TWO_RANKS)
    assert (found, result["ranks"]) == (status, 2)


@slow
def test_a_script_may_compile_into_a_cache_of_its_own(run, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    status, result = drill(run, "compiles")
    assert status == 0 and not result["files"] and not tree_of(tmp_path), result


@slow
def test_noise_is_not_blamed_on_the_script(run):
    status, result = drill(run, "noisy")
    assert status == 2 and "Noise hides the answer" in result["headline"]
    assert result["distance"] > 0 and result["distance_between_resumes"] > 0


@slow
def test_a_scheduler_that_has_not_stepped_yet_gets_a_note(run):
    status, result = drill(run, "per epoch")
    assert status == 0 and [note.split()[0] for note in result["notes"]] == ["`per_epoch`"]


@slow
def test_halfway_follows_an_optimizers_step(run):
    status, result = drill(run, "accumulates", options=["--steps=9"])
    assert status == 0 and "from step 4," in result["headline"] and not result["notes"]


@pytest.mark.parametrize(
    ("flag", "status", "message"),
    [
        ("short", 2, "too few steps left: pass --steps 4"),
        pytest.param("no steps", 2, "never calls steps()", marks=slow),
        pytest.param("never steps", 2, "ask for more steps", marks=slow),
        pytest.param("nan", 2, "NaN in their weights", marks=slow),
        pytest.param("clock", 2, "no two runs agree on: seconds", marks=slow),
        pytest.param("raises", 1, "KeyError: 'only on a resume'", marks=slow),
        pytest.param("new directory", 1, "started again from step 0", marks=slow),
    ],
)
def test_a_script_that_cannot_be_drilled_or_cannot_resume(run, tmp_path, flag, status, message):
    found, result = drill(run, flag)
    assert found == status and message in result["headline"] + result["output"]
    assert not (tmp_path / "after the loop").exists() and not result["files"]


def test_a_command_that_is_missing_fails_or_takes_too_long(tmp_path):
    assert command("drill", "--", tmp_path / "absent")[0] == 2
    assert "drill -- python train.py --fast" in command("drill", "train.py", "--fast")[2]
    status, output, _ = command("drill", "sh", "-c", "echo its own words; exit 3")
    assert status == 2 and "its own words" in output and "exit status 3" in output
    status, output, _ = command("drill", "--timeout=0.5", "sh", "-c", f"setsid sleep 600 & mkdir {tmp_path}/$!; wait")
    assert status == 2 and "--timeout" in output and not is_alive(next(tmp_path.iterdir()).name)


def is_alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_process_and_no_file(run, tmp_path, scratch, number):
    line = [sys.executable, "-m", "ckptkit", "drill", "--", *ON_TWO_RANKS, run, "hangs"]
    with subprocess.Popen(line, env=os.environ | {"TMPDIR": str(scratch)}) as process:
        pids = []
        while len(pids) < 2:
            pids = [pid for each in scratch.glob(f"*/*/files{tmp_path}/*.pid*") if (pid := each.read_text())]
            assert process.poll() is None
            time.sleep(0.1)
        process.send_signal(number)
    assert process.returncode == 128 + number and not any(map(is_alive, pids))


def test_a_scripts_tensors_are_found_in_its_containers_and_objects():
    class Prefetcher:
        def __init__(self, batch):
            self.ready, self.started = [{"input": batch}], time.time()

    def read(batch):
        others = {"array": np.zeros(3), "loss": torch.tensor(0.5), "shape only": torch.empty(2, device="meta")}
        return readings({"data": Prefetcher(batch), "best": float("inf"), "sparse": batch.to_sparse(), **others})

    zeros, ones = read(torch.zeros(2)), read(torch.ones(2))
    assert zeros["numbers"] == {"best": "inf", "loss": "0.5"}
    differs = {name: digest != ones["tensors"][name] for name, digest in zeros["tensors"].items()}
    assert differs == {"array": False, "data.ready[0]['input']": True}


@slow
def test_a_trainer_under_attach_is_drilled_unchanged(run, monkeypatch):
    monkeypatch.chdir(ROOT)
    script = [sys.executable, "-m", "tests.drilled_trainer"]
    subprocess.run([*script, run, "short"], check=True, capture_output=True)
    before = tree_of(run)
    status, verdict = drill(run, launcher=script)
    assert status == 0 and "Resumed from step 7" in verdict["headline"] and tree_of(run) == before, verdict
    status, verdict = drill(run, "counter", launcher=script)
    assert status == 1 and "`seen`" in str(verdict["causes"]), verdict
