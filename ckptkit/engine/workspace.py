"""The local folder in which another tool writes or reads its files, the same for all ranks that share a disk."""

import os
import socket
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass

from ckptkit.errors import CheckpointError
from ckptkit.ranks import Collective, visibility
from ckptkit.run.directory import Run
from ckptkit.run.formats import tool_paths
from ckptkit.run.formats.manifest import is_inside
from ckptkit.storage import scratch
from ckptkit.storage.scratch import ScratchFolder


@dataclass
class Workspace:
    """One rank's view of a scratch folder, which has a subfolder for each entry."""

    path: str
    is_in_run: bool
    """Whether it lies in the run's directory, where all ranks of that disk see it. If not, it lies in TMPDIR."""
    made_here: ScratchFolder | None
    """Only the one rank of each disk that made the folder has it."""
    step: int
    speaks_for_host: bool = True
    """Whether this rank looks at the folder for its machine, which may see files there that others do not see yet."""

    def folder_of(self, entry: str) -> str:
        # Trainer can be told where to make its folder, but not what to call it.
        name = f"checkpoint-{self.step}" if entry == tool_paths.TRAINER else entry
        return os.path.join(self.path, *tool_paths.folder_of(name).split("/"))

    def path_of(self, entry: str, stored_path: str) -> str:
        """Where a file of a checkpoint lies under the name that the tool gave it."""
        parts = tool_paths.original_parts(stored_path)
        if sys.platform == "win32" and (not is_inside("/".join(parts)) or any(":" in part for part in parts)):
            raise CheckpointError(f"the checkpoint has the file {stored_path}, whose name Windows does not allow")
        return os.path.join(self.folder_of(entry), *parts)

    def remove(self) -> None:
        if self.made_here is not None:
            self.made_here.remove()


def open_workspace(call: Collective, run: Run, step: int, entries: list[str], size: int = 0) -> Workspace:
    """Make the folder on every rank: in the run's directory if that is a disk with room for `size`, or else in TMPDIR.

    A failure of the call removes it.
    """
    call.require_same("the entries that are Files", call.gather(entries))
    name = call.broadcast(scratch.new_name())
    made = _make_in_run(run, name, size) if call.owns_disk else None
    if made is not None:
        call.on_failure(made.remove)
    is_in_run = not call.on_any_rank(call.owns_disk and made is None)
    path = os.path.join(run.path if is_in_run else tempfile.gettempdir(), name)
    if not is_in_run:
        if made is not None:  # another node's disk cannot take it
            made.remove()
            made = None
        with suppress(FileExistsError):  # another rank on this disk was first
            made = ScratchFolder(path, is_private=True)
            call.on_failure(made.remove)
            scratch.sweep(tempfile.gettempdir())
    workspace = Workspace(path, is_in_run, made, step)
    for entry in entries if made else ():
        os.makedirs(workspace.folder_of(entry))

    reports = call.gather([socket.gethostname(), path, made is not None])
    makers_first = sorted(range(len(reports)), key=lambda rank: not reports[rank][2])
    speakers = {tuple(reports[rank][:2]): rank for rank in reversed(makers_first)}
    is_speaker = call.scatter([speakers[tuple(report[:2])] == rank for rank, report in enumerate(reports)])
    workspace.speaks_for_host = is_speaker or made is not None

    def is_visible() -> bool:
        os.listdir(os.path.dirname(path))  # listing refreshes a client's cached absence
        return all(os.path.isdir(workspace.folder_of(entry)) for entry in entries)

    if made is None and not visibility.eventually(call, is_visible):
        raise CheckpointError(visibility.not_shared(call, run))
    return workspace


def _make_in_run(run: Run, name: str, size: int) -> ScratchFolder | None:
    """None where the directory is a store, a mounted bucket, read-only, full or without locks."""
    storage = run.storage
    if storage.has_local_paths:
        with suppress(OSError):
            storage.make_dir(run.path)
            if storage.locks_reach_everyone(run.path):
                scratch.sweep(run.path)
                if (free := storage.free_space(run.path)) is None or free >= size:
                    made = ScratchFolder(os.path.join(run.path, name), is_private=False)
                    if made.is_locked:
                        return made
                    made.remove()  # after a kill, nobody could tell that it is a leftover
    return None
