"""Agreement between ranks. One process is a group of one, and makes the same calls."""

from typing import Any

import torch.distributed as dist

from ckptkit.ranks.call import Call, FollowerCall, LeaderCall
from ckptkit.ranks.lockstep import Lockstep, StoreLockstep
from ckptkit.ranks.mailbox import Mailbox

__all__ = ["Call", "Ranks", "open_call"]


class Ranks:
    """A manager's process group. It is looked up at each call, so a manager may be made before it."""

    def __init__(self, group: Any, timeout: float) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise ValueError(f"group must be a process group that this rank belongs to, not {group!r}")
        self._group = group
        self._timeout = timeout
        self._mailbox: Mailbox | None = None

    def call(self, name: str) -> Call:
        if self._group is None and not (dist.is_available() and dist.is_initialized()):
            return Call()
        group: Any = self._group or dist.group.WORLD
        members = dist.get_process_group_ranks(group)
        if len(members) == 1:
            return Call()
        store = dist.distributed_c10d._get_process_group_store(group)
        if self._mailbox is None or self._mailbox.origin is not store:
            self._mailbox = Mailbox(store, self._timeout)
        return open_call(self._mailbox, name, dist.get_rank(group), members, self._timeout)

    def lockstep(self, call: Call, nonce: str) -> Lockstep:
        """For the ranks of a call that gave them all this nonce."""
        if call.size == 1 or self._mailbox is None:
            return Lockstep()
        return StoreLockstep(self._mailbox, nonce, call.rank, call.members, self._timeout)


def open_call(mailbox: Mailbox, name: str, rank: int, members: list[int], timeout: float) -> Call:
    return (FollowerCall if rank else LeaderCall)(mailbox, name, rank, members, timeout)
