"""Hugging Face's Trainer and Lightning: killed in a save, damaged, and resumed."""

import json
import os
import re
import shutil
from functools import partial

import pytest

import ckptkit
from ckptkit import Best, CheckpointWarning, CorruptCheckpointError, Last
from ckptkit.integrations import lightning, transformers
from tests import framework_jobs
from tests.framework_jobs import lightning_job, trainer_job
from tests.support import command, flip_bit, problems, run_python


def names_in(directory):
    return sorted(os.listdir(directory), key=lambda name: (len(name), name))


@pytest.mark.slow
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


@pytest.mark.slow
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


def test_a_kill_in_trainers_first_save_leaves_a_first_run(launch, run):
    job = partial(trainer_job, max_steps=4)
    assert launch(job, 1, run, 2) is None
    start, warnings, _ = launch(job, 1, run)
    assert start is None and "first save" in warnings[0] and ckptkit.verify(run).ok
    shutil.rmtree(run / "checkpoint-2")
    os.remove(run / "checkpoint-4/trainer_state.json")
    with pytest.raises(CorruptCheckpointError, match="no intact checkpoint"):
        transformers.last_good(run)


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_guard_seals_a_folder_anew_that_trainer_writes_over_at_a_signal(launch, run, size):
    launch(partial(trainer_job, guard={}, enable_jit_checkpoint=True, save_total_limit=1, signal_at=2), size, run)
    assert [(item.step, item.status, item.note) for item in ckptkit.verify(run).items] == [(2, "ok", "sealed")]


def test_the_guard_notes_nan_in_trainers_save_at_a_signal(launch, run):
    launch(partial(trainer_job, guard={}, enable_jit_checkpoint=True, save_steps=3, signal_at=4, nan_from=4), 1, run)
    assert [(item.step, item.note) for item in ckptkit.verify(run).items] == [(3, "sealed"), (4, "sealed, has NaN")]


def test_nan_and_lost_adapters_in_folders_that_were_never_sealed(launch, run, tmp_path):
    launch(partial(trainer_job, nan_from=3, max_steps=6), 1, run)
    assert [item.can_resume for item in ckptkit.verify(run).items] == [True, False, False]
    with pytest.warns(CheckpointWarning, match="has NaN"):
        assert transformers.last_good(run) == str(run / "checkpoint-2")

    launch(partial(trainer_job, adapters=["policy", "ref"], max_steps=8), 1, run := tmp_path / "adapters")
    assert ckptkit.verify(run).ok
    os.remove(run / "checkpoint-8/policy/adapter_model.safetensors")
    shutil.rmtree(run / "checkpoint-6/ref")
    os.remove(run / "checkpoint-4/ref/adapter_config.json")
    lost = ["ref/adapter_config.json", "ref", "policy/adapter_model.safetensors"]
    assert [problem.partition(":")[0] for problem in problems(run)] == lost
    with pytest.warns(CheckpointWarning, match="damaged"):
        assert transformers.last_good(run) == str(run / "checkpoint-2")
    shutil.copytree(run / "checkpoint-8", saved := tmp_path / "saved", ignore=shutil.ignore_patterns("*.pt*", "train*"))
    assert problems(saved) == ["policy/adapter_model.safetensors: this adapter's weights are missing"]


def test_an_edit_of_a_sealed_text_file_is_named(launch, run):
    launch(partial(trainer_job, guard={}, max_steps=2), 1, run)
    text = (path := run / "checkpoint-2/trainer_state.json").read_text()
    path.write_text(text, "utf-8-sig")
    assert "Unexpected UTF-8 BOM" in problems(run)[0]
    for edited in (text.replace('"save_steps": 2', '"save_steps": 4'), json.dumps(json.loads(text))):
        path.write_text(edited)
        assert f"seal --force {path.parent}" in problems(run)[0]
    assert command("seal", "--force", path.parent)[0] == 0 and transformers.last_good(run) == str(path.parent)


@pytest.mark.slow
def test_lightnings_sharded_folders(launch, run):
    job = partial(lightning_job, sharded=True)
    expected = launch(job, 1, run)[2]
    assert names_in(run) == ["epoch=2-step=6.ckpt", "epoch=3-step=8.ckpt", "epoch=4-step=10.ckpt"]
    os.remove(run / "epoch=4-step=10.ckpt/meta.pt")
    flip_bit(run / "epoch=3-step=8.ckpt/__0_0.distcp", 70)
    report = ckptkit.verify(run)
    assert [item.status for item in report.items] == ["ok", "damaged", "damaged"] and report.resume_from.step == 6
    shutil.copytree(run / "epoch=4-step=10.ckpt", run.parent / "first/epoch=0-step=2.ckpt")
    with pytest.warns(CheckpointWarning, match="first save"):
        assert lightning.last_good(run.parent / "first") is None
    start, warnings, weights = launch(job, 1, run)
    assert (start, len(warnings), weights) == ("epoch=2-step=6.ckpt", 2, expected)


def test_lightnings_files_under_a_metrics_slash_and_with_nan(launch, run, tmp_path):
    launch(partial(lightning_job, filename="{epoch}-{val/loss:.1f}", nan_from=9), 1, run)
    os.rename(run, moved := tmp_path / "moved")
    with pytest.warns(CheckpointWarning, match="epoch=4-val.* has NaN"):
        assert lightning.last_good(moved) == str(moved / "epoch=3-val/loss=1.0.ckpt")
    assert not ckptkit.verify(moved / "epoch=4-val/loss=1.0.ckpt").items[0].can_resume
    with pytest.warns(CheckpointWarning, match="the folder that holds them"):
        assert lightning.last_good(tmp_path) is None


def test_lightnings_save_at_slurms_signal(launch, run, tmp_path, monkeypatch):
    assert launch(partial(lightning_job, slurm_signal_at=5), 1, run) is None
    assert lightning.last_good(run) == str(run / "epoch=1-step=4.ckpt"), "Lightning takes it only under Slurm"
    for name, value in framework_jobs.SLURM.items():
        monkeypatch.setenv(name, value)
    assert lightning.last_good(run) == str(run.parent / "hpc_ckpt_1.ckpt")
    assert lightning.last_good(run.parent / "another experiment") is None
    launch(lightning_job, 1, run)
    assert lightning.last_good(run) == str(run / "epoch=4-step=10.ckpt")


def test_no_framework_is_imported_unless_its_adapter_is():
    code = """
        import sys, ckptkit, ckptkit.cli, ckptkit.integrations
        [getattr(ckptkit, name) for name in ckptkit.__all__]
        print({"transformers", "lightning", "pytorch_lightning", "s3fs"} & set(sys.modules))
    """
    assert run_python(code) == "set()\n"
