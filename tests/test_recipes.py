"""Every recipe of the manual runs without a warning, and every recipe and example passes a drill."""

import itertools
import json
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

import ckptkit
from tests.ranks import TORCHRUN, fork_server
from tests.support import ROOT, command

OPENING, *SECTIONS = (ROOT / "docs/recipes.md").read_text().split("\n## ")


def code_in(text):
    return "".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))


RECIPES = {section.partition("\n")[0]: code_in(OPENING) + code_in(section) for section in SECTIONS}
# tests/test_files_of_real_tools.py runs those that need a process group or another package.
PLAIN = [name for name in RECIPES if name not in ("FSDP1", "DeepSpeed", "stable-baselines3")]
PRETRAINING = code_in(OPENING) + "train_on(next(batches))\nckptkit.CheckpointManager('runs/pretrained').save(50, state)"
STRICT = "import warnings, ckptkit\nwarnings.simplefilter('error', ckptkit.CheckpointWarning)\n"
JOIN_THE_GROUP = "import torch.distributed\ntorch.distributed.init_process_group('gloo')\n"


def run_scripts(directory, *scripts):
    os.chdir(directory)
    for script in scripts:
        exec(STRICT + script, {})


def in_new_process(directory, *scripts):
    with ProcessPoolExecutor(1, fork_server()) as pool:
        pool.submit(run_scripts, directory, *scripts).result()


@pytest.mark.parametrize("name", PLAIN)
def test_a_recipe_runs_in_silence_and_started_again_changes_nothing(name, tmp_path):
    in_new_process(tmp_path, PRETRAINING, RECIPES[name])
    finished = ckptkit.verify(tmp_path / "runs/recipe").resume_from.checkpoint
    in_new_process(tmp_path, RECIPES[name])
    assert ckptkit.verify(tmp_path / "runs/recipe").resume_from.checkpoint == finished
    assert finished.step in (80, 100) or (name == "Early stopping" and finished.step < 100)


def passes_a_drill(ranks, *arguments, needs_torchrun=False):
    launcher = [*TORCHRUN, f"--nproc-per-node={ranks}"] if needs_torchrun or ranks > 1 else [sys.executable]
    status, output, _ = command("drill", "--json", "--", *launcher, *arguments)
    assert (status, json.loads(output).get("ranks")) == (0, ranks), output


@pytest.mark.drills
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", [*PLAIN, "FSDP1"])
def test_a_recipe_passes_a_drill(name, ranks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    in_new_process(tmp_path, PRETRAINING)
    joins_by_itself = (ranks == 1 and name != "FSDP1") or name.startswith(("Accelerate", "Fabric"))
    (tmp_path / "recipe.py").write_text(RECIPES[name] if joins_by_itself else JOIN_THE_GROUP + RECIPES[name])
    passes_a_drill(ranks, "recipe.py", needs_torchrun=name == "FSDP1")


@pytest.mark.drills
@pytest.mark.parametrize(("example", "ranks"), [("train", 1), *itertools.product(["lora", "ddp", "fsdp2"], [1, 2])])
def test_an_example_passes_a_drill(example, ranks, run):
    passes_a_drill(ranks, ROOT / "examples" / f"{example}.py", run, needs_torchrun=example in ("ddp", "fsdp2"))
