"""load_weights with entry, rename and skip, and the export of any module of a run."""

import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.optim.swa_utils import AveragedModel

import ckptkit
from ckptkit import (
    CheckpointManager,
    CheckpointWarning,
    NoCheckpointError,
    PerRank,
    StateMismatchError,
    Trainable,
    load_weights,
)
from ckptkit.run.checked import CheckedFile
from ckptkit.storage.files import FileReader
from tests.ranks import on_ranks
from tests.support import assert_same, command, flip_bit, make_model


def classifier(seed, classes=3, body="body"):
    torch.manual_seed(seed)
    return nn.ModuleDict({body: nn.Linear(4, 4), "head": nn.Linear(4, classes)})


def weights(module):
    return dict(module.state_dict())


@pytest.fixture(params=["a run", "a torch file", "safetensors", "a checkpoint's weights file"])
def source(request, tmp_path):
    if request.param == "a torch file":
        torch.save({"model": classifier(0).state_dict(), "step": 1}, path := tmp_path / "model.pt")
    elif request.param == "safetensors":
        save_file(weights(classifier(0)), path := tmp_path / "model.safetensors")
    else:
        checkpoint = CheckpointManager(path := tmp_path / "run").save(1, {"model": classifier(0)})
        if request.param != "a run":
            path = shutil.copy(Path(checkpoint.path, "model.safetensors"), tmp_path)
    return path


def test_a_new_head_under_a_renamed_body(source):
    model, options = classifier(1, 5, "backbone"), {"rename": {"body.": "backbone."}}
    with pytest.raises(StateMismatchError, match=r"(?s)head\.weight is \(3, 4\).*skip="):
        load_weights(source, model, **options)
    assert_same(weights(model), weights(classifier(1, 5, "backbone")))
    loaded = load_weights(source, model, skip=["head.*"], **options)
    assert sorted(loaded) == ["backbone.bias", "backbone.weight"]
    assert_same(weights(model["backbone"]), weights(classifier(0)["body"]))
    assert_same(weights(model["head"]), weights(classifier(1, 5)["head"]))


def test_a_pattern_may_match_only_the_model(source):
    model = classifier(1)
    model["extra"] = nn.Linear(1, 1)
    assert len(load_weights(source, model, skip="extra.*")) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rename": {"encoder.": "body."}}, "no key of .* starts with 'encoder.'"),
        ({"rename": {"head.": "body."}}, "two keys"),
        ({"skip": ["fc.*"]}, "matches no key"),
        ({"skip": ["head"]}, r"write 'head\.\*'"),
        ({"rename": {"": "net."}, "strict": False}, "nothing would be loaded"),
        ({"skip": ["*"]}, "nothing would be loaded"),
    ],
)
def test_what_matches_nothing_raises(source, options, message):
    with pytest.raises(StateMismatchError, match=message):
        load_weights(source, classifier(1), **options)


@pytest.mark.parametrize("options", [{"entry": 1}, {"rename": ["a"]}, {"skip": [1]}, {"rename": {"a": None}}])
def test_arguments_of_the_wrong_type(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        load_weights("nowhere", **options)


@pytest.mark.parametrize("saver", ["manager", "torch"])
@pytest.mark.parametrize(("entry", "seed"), [("ema", 1), ("gan.generator", 2), ("gan.critic", 3)])
def test_any_module_is_loaded_and_exported_under_its_own_names(tmp_path, saver, entry, seed):
    state = {"model": make_model(0), "ema": AveragedModel(make_model(1))}
    halves, path = {"generator": make_model(2), "critic": make_model(3)}, tmp_path / "saved"
    if saver == "torch":
        nested = {name: each.state_dict() for name, each in halves.items()}
        torch.save({name: each.state_dict() for name, each in state.items()} | {"gan": nested}, path)
    else:
        manager = CheckpointManager(path)
        manager.save(1, state | {"gan": halves if seed == 2 else nn.ModuleDict(halves)})
        manager.save(2, state, weights_only=True)
    load_weights(path, model := make_model(9), entry=entry)
    assert_same(weights(model), weights(make_model(seed)))
    assert command("export", path, tmp_path / "out", "--key", entry)[0] == 0
    assert_same(
        dict(sorted(load_file(tmp_path / "out/model.safetensors").items())), dict(sorted(weights(model).items()))
    )


def test_an_average_still_loads_into_an_average(run):
    CheckpointManager(run).save(1, {"model": (saved := AveragedModel(make_model(1)))})
    load_weights(run, model := AveragedModel(make_model(2)))
    assert_same(weights(model), weights(saved))
    assert list(load_weights(run)) == list(weights(make_model()))


@pytest.mark.parametrize("entry", ["emma", "optimizer", "model.9", "step"])
def test_an_entry_without_weights_names_those_that_have_some(run, entry):
    model = make_model()
    state = {"model": model, "ema": make_model(), "optimizer": torch.optim.SGD(model.parameters()), "step": 1}
    CheckpointManager(run).save(1, state)
    with pytest.raises(NoCheckpointError, match=r"it has some under: 'model', 'ema'\)"):
        load_weights(run, entry=entry)


def test_keys_that_the_modules_own_hook_converts(source):
    def rename(module, state, prefix, *unused):
        for name in ("weight", "bias"):
            state[f"backbone.{name}"] = state.pop(f"body.{name}")

    (model := classifier(1, body="backbone")).register_load_state_dict_pre_hook(rename)
    load_weights(source, model)
    assert_same(weights(model["backbone"]), weights(classifier(0)["body"]))


def test_tied_weights_that_were_stored_once(tmp_path):
    def tied(seed):
        model = classifier(seed, 4)
        model["head"].weight = model["body"].weight
        return model

    save_file(
        {key: each for key, each in weights(tied(0)).items() if key != "head.weight"}, tmp_path / "model.safetensors"
    )
    load_weights(tmp_path, model := tied(1))
    assert_same(weights(model), weights(tied(0)))


def frozen_body(seed):
    model = classifier(seed)
    model["body"].requires_grad_(False)
    return model


def test_the_frozen_part_is_followed_and_its_loss_reported_by_itself(run, tmp_path):
    checkpoint = CheckpointManager(run).save(1, {"model": Trainable(frozen_body(0))})
    assert_same(dict(load_weights(run)), weights(classifier(0)))
    assert command("export", run, tmp_path / "out")[0] == 0 and len(load_file(tmp_path / "out/model.safetensors")) == 4
    (copy,) = run.glob("frozen-*")
    for lose in (lambda: None, lambda: flip_bit(copy / "model-frozen.safetensors"), lambda: shutil.rmtree(copy)):
        lose()
        for path in (run, checkpoint.path):
            report = ckptkit.verify(path)
            assert {each.kind: each.path for each in report.items} == {"frozen": str(copy), "ckptkit": checkpoint.path}
            assert report.resume_from.status == "ok"
        if not report.ok:
            with pytest.raises(StateMismatchError, match="shared copy"):
                load_weights(run)
    assert not report.ok and "it is gone" in command("verify", run)[1]


def test_frozen_tensors_that_were_never_saved_are_named(run, tmp_path):
    CheckpointManager(run).save(1, {"model": Trainable(frozen_body(0), save_frozen=False)})
    with pytest.warns(CheckpointWarning, match="lacks 2 frozen tensors"):
        assert list(load_weights(run)) == ["head.weight", "head.bias"]
    status, _, errors = command("export", run, tmp_path / "out")
    assert status == 0 and "lacks 2 frozen tensors" in errors


def write_extras(folder):
    Path(folder, "config.json").write_text("{}")
    Path(folder, "model.safetensors").write_text("gives way to the export's own")
    Path(folder, "tokenizer").mkdir()
    Path(folder, "tokenizer", "vocab.txt").write_text("a")


def test_export_lays_the_extras_beside_the_weights_and_never_the_info(run, tmp_path):
    checkpoint = CheckpointManager(run, extras=write_extras, info={"token": "secret"}).save(1, {"model": classifier(0)})
    out = tmp_path / "out"
    assert command("export", run, out)[0] == 0
    assert (out / "tokenizer/vocab.txt").read_text() == "a" and len(load_file(out / "model.safetensors")) == 4
    assert not any(b"secret" in each.read_bytes() for each in out.rglob("*.*"))
    (out / "model.safetensors").unlink()
    assert command("export", run, out)[0] == 2 and not (out / "model.safetensors").exists()
    flip_bit(Path(checkpoint.path, "extras/config.json"))
    status, _, errors = command("export", run, tmp_path / "again")
    assert status == 0 and "config.json is left out" in errors and not (tmp_path / "again/config.json").exists()
    assert command("export", run, tmp_path / "one/file.safetensors")[0] == 0 and len(list(tmp_path.glob("one/*"))) == 1


def test_ls_and_inspect_show_the_info_and_verify_does_not(run):
    CheckpointManager(run, info={"token": "secret"}).save(1, {"model": classifier(0)})
    shown = [("ls", "--json"), ("inspect",), ("inspect", "--json"), ("ls",), ("verify", "--json")]
    assert ["secret" in command(*each, run)[1] for each in shown] == [True, True, True, False, False]


def into_shards(rank, directory):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def build(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(4096, 4096), nn.BatchNorm1d(4096))

    manager, whole, shares = CheckpointManager(directory / "run"), weights(build(0)), []
    manager.save(1, {"model": build(0)})
    CheckpointManager(directory / "per rank").save(1, {"model": PerRank(classifier(rank))})
    if rank == 0:
        save_file(whole, directory / "model.safetensors")
    torch.distributed.barrier()
    blocks, ranges, read_block, read_into = set(), {}, CheckedFile.read_block, FileReader.read_into
    CheckedFile.read_block = lambda self, index, buffer: (blocks.add(index), read_block(self, index, buffer))[1]
    FileReader.read_into = lambda self, at, buffer: ranges.setdefault(at, read_into(self, at, buffer))
    for source, count in (
        (directory / "model.safetensors", lambda: sum(ranges.values())),
        (directory / "run", lambda: len(blocks) << 23),
    ):
        model = fully_shard(build(1), mesh=init_device_mesh("cpu", (2,)))
        loaded = load_weights(source, model)
        shares.append(count() / whole["0.weight"].nbytes)
        FileReader.read_into = read_into
        assert_same(
            {key: each.full_tensor() if hasattr(each, "full_tensor") else each for key, each in weights(model).items()},
            whole,
        )
        assert_same({key: pickle.loads(pickle.dumps(loaded))[key] for key in ["0.bias"]}, {"0.bias": whole["0.bias"]})
    return shares


def test_a_sharded_model_reads_only_its_slices_and_per_rank_weights_are_not_exported(tmp_path):
    for from_file, from_run in on_ranks(2, into_shards, tmp_path):
        assert 0.5 <= from_file < 0.51 and 0.5 <= from_run <= 0.75
    status, _, errors = command("export", tmp_path / "per rank", tmp_path / "out")
    assert status == 2 and "PerRank" in errors


def test_the_usual_slips_are_named(manager):
    manager.save(1, {"model": nn.Sequential(nn.Linear(2, 2))})
    with pytest.raises(TypeError, match=r"what best\(\) gives"):
        ckptkit.load_weights(manager.best("loss", "min"))
    with pytest.raises(StateMismatchError, match=r"without the entry's name it is '0\.'"):
        ckptkit.load_weights(manager.checkpoints()[0], rename={"model.0.": "body."})
