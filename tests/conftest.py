import contextlib
import functools
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import fsspec
import pytest
import torch
from hypothesis import HealthCheck, settings

import ckptkit
from ckptkit.storage.s3 import S3Storage
from tests import mounts, poison, s3_server  # noqa: F401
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

# On Windows, the files that are collected: those that import there, and test one process.
ON_WINDOWS = re.compile(
    "backends|background|damage|dropin|faults|formats|histories|loader|manager|matching|neighbours|retention"
    "|changes|diff|extras|holdings|instances|warm_starts|training_state|values|verify|verify_others|weights|windows"
)
# And the tests among them that are skipped, by what they need. A pattern matches a test's name or a fixture's.
NOT_ON_WINDOWS = {
    "POSIX users or mounts": "unprivileged|small_disk",
    "fork or POSIX signals": "script_that_just_ends|real_ctrl_c|dead_writers_temporary|lock_dies_with|child_forked",
    "several processes": "background_of_ranks|after_any_batch|on_the_workers|workers_own|running_cycle|torchdatas"
    "|sharding_makes_no_difference|sharded_model_reads",
    "calls that Windows lacks": "real_limit_on_memory|a_pipe_is|tree_is_walked|group_of_one|order_of_writes"
    "|direct I/O refused|short transfers",
    "POSIX modes or links": "umask_holds|follows_a_link|only_ckptkits_own_files",
    "POSIX names, messages or $HOME": "any_name|any_directory_name|one_log_line|exit_2_when",
    "to delete a directory that is in use": "directory_that_was_deleted",
    "transformers": "hugging_face_config",
    "an installed command": "real_command_runs",
    "a newer safetensors than Wine 8 loads": r"round_trip\[(dtypes|lazy conj)|any_state_round_trips",
}


def pytest_addoption(parser):
    parser.addoption("--minio", metavar="PATH", help="the MinIO program, for the tests on S3")
    parser.addoption("--mounts", metavar="FOLDER", help="run the tests on FUSE mounts, with mfusepy from this folder")
    parser.addoption("--torture", action="store_true", help="the long form of the proofs")


def pytest_configure(config):
    config.addinivalue_line("markers", "mount: needs FUSE mounts, which `make test-mounts` provides")


def pytest_ignore_collect(collection_path):
    if subject := re.fullmatch(r"test_(.*)\.py", collection_path.name):
        is_left_out = not ON_WINDOWS.fullmatch(subject[1]) if sys.platform == "win32" else subject[1] == "windows"
        return is_left_out or None
    return None


def pytest_collection_modifyitems(items):
    for reason, pattern in NOT_ON_WINDOWS.items() if sys.platform == "win32" else ():
        for item in items:
            if re.search(pattern, item.name) or re.search(pattern, " ".join(item.fixturenames)):
                item.add_marker(pytest.mark.skip(f"needs {reason}"))
    if torch.__version__ < "2.7":
        needing_more = re.compile(
            "fsdp|hsdp|torchrun_job|many_ranks|thinned_shards|reads_only_the_blocks|outside_a_mesh|across_layouts|each_rank_uploads"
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
    import botocore.session

    with s3_server.running(program, tmp_path_factory.mktemp("minio")) as port, pytest.MonkeyPatch.context() as patch:
        # Each manager has a client of its own, and parsing S3's description for each takes half of the tests' time.
        patch.setattr(botocore.session, "create_loader", functools.cache(botocore.session.create_loader))
        yield port


@pytest.fixture
def bucket(minio):
    place = Place(f"s3://{uuid.uuid4().hex}", s3_server.options(minio))
    place.fs.mkdir(place.root)
    return place


@pytest.fixture
def one_s3_client(monkeypatch):
    """For tests that make thousands of managers on one bucket. Making a client for each would take half of the time."""
    connect, drivers = S3Storage._connect, {}

    def connect_once(storage):
        key = os.getpid(), repr(storage._options)
        return drivers[key] if key in drivers else drivers.setdefault(key, connect(storage))

    monkeypatch.setattr(S3Storage, "_connect", connect_once)


@pytest.fixture
def proxy(minio):
    with FaultyProxy(minio) as proxy:
        yield proxy


@pytest.fixture(scope="session")
def mounted(request, tmp_path_factory):
    """Gives the mount point of a kind of FUSE file system, which it mounts at the first call."""
    library = request.config.getoption("--mounts")
    if library is None:
        pytest.skip("no mounts: run `make test-mounts`")
    stack = contextlib.ExitStack()

    def s3fs(root):
        port = request.getfixturevalue("minio")
        request.addfinalizer(stack.close)  # before the server stops
        fsspec.filesystem("s3", **s3_server.options(port)).mkdir("mounted")
        return mounts.s3fs(root, port, "mounted")

    kinds = {
        "rclone": mounts.rclone,
        "rclone-cache": lambda root: mounts.rclone(root, "--vfs-cache-mode=writes"),
        "s3fs": s3fs,
        "exfat": mounts.exfat,
        "like-mountpoint": lambda root: mounts.like_mountpoint(root, library, "--allow-delete"),
        "like-mountpoint-without-delete": lambda root: mounts.like_mountpoint(root, library),
    }
    with stack:
        yield functools.cache(lambda kind: stack.enter_context(kinds[kind](tmp_path_factory.mktemp(kind))))


@pytest.fixture
def make_place(request, tmp_path):
    def make(kind):
        if kind == "s3":
            return request.getfixturevalue("bucket")
        if kind in ("disk", "memory"):
            return Place(str(tmp_path) if kind == "disk" else "memory://tests", kind=kind)
        return Place(tempfile.mkdtemp(dir=request.getfixturevalue("mounted")(kind)), kind=kind)

    yield make
    fsspec.filesystem("memory").store.clear()


@pytest.fixture(params=["disk", "memory", pytest.param("s3", marks=pytest.mark.s3)])
def place(request, make_place):
    """Every backend in turn."""
    return make_place(request.param)


@pytest.fixture
def uploads_take_no_time(monkeypatch):
    """For tests of the rules alone. On a mount that uploads late, more checkpoints would stay for half an hour."""
    monkeypatch.setattr("ckptkit.storage.local._SECONDS_TO_UPLOAD", 0.0)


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


@pytest.fixture(scope="session")
def launch():
    """Runs a framework's job on some ranks. They are forked from one process that has paid for the imports."""
    from tests import framework_jobs, ranks

    with ProcessPoolExecutor(1, ranks.fork_server(), framework_jobs.import_frameworks) as pool:
        yield lambda *arguments: pool.submit(framework_jobs.launch, *arguments).result()
