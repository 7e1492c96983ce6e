import contextlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path

import fsspec
import pytest
import torch
from hypothesis import HealthCheck, settings

import ckptkit
from tests import s3_server
from tests.places import Place
from tests.proxy import FaultyProxy

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"  # for child processes, whose threads would spin on cores that other tests hold
# A shell's background job inherits an ignored SIGINT, and the tests press Ctrl-C for real.
signal.signal(signal.SIGINT, signal.default_int_handler)

NOBODY = 65534


def pytest_addoption(parser):
    parser.addoption("--minio", metavar="PATH", help="the MinIO program, for the tests on S3")
    parser.addoption("--torture", action="store_true", help="the long form of the proofs")


def pytest_collection_modifyitems(items):
    if torch.__version__ < "2.7":
        needing_more = re.compile(
            "fsdp|hsdp|torchrun_job|many_ranks|thinned_shards|reads_only_the_blocks|outside_a_mesh"
        )
        for item in filter(lambda item: needing_more.search(item.name), items):
            item.add_marker(pytest.mark.skip("this torch cannot train FSDP2 on the CPU, or cut a DTensor locally"))


def pytest_terminal_summary(terminalreporter):
    counts = {}
    for report in terminalreporter.stats.get("passed", ()):
        for name, count in report.user_properties:
            counts[name] = counts.get(name, 0) + count
    for name, count in sorted(counts.items()):
        terminalreporter.write_line(f"{count:>9,} {name}")


@pytest.fixture(scope="session")
def torture(request):
    return request.config.getoption("--torture")


@pytest.fixture
def tally(request):
    """Counts the cases that a test went through, for the summary."""
    return lambda name, count: request.node.user_properties.append((name, count))


@pytest.fixture(scope="session")
def minio(request, tmp_path_factory):
    """The port of a real S3 server."""
    program = request.config.getoption("--minio")
    if program is None:
        pytest.skip("no S3 server: run `make test-s3`")
    with s3_server.running(program, tmp_path_factory.mktemp("minio")) as port:
        yield port


@pytest.fixture
def bucket(minio):
    place = Place(f"s3://{uuid.uuid4().hex}", s3_server.options(minio))
    place.fs.mkdir(place.root)
    return place


@pytest.fixture
def proxy(minio):
    with FaultyProxy(minio) as proxy:
        yield proxy


@pytest.fixture
def make_place(request, tmp_path):
    roots = {"disk": str(tmp_path), "memory": "memory://tests"}
    yield lambda kind: request.getfixturevalue("bucket") if kind == "s3" else Place(roots[kind])
    fsspec.filesystem("memory").store.clear()


@pytest.fixture(params=["disk", "memory", pytest.param("s3", marks=pytest.mark.s3)])
def place(request, make_place):
    """Every backend in turn."""
    return make_place(request.param)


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
