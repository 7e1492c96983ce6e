"""Agreement between ranks. One process is a group of one, and makes the same calls."""

from typing import Any

import torch.distributed as dist

from ckptkit.ranks.collective import Collective, FollowerCollective, LeaderCollective
from ckptkit.ranks.lockstep import Lockstep, StoreLockstep
from ckptkit.ranks.mailbox import Mailbox

__all__ = ["Collective", "Ranks", "open_collective"]


class Ranks:
    """A manager's process group. It is looked up at each call, so a manager may be made before it."""

    def __init__(self, group: Any, timeout: float) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise ValueError(f"group must be a process group that this rank belongs to, not {group!r}")
        self._group = group
        self._timeout = timeout
        self._mailbox: Mailbox | None = None

    def call(self, name: str) -> Collective:
        if self._group is None and not (dist.is_available() and dist.is_initialized()):
            return Collective()
        group: Any = self._group or dist.group.WORLD
        members = dist.get_process_group_ranks(group)
        if len(members) == 1:
            return Collective()
        store = dist.distributed_c10d._get_process_group_store(group)
        if self._mailbox is None or self._mailbox.origin is not store:
            self._mailbox = Mailbox(store, self._timeout)
        return open_collective(self._mailbox, name, dist.get_rank(group), members, self._timeout)

    def lockstep(self, call: Collective, nonce: str) -> Lockstep:
        """For the ranks of a call that gave them all this nonce."""
        if call.size == 1 or self._mailbox is None:
            return Lockstep()
        return StoreLockstep(self._mailbox, nonce, call.rank, call.members, self._timeout)


def open_collective(mailbox: Mailbox, name: str, rank: int, members: list[int], timeout: float) -> Collective:
    return (FollowerCollective if rank else LeaderCollective)(mailbox, name, rank, members, timeout)
