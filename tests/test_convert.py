"""`export` and `import`."""

import json
import os
import random
from argparse import Namespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, load_model
from torch import nn

import ckptkit
from ckptkit import Best, CheckpointManager, Last
from tests import fixtures
from tests.support import assert_same, command, damage, flip_bit, make_model, make_state, marked, plain, train, tree_of
from tests.test_verify_others import Bomb


def exported(*arguments):
    code, _, error = command("export", *arguments)
    assert code == 0, error
    return in_order(ckptkit.load_weights(arguments[1]))


def in_order(weights):
    return dict(sorted(weights.items()))


def test_a_runs_newest_a_step_or_the_best(run, tmp_path):
    with CheckpointManager(run, keep=[Last(9), Best("loss", "min")]) as manager:
        saved = [manager.save(step, marked(step), metrics={"loss": loss}) for step, loss in enumerate((5, 1, 9, 4))]
    for number, (options, step) in enumerate(
        [([], 3), (["--step=0"], 0), (["--best"], 1), (["--best", "loss"], 1), (["--best=loss:max"], 2)]
    ):
        assert_same(exported(run, tmp_path / f"{number}.safetensors", *options), marked(step)["model"])
    assert_same(exported(f"{saved[0].path}/model.safetensors", tmp_path / "one"), marked(0)["model"])
    damage(saved[3])
    for options, code in ((["--step=3"], 1), (["--step=7"], 2), (["--best=acc:max"], 2), (["--key=ema"], 2)):
        assert command("export", run, tmp_path / "out", *options)[0] == code and not tree_of(tmp_path / "out")
    assert "using step 2 instead" in command("export", run, tmp_path / "out")[2]
    assert_same(load_file(tmp_path / "out/model.safetensors"), marked(2)["model"])


def test_a_sharded_checkpoint_with_tied_weights(tmp_path):
    expected = fixtures.build(True)["model"].state_dict()
    assert_same(exported(fixtures.DIRECTORY / "format-1/sharded", tmp_path), in_order(expected))
    load_model(model := fixtures.build(False)["model"], tmp_path / "model.safetensors")
    assert_same(model.state_dict(), expected)


def test_shards_with_an_index_load_with_from_pretrained(run, tmp_path):
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=99, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    CheckpointManager(run).save(1, {"model": nn.DataParallel(model)})
    output = command("export", run, tmp_path / "out", "--dtype=bf16", "--max-shard-size=9kB", "--json")[1]
    assert len(json.loads(output)["files"]) == 5
    config.save_pretrained(tmp_path / "out")
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "out", dtype=torch.bfloat16)
    assert_same(loaded.state_dict(), model.bfloat16().state_dict())

    before = tree_of(tmp_path / "out")
    assert "--force" in command("export", run, tmp_path / "out")[2] and tree_of(tmp_path / "out") == before
    assert command("export", tmp_path / "out", tmp_path / "joined.safetensors")[0] == 0
    assert command("export", run, tmp_path / "out", "--force")[0] == 0
    assert sorted(os.listdir(tmp_path / "out")) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize("zipped", [True, False])
def test_a_torch_file(tmp_path, zipped):
    base = torch.randn(6, 8)
    weights = {"turned": base.T, "slice": base[2:5, ::3], "count": torch.tensor(3), "none": torch.ones(0, 2)}
    weights |= {"tied": weights["turned"], "wide": torch.ones(1).expand(4), "u16": torch.ones(3, dtype=torch.uint16)}
    weights |= {"parameter": nn.Parameter(torch.ones(2)), "column": base[:1, 1]}
    if not zipped:
        del weights["u16"]
    wrapped = {f"module._orig_mod.{name}": tensor for name, tensor in weights.items()}
    contents = {"epoch": 3, "nets": {"ema": wrapped}, "hook": Bomb(tmp_path / "exploded") if zipped else None}
    torch.save(contents, path := tmp_path / "last", _use_new_zipfile_serialization=zipped)
    assert "'epoch', 'nets'" in command("export", path, tmp_path / "a")[2]
    expected = in_order({name: tensor.detach() for name, tensor in weights.items()})
    assert_same(exported(path, tmp_path / "a", "--key=nets.ema"), expected)
    halves = {name: tensor.half() if tensor.is_floating_point() else tensor for name, tensor in expected.items()}
    assert_same(exported(path, tmp_path / "b", "--key=nets.ema", "--dtype=float16"), halves)
    assert "tied" not in load_file(tmp_path / "b/model.safetensors") and not (tmp_path / "exploded").exists()


def test_what_export_refuses_or_warns_of(tmp_path, manager):
    torch.save({"model": {"w": torch.full((9000,), 1e9), "a._extra_state": "text"}}, path := tmp_path / "last.pt")
    error = command("export", path, tmp_path / "a", "--dtype=fp16")[2]
    assert "w has values beyond the range" in error and "left out: a._extra_state" in error
    checkpoint = manager.save(1, {"model": {"w": torch.ones(2).to_sparse()}})
    for arguments, cause in (
        ([path, tmp_path / "b.pt"], "an export is safetensors"),
        ([path, checkpoint.path, "--force"], "checkpoint's own directory"),
        ([path, tmp_path / "b", "--max-shard-size=big"], "not a size"),
        ([checkpoint.path, tmp_path / "b"], "no plain tensor"),
    ):
        assert cause in command("export", *arguments)[2]
    flip_bit(path, 9000)
    code, _, error = command("export", path, tmp_path / "b")
    assert code == 1 and "tensor model/w" in error and not (tmp_path / "b").exists()


def test_a_live_run_switches_over(tmp_path, run):
    state = make_state(steps=3)
    contents = plain(state) | {"args": Namespace(lr=0.1), "best": np.float64(0.5), "numpy": np.random.get_state()}
    contents["net"] = nn.DataParallel(state["model"]).state_dict()
    torch.save(contents, tmp_path / "last.pt")
    options = ["--step=3", "--drop=model", "--rename=net=model"]
    code, output, error = command("import", tmp_path / "last.pt", run, *options)
    assert (code, error) == (0, "") and "optimizer, scheduler, tokens, args, best, numpy, model" in output
    assert load_file(run / "step-00000003/model.safetensors").keys() == state["model"].state_dict().keys()
    assert "already reached step 3" in command("import", tmp_path / "last.pt", run, *options)[2]

    resumed, generator = make_state(seed=1) | dict.fromkeys(("args", "best", "numpy")), random.getstate()
    for step in CheckpointManager(run).steps(resumed, 4, every=1):
        assert step == 4 and random.getstate() == generator
        for each in (state, resumed):
            torch.manual_seed(0)
            train(each, 1)
    assert_same({name: plain(resumed)[name] for name in state}, plain(state))
    assert resumed["args"].lr == 0.1 and ckptkit.verify(run).resume_from.step == 4


def test_a_bare_state_dict_becomes_the_model(tmp_path, run):
    torch.save(make_model(1).state_dict(), tmp_path / "model.pt")
    assert command("import", tmp_path / "model.pt", run, "--step=0")[0] == 0
    CheckpointManager(run).restore({"model": (model := make_model(2))})
    assert_same(model.state_dict(), make_model(1).state_dict())


def test_import_runs_no_code_unless_it_is_trusted(tmp_path, run):
    torch.save({"model": marked(1)["model"], "hook": Bomb(tmp_path / "ran"), "code": len}, path := tmp_path / "last.pt")
    assert "--trust" in command("import", path, run, "--step=1")[2] and not (tmp_path / "ran").exists()
    for options, cause in (
        ([], "state['code']"),
        (["--drop=nothing"], "no entry"),
        (["--rename=code=hook"], "same name"),
    ):
        assert cause in command("import", path, run, "--step=1", "--trust", *options)[2]
        (tmp_path / "ran").rmdir()
    assert not run.exists() and command("import", path, run, "--step=1", "--trust", "--drop=code")[0] == 0


def test_an_item_of_a_list_is_imported_as_an_entry(tmp_path, run):
    saved, state = plain(make_state(steps=2)), make_state(seed=1)
    torch.save({"state_dict": saved["model"], "optimizer_states": [saved["optimizer"]]}, tmp_path / "step=2.ckpt")
    state = {name: state[name] for name in ("model", "optimizer")}
    assert command("import", tmp_path / "step=2.ckpt", tmp_path / "as it is")[0] == 0
    with pytest.raises(ckptkit.StateMismatchError, match=r"only in the checkpoint: .*optimizer_states"):
        CheckpointManager(tmp_path / "as it is").restore(state)
    renames = ["--rename=state_dict=model", "--rename=optimizer_states.0=optimizer"]
    assert command("import", tmp_path / "step=2.ckpt", run, *renames)[0] == 0
    CheckpointManager(run).restore(state)
    assert_same(plain(state), {name: saved[name] for name in state})
