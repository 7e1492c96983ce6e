"""For Lightning: its half of `attach`, and the parts of that which also work alone."""

from ckptkit.integrations.lightning.plugin import AtomicCheckpointIO, last_good

__all__ = ["AtomicCheckpointIO", "last_good"]
