"""The layout of a drill's scratch directory, and how a process stops the drill."""

import os
import time
from contextlib import suppress

VARIABLE = "CKPTKIT_DRILL_SCRATCH"
CHANGES = "new"

COMPILER_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH")
"""Variables that must name a real directory, since compilers write there natively."""

_SECONDS_TO_AWAIT_THE_END = 60


class Scratch:
    def __init__(self, path: str) -> None:
        self.path = path
        self.changes = os.path.join(path, CHANGES)
        """All that the script has written. A resume starts with a copy of it from halfway."""
        self.files = os.path.join(self.changes, "files")
        self.temporary = os.path.join(self.changes, "tmp")
        """The script's TMPDIR. It starts with a link to each entry of the real one."""
        self.caches = os.path.join(path, "caches")
        self.shared_caches = os.path.join(path, "shared-caches.txt")
        """A list of the real directories that the script may write to, one on each line."""
        self.stopped = os.path.join(path, "stopped.txt")

    def stop(self, problem: str) -> None:
        """Tell the drill why the script cannot go on, and wait to be killed. The script could catch an exception."""
        with suppress(FileExistsError), open(self.stopped, "xb") as file:
            file.write(os.fsencode(problem))
        with suppress(BaseException):
            time.sleep(_SECONDS_TO_AWAIT_THE_END)
        os._exit(1)
