"""Every snippet and `ckptkit` command in the README and the docs runs, and every link leads somewhere."""

import os
import re
import shlex
import sys
import types
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

import ckptkit
from tests import framework_jobs, s3_server
from tests.ranks import fork_server
from tests.support import ROOT, command, make_model, make_state, plain

PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
SNIPPETS = {name: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for name, page in PAGES.items()}
COMMANDS = {name: re.findall(r"^\$ ckptkit (.*)", page.read_text(), re.MULTILINE) for name, page in PAGES.items()}
NEEDING_MORE = {"README.md", "storage.md", "integrations.md", "recipes.md"}
# tests/test_status.py runs the last three of this page, which stand alone.
*SNIPPETS["runs.md"], FOLLOWED_JOB, EVALUATOR, CHARTS = SNIPPETS["runs.md"]


def run_snippets(page, **more):
    """In a module of their own, with the names that the docs take for granted."""
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters())
    sys.modules["snippets"] = module = types.ModuleType("snippets")
    vars(module).update(
        model=model,
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 10),
        dataset=torch.randn(100, 4),
        total=3000,
        train_one_step=lambda batch=None: 6,
        evaluate=lambda: 0.5,
        **more,
    )
    for snippet in SNIPPETS[page]:
        exec(snippet, vars(module))


@pytest.mark.parametrize("page", [name for name in PAGES if SNIPPETS[name] and name not in NEEDING_MORE])
def test_the_snippets_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_snippets(page)
    assert ckptkit.verify(tmp_path).ok


@pytest.mark.s3
def test_the_snippet_for_s3(bucket, monkeypatch):
    bucket.fs.mkdir("bucket")
    monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.options["endpoint_url"])
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3_server.KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3_server.SECRET)
    monkeypatch.delenv("AWS_SESSION_TOKEN", raising=False)
    run_snippets("storage.md")
    assert ckptkit.verify("s3://bucket/gpt", storage_options=bucket.options).resume_from.step == 3000


def run_framework_snippets(directory):
    os.chdir(directory)
    language_model, examples = framework_jobs.language_model()
    module, loader = framework_jobs.lightning_module()(), torch.utils.data.DataLoader(torch.randn(4, 4))
    names = {"language_model": language_model, "examples": examples, "lightning_module": module, "train_loader": loader}
    run_snippets("integrations.md", **names)


def run_readme(directory):
    import transformers

    os.chdir(directory)
    language_model, examples = framework_jobs.language_model()
    arguments = transformers.TrainingArguments("outputs", max_steps=2)
    trainer = transformers.Trainer(language_model, arguments, train_dataset=examples)
    run_snippets("README.md", trainer=trainer, DataLoader=torch.utils.data.DataLoader)


def test_the_three_ways_in_of_the_readme(tmp_path):
    with ProcessPoolExecutor(1, fork_server()) as pool:
        pool.submit(run_readme, tmp_path).result()
    assert ckptkit.verify(tmp_path / "outputs").resume_from.checkpoint.step == 2
    assert ckptkit.verify(tmp_path / "runs/gpt").resume_from.step == 3000
    assert ckptkit.verify(tmp_path / "model.pt").ok


@pytest.mark.slow
def test_the_snippets_for_frameworks(tmp_path):
    with ProcessPoolExecutor(1, fork_server()) as pool:  # they change the process's settings
        pool.submit(run_framework_snippets, tmp_path).result()
    found = sorted((item.kind, item.status) for item in ckptkit.verify(tmp_path).newest_good)
    assert found == [*[("ckptkit", "ok")] * 4, ("lightning", "ok"), ("trainer", "ok")]


@pytest.mark.parametrize("page", [name for name in PAGES if COMMANDS[name] and name != "drill.md"])
def test_the_commands_of_a_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = make_state(steps=1)
    with ckptkit.CheckpointManager("runs/gpt", keep=[ckptkit.Last(3), ckptkit.Best("val_loss", "min")]) as manager:
        for step in (1000, 2000, 3000):
            manager.save(step, state | {"tokens": step}, metrics={"val_loss": step})
    os.makedirs("outputs/checkpoint-500")
    save_file(state["model"].state_dict(), "outputs/checkpoint-500/model.safetensors")
    torch.save(state["model"].state_dict(), "model.pt")
    torch.save({f"{name}_state_dict": value for name, value in plain(state).items()}, "last.pt")
    for line in COMMANDS[page]:
        if line.startswith("drill"):  # tests/test_recipes.py runs it on the example of that name
            continue
        status = 1 if line.startswith("diff") else 0
        assert command(*shlex.split(line, comments=True))[::2] == (status, ""), line


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", PAGES[page].read_text()):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings], (
            anchor
        )
