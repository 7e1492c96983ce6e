"""Hugging Face's Trainer and Lightning: killed in a save, damaged, and resumed."""

import os
import re
import shutil
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest

import ckptkit
from ckptkit import Best, CheckpointWarning, CorruptCheckpointError, Last
from ckptkit.integrations import lightning, transformers
from tests import framework_jobs
from tests.framework_jobs import lightning_job, trainer_job
from tests.ranks import NO_NAME_LOOKUPS, fork_server
from tests.support import command, flip_bit, problems, run_python


def import_frameworks():
    import lightning
    import transformers

    os.environ.update(NO_NAME_LOOKUPS)
    return transformers.Trainer, transformers.GPT2LMHeadModel, lightning.Trainer


@pytest.fixture(scope="module")
def launch():
    """Jobs are forked from one process that has paid for the imports."""
    with ProcessPoolExecutor(1, fork_server(), import_frameworks) as pool:
        yield lambda *arguments: pool.submit(framework_jobs.launch, *arguments).result()


def names_in(directory):
    return sorted(os.listdir(directory), key=lambda name: (len(name), name))


@pytest.mark.parametrize("size", [1, 2])
def test_trainer_is_killed_in_a_save_is_damaged_and_resumes(launch, tmp_path, run, size):
    job = partial(trainer_job, guard={}, save_total_limit=2)
    start, _, expected = launch(job, size, tmp_path / "straight")
    assert start is None and names_in(tmp_path / "straight") == ["checkpoint-8", "checkpoint-10"]
    assert launch(job, size, run, 8) is None
    flip_bit(run / "checkpoint-6/model.safetensors")
    code, output, _ = command("verify", run)
    assert [line.split()[1] for line in output.splitlines()[:3]] == ["ok", "damaged", "damaged"]
    assert code == 1 and "newest good checkpoint is checkpoint-4" in output and "rng_state" in output
    start, warnings, weights = launch(job, size, run)
    assert (start, len(warnings), weights) == ("checkpoint-4", 2, expected) and "mismatch in tensor" in warnings[1]
    assert names_in(run) == ["checkpoint-8", "checkpoint-10"] and command("verify", "--strict", run)[0] == 0


def test_the_guard_spares_the_best_model_thins_and_keeps_the_way_back_from_nan(launch, run):
    keep = [Last(1), Best("eval_loss", "min", 2, weights_only=True)]
    best = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}
    _, warnings, _ = launch(partial(trainer_job, guard={"keep": keep}, nan_from=9, **best), 1, run)
    assert [(item.step, item.note) for item in ckptkit.verify(run).items] == [
        *((2, "sealed"), (4, "sealed, weights only"), (8, "sealed"), (10, "sealed, has NaN"))
    ]
    assert "has NaN" in warnings[0] and "optimizer.pt" not in names_in(run / "checkpoint-4")
    with pytest.warns(CheckpointWarning, match="NaN"):
        assert transformers.last_good(run) == str(run / "checkpoint-8")


def test_trainer_folders_that_were_never_sealed(launch, run, tmp_path):
    assert transformers.last_good(run) is None
    launch(trainer_job, 2, run)
    assert {item.status for item in ckptkit.verify(run).items} == {"unchecked"}
    assert transformers.last_good(run) == str(run / "checkpoint-10")
    with pytest.raises(ckptkit.NoCheckpointError, match="is one checkpoint"):
        transformers.last_good(run / "checkpoint-10")
    with pytest.warns(CheckpointWarning, match="the folder that holds them: .*run"):
        assert transformers.last_good(tmp_path) is None
    shutil.copytree(run / "checkpoint-10", tmp_path / "renamed")
    assert [(item.kind, item.step) for item in ckptkit.verify(tmp_path / "renamed").items] == [("trainer", 10)]
    os.remove(run / "checkpoint-10/optimizer.pt")
    os.remove(run / "checkpoint-8/rng_state_1.pth")
    os.truncate(run / "checkpoint-6/trainer_state.json", 50)
    os.remove(run / "checkpoint-4/model.safetensors")
    (run / "checkpoint-12").mkdir()
    assert [re.split(r",| \(", problem)[0] for problem in problems(run)[:5]] == [
        "model.safetensors: the weights are missing",
        "trainer_state.json: not valid JSON",
        "rng_state_1.pth: the file is missing",
        "optimizer.pt: the file is missing",
        "trainer_state.json: the file is missing",
    ]
    with pytest.warns(CheckpointWarning, match="damaged"):
        assert transformers.last_good(run) == str(run / "checkpoint-2")
    flip_bit(run / "checkpoint-2/optimizer.pt", 300)
    with pytest.raises(CorruptCheckpointError, match="no intact checkpoint"):
        transformers.last_good(run)


def test_a_trainer_that_saves_only_the_model_lacks_nothing(launch, run):
    launch(partial(trainer_job, save_only_model=True, max_steps=2), 1, run)
    assert [(item.status, item.note) for item in ckptkit.verify(run).items] == [("unchecked", "weights only")]
    for is_sealed in (False, True):
        assert not is_sealed or command("seal", run / "checkpoint-2")[0] == 0
        report = ckptkit.verify(run)
        assert report.ok and not report.items[0].can_resume and report.resume_from is None
        with pytest.raises(ckptkit.NoCheckpointError, match="only weights"):
            transformers.last_good(run)


@pytest.mark.parametrize("size", [1, 2])
def test_lightning_is_killed_in_a_save_is_damaged_and_resumes(launch, tmp_path, size):
    run = tmp_path / "run[1]"
    start, _, expected = launch(lightning_job, size, tmp_path / "straight")
    assert start is None and launch(lightning_job, size, run, 8) is None
    flip_bit(run / "epoch=2-step=6.ckpt", 500)
    report = ckptkit.verify(run)
    assert [item.status for item in report.items] == ["ok", "ok", "damaged", "incomplete"]
    assert report.resume_from.step == 4
    start, warnings, weights = launch(lightning_job, size, run)
    assert (start, len(warnings), weights) == ("epoch=1-step=4.ckpt", 1, expected)
    assert names_in(run) == [start, *names_in(tmp_path / "straight")], "Lightning spares the one that it resumed from"
    with pytest.warns(CheckpointWarning, match="the folder that holds them: .*straight"):
        assert lightning.last_good(tmp_path) is None
    newest = lightning.last_good(run)
    loaded = framework_jobs.lightning_module().load_from_checkpoint(newest)
    assert framework_jobs.digest(loaded) == expected

    shutil.copy(newest, run / "last.ckpt")
    assert lightning.last_good(run) == str(run / "last.ckpt")
    os.truncate(run / "last.ckpt", 3000)
    with pytest.warns(CheckpointWarning, match=r"last\.ckpt is damaged .*cut short"):
        assert lightning.last_good(run) == newest
    for name in names_in(run):
        os.truncate(run / name, 0)
    with pytest.raises(CorruptCheckpointError, match="no intact checkpoint"):
        lightning.last_good(run)


def test_no_framework_is_imported_unless_its_adapter_is():
    code = """
        import sys, ckptkit, ckptkit.cli, ckptkit.integrations
        [getattr(ckptkit, name) for name in ckptkit.__all__]
        print({"transformers", "lightning", "pytorch_lightning", "s3fs"} & set(sys.modules))
    """
    assert run_python(code) == "set()\n"
