"""What keeps a drilled script from real files, tried in plain processes."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from ckptkit.drill import fence, sandbox
from ckptkit.drill.command import run_command
from ckptkit.drill.inside.launchers import objection_to
from ckptkit.drill.stage import new_stage
from ckptkit.storage.local import LocalStorage
from tests import file_shuffler
from tests.support import command, tree_of

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs links and a shell")
needs_the_fence = pytest.mark.skipif(not fence.is_available(), reason="needs Landlock")


@pytest.fixture(autouse=True)
def home(tmp_path, tmp_path_factory, monkeypatch):
    """The script's directory. No test leaves a change in it."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("scratch")))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.txt").write_text("precious")
    return tmp_path


def state_of(directory):
    times = {path: (path.lstat().st_mtime_ns, path.lstat().st_mode) for path in Path(directory).rglob("*")}
    return tree_of(directory), times


def redirected(stage, code, *arguments):
    """Runs Python without the fence, which would hide a hole in the redirection."""
    before = state_of(Path.cwd())
    line = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(line, env=stage.environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert state_of(Path.cwd()) == before
    return done.stdout


def changes_by(code):
    with new_stage() as stage:
        redirected(stage, code)
        return {os.path.relpath(path): change for path, change in stage.changes().items()}


def drill(*line):
    before = state_of(Path.cwd())
    status, output, _ = command("drill", "--json", "--", *line)
    assert status == 2 and state_of(Path.cwd()) == before
    return json.loads(output)


def test_random_calls_give_what_they_would_for_real_and_change_nothing(home, tmp_path_factory):
    for_real = tmp_path_factory.mktemp("for real")
    places = [[root / str(seed) for seed in range(16)] for root in (home, for_real)]
    for place in (*places[0], *places[1]):
        file_shuffler.plant(place)
    expected = subprocess.check_output([sys.executable, file_shuffler.__file__, *places[1]], text=True)
    with new_stage() as stage:
        found = redirected(stage, Path(file_shuffler.__file__).read_text(), *places[0])
    for ours, theirs in zip(found.splitlines(), expected.splitlines(), strict=True):
        assert ours == theirs


def test_the_files_are_named(home):
    for name in ("gone.txt", "moved.txt", "only opened.txt", "logs/1.txt"):
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).write_text(name)
    changes = changes_by("""
        import os, shutil
        print("more", file=open("old.txt", "a"))
        os.remove("gone.txt"), os.rename("moved.txt", "here.txt"), shutil.rmtree("logs")
        open("only opened.txt", "r+")
        open("passing.tmp", "w").close(), os.replace("passing.tmp", "new.txt")
    """)
    written, removed = ("old.txt", "here.txt", "new.txt"), ("gone.txt", "moved.txt", "logs")
    assert changes == dict.fromkeys(written, "written") | dict.fromkeys(removed, "removed")


def test_a_hard_link_does_not_lead_to_the_real_file():
    assert changes_by("""
        import os
        os.link("old.txt", "twin.txt")
        print("!", end="", file=open("twin.txt", "a"))
        assert open("twin.txt").read() == "precious!"
    """) == {"twin.txt": "written"}


def test_the_standard_library_works_as_ever(home):
    subprocess.run([sys.executable, "-m", "zipfile", "-c", "old.zip", "old.txt"], check=True)
    changes = changes_by("""
        import gzip, importlib, io, logging.handlers, os, pickle, sqlite3, subprocess, sys, tarfile, zipfile
        handler = logging.handlers.RotatingFileHandler("old.txt", maxBytes=10, backupCount=1)
        logging.basicConfig(handlers=[handler], format="%(message)s"), logging.error("rolled over")
        assert (open("old.txt.1").read(), open("old.txt").read()) == ("precious", "rolled over\\n")
        with zipfile.ZipFile("old.zip", "a") as archive:
            archive.write("old.txt.1")
        assert zipfile.ZipFile("old.zip").namelist() == ["old.txt", "old.txt.1"]
        with tarfile.open("all.tgz", "w:gz") as archive:
            archive.add("old.zip")
        with sqlite3.connect("runs.db") as database:
            database.execute("create table runs (loss)")
        assert sqlite3.connect("runs.db").execute("select * from runs").fetchall() == []
        sqlite3.connect(":memory:"), print(file=open(os.devnull, "w")), print(file=open("/dev/stdout", "a"))
        assert pickle.loads(pickle.dumps(open)) is open and isinstance(open("old.txt", "rb").raw, io.FileIO)
        os.makedirs("outputs/today"), os.chdir("outputs/today")
        print("value = 3", file=open("made.py", "w"), flush=True)
        assert importlib.import_module("made").value == 3 and os.getcwd().endswith("0/outputs/today")
        child = "import made; print(made.value, end='', file=open('../../by the child', 'w'))"
        os.chdir("../.."), subprocess.run([sys.executable, "-c", child], cwd="outputs/today", env={}, check=True)
        assert open("by the child").read() == "3"
    """)
    assert {*changes} == {
        "old.txt",
        "old.txt.1",
        "old.zip",
        "all.tgz",
        "runs.db",
        "outputs/today/made.py",
        "by the child",
    }


def test_processes_that_append_at_once_share_one_copy():
    changes_by("""
        import multiprocessing
        def append(barrier):
            barrier.wait()
            print("!", end="", file=open("old.txt", "a"), flush=True)
        context = multiprocessing.get_context("fork")
        barrier = context.Barrier(6)
        workers = [context.Process(target=append, args=[barrier]) for _ in range(6)]
        [each.start() for each in workers], [each.join() for each in workers]
        assert open("old.txt").read() == "precious!!!!!!"
    """)


def test_temporary_files_and_shared_memory_work_and_staged_data_stays(home, monkeypatch):
    (staged := home / ("long" * 12) / "data").mkdir(parents=True)
    (staged / "shard").write_text("staged")
    monkeypatch.setattr(tempfile, "tempdir", str(staged.parent))
    code = """
        import multiprocessing, os, shutil, subprocess, tempfile
        from multiprocessing import shared_memory
        data = os.path.expandvars("$TMPDIR/data")
        assert open(data + "/shard").read() == "staged"
        shutil.rmtree(data)
        assert not os.path.exists(data)
        with tempfile.NamedTemporaryFile("w") as file, tempfile.TemporaryDirectory(), tempfile.TemporaryFile():
            print("seen", end="", file=file, flush=True)
            assert subprocess.check_output(["cat", file.name]) == b"seen"
        with multiprocessing.Manager() as manager:
            assert manager.list([1])[0] == multiprocessing.Value("i", 1).value
        memory = shared_memory.SharedMemory(create=True, size=8)
        memory.close(), memory.unlink()
        tempfile.mkstemp()
    """
    with new_stage() as stage:
        outcome = run_command(
            [sys.executable, "-c", textwrap.dedent(code)], stage, stage.folder("a"), sandbox.Orders(2), 60
        )
    assert "ended without training" in outcome.report.problem, outcome
    assert tree_of(staged.parent) == {"data": None, "data/shard": b"staged"}


def test_numpy_torch_and_safetensors_read_back_what_they_wrote(home):
    names = ["old.npy", "old.npz", "old.bin", "old.map", "old.pt", "old.jit", "old.safetensors", "own.pt", "old.shared"]
    for name in names:
        (home / name).write_text("precious")
    changes = changes_by("""
        import numpy as np, torch, ckptkit, safetensors.torch
        array, tensor = np.arange(4), torch.arange(4)
        np.save("old.npy", array), np.savez("old.npz", array), array.tofile("old.bin")
        np.memmap("old.map")[0] = ord("P")
        assert np.load("old.npy", mmap_mode="r")[3] == np.load("old.npz")["arr_0"][3] == np.fromfile("old.bin", int)[3]
        torch.from_file("old.shared", shared=True, size=8, dtype=torch.uint8)[0] = ord("P")
        assert open("old.map").read() == open("old.shared").read() == "Precious"
        torch.save(tensor, "old.pt"), ckptkit.save(1, "own.pt"), ckptkit.save(tensor, "own.pt", backups=1)
        for load in (torch.load, ckptkit.load):
            assert all(load(name, mmap=mmap).equal(tensor) for name in ("old.pt", "own.pt") for mmap in (False, True))
        torch.jit.save(torch.jit.trace(torch.nn.Identity(), tensor), "old.jit")
        assert torch.jit.load("old.jit")(tensor).equal(tensor)
        safetensors.torch.save_file({"x": tensor}, "old.safetensors")
        assert safetensors.torch.load_file("old.safetensors")["x"].equal(tensor)
        assert isinstance(safetensors.safe_open(filename="old.safetensors", framework="pt"), safetensors.safe_open)
    """)
    assert {*changes} == {*names, ".own.pt.backup-1"}


def test_the_users_own_sitecustomize_runs_and_is_redirected(home, monkeypatch):
    (home / "site").mkdir()
    (home / "site/sitecustomize.py").write_text("open('old.txt', 'w').write('theirs')\nmark = 1")
    monkeypatch.setenv("PYTHONPATH", str(home / "site"), prepend=os.pathsep)
    assert changes_by("import sitecustomize; assert sitecustomize.mark") == {"old.txt": "written"}


def test_a_job_script_may_replace_pythonpath():
    code = "import os, sys; open('old.txt', 'w'); assert 'torch' not in sys.modules"
    result = drill("env", f"PYTHONPATH={Path(sandbox.__file__).parents[2]}", sys.executable, "-c", code)
    assert "ended without training" in result["headline"] and result["files"] == {os.path.abspath("old.txt"): "written"}


@pytest.mark.parametrize(
    "call",
    [
        "posix.unlink('old.txt')",
        "posix.open('old.txt', os.O_WRONLY | os.O_TRUNC)",
        "_io.FileIO('old.txt', 'w')",
        "os.fchmod(os.open('old.txt', os.O_RDONLY), 0o600)",
        "sqlite3.connect('file:old.txt?mode=rw', uri=True)",
    ],
)
def test_a_write_that_cannot_be_redirected_stops_the_drill_before_it(call, monkeypatch):
    monkeypatch.setattr(fence, "is_available", lambda: False)
    result = drill(sys.executable, "-c", f"import _io, os, posix, sqlite3\ntry: {call}\nexcept BaseException: pass")
    assert "it was about to change" in result["headline"] and "old.txt" in result["headline"]


def test_a_file_too_large_to_copy_stops_the_drill(home):
    with open("data.bin", "wb") as file:
        file.truncate(shutil.disk_usage(tempfile.gettempdir()).total)  # sparse
    output = command("drill", "--", sys.executable, "-c", "open('data.bin', 'r+b')")[1]
    os.remove("data.bin")
    assert "data.bin for writing, and the scratch directory has no room" in output


def test_a_cache_of_downloads_is_filled_for_real_and_a_compilers_is_not(home, tmp_path_factory, monkeypatch):
    (hub := tmp_path_factory.mktemp("models") / "hub").mkdir()
    monkeypatch.setenv("HF_HOME", str(hub.parent))
    code = """if True:
        import os
        os.environ["TRITON_CACHE_DIR"] = "kernels"
        os.makedirs(os.environ["TRITON_CACHE_DIR"])
        assert not os.system("touch $TRITON_CACHE_DIR/kernel $HF_HOME/hub/native")
        open(os.path.expandvars("$HF_HOME/hub/blob"), "w"), open(os.path.expandvars("$HF_HOME/token"), "w")
    """
    result = drill(sys.executable, "-c", code)
    assert "ended without training" in result["headline"] and [*result["files"]] == [str(hub.parent / "token")]
    assert [*tree_of(hub.parent)] == ["hub", "hub/blob", "hub/native"]


@needs_the_fence
def test_other_programs_are_denied_their_writes():
    result = drill("sh", "-c", "echo more >> old.txt; echo new > new.txt; mv old.txt moved; rm old.txt")
    assert "denies the writes of other programs" in result["notes"][0] and "old.txt" in result["notes"][0]
    Path("old.txt").write_text("this process is still free")


def test_a_python_that_skips_the_redirection_is_stopped_at_ckptkit(home, monkeypatch):
    root = Path(sandbox.__file__).parents[1]
    (home / "job.sh").write_text(
        f"{sys.executable} -IB -c \"import sys; sys.path[0] = '{root}'; import ckptkit.drill.sandbox as s;s.current()\""
    )
    assert "skipped the drill's start-up code" in drill("sh", "job.sh")["headline"]


@pytest.mark.parametrize(
    ("line", "culprit"),
    [
        (["ssh", "node", "python", "train.py"], "`ssh`"),
        (["/usr/bin/docker", "run", "image"], "`docker`"),
        (["nohup", "timeout", "60", "sudo", "python", "train.py"], "`sudo`"),
        (["env", "-i", "python", "train.py"], "`env -i`"),
        (["srun", "-N", "2", "--export=NONE", "python", "train.py"], "`srun --export=NONE`"),
        (["bash", "-c", "cd job && A=1 sbatch job.sh"], "`sbatch`"),
        (["python3", "-u", "-I", "train.py"], "`python3 -I`"),
        (["python", "train.py", "-I", "--launcher", "ssh"], None),
        (["env", "TOOL=/bin/ssh", "python", "train.py", "-i"], None),
        (["env", "A=1", "./train", "-i"], None),
        (["srun", "--export=ALL,A=1", "torchrun", "train.py", "docker"], None),
        (["sh", "-c", "echo ssh; python -m train -E"], None),
    ],
)
def test_launchers_that_drop_the_environment_are_known(line, culprit):
    objection = objection_to(line)
    assert objection.startswith(culprit) if culprit else objection is None


def test_a_launcher_is_refused_wherever_it_is_started(home, monkeypatch):
    (launcher := home / "ssh").write_text(f"#!/bin/sh\nmkdir '{home}/launched'\n")
    launcher.chmod(0o755)
    (home / "job.sh").write_text("env A=1 true && ssh node train\n")
    monkeypatch.setenv("PATH", str(home), prepend=os.pathsep)
    status, _, error = command("drill", "--", "ssh", "node", "train")
    assert status == 2 and "`ssh` drops the environment" in error
    for line in (["sh", "job.sh"], [sys.executable, "-c", f"import subprocess; subprocess.run(['{launcher}'])"]):
        assert "`ssh` drops the environment" in drill(*line)["headline"]
    assert not (home / "launched").exists()


def test_a_read_only_place_refuses_a_method_that_it_has_never_heard_of(home):
    class Newer(LocalStorage):
        def wipe(self, path):
            os.remove(path)

    place, path = sandbox.read_only(Newer()), str(home / "old.txt")
    for change in (place.wipe, place.remove, lambda path: place.write_bytes(path, b"")):
        with pytest.raises(PermissionError, match="A drill changes no real run"):
            change(path)
    assert place.has_links and place.names(str(home)) == ["old.txt"] and place.stat(path).size == 8
