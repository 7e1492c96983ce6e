"""Real FUSE mounts over local files and a local MinIO. Each function mounts at `root / "mount"` for one block."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from tests import s3_server
from tests.support import ROOT

REAL = ["rclone", "rclone-cache", "s3fs", "exfat"]
MARKS = [pytest.mark.mount, pytest.mark.filterwarnings("ignore:saves to .* run in the foreground")]


@contextmanager
def serving(root, command, **settings):
    """Run a FUSE program in the foreground, so that it is our child and ends with the block."""
    point = root / "mount"
    point.mkdir()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("AWS", "RCLONE"))}
    environment |= {"HOME": str(root), **settings}
    with (
        open(root / "log", "w") as log,
        subprocess.Popen([*command, point], cwd=ROOT, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            deadline = time.monotonic() + 60
            while not os.path.ismount(point):
                assert server.poll() is None and time.monotonic() < deadline, (root / "log").read_text()
                time.sleep(0.05)
            yield point
        finally:
            subprocess.run(["fusermount3", "-u", "-z", point], capture_output=True)
            server.kill()


def rclone(root, *options):
    (root / "files").mkdir()
    return serving(root, ["rclone", "mount", "--cache-dir", root / "cache", *options, root / "files"])


def s3fs(root, port, bucket):
    options = f"url=http://127.0.0.1:{port},use_path_request_style"
    keys = {"AWSACCESSKEYID": s3_server.KEY, "AWSSECRETACCESSKEY": s3_server.SECRET, "no_proxy": "127.0.0.1"}
    return serving(root, ["s3fs", "-f", "-o", options, bucket], **keys)


@contextmanager
def exfat(root):
    with open(root / "image", "wb") as image:
        image.truncate(2 << 30)
    subprocess.run(["mkfs.exfat", image.name], check=True, capture_output=True)
    loop = subprocess.run(["losetup", "--find", "--show", image.name], capture_output=True, text=True)
    if loop.returncode:
        pytest.skip("loop devices are not allowed here")
    try:
        with serving(root, ["mount.exfat-fuse", "-d", loop.stdout.strip()]) as point:  # -d is its only foreground mode
            yield point
    finally:
        subprocess.run(["losetup", "--detach", loop.stdout.strip()], check=True)


def like_mountpoint(root, library, *options):
    """`library` is the folder that holds mfusepy."""
    command = [sys.executable, ROOT / "tests" / "bucket_file_system.py", *options]
    return serving(root, command, PYTHONPATH=os.path.abspath(library), FUSE_LIBRARY_NAME="fuse3")
