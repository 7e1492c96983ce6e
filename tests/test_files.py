"""Files: entries of the state that another tool writes and reads."""

import io
import json
import math
import multiprocessing.util
import os
import random
import shutil
import sys
import tempfile
import threading
from pathlib import Path

import pytest
import torch

import ckptkit
from ckptkit import CheckpointManager, CheckpointWarning, Files, Last
from ckptkit.storage import BLOCK_SIZE
from ckptkit.storage.local import LocalStorage
from tests.fixtures.tool_files import CONTENTS, Tool
from tests.ranks import fork_server, on_ranks
from tests.support import assert_same, command, flip_bit, rewrite_manifest, step_dirs, steps_of, tree_of

ODD_NAMES = ["a b", "é中", "%41", "[x]", ".hidden", ".lock", "manifest.json", "state.json"]
if sys.platform == "linux":
    ODD_NAMES += ["a*", "what?", "c:", "back\\slash", "line\nbreak", "dot.", os.fsdecode(b"\xff")]


@pytest.fixture(autouse=True)
def temporary(tmp_path_factory, monkeypatch):
    """TMPDIR, in which no test may leave anything."""
    multiprocessing.util.get_temp_dir()  # the fork server's socket must outlast this folder
    monkeypatch.setattr(tempfile, "tempdir", str(folder := tmp_path_factory.mktemp("temporary")))
    yield folder
    assert not list(folder.glob(".ckptkit*"))


def entry(contents=CONTENTS):
    tool = Tool(contents)
    return tool, Files(tool.save, tool.load)


def saving(save):
    return {"engine": Files(save, print)}


def pickled(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def numbered(step):
    return {"inner": None, "inner/model.pt": pickled({"w": torch.full((300,), float(step))}), "latest": b"%d" % step}


def save_numbered(manager, *steps, name="engine"):
    tool, files = entry()
    for step in steps:
        tool.contents = numbered(step)
        checkpoint = manager.save(step, {name: files})
    return checkpoint


def restored(manager, name="engine"):
    tool, files = entry()
    manager.restore({name: files})
    return tool.loaded


@pytest.mark.parametrize("method", ["save", "save_async"])
def test_any_folder_comes_back_as_it_was_and_is_pruned_whole(place, method):
    contents = CONTENTS | {f"inner/{name}": os.fsencode(name) for name in ODD_NAMES} | {"nothing/at all": None}
    contents["large"] = random.Random(0).randbytes(BLOCK_SIZE + 5)
    (tool, files), (other, more) = entry(contents), entry({"x": b"1"})
    with place.manager(keep=Last(1)) as manager:
        for step in (1, 2):
            getattr(manager, method)(step, {"engine": files, "../odd": more, "epoch": step})
    assert place.steps() == ["step-00000002"] and place.verify().ok
    state = {"engine": files, "../odd": more, "epoch": 0}
    assert place.manager().restore(state).size > BLOCK_SIZE
    assert (tool.loaded, other.loaded, state["epoch"]) == (contents, {"x": b"1"}, 2)
    assert all(type(folder) is str and not os.path.exists(folder) for folder in tool.folders)
    assert place.manager().load(entries="../odd") == {"../odd": {"x": b"1"}}
    assert place.manager().load()["engine"] == {name: data for name, data in contents.items() if data is not None}


def test_on_a_disk_the_bytes_are_written_once_and_others_may_read_them(manager):
    def save(folder):
        os.close(os.open(f"{folder}/private", os.O_CREAT | os.O_WRONLY, 0o600))
        inodes.append(os.stat(f"{folder}/private").st_ino)

    inodes = []
    path = Path(manager.save(1, saving(save)).path)
    status = (path / "files/engine/private").stat()
    assert (status.st_ino, status.st_nlink, status.st_mode) == (*inodes, 1, (path / "state.json").stat().st_mode)


def test_links_are_saved_as_what_they_led_to_at_the_time(manager, tmp_path, monkeypatch):
    def save(folder):
        os.symlink(live, f"{folder}/soft")
        os.link(live, f"{folder}/hard")
        os.symlink(live.parent, f"{folder}/folder")
        os.symlink("soft", f"{folder}/relative")

    (live := tmp_path / "outside/live").parent.mkdir()
    live.write_bytes(b"then")
    may_go_on, duplicate = threading.Event(), LocalStorage.duplicate
    monkeypatch.setattr(LocalStorage, "duplicate", lambda *arguments: may_go_on.wait() and duplicate(*arguments))
    future = manager.save_async(1, saving(save))  # it returns while no file can get into the checkpoint
    live.write_bytes(b"soon")
    may_go_on.set()
    future.result()
    assert restored(manager) == {"folder": None} | dict.fromkeys(["folder/live", "hard", "relative", "soft"], b"then")
    assert live.read_bytes() == b"soon"


def raising(error):
    def save(folder):
        Tool().save(folder)
        os.chmod(f"{folder}/inner", 0o500)
        raise error

    return save


@pytest.mark.parametrize("method", ["save", "save_async"])
@pytest.mark.parametrize(
    ("save", "error", "text"),
    [
        (raising(ZeroDivisionError("the tool's")), ZeroDivisionError, "the tool's"),
        (raising(KeyboardInterrupt()), KeyboardInterrupt, None),
        (lambda folder: os.mkdir(f"{folder}/empty"), ckptkit.UnsupportedStateError, "wrote no file"),
        (lambda folder: Path(f"{folder}.zip").touch(), ckptkit.UnsupportedStateError, "engine.zip beside"),
        (lambda folder: os.symlink("gone", f"{folder}/x"), ckptkit.UnsupportedStateError, "no file or folder"),
        (lambda folder: os.mkfifo(f"{folder}/x"), ckptkit.UnsupportedStateError, "no file or folder"),
        (lambda folder: os.symlink("..", f"{folder}/x"), ckptkit.UnsupportedStateError, "holds the link itself"),
    ],
)
def test_a_save_that_goes_wrong_fails_and_leaves_nothing(manager, run, method, save, error, text):
    save_numbered(manager, 1)
    with pytest.raises(error, match=text):
        getattr(manager, method)(2, saving(save))
    assert step_dirs(run) == ["step-00000001"]
    assert save_numbered(manager, 2).step == 2


def test_a_tool_that_is_still_writing_fails_the_save(manager, monkeypatch):
    def write_more_first(storage, source, target, duplicate=LocalStorage.duplicate):
        Path(source).write_bytes(b"longer")
        duplicate(storage, source, target)

    monkeypatch.setattr(LocalStorage, "duplicate", write_more_first)
    with pytest.raises(ckptkit.CheckpointError, match="must wait until its files are complete"):
        manager.save(1, {"engine": entry({"x": b"1"})[1]})
    assert steps_of(manager) == []


def test_misuse_is_refused(manager):
    with pytest.raises(TypeError, match="load must be a function"):
        Files(print, "folder")
    with pytest.raises(ckptkit.UnsupportedStateError, match=r"\['inner'\]: Files must be an entry"):
        manager.save(1, {"outer": {"inner": entry()[1]}})
    tool, files = entry()
    manager.save(1, {"engine": files, "count": 1})
    for state in ({"engine": 0}, {"engine": files, "count": files}, {"engine": files, "more": files}):
        with pytest.raises(ckptkit.StateMismatchError, match=r"Files|missing"):
            manager.restore(state)
    assert tool.loaded is None
    with pytest.warns(CheckpointWarning, match="engine.*not restored|not restored.*engine"):
        manager.restore({"count": 0})


def wait_in_a_save(directory, options, temporary, has_begun):
    def save(folder):
        Tool().save(folder)
        has_begun.send(folder)
        threading.Event().wait()

    tempfile.tempdir = temporary
    CheckpointManager(directory, storage_options=options).save(2, saving(save))


def test_the_folder_of_a_killed_job_is_swept_and_that_of_a_live_one_is_not(place, temporary):
    with place.manager() as manager:
        save_numbered(manager, 1)
    receiver, sender = fork_server().Pipe()
    job = fork_server().Process(target=wait_in_a_save, args=(place / "run", place.options, str(temporary), sender))
    job.start()
    try:
        assert receiver.poll(120)
        folder = receiver.recv()
        assert restored(place.manager()) == numbered(1) and tree_of(folder) == CONTENTS
    finally:
        job.kill()
        job.join()
    assert restored(place.manager()) == numbered(1) and not Path(folder).parents[1].exists()


@pytest.mark.parametrize("harm", [flip_bit, os.remove, lambda path: shutil.rmtree(path.parent)])
def test_damage_causes_a_fallback_and_never_reaches_the_tool(manager, run, harm):
    harm(Path(save_numbered(manager, 1, 2).path, "files/engine/inner/model.pt"))
    assert [problem.file for problem in ckptkit.verify(run).items[1].problems] == ["files/engine/inner/model.pt"]
    with pytest.warns(CheckpointWarning, match="model.pt"):
        assert ckptkit.load_weights(run)["w"][0] == 1
    tool, files = entry()
    with pytest.warns(CheckpointWarning, match="model.pt"):
        assert manager.restore({"engine": files}).step == 1
    assert (tool.loaded, len(tool.folders)) == (numbered(1), 1)


def test_load_cannot_harm_the_checkpoint_and_its_failure_blocks_a_save(manager, run):
    def load(folder):
        flip_bit(f"{folder}/latest")
        shutil.rmtree(f"{folder}/inner")
        raise KeyError("the tool's")

    save_numbered(manager, 1)
    before, state = tree_of(run), {"engine": Files(Tool().save, load)}
    with pytest.raises(ckptkit.StateMismatchError, match="the tool's"):
        manager.restore(state)
    assert tree_of(run) == before
    with pytest.raises(ckptkit.CheckpointError, match="mixed state"):
        manager.save(2, state)


def test_a_restore_from_a_full_disk_copies_to_tmpdir(manager, temporary, monkeypatch):
    save_numbered(manager, 1)
    monkeypatch.setattr(LocalStorage, "free_space", lambda *arguments, **options: 0)
    tool, files = entry()
    manager.restore({"engine": files})
    assert tool.loaded == numbered(1) and temporary in Path(tool.folders[0]).parents


@pytest.mark.parametrize("name", ["files/engine/../x", "files/engine/%2E%2E/x", "files/engine/a%2Fb", "files/other/x"])
def test_a_manifest_cannot_name_a_path_outside_the_folder(manager, run, name):
    def rename(body):
        body["files"][name] = body["files"].pop("files/engine/latest")

    rewrite_manifest(save_numbered(manager, 1).path, rename)
    assert [problem.file for problem in ckptkit.verify(run).items[0].problems] == ["manifest.json"]


def test_only_a_checkpoint_with_files_requires_the_feature(manager):
    paths = manager.save(1, {"x": 1}).path, save_numbered(manager, 2).path
    assert [json.loads(Path(each, "manifest.json").read_text())["manifest"]["requires"] for each in paths] == [
        [],
        ["files"],
    ]


def test_the_mirror_has_them_and_mends_them(place, run):
    def mirrored(directory):
        return CheckpointManager(directory, mirror=ckptkit.Mirror(place / "far", storage_options=place.options))

    with mirrored(run) as manager:
        save_numbered(manager, 1)
    assert restored(mirrored(run.parent / "another machine")) == numbered(1)
    whole = tree_of(run / "step-00000001")
    shutil.rmtree(run / "step-00000001/files/engine/inner")
    flip_bit(run / "step-00000001/files/engine/latest")
    with pytest.warns(CheckpointWarning, match="damaged"):
        assert restored(mirrored(run)) == numbered(1)
    assert tree_of(run / "step-00000001") == whole


def test_thinning_copy_and_repair(run, tmp_path):
    (weights, model), (rest, other) = entry(numbered(1)), entry()
    state, first, far = {"model": model, "rest": other}, run / "step-00000001", tmp_path / "far"
    with CheckpointManager(run, keep=[Last(1), Last(3, weights_only=True)]) as manager:
        manager.save(1, state)
        assert manager.save(2, state, weights_only=True).weights_only and len(rest.folders) == 1
        assert command("copy", run, far, "--step=1", "--weights-only")[0] == 0
        assert os.listdir(far / first.name / "files") == ["model"]
        assert command("copy", run, far, "--step=1")[0] == 0 and tree_of(far / first.name) == tree_of(first)
        shutil.rmtree(far / first.name / "files")
        assert command("repair", far, run)[0] == 0 and tree_of(far / first.name) == tree_of(first)
        manager.save(3, state)
        assert [each.weights_only for each in manager.checkpoints()] == [True, True, False]
    assert os.listdir(first / "files") == ["model"] and ckptkit.verify(run).ok
    for step in (1, 2):
        assert ckptkit.load_weights(run / f"step-{step:08d}")["w"][0] == 1
        assert CheckpointManager(run).restore({"model": model}, step).step == step and weights.loaded == numbered(1)
    (first / "files/model/mine.txt").touch()
    assert command("prune", run, "--last=1", "--yes")[0] == 0
    assert list(tree_of(first)) == ["files", "files/model", "files/model/mine.txt"]


def test_the_tools_draws_do_not_move_the_global_generators(manager):
    def draw(folder):
        Path(folder, "x").write_text(f"{random.random()} {torch.rand(1)}")

    def next_numbers():
        return random.random(), torch.rand(1).item()

    def seed():
        random.seed(1), torch.manual_seed(1)

    state = {"engine": Files(draw, draw)}
    expected = seed() or next_numbers()
    seed()
    manager.save(1, state)
    assert next_numbers() == expected
    manager.restore(state)
    assert next_numbers() == expected
    seed()
    manager.restore(state, rng=False)
    assert next_numbers() == expected


NAN, FINE = {"w": torch.tensor([1.0, math.nan])}, {"w": torch.ones(2)}


@pytest.mark.parametrize(
    ("files", "culprit"),
    [
        ({"net.pt": NAN}, "net.pt"),
        ({"model.pt": FINE, "optimizer.pt": {"state": {0: NAN}, "param_groups": []}}, "optimizer.pt"),
        ({"rank0.pt": {"model": FINE}, "rank1.pt": {"model": NAN}}, "rank1.pt"),
        ({"all.pt": {"model": FINE, "adam": {"state": {0: NAN}, "param_groups": []}}}, "all.pt"),
        ({"model.pt": FINE, "losses.pt": NAN}, None),
        ({"all.pt": {"model": FINE, "history": NAN}}, None),
    ],
)
def test_nan_counts_in_weights_and_optimizers_only(manager, files, culprit):
    save_numbered(manager, 1)
    state = {"engine": entry({name: pickled(value) for name, value in files.items()})[1]}
    if culprit is None:
        assert not manager.save(2, state).has_nan
        return
    with pytest.warns(CheckpointWarning, match=f"NaN in engine/{culprit}"):
        assert manager.save(2, state).has_nan
    with pytest.warns(CheckpointWarning, match="NaN"):
        assert restored(manager) == numbered(1)


def test_the_commands_look_inside(run, tmp_path):
    with CheckpointManager(run, extras=lambda folder: Path(folder, "config.json").write_text("{}")) as manager:
        first, second = save_numbered(manager, 1).path, save_numbered(manager, 2).path
    assert command("export", run, tmp_path / "release")[0] == 0
    assert_same(dict(ckptkit.load_weights(tmp_path / "release")), {"w": torch.full((300,), 2.0)})
    assert (tmp_path / "release/config.json").exists()
    nodes = json.loads(command("inspect", run, "--json")[1])["nodes"]
    assert [each["path"] for each in nodes if each["shape"] == [300]] == [["engine", "inner/model.pt", "w"]]
    status, output, _ = command("diff", first, second, "--json")
    found = [(each["keys"], each["largest"]) for each in json.loads(output)["differences"]]
    assert (status, found) == (1, [(["engine", "inner/model.pt", "w"], 1.0), (["engine", "latest"], None)])
    assert command("diff", run, second)[0] == 0


def test_which_weights_are_read(manager, run):
    one, two = entry(numbered(1))[1], entry(numbered(2))[1]
    manager.save(1, {"one": one, "two": two})
    with pytest.raises(ckptkit.NoCheckpointError, match="'one', 'two'"):
        ckptkit.load_weights(run)
    assert ckptkit.load_weights(run, entry="two")["w"][0] == 2
    manager.save(2, {"model": {"w": torch.zeros(1)}, "one": one})
    assert [ckptkit.load_weights(run, entry=name)["w"][0] for name in (None, "one")] == [0, 1]
    manager.save(3, {"one": entry({"model.pt": b"the tool's own format"})[1]})
    with pytest.raises(ckptkit.UnsupportedStateError, match="as it was saved"):
        ckptkit.load_weights(run)


def test_a_loop_calls_the_tool_only_to_save_and_goes_on_from_a_roll_back(run):
    tool, files = entry()
    with CheckpointManager(run) as manager:
        for step in manager.steps({"engine": files}, 4, every=2):
            tool.contents = numbered(step)
    assert len(tool.folders) == 2
    with CheckpointManager(run) as manager:
        manager.restore({"engine": files}, 2)
        assert list(manager.steps({"engine": files}, 3)) == [3]
        assert (tool.loaded, len(tool.folders)) == (numbered(2), 4)
        tool, files = entry()  # another tool holds nothing yet
        assert list(manager.steps({"engine": files}, 3)) == [] and tool.loaded is not None


def test_a_frozen_base_that_was_not_saved_is_recognised_beside_files(manager):
    (tool, files), base = entry(), torch.nn.Linear(2, 2)
    base.weight.requires_grad_(False)
    state = {"model": files, "base": ckptkit.Trainable(base, save_frozen=False)}
    manager.save(1, state)
    assert manager.restore(state).step == 1 and tool.loaded == CONTENTS


def on_three_ranks(rank, root, directory, options, kind):
    def attempt(manager, step, save):
        with pytest.raises(ckptkit.CheckpointError) as caught:
            manager.save(step, saving(save))
        return str(caught.value)

    if kind == "mount":
        LocalStorage.locks_reach_everyone = lambda *arguments: False
    # Where TMPDIR is used, rank 2 is on another machine.
    tempfile.tempdir = f"{root}/disk{rank // 2}"
    os.makedirs(tempfile.tempdir, exist_ok=True)
    tool, files = entry({"inner": None, f"inner/rank{rank}": bytes([rank]), **({} if rank == 1 else {"same": b"1"})})
    with CheckpointManager(directory, storage_options=options, mirror=f"{root}/far") as manager:
        manager.save(1, {"engine": files})
        manager.save_async(2, {"engine": files}).result()
        manager.restore({"engine": files})
        errors = [attempt(manager, 3, lambda folder: 1 / (rank - 1))]
        if kind != "disk":
            errors.append(attempt(manager, 3, lambda folder: rank and Path(folder, "x").write_text(f"{rank}")))
        torch.distributed.barrier()
        return tool.folders, tool.loaded, errors, steps_of(manager)


@pytest.mark.parametrize("kind", ["disk", "mount", pytest.param("s3", marks=pytest.mark.s3)])
def test_ranks_share_the_folder_of_their_disk(make_place, tmp_path, kind):
    place = make_place("s3" if kind == "s3" else "disk")
    results = on_ranks(3, on_three_ranks, tmp_path, place / "run", place.options, kind)
    folders, loaded, errors, steps = zip(*results, strict=True)
    assert folders[0] == folders[1] and (folders[1] == folders[2]) == (kind == "disk")
    expected = {"inner": None, "same": b"1"} | {f"inner/rank{rank}": bytes([rank]) for rank in range(3)}
    assert list(loaded) == [expected] * 3 and list(steps) == [[1, 2]] * 3
    assert all("rank 1" in each[0] and "ZeroDivisionError" in each[0] for each in errors)
    assert kind == "disk" or all("different bytes as files/engine/x" in each[1] for each in errors)
    assert place.steps() == ["step-00000001", "step-00000002"] and not list(tmp_path.glob("*/.ckptkit*"))
    with pytest.warns(CheckpointWarning, match="saved on 3 ranks"):
        assert restored(CheckpointManager(tmp_path / "far")) == expected
