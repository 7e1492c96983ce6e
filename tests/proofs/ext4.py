"""A small ext4 file system in an image file. A copy of the image is what a power cut would leave."""

import shutil
import subprocess
from contextlib import contextmanager


class NotAllowedError(Exception):
    pass


def make_image(path, megabytes):
    if not shutil.which("mkfs.ext4"):
        raise NotAllowedError("there is no mkfs.ext4")
    options = ["-q", "-b", "4096", "-m", "0", "-E", "lazy_itable_init=0,lazy_journal_init=0"]
    subprocess.run(["mkfs.ext4", *options, path, f"{megabytes}M"], check=True, stdout=subprocess.DEVNULL)
    return path


@contextmanager
def mounted(image):
    """The journal's own timer is slowed, so that it does not run while the image is being copied."""
    directory = image.with_suffix(".mount")
    directory.mkdir(exist_ok=True)
    mount = subprocess.run(["mount", "-o", "loop,commit=600", image, directory], capture_output=True, text=True)
    if mount.returncode:
        raise NotAllowedError(mount.stderr)
    try:
        yield directory
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


@contextmanager
def after_a_power_cut(image):
    copy = image.with_name(f"copy-of-{image.name}")
    shutil.copyfile(image, copy)
    try:
        with mounted(copy) as directory:
            yield directory
    finally:
        copy.unlink()
