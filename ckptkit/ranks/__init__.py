"""Agreement between ranks. One process is a group of one, and makes the same calls."""

import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch.distributed as dist

from ckptkit.ranks.collective import Collective, FollowerCollective, LeaderCollective
from ckptkit.ranks.lockstep import Lockstep, StoreLockstep
from ckptkit.ranks.mailbox import Mailbox
from ckptkit.ranks.messages import message
from ckptkit.ranks.pulse import Pulse
from ckptkit.state import torch_private

__all__ = ["Collective", "Ranks", "message", "open_collective"]

_parents_world: Any = None
"""In a forked child, the process group that it inherited. The child is no rank of it."""


class Ranks:
    """A manager's process group. It is looked up at each call, so a manager may be made before it."""

    def __init__(self, group: Any, timeout: float) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise ValueError(f"group must be a process group that this rank belongs to, not {group!r}")
        self.timeout = timeout
        self.last_size = 1
        """The size of the group when it last existed."""
        self._group = group
        self._mailbox: Mailbox | None = None
        self._mailbox_group: Callable[[], Any] = lambda: None
        self._pulse: Pulse | None = None

    @property
    def has_group(self) -> bool:
        return _world() not in (None, _parents_world)

    def call(self, name: str) -> Collective:
        """Open a call that every rank must make. `name` is the user's method, for messages."""
        if not self.has_group:
            return Collective()
        group = self._group or _world()
        members = dist.get_process_group_ranks(group)
        self.last_size = len(members)
        if len(members) == 1:
            return Collective()
        if self._mailbox is None or self._mailbox_group() is not group:
            self._mailbox, self._mailbox_group = (
                Mailbox(torch_private.store_of(group), self.timeout),
                weakref.ref(group),
            )
        return open_collective(self._mailbox, name, dist.get_rank(group), members, self.timeout, self._pulse)

    def new_mailbox(self) -> Mailbox:
        """A mailbox for another thread.

        It has connections of its own, so it works beside the calls. The group must have had a call.
        """
        assert self._mailbox is not None
        return Mailbox(self._mailbox.origin, self.timeout)

    @contextmanager
    def lockstep(self, call: Collective, nonce: str, is_hurried: Callable[[], bool]) -> Iterator[Lockstep]:
        """The exchange of news between steps, for the ranks of a call that gave them all this nonce.

        Within the block, once `is_hurried` says so, no wait outlasts another rank's death by more than seconds.
        """
        if call.size == 1 or self._mailbox is None:
            yield Lockstep()
            return
        pulse = self._pulse = Pulse(self._mailbox, nonce, call.rank, is_hurried)
        try:
            with closing(StoreLockstep(self._mailbox, nonce, call.rank, call.members, self.timeout, pulse)) as lockstep:
                yield lockstep
        finally:
            self._pulse = None
            pulse.close()


def open_collective(
    mailbox: Mailbox, name: str, rank: int, members: list[int], timeout: float, pulse: Pulse | None = None
) -> Collective:
    return (FollowerCollective if rank else LeaderCollective)(mailbox, name, rank, members, timeout, pulse)


def _world() -> Any:
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


def _note_parents_world() -> None:
    global _parents_world
    _parents_world = _world()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_note_parents_world)
