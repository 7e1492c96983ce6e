"""Which ranks share a disk. The lowest rank of each disk is its owner: it locks, commits and prunes there."""

import errno
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from ckptkit.run import names
from ckptkit.run.directory import Run
from ckptkit.storage.base import read_bytes

if TYPE_CHECKING:
    from ckptkit.ranks.collective import Collective

CANNOT_WRITE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT)


class Disks:
    """The disks of a group. `owner_of` has the owner of each rank's disk."""

    def __init__(self, owner_of: Sequence[int]) -> None:
        self.owner_of = owner_of
        self.are_several = any(owner_of)

    @cached_property
    def ranks(self) -> dict[int, list[int]]:
        """By owner, the ranks of each disk."""
        found: dict[int, list[int]] = {}
        for rank, owner in enumerate(self.owner_of):
            found.setdefault(owner, []).append(rank)
        return found

    def beside(self, rank: int) -> list[int]:
        """The ranks that have this rank's disk, itself included."""
        return self.ranks[self.owner_of[rank]]


def probe(call: "Collective", run: Run) -> Disks:
    """Have every rank try to create one file in its directory. Those that then read the same token share a disk.

    A network file system settles an exclusive creation on its server, so no rank has to wait for a file to appear.
    """
    call.gather(None)
    storage, name = run.storage, call.broadcast(names.PROBE_PREFIX + os.urandom(8).hex())
    path, token, is_maker = storage.join(run.path, name), b"", True
    try:
        try:
            storage.make_dir(run.path)
            storage.create_exclusive(path, os.urandom(16).hex().encode())
        except FileExistsError:
            is_maker = False
        except OSError as error:
            if error.errno not in CANNOT_WRITE:
                raise
        call.agree()
        with suppress(FileNotFoundError), storage.open(path) as reader:
            token = read_bytes(reader, 0, 32)
        # A disk that is full or read-only can still be restored from.
        tokens = call.gather(token.decode() or f"{socket.gethostname()}:{storage.identity(run.path)}")
        owners: dict[str, int] = {}
        return Disks(call.broadcast([owners.setdefault(each, rank) for rank, each in enumerate(tokens)]))
    finally:
        if is_maker:
            with suppress(OSError):
                storage.remove(path)
