import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ckptkit
from tests.support import command, damage, flip_bit, make_state, marked, run_python, tensor_range, tree_of, with_nan


def verify(*arguments):
    return command("verify", *arguments)


def test_a_line_for_each_checkpoint_and_what_a_resume_would_use(manager, run):
    manager.save(1, marked(1))
    manager.save(2, marked(2), weights_only=True)
    with pytest.warns(ckptkit.CheckpointWarning):
        manager.save(3, with_nan(3))
    assert verify(run)[0] == 0
    damage(manager.save(4, marked(4)))
    (run / "step-00000005").mkdir()
    (run / "step-00000005" / ".incomplete").touch()
    before = tree_of(run)
    code, output, _ = verify(run)
    lines = [line.split(maxsplit=2) for line in output.splitlines()]
    assert [line[1] for line in lines[:-1]] == ["ok", "ok", "ok", "damaged", "incomplete"]
    assert lines[1][2].startswith("weights only") and lines[2][2].endswith("has NaN")
    assert lines[3] == ["step-00000004", "damaged", "model.safetensors: checksum mismatch in tensor w"]
    assert output.endswith("A resume will use step 1 (step-00000001).\n")
    assert (code, tree_of(run)) == (1, before)


@pytest.mark.parametrize(
    ("file", "tensor"),
    [("model.safetensors", "1.running_var"), ("state.safetensors", "optimizer/model.3.bias/exp_avg")],
)
def test_the_very_tensor_is_named_among_the_many_in_its_block(manager, file, tensor):
    checkpoint = manager.save(1, make_state(steps=1))
    path = Path(checkpoint.path, file)
    flip_bit(path, tensor_range(path, tensor)[0])
    (problem,) = ckptkit.verify(checkpoint.path).items[0].problems
    assert (problem.file, problem.tensors) == (file, (tensor,))


def test_all_damage_is_listed(manager):
    checkpoint = manager.save(1, {"model": {name: torch.ones(3_000_000) for name in "abc"}})
    path = Path(checkpoint.path, "model.safetensors")
    for name in "ac":
        flip_bit(path, tensor_range(path, name)[1] - 1)
    flip_bit(Path(checkpoint.path, "state.safetensors"), 3000)
    os.remove(Path(checkpoint.path, "state.json"))
    assert list(map(str, ckptkit.verify(checkpoint.path).items[0].problems)) == [
        "model.safetensors: checksum mismatch in tensors a, c",
        "state.safetensors: checksum mismatch in the header",
        "state.json: the file is missing",
    ]


def test_quick_checks_sizes_only_and_says_so(manager, run):
    checkpoint = manager.save(1, marked(1))
    damage(checkpoint)
    code, output, _ = verify("--quick", run)
    assert code == 0 and "unchecked" in output and "sizes only" in output
    os.truncate(Path(checkpoint.path, "state.json"), 10)
    code, output, _ = verify("--quick", run)
    assert code == 1 and "state.json: cut short: 10 of" in output


def test_json(manager, run):
    manager.save(1, marked(1), metrics={"loss": float("nan")})
    damage(manager.save(2, marked(2)))
    code, output, _ = verify("--json", run)
    report = json.loads(output, parse_constant=pytest.fail)
    assert (code, report["ok"], report["quick"], report["resume_from"]["step"]) == (1, False, False, 1)
    assert report["items"][0]["checkpoint"]["metrics"] == {"loss": "nan"}
    assert report["items"][1]["problems"][0]["tensors"] == ["w"]


def test_a_torch_file(tmp_path):
    path = tmp_path / "model.pt"
    torch.save({"\x1b[31mred": torch.ones(1000)}, path)
    assert verify(path)[:2] == (0, "model.pt  ok\n")
    flip_bit(path, 3000)
    code, output, _ = verify(path)
    assert code == 1 and "tensor \\x1b[31mred" in output


def test_a_weights_file_is_held_to_its_checkpoints_checksums(manager):
    checkpoint = manager.save(1, marked(1))
    damage(checkpoint)
    assert verify(Path(checkpoint.path, "model.safetensors"))[0] == 1


def test_exit_2_when_it_could_not_check(tmp_path):
    (tmp_path / "notes.txt").touch()
    for path, cause in ((tmp_path / "nowhere", "No such file"), (tmp_path, "no checkpoint")):
        code, output, error = verify(path)
        assert (code, output, error.count("\n")) == (2, "", 1) and cause in error
        assert json.loads(verify("--json", path)[1])["ok"] is False
    (tmp_path / "step-00000001").mkdir()
    (tmp_path / "step-00000001" / ".incomplete").touch()
    assert verify(tmp_path)[0] == 2


def test_the_real_command_runs_without_torch(manager, run):
    manager.save(1, marked(1))
    ckptkit.save(marked(1), run / "model.pt")
    code = """
        import sys
        sys.modules.update(torch=None, numpy=None)
        from ckptkit.cli import main
        main(sys.argv[1:])
    """
    assert "resume will use step 1" in run_python(code, "verify", run)
    assert "full" in run_python(code, "ls", run) and "keep" in run_python(code, "prune", run, "--last=1", "--dry-run")
    assert all("float32 [4]" in run_python(code, "inspect", path) for path in (run, run / "model.pt"))
    assert "model.pt  ok" in run_python(code, "verify", run / "model.pt")
    for line in ([Path(sys.executable).with_name("ckptkit")], [sys.executable, "-m", "ckptkit"]):
        assert ckptkit.__version__ in subprocess.check_output([*line, "--version"], text=True)
