import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import ckptkit

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
torch.set_num_threads(1)

NOBODY = 65534


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def manager(run):
    with ckptkit.CheckpointManager(run, keep=None) as manager:
        yield manager


@pytest.fixture
def shared_dir():
    """Unlike tmp_path, every user may enter it."""
    path = Path(tempfile.mkdtemp())
    path.chmod(0o777)
    yield path
    for directory, _, _ in os.walk(path):
        for child in Path(directory).iterdir():
            child.chmod(0o700)
    shutil.rmtree(path)


@pytest.fixture
def unprivileged():
    """A context in which permissions apply, even if the tests run as root."""

    @contextlib.contextmanager
    def context():
        is_root = os.geteuid() == 0
        if is_root:
            os.seteuid(NOBODY)
        try:
            yield
        finally:
            if is_root:
                os.seteuid(0)

    return context


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 24 MiB."""
    path = tmp_path / "disk"
    path.mkdir()
    mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", path], capture_output=True)
    if mount.returncode:
        pytest.skip("mounting a tmpfs is not allowed here")
    yield path
    subprocess.run(["umount", "--lazy", path], check=True)
