"""For a Hugging Face Trainer that saves by itself: a callback that seals and prunes, and the last good checkpoint."""

from ckptkit.integrations.trainer.guard import CheckpointGuard, last_good

__all__ = ["CheckpointGuard", "last_good"]
