"""Which ranks share a disk. The lowest rank of each disk is its owner: it locks, commits and prunes there."""

from collections.abc import Sequence

from ckptkit.storage.thread_locks import cached_property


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
