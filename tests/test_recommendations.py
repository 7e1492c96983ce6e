"""What `verify` reads in other tools' files before it recommends one, and what it says of their text files."""

import json

import pytest
import torch
from safetensors.torch import save_file

import ckptkit
from tests.support import command, problems

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e5m2, torch.float8_e4m3fn]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("nan", [torch.nan, -torch.nan])
def test_nan_is_passed_over_and_extreme_numbers_are_not(tmp_path, dtype, nan):
    limits = torch.finfo(dtype)
    healthy = [limits.min, limits.max, -0.0] + [torch.inf, -torch.inf] * (dtype != torch.float8_e4m3fn)
    for step, values in enumerate([healthy, healthy, [*healthy, nan], [nan]]):
        weights = {"w": torch.tensor(values, dtype=torch.float64).to(dtype)}
        torch.save({"model": weights, "best_loss": torch.tensor(torch.nan)}, tmp_path / f"step_{step}.pt")
    report = ckptkit.verify(tmp_path)
    assert report.ok and report.resume_from.step == 1
    assert [(item.can_resume, item.note) for item in report.items[1:]] == [(True, ""), *[(False, "has NaN")] * 2]
    assert ckptkit.verify(tmp_path, quick=True).resume_from.step == 3


def test_nan_at_the_end_of_a_second_model_is_found_and_sealed(tmp_path):
    for step in (1, 2):
        (folder := tmp_path / f"checkpoint-{step}").mkdir()
        weight = torch.ones(600_000)
        save_file({"w": weight}, folder / "model.safetensors")
        weight[-1] = torch.nan if step == 2 else 0
        save_file({"w": weight}, folder / "model_1.safetensors")
        torch.save({}, folder / "optimizer.pt")
    assert ckptkit.verify(tmp_path).resume_from.step == 1
    assert command("seal", folder)[0] == 0
    assert ckptkit.verify(tmp_path, quick=True).resume_from.step == 1


def test_bare_weights_are_recommended_only_where_nothing_has_a_training_state(tmp_path):
    for step in (200, 400):
        save_file({"lora": torch.ones(1)}, tmp_path / f"checkpoint-{step}.safetensors")
    assert ckptkit.verify(tmp_path).resume_from.step == 400
    for step in (100, 200):
        (folder := tmp_path / f"checkpoint-{step}").mkdir()
        save_file({"w": torch.ones(1)}, folder / "model.safetensors")
        for name in ("optimizer.bin", "random_states_0.pkl"):
            torch.save({}, folder / name)
    assert [item.path for item in ckptkit.verify(tmp_path).newest_good] == [str(folder)]


@pytest.mark.parametrize(
    ("encoding", "ending", "cause"),
    [("utf-8-sig", "}", "UTF-8 BOM"), ("utf-16", "}", "byte order mark"), ("utf-8", ",}", "line 1 column")],
)
def test_json_that_cannot_be_read_gets_its_cause(tmp_path, encoding, ending, cause):
    save_file({"w": torch.ones(1)}, tmp_path / (shard := "model-00001-of-00001.safetensors"))
    text = json.dumps({"weight_map": {"w": shard}})[:-1] + ending
    (tmp_path / "model.safetensors.index.json").write_text(text, encoding)
    assert cause in problems(tmp_path)[0]
