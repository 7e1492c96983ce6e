"""The examples and the package itself."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

import ckptkit
from tests.support import ROOT


def output_of(*command, **options):
    result = subprocess.run(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
    assert result.returncode == 0, result.stdout
    return result.stdout


@pytest.mark.examples
def test_the_demo():
    output = output_of(sys.executable, ROOT / "examples" / "demo.py")
    for expected in ("incomplete", "mismatch in tensor 4.weight", "exit status 1", "resuming after", "bit for bit"):
        assert expected in output
    assert "resuming after" in output.partition("The local directory is gone")[2]


@pytest.mark.examples
def test_the_slurm_script_requeues_a_job_that_saved_for_the_signal(tmp_path, run):
    for name, line in (("srun", 'echo $$; exec "$@"'), ("scontrol", 'echo scontrol "$@"')):
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    path = os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable), os.environ["PATH"]])
    options = {"env": os.environ | {"PATH": path, "SLURM_JOB_ID": "7"}, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["bash", "examples/requeue.sbatch", run], cwd=ROOT, **options) as job:
        task, _, first_report = (job.stdout.readline() for _ in range(3))
        os.kill(int(task), signal.SIGUSR1)
        assert first_report.startswith("step 50") and job.stdout.read().endswith("scontrol requeue 7\n")
    assert job.returncode == 128 + signal.SIGUSR1 and 50 <= ckptkit.verify(run).resume_from.step < 600


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_the_package_installs(tmp_path, source):
    project, target = tmp_path / "project", tmp_path / "installed"
    shutil.copytree(ROOT / "ckptkit", project / "ckptkit", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        output_of(sys.executable, "-m", "build", "--no-isolation", project)
        (requirement,) = project.glob("dist/*.whl")
    else:
        for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "copy"]):
            output_of("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments, cwd=project)
        requirement = f"git+{project.as_uri()}"
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--target", target]
    output_of(sys.executable, "-m", "pip", "install", *options, requirement)
    assert (target / "ckptkit" / "py.typed").exists() and (target / "bin" / "ckptkit").exists()
    code = "import ckptkit as c; c.CheckpointManager('run').save(1, {}); print(c.__file__, c.verify('run').ok)"
    assert output_of(sys.executable, "-c", code, cwd=target).split() == [
        str(target / "ckptkit" / "__init__.py"),
        "True",
    ]
