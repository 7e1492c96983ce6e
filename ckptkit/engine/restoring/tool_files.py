"""Giving another tool its files back. It gets a checked copy, so it sees no damage and can do none."""

import os
import socket
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from ckptkit.engine.restoring.together import Attempt
from ckptkit.engine.workspace import Workspace, open_workspace
from ckptkit.errors import CheckpointError
from ckptkit.ranks import Collective, visibility
from ckptkit.run.contents import Contents
from ckptkit.run.directory import Run
from ckptkit.run.formats import tool_paths
from ckptkit.run.formats.manifest import FileRecord
from ckptkit.state import rng
from ckptkit.state.files import LentFolder, loaders_in
from ckptkit.state.plan import Plan, Stage
from ckptkit.storage import system
from ckptkit.storage.files import naming
from ckptkit.storage.parallel import for_each
from ckptkit.storage.progress import Meter

_CREATE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | getattr(os, "O_BINARY", 0)


def plan_loads(
    plan: Plan,
    attempt: Attempt,
    contents: Contents,
    state: Mapping[str, Any],
    home: Run,
    meter: Meter,
    opened: ExitStack,
) -> None:
    """Check and copy the files that the state's tools will load, on every rank. The copy lasts as long as `opened`."""
    call, record = attempt.call, contents.record
    if not record.tool_entries:
        return
    loaders = {entry: load for entry, load in loaders_in(state).items() if entry in record.tool_entries}
    files = [file for file in record.files if file.entry in loaders]
    if call.size == 1:  # one process vouches for the whole checkpoint
        for file in record.files:
            if file.entry is not None and file.entry not in loaders:
                _read(contents, file, lambda offset, block: None, meter)
    if not call.on_any_rank(bool(loaders)):
        return
    framework = next(filter(loaders.__contains__, tool_paths.FRAMEWORKS), None)
    if framework is not None and _is_intact_in_place(attempt, contents, files, home, meter):
        plan.add(Stage.FILES, (framework,), partial(loaders[framework], LentFolder(record.path)))
        return
    workspace = open_workspace(call, home, record.manifest.step, list(loaders), sum(file.size for file in files))
    removal = opened.enter_context(ExitStack())
    removal.callback(workspace.remove)

    def lend(entry: str) -> None:
        folder = LentFolder(workspace.folder_of(entry))
        folder.release = removal.pop_all().close
        loaders[entry](folder)

    def fetch() -> None:
        for entry in loaders if workspace.made_here else ():
            for path in record.manifest.tool_entries[entry]:
                os.makedirs(workspace.path_of(entry, path), exist_ok=True)
        for file in _share_of(files, workspace, call):
            _fetch(contents, file, workspace.path_of(str(file.entry), file.name), meter)

    def is_complete() -> bool:
        paths = {workspace.path_of(str(file.entry), file.name): file.size for file in files}
        for folder in {os.path.dirname(path) for path in paths}:
            os.listdir(folder)  # listing refreshes a client's cached absence
        return all(os.path.getsize(path) == size for path, size in paths.items())

    attempt.on_every_rank(fetch)
    if workspace.speaks_for_host and not visibility.eventually(call, is_complete):
        raise CheckpointError(visibility.not_shared(call, home))
    for entry, load in loaders.items():
        hand_over = partial(lend, entry) if entry == framework else partial(_load, load, workspace.folder_of(entry))
        plan.add(Stage.FILES, (entry,), hand_over)


def read_whole(contents: Contents, entries: Collection[str] | None, meter: Meter) -> dict[str, dict[str, bytes]]:
    """For those of the entries that other tools wrote, or for all such: each file's bytes, by its path."""
    found: dict[str, dict[str, bytes]] = {}
    for file in contents.record.files:
        if file.entry is not None and (entries is None or file.entry in entries):
            path = "/".join(tool_paths.original_parts(file.name))
            found.setdefault(file.entry, {})[path] = _bytes_of(contents, file, meter)
    return found


def _is_intact_in_place(attempt: Attempt, contents: Contents, files: list[FileRecord], home: Run, meter: Meter) -> bool:
    """On every rank: whether a framework can read its files where they lie. One rank of each machine checks them."""
    call, record = attempt.call, contents.record

    def is_there(file: FileRecord) -> bool:
        return "%" not in file.name and os.path.isfile(record.path_of(file))

    if call.on_any_rank(
        not (record.storage is home.storage and home.storage.has_local_paths and all(map(is_there, files)))
    ):
        return False
    disks = [tuple(each) for each in call.gather([socket.gethostname(), call.disks.owner_of[call.rank], record.path])]
    first = {disk: rank for rank, disk in reversed(list(enumerate(disks)))}
    checks = call.scatter([first[disk] == rank for rank, disk in enumerate(disks)])

    def check() -> None:
        for file in files if checks else ():
            _read(contents, file, lambda offset, block: None, meter)

    attempt.on_every_rank(check)
    return not call.on_any_rank(any(file.name in contents.made_good for file in files))


def _bytes_of(contents: Contents, file: FileRecord, meter: Meter) -> bytes:
    blocks: dict[int, bytes] = {}
    _read(contents, file, lambda offset, block: blocks.update({offset: bytes(block)}), meter)
    return b"".join(blocks[offset] for offset in sorted(blocks))


def _share_of(files: list[FileRecord], workspace: Workspace, call: Collective) -> list[FileRecord]:
    if workspace.is_in_run:
        ranks = call.disks.beside(call.rank)
        return sorted(files, key=lambda file: -file.size)[ranks.index(call.rank) :: len(ranks)]
    return files if workspace.made_here else []


def _fetch(contents: Contents, file: FileRecord, path: str, meter: Meter) -> None:
    def write(offset: int, block: memoryview) -> None:
        with naming(path):
            while block:
                count = system.write_at(fd, block, offset)
                block, offset = block[count:], offset + count

    os.makedirs(os.path.dirname(path), exist_ok=True)
    fd = os.open(path, _CREATE, 0o666)
    try:
        _read(contents, file, write, meter)
    finally:
        os.close(fd)


def _read(contents: Contents, file: FileRecord, take: Callable[[int, memoryview], None], meter: Meter) -> None:
    """Give `take` each checked block of a file and its offset, from several threads."""

    def read_block(index: int, buffer: memoryview) -> None:
        take(index * checked.block_size, block := checked.read_block(index, buffer))
        meter.advance(len(block))

    meter.expect(file.size)
    with contents.opened([file]) as (checked,):
        for_each(range(len(file.blocks)), read_block, checked.buffer_size, checked.threads)


def _load(load: Callable[[str], object], folder: str) -> None:
    with rng.left_alone():
        load(folder)
