"""The scratch directory from outside: the environment that leads a command into it, and what the command changed."""

import getpass
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ckptkit.drill import sandbox
from ckptkit.drill.inside import launchers, overlay
from ckptkit.drill.inside.scratch import COMPILER_CACHES, VARIABLE, Scratch
from ckptkit.drill.startup import __path__ as startup_folders

_INDUCTOR = "torchinductor_"
"""With the user's name, a folder in TMPDIR where torch.compile keeps large headers, wherever its cache is."""
_MODEL_ENDINGS = (".pt", ".pth", ".ckpt", ".safetensors")
_LONGEST_TMPDIR = 64
"""A socket's path has about 100 bytes, and multiprocessing needs 32 of them."""


@dataclass(frozen=True)
class Stage:
    scratch: Scratch
    environment: dict[str, str]
    writable: list[str]
    """The directories in which the command changes files for real."""

    def folder(self, name: str) -> Path:
        return Path(self.scratch.path, name)

    def changes(self) -> dict[str, str]:
        """Whether each path or URL that the command changed was "written" or "removed"."""
        urls = sandbox.urls_saved(Path(self.scratch.changes))
        return dict(overlay.changes_in(self.scratch)) | dict.fromkeys(urls, "written")

    def models_saved_since(self, copy: Path) -> set[str]:
        """The files of weights that the command has written since this copy of its files was made."""
        saved = set()
        for file in Path(self.scratch.files).rglob("*"):
            if file.suffix in _MODEL_ENDINGS and file.parent.name != overlay.NOTES and file.is_file():
                earlier = copy / file.relative_to(self.scratch.changes)
                if not earlier.exists() or earlier.stat().st_mtime_ns != file.stat().st_mtime_ns:
                    saved.add(overlay.path_in_view(self.scratch, str(file)))
        return saved

    def go_back_to(self, copy: Path) -> None:
        """Make the script's files what they were when this copy was made."""
        discarded = Path(tempfile.mkdtemp(dir=self.scratch.path))
        os.rename(self.scratch.changes, discarded / "changes")
        shutil.rmtree(discarded, ignore_errors=True)  # what is read-only goes with the scratch directory
        sandbox.copy_files(copy, Path(self.scratch.changes))


@contextmanager
def new_stage() -> Iterator[Stage]:
    with ExitStack() as cleanup:
        scratch = Scratch(os.path.realpath(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ckptkit-drill-"))))
        os.makedirs(scratch.files)
        shared = _download_caches()
        Path(scratch.shared_caches).write_bytes(os.fsencode("\n".join(shared)))
        environment = {
            **os.environ,
            **{name: os.path.join(scratch.caches, name) for name in (*COMPILER_CACHES, "HF_XET_CACHE")},
            **({} if _hugging_face_home().exists() else {"HF_HOME": os.path.join(scratch.caches, "HF_HOME")}),
            VARIABLE: scratch.path,
            "TMPDIR": _temporary_directory(scratch, cleanup),
            "PATH": _before(_launchers_stand_ins(scratch), "PATH", os.pathsep),
            "PYTHONPATH": _before(startup_folders[0], "PYTHONPATH", os.pathsep),
            "PYTHONWARNINGS": _before("ignore::ckptkit.drill.startup.sitecustomize.NeverRaised", "PYTHONWARNINGS", ","),
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONUNBUFFERED": "1",
            "WANDB_MODE": "disabled",  # its service is no Python program, and would add to the real run's charts
        }
        yield Stage(scratch, environment, [scratch.path, *shared])


def _before(value: str, variable: str, separator: str) -> str:
    return separator.join(filter(None, (value, os.environ.get(variable))))


def _temporary_directory(scratch: Scratch, cleanup: ExitStack) -> str:
    """Make the script's TMPDIR. It shows what the real one holds, since jobs stage their data there."""
    os.mkdir(scratch.temporary)
    if os.name == "nt":  # a link needs a privilege there
        return scratch.temporary
    for each in Path(scratch.path).parent.iterdir():
        if not each.name.startswith(("ckptkit-drill-", _INDUCTOR)):
            Path(scratch.temporary, each.name).symlink_to(each)
    os.makedirs(headers := os.path.join(scratch.caches, _INDUCTOR))
    with suppress(KeyError, OSError):  # for a user without a name, they are copied at halfway with the other files
        Path(scratch.temporary, _INDUCTOR + getpass.getuser()).symlink_to(headers)
    if len(os.fsencode(scratch.temporary)) <= _LONGEST_TMPDIR or not os.access("/tmp", os.W_OK):
        return scratch.temporary
    short = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ckptkit-drill-", dir="/tmp")), "tmp")
    short.symlink_to(scratch.temporary)
    return str(short)


def _hugging_face_home() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    return Path(os.environ.get("HF_HOME", default)).expanduser()


def _download_caches() -> list[str]:
    """Hugging Face's caches. Native code fills and reads them, and they are too large to fill again for a drill."""
    home, here = _hugging_face_home(), Path.cwd()
    named = (os.environ.get(f"HF_{name.upper()}_CACHE", home / name) for name in ("hub", "datasets"))
    folders = (Path(each).expanduser().resolve() for each in named)
    return [str(each) for each in folders if each.is_dir() and not here.is_relative_to(each)]


def _launchers_stand_ins(scratch: Scratch) -> str:
    """Make a folder for PATH, with a program for each launcher that stops the drill if a shell script misuses it."""
    (folder := Path(scratch.path, "bin")).mkdir()
    for name in launchers.LAUNCHERS if os.name != "nt" else ():
        if program := shutil.which(name):
            ask = shlex.join([sys.executable, "-I", "-S", launchers.__file__, name])
            (folder / name).write_text(
                f'#!/bin/sh\nproblem=$({ask} "$@") && exec {shlex.quote(os.path.abspath(program))} "$@"\n'
                f'printf %s "${{problem:-{name} could not be checked}}" > {shlex.quote(scratch.stopped)}\n'
                "exec sleep 60\n"
            )
            (folder / name).chmod(0o755)
    return str(folder)
