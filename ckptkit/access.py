"""What a manager's saves and restores have in common."""

from dataclasses import dataclass

from ckptkit.catalog.writer import RunWriter
from ckptkit.holdings import Holdings
from ckptkit.mirror.link import MirrorLink
from ckptkit.progress import Meter
from ckptkit.ranks import Collective, Ranks


@dataclass(frozen=True)
class RunAccess:
    writer: RunWriter
    ranks: Ranks
    holdings: Holdings
    weights_entry: str | None
    progress: bool | None
    mirror: MirrorLink | None = None

    def meter(self, call: Collective, label: str) -> Meter:
        """A meter that tells the other ranks of this rank's progress, and may show a bar on rank 0."""
        return Meter(label, self.progress if call.is_leader else False, call.progress)

    def require_one_mirror(self, call: Collective) -> None:
        call.require_same("the mirror", call.gather(self.mirror.run.path if self.mirror else "none"))
        call.broadcast(None)
