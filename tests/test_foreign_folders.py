"""Other tools' folders: each is judged as a whole, and gives its model to the commands that read one."""

import io
import json
import os
import shutil
import subprocess
import sys
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

import ckptkit
from ckptkit import CheckpointManager, CorruptCheckpointError, NoCheckpointError
from ckptkit.cli import verify as verify_command
from tests import framework_jobs, tool_jobs
from tests.foreign_files import save_deepspeed_tag, save_sharded
from tests.ranks import fork_server
from tests.support import assert_same, command, flip_bit, marked, problems, tree_of
from tests.test_convert import exported

WEIGHTS = {"a": torch.ones(3), "b": torch.arange(4.0)}
OTHER = {"a": torch.zeros(3), "b": torch.zeros(4)}


def chosen(path):
    item = ckptkit.verify(path).resume_from
    return item and os.path.relpath(item.path, path)


def save_model(path, weights=WEIGHTS):
    path.parent.mkdir(parents=True, exist_ok=True)
    (save_file if path.suffix == ".safetensors" else torch.save)(weights, path)


@pytest.fixture(scope="module")
def accelerate_saves(tmp_path_factory):
    """Two real saves of two ranks each."""
    directory = tmp_path_factory.mktemp("accelerate")
    with ProcessPoolExecutor(1, fork_server()) as pool:
        pool.submit(framework_jobs.launch, tool_jobs.accelerate, 2, directory).result()
    return directory


@pytest.fixture
def saves(accelerate_saves, run):
    return shutil.copytree(accelerate_saves, run)


@pytest.mark.parametrize("fault", [os.remove, lambda path: os.truncate(path, 0), lambda path: os.truncate(path, 99)])
def test_any_file_of_accelerate_that_is_missing_empty_or_cut_is_damage(accelerate_saves, tmp_path, fault):
    names = os.listdir(accelerate_saves / "checkpoint-2")
    assert len(names) == 6 and chosen(accelerate_saves) == "checkpoint-2"
    for name in names:
        fault((copy := shutil.copytree(accelerate_saves, tmp_path / name)) / "checkpoint-2" / name)
        code, output, _ = command("verify", copy)
        assert code == 1 and output.count("resume from that") == 1 and chosen(copy) == "checkpoint-1"
        assert [problem.partition(":")[0] for problem in problems(copy / "checkpoint-2")] == [name]


def test_only_weights_are_an_unfinished_save_at_the_end_and_a_thinned_one_before_it(saves):
    for step in (0, 3):
        save_model(saves / f"checkpoint-{step}/model.safetensors")
    found = [(item.status, item.can_resume) for item in ckptkit.verify(saves).items]
    assert found[:3] == [("unchecked", False), ("unchecked", True), ("unchecked", True)] and found[3][0] == "damaged"


def test_a_saved_model_among_accelerates_files_needs_its_configuration(saves):
    for folder in saves.iterdir():
        save_model(folder / "unet/diffusion_pytorch_model.safetensors")
    assert ckptkit.verify(saves).ok
    (saves / "checkpoint-1/unet/config.json").write_text("{}")
    assert problems(saves) == ["unet/config.json: it is missing, and checkpoint-1 has it"]


def test_an_export_never_replaces_the_weights_of_a_checkpoint(saves, tmp_path):
    save_trainer_folder(tmp_path / "checkpoint-5", 5)
    save_model(tmp_path / "sealed/model.safetensors")
    assert command("seal", tmp_path / "sealed")[::2] == (0, "")
    before = tree_of(tmp_path)
    for folder in (saves / "checkpoint-2", tmp_path / "checkpoint-5", tmp_path / "sealed"):
        code, _, error = command("export", folder, folder, "--dtype=bf16", "--force")
        assert code == 2 and "a checkpoint's own directory" in error
    assert tree_of(tmp_path) == before


def test_sealing_a_whole_series_warns(saves):
    assert command("seal", saves / "checkpoint-1")[::2] == (0, "")
    assert "seal one checkpoint's folder at a time" in command("seal", saves)[2]


def test_a_run_of_accelerate_may_change_its_ranks_or_have_no_optimizer(saves):
    (saves / "checkpoint-2/random_states_1.pkl").unlink()
    shutil.copytree(saves / "checkpoint-2", saves / "checkpoint-3")
    assert ckptkit.verify(saves).ok and chosen(saves) == "checkpoint-3"
    for file in (*saves.glob("*/optimizer.bin"), *saves.glob("*/scheduler.bin")):
        file.unlink()
    code, output, _ = command("verify", saves)
    assert code == 0 and "Nothing to resume from" in output and chosen(saves) is None


def test_a_folder_of_accelerate_is_inspected_exported_imported_and_sealed(saves, tmp_path):
    folder = saves / "checkpoint-2"
    nodes = json.loads(command("inspect", folder, "--depth=1", "--json")[1])["nodes"]
    assert {"model", "optimizer", "scheduler", "random_states_1"} < {name for node in nodes for name in node["path"]}
    assert command("import", folder, tmp_path / "imported", "--step=2")[0] == 0
    state = CheckpointManager(tmp_path / "imported").load()
    assert_same(state["optimizer"], torch.load(folder / "optimizer.bin"))
    assert (
        state["custom_checkpoint_0"] == {"steps": 2}
        and state["model"].keys() == exported(folder, tmp_path / "a").keys()
    )

    assert command("seal", folder)[0] == 0
    os.truncate(folder / "optimizer.bin", 9)
    assert ckptkit.load_weights(folder).keys() == state["model"].keys()
    flip_bit(folder / "model.safetensors")
    assert command("export", folder, tmp_path / "b")[0] == 1
    with pytest.raises(CorruptCheckpointError, match="checksum mismatch in tensor"):
        ckptkit.load_weights(folder / "model.safetensors")


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_any_file_of_deepspeed_that_is_missing_is_damage(tmp_path, stage):
    for step in (9, 10):
        newest = save_deepspeed_tag(tmp_path, step, WEIGHTS, stage=stage)
    assert chosen(tmp_path) == "global_step10"
    for file in list(newest.iterdir()):
        file.rename(tmp_path / ".aside")
        assert (
            problems(tmp_path) == [f"{file.name}: this rank's file is missing"] and chosen(tmp_path) == "global_step9"
        )
        (tmp_path / ".aside").rename(file)


def test_deepspeeds_latest(tmp_path, run):
    for step, weights in ((1, WEIGHTS), (2, OTHER)):
        save_deepspeed_tag(run, step, weights)
    (run / "latest").write_text("global_step1")
    assert chosen(run) == "global_step1" and "pass its name as the tag" in ckptkit.verify(run).items[1].note
    assert_same(exported(run, tmp_path / "out"), WEIGHTS)
    assert "only its engine can load" in command("import", run, tmp_path / "imported")[2]
    for text, cause in (
        ("", "the file is empty"),
        ("global_step3", "it names 'global_step3', and there is no such folder"),
    ):
        (run / "latest").write_text(text)
        assert problems(run) == [f"latest: {cause}"] and command("inspect", run)[0] == 1


def test_numbered_folders_with_one_tag_each_are_one_series(run):
    for step in (1, 2):
        save_deepspeed_tag(run / f"epoch=0-step={step}.ckpt", step, WEIGHTS, tag="checkpoint")
    assert command("verify", run)[1].count("resume from that") == 1 and chosen(run) == "epoch=0-step=2.ckpt"
    (run / "epoch=0-step=2.ckpt/latest").unlink()
    (run / "epoch=0-step=2.ckpt/checkpoint/mp_rank_00_model_states.pt").unlink()
    assert chosen(run) == "epoch=0-step=1.ckpt"


def save_trainer_folder(folder, step, **arguments):
    save_model(folder / "model.safetensors")
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth", *["scaler.pt"] * arguments.get("fp16", False)):
        torch.save({}, folder / name)
    torch.save(Namespace(save_only_model=False, **arguments), folder / "training_args.bin")
    (folder / "config.json").write_text("{}")
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step, "log_history": [float("nan")]}))


def shard_without_index(folder):
    (folder / "model.safetensors").unlink()
    save_sharded(WEIGHTS, folder)
    (folder / "model.safetensors.index.json").unlink()


def empty_deepspeed_folder(folder):
    (folder / "optimizer.pt").unlink()
    (folder / "global_step2").mkdir()


def deepspeed_without_a_rank(folder):
    (save_deepspeed_tag(folder, 2, WEIGHTS) / "zero_pp_rank_1_mp_rank_00_optim_states.pt").unlink()


@pytest.mark.parametrize(
    ("spoil", "file"),
    [
        (lambda folder: os.truncate(folder / "config.json", 0), "config.json"),
        (lambda folder: (folder / "scaler.pt").unlink(), "scaler.pt"),
        (lambda folder: (folder / "optimizer.pt").rename(folder / "optimizer.pt.part"), "optimizer.pt"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "ema.safetensors"), "model.safetensors"),
        (shard_without_index, "model.safetensors.index.json"),
        (empty_deepspeed_folder, "global_step2"),
        (deepspeed_without_a_rank, "global_step2/zero_pp_rank_1_mp_rank_00_optim_states.pt"),
    ],
)
def test_a_folder_of_trainer_that_lacks_a_part(run, spoil, file):
    for step in (1, 2):
        save_trainer_folder(run / f"checkpoint-{step}", step, fp16=True)
    assert chosen(run) == "checkpoint-2"
    spoil(run / "checkpoint-2")
    assert [problem.partition(":")[0] for problem in problems(run)] == [file] and chosen(run) == "checkpoint-1"


def test_a_folder_of_trainer_is_imported_at_its_own_step(tmp_path, run):
    save_trainer_folder(tmp_path / "renamed", 40)
    assert "step 40 " in (output := command("import", tmp_path / "renamed", run)[1])
    assert output.endswith("with: model, optimizer, scheduler.\n")
    (tmp_path / "renamed/optimizer.pt").unlink()
    assert command("import", tmp_path / "renamed", tmp_path / "other")[0] == 1


@pytest.mark.parametrize(
    ("expected", "others"),
    [
        ("adapter_model.safetensors", ["adapter_model.bin", "checkpoint-5/adapter_model.safetensors"]),
        ("diffusion_pytorch_model.bin", ["diffusion_pytorch_model.fp16.safetensors"]),
        ("model.fp16.safetensors", ["pytorch_model.fp16.bin", "optimizer.pt"]),
        ("model.safetensors", ["model.fp16.safetensors", "pytorch_model.bin"]),
        ("pytorch_lora_weights.safetensors", []),
        ("deep/down/anything.pt", []),
    ],
)
def test_the_model_of_a_folder(tmp_path, run, expected, others):
    for name in (expected, *others):
        save_model(run / name, WEIGHTS if name == expected else OTHER)
    assert_same(ckptkit.load_weights(run), WEIGHTS)
    assert_same(exported(run, tmp_path / "out"), WEIGHTS)
    assert json.loads(command("inspect", run, "--json")[1])["path"] == str(run / expected)


@pytest.mark.parametrize(
    ("index", "shard"),
    [
        ("model.safetensors.index.fp16.json", "model.fp16-{}.safetensors"),
        ("diffusion_pytorch_model.safetensors.fp16.index.json", "diffusion_pytorch_model-{}.fp16.safetensors"),
    ],
)
def test_a_variant_in_shards(run, index, shard):
    save_sharded(WEIGHTS, run, index, shard)
    assert_same(ckptkit.load_weights(run), WEIGHTS)
    assert [item.kind for item in ckptkit.verify(run).items] == ["sharded"]
    (run / index).unlink()
    (run / "config.json").write_text("{}")
    assert command("verify", run)[0] == 1
    with pytest.raises(CorruptCheckpointError, match="index of the shards is missing"):
        ckptkit.load_weights(run)


def test_several_models_are_listed_and_one_can_be_picked(tmp_path, run):
    names = ["unet/diffusion_pytorch_model.safetensors", "vae/diffusion_pytorch_model.fp16.safetensors"]
    for name, weights in zip(names, (WEIGHTS, OTHER), strict=True):
        save_model(run / name, weights)
        (run / name).with_name("config.json").write_text("{}")
    (run / "model_index.json").write_text(json.dumps({"unet": ["diffusers", "UNet"], "vae": ["diffusers", "VAE"]}))
    with pytest.raises(NoCheckpointError, match=f"several models.*{', '.join(names)}"):
        ckptkit.load_weights(run)
    assert [line.split()[0] for line in command("inspect", run, "--depth=1")[1].splitlines()[1:]] == ["unet", "vae"]
    assert_same(exported(run, tmp_path / "out", "--key=vae"), OTHER)
    assert "no entry 'clip'" in command("export", run, tmp_path / "other", "--key=clip")[2]
    (run / names[0]).unlink()
    assert problems(run) == ["unet: this model of the pipeline has no weights"]

    for variant in ("bf16", "fp16"):
        save_model(tmp_path / f"variants/model.{variant}.safetensors")
    assert "model.bf16.safetensors, model.fp16.safetensors" in command("export", tmp_path / "variants", run)[2]


def test_a_repository_in_the_hubs_cache(tmp_path):
    repository = tmp_path / "hub/models--someone--model"
    for revision, weights in (("a" * 40, OTHER), ("b" * 40, WEIGHTS)):
        save_model(repository / "blobs/blob.safetensors", weights)
        (repository / "blobs/blob.safetensors").rename(repository / "blobs" / revision)
        (repository / "snapshots" / revision).mkdir(parents=True)
        (repository / "snapshots" / revision / "model.safetensors").symlink_to(f"../../blobs/{revision}")
    (repository / "blobs/c.incomplete").write_bytes((repository / "blobs" / revision).read_bytes()[:-3])
    with pytest.raises(NoCheckpointError, match=r"snapshots/a+, snapshots/b+"):
        ckptkit.load_weights(repository)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    assert_same(ckptkit.load_weights(repository), WEIGHTS)
    assert [item.status for item in ckptkit.verify(tmp_path).items] == ["unchecked"] * 2
    (repository / "blobs" / revision).unlink()
    assert problems(tmp_path) == ["model.safetensors: it links to nothing"]


def test_a_configuration_of_a_scripts_own_may_hold_anything(run):
    save_model(run / "step_1/optimized.pt")
    (run / "step_1/config.json").write_text("[1, 2]")
    assert chosen(run) == "step_1"
    assert_same(ckptkit.load_weights(run), WEIGHTS)


def test_a_saved_model_cannot_resume(run):
    save_model(run / "model.safetensors")
    assert [(item.status, item.can_resume) for item in ckptkit.verify(run).items] == [("unchecked", False)]


@pytest.mark.parametrize("model", [WEIGHTS, {"model": WEIGHTS, "tokens": 5}])
def test_a_numbered_folder_of_a_scripts_own_is_imported_whole(tmp_path, run, model):
    for name, value in (("model.pt", model), ("optimizer.pt", {"state": {}})):
        save_model(tmp_path / "step_30" / name, value)
    assert command("import", tmp_path / "step_30", run)[0] == 0
    expected = ({"model": model} if model is WEIGHTS else model) | {"optimizer": {"state": {}}}
    assert_same(CheckpointManager(run).load(30), expected)


def test_folders_on_a_store(place):
    for step in (1, 2):
        for name in ("pytorch_model.bin", "optimizer.bin", "random_states_0.pkl")[: 4 - step]:
            torch.save(WEIGHTS, contents := io.BytesIO())
            place.write(f"run/checkpoint-{step}/{name}", contents.getvalue())
    assert [item.status for item in place.verify().items] == ["ok", "damaged"]
    assert_same(ckptkit.load_weights(place / "run/checkpoint-2", storage_options=place.options), WEIGHTS)


def test_a_run_inside_a_folder_is_never_read_without_its_checksums(manager, tmp_path):
    manager.save(1, marked(1))
    with pytest.raises(NoCheckpointError, match="has one in it: run"):
        ckptkit.load_weights(tmp_path)


FIFO_NAMES = ["x.pt", "manifest.json", ".metadata", "trainer_state.json", "ckptkit.seal.json", "latest", "config.json"]
FIFO_NAMES += ["model.safetensors.index.json", "model-00001-of-00002.safetensors", "a.distcp", "training_args.bin"]


@pytest.mark.parametrize("make", [os.mkfifo, lambda path: path.symlink_to(path.name)], ids=["fifo", "looping link"])
@pytest.mark.parametrize("folder", ["plain", "checkpoint-1", "global_step1"])
def test_odd_entries_neither_hang_a_command_nor_hide_the_damage_beside_them(tmp_path, make, folder):
    for name in FIFO_NAMES:
        save_sharded(WEIGHTS, directory := tmp_path / f"with {name}" / folder)
        (directory / "optimizer.pt").touch()
        (directory / name).unlink(missing_ok=True)
        make(directory / name)
        code, output, _ = command("verify", directory.parent)
        assert code == 1 and ("optimizer.pt" in output or name == "a.distcp"), name
        for path in (directory, directory / name):
            for arguments in (["inspect"], ["ls"], ["seal"], ["export", directory.parent / "out", "--force"]):
                assert "unexpected" not in command(arguments[0], path, *arguments[1:])[2]


@pytest.mark.parametrize("name", ["deep", "step1"])
def test_a_tree_deeper_than_a_path_can_be(tmp_path, monkeypatch, name):
    (tmp_path / "bad.pt").touch()
    monkeypatch.chdir(tmp_path)
    try:
        for depth in range(1, 4200 // (len(name) + 1)):
            os.mkdir(name)
            os.chdir(name)
            if depth == 600:
                open("deep.pt", "w").close()
        code, output, _ = command("verify", tmp_path)
        assert code == 1 and all(text in output for text in ("bad.pt", "deep.pt"))
    finally:
        os.chdir(tmp_path)
        subprocess.run(["rm", "-r", name], check=True)  # pytest's own clean-up recurses


def test_a_folder_that_may_not_be_read_hides_no_damage(shared_dir, unprivileged):
    (shared_dir / "closed").mkdir(0o000)
    (shared_dir / "bad.pt").touch()
    with unprivileged():
        assert [item.status for item in ckptkit.verify(shared_dir).items] == ["damaged", "unreadable"]


def test_a_crash_is_one_line_and_is_not_damage(tmp_path, monkeypatch):
    monkeypatch.setattr(verify_command, "verify_in", lambda *arguments: {}["key"])
    assert command("verify", tmp_path) == (2, "", "ckptkit: unexpected KeyError: 'key'\n")


def test_a_closed_pipe_is_not_damage(tmp_path):
    save_model(tmp_path / "model.pt")
    reading, writing = os.pipe()
    os.close(reading)
    result = subprocess.run(
        [sys.executable, "-m", "ckptkit", "verify", tmp_path], stdout=writing, stderr=subprocess.PIPE
    )
    os.close(writing)
    assert (result.returncode, result.stderr) == (141, b"")
