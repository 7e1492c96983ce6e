"""Makes random calls on the files below each directory that it is given, and prints all that it sees."""

import io
import os
import random
import shutil
import stat
import sys
from pathlib import Path

NAMES = ("a", "b", "c", "d", "link")


def plant(directory):
    for name in ("a", "c/a", "c/b", "c/c/a", "d/b"):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(f"real {name}")
    (directory / "link").symlink_to("c")
    (directory / "d/link").symlink_to("b")


def write(path, mode, text):
    with open(path, mode) as file:
        return file.write(text), file.name


def write_raw(path):
    with io.FileIO(path, "a") as file:
        return file.write(b"raw")


def survey(path):
    for entry in sorted(os.scandir(path), key=lambda each: each.name):
        mode = entry.stat(follow_symlinks=False).st_mode
        yield (
            entry.path,
            os.path.isdir(entry),
            entry.is_file(follow_symlinks=False),
            stat.S_IFMT(mode),
            mode & stat.S_IXUSR,
        )
        if entry.is_symlink():
            yield os.readlink(entry)
        elif entry.is_dir():
            yield from survey(entry.path)
        else:
            yield Path(entry).read_text()


def visit(path):
    before = os.getcwd()
    os.chdir(path)
    try:
        return os.path.relpath(os.getcwd(), before), write("b", "a", "inside"), sorted(os.listdir())
    finally:
        os.chdir(before)


CALLS = {
    "write": lambda a, b: write(a, "w", b),
    "append": lambda a, b: write(a, "a", b),
    "edit": lambda a, b: write(a, "r+", "!"),
    "create": lambda a, b: write(a, "x", b),
    "raw": lambda a, b: write_raw(a),
    "truncate": lambda a, b: os.truncate(a, 2),
    "chmod": lambda a, b: os.chmod(a, 0o755),
    "touch": lambda a, b: Path(a).touch(),
    "remove": lambda a, b: os.remove(os.fsencode(a)),
    "rmdir": lambda a, b: os.rmdir(a),
    "mkdir": lambda a, b: os.mkdir(a),
    "makedirs": lambda a, b: Path(a).mkdir(parents=True, exist_ok=True),
    "rename": lambda a, b: os.rename(a, b),
    "replace": lambda a, b: str(Path(a).replace(b)),
    "copy": lambda a, b: shutil.copy2(a, b),
    "rmtree": lambda a, b: shutil.rmtree(a),
    "symlink": lambda a, b: os.symlink(os.path.basename(a), b),
    "visit": lambda a, b: visit(a),
    "glob": lambda a, b: sorted(map(str, Path().glob("*/*"))),
}

if __name__ == "__main__":
    for seed, directory in enumerate(sys.argv[1:]):
        os.chdir(directory)
        chance = random.Random(seed)
        for _ in range(40):
            name = chance.choice(list(CALLS))
            paths = ["/".join(chance.choices(NAMES, k=chance.choice((1, 1, 2, 2, 3)))) for _ in range(2)]
            try:
                result = CALLS[name](*paths)
            except OSError as error:
                # A rename that is wrong in two ways may name either.
                result = "refused" if name in ("rename", "replace") else (type(error).__name__, error.filename)
            print(seed, name, paths, result, list(survey(".")))
