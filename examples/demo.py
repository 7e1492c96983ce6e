"""A run is killed in a save, damaged, and loses its disk, and still ends bit for bit: `make demo`."""

import glob
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import ckptkit

TRAIN = [sys.executable, str(Path(__file__).with_name("train.py"))]
KILL_FROM_STEP = 250
LOSE_THE_DISK_FROM_STEP = 400


def say(text: str) -> None:
    print(f"\n== {text}", flush=True)


def kill_during_a_save(run: Path) -> Path | None:
    """The directory that was being written. None if its save ended before the signal came."""
    with subprocess.Popen([*TRAIN, run]) as training:
        while training.poll() is None:
            # Not Path.glob, which raises if a directory is pruned while it looks.
            for unfinished in map(run.joinpath, glob.glob("step-*/.*.tmp", root_dir=run)):
                if int(unfinished.parent.name.split("-")[1]) >= KILL_FROM_STEP:
                    training.kill()
                    training.wait()
                    return None if (unfinished.parent / "manifest.json").exists() else unfinished.parent
    raise SystemExit("the run ended before it could be caught in a save")


def kill_once_mirrored(run: Path, mirror: Path) -> None:
    with subprocess.Popen([*TRAIN, run, mirror]) as training:
        while training.poll() is None:
            if any(each.step >= LOSE_THE_DISK_FROM_STEP for each in ckptkit.CheckpointManager(mirror).checkpoints()):
                training.kill()
            time.sleep(0.02)


def flip_a_bit(path: Path) -> None:
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def main(root: Path) -> None:
    reference, run, mirror = root / "uninterrupted", root / "unlucky", root / "mirror"
    say("A run that nothing disturbs")
    subprocess.run([*TRAIN, reference], check=True)

    say("The same run again, with SIGKILL during a save")
    while (unfinished := kill_during_a_save(run)) is None:
        pass
    print(f"killed while it wrote {unfinished.name}")

    newest = Path(ckptkit.CheckpointManager(run).checkpoints()[-1].path)
    say(f"One bit flips in {newest.name}; ckptkit verify finds it")
    flip_a_bit(newest / "model.safetensors")
    print("exit status", subprocess.run([sys.executable, "-m", "ckptkit", "verify", run]).returncode, flush=True)

    say("The run resumes, now with a mirror, until its machine is lost")
    kill_once_mirrored(run, mirror)
    shutil.rmtree(run)

    say("The local directory is gone, and the same command resumes from the mirror")
    subprocess.run([*TRAIN, run, mirror], check=True)

    expected, actual = (ckptkit.CheckpointManager(directory).load() for directory in (reference, mirror))
    for name in ("model", "examples"):
        torch.testing.assert_close(actual[name], expected[name], rtol=0, atol=0)
    torch.testing.assert_close(actual["optimizer"]["state"], expected["optimizer"]["state"], rtol=0, atol=0)
    say("Weights and optimizer state equal the uninterrupted run's, bit for bit")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="ckptkit-demo-") as directory:
        main(Path(directory))
